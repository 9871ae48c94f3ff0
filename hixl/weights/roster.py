"""Rank 0's list of the readers that have acknowledged or refused a version.

Everything here runs on the reactor's thread.
"""

from functools import partial
from itertools import takewhile

from hixl import rpc
from hixl.base.work import Promise, when_done
from hixl.errors import QueueFullError, StaleHandleError
from hixl.weights.messages import Acknowledge, Changes, ListReaders, ReaderState, WaitForChange

MAX_READERS = 65_536
_MAX_LISTED = 32  # so that the longest names and reasons fit one message of a Unix socket
_MAX_EARLIER_VERSIONS = 1024


class Watched:
    """A number that only increases, and the requests that wait for it."""

    def __init__(self) -> None:
        self.value = 0
        self._waiting: dict[Promise, int] = {}

    def set(self, value: int) -> None:
        self.value = value
        for promise, seen in self._waiting.copy().items():
            if value > seen:
                promise.succeed()

    def exceeds(self, seen: int) -> Promise | None:
        """Return a handler's result, which is ready when the number is higher than `seen`."""
        if self.value > seen:
            return None
        self._waiting[promise := Promise()] = seen
        when_done(promise, partial(self._waiting.pop, promise, None))
        return promise


class Roster:
    def __init__(self, name: str) -> None:
        self._name, self._serial = name, Watched()
        self._readers: dict[str, tuple[int, ReaderState]] = {}  # in the order of their last change
        self._earlier_versions: set[int] = set()

    @property
    def handlers(self) -> rpc.Handlers:
        return {
            Acknowledge: self._acknowledge,
            ListReaders: self._list,
            WaitForChange: lambda _, request: self._serial.exceeds(request.after),
        }

    def add_earlier_version(self, version: int) -> None:
        """A reader has this version from an earlier publisher."""
        if len(self._earlier_versions) < _MAX_EARLIER_VERSIONS:
            self._earlier_versions.add(version)

    def _acknowledge(self, connection: rpc.Connection, request: Acknowledge) -> None:
        if request.name != self._name:
            raise StaleHandleError("the publisher has other weights")
        if len(self._readers) >= MAX_READERS and request.reader not in self._readers:
            raise QueueFullError(f"the publisher already knows {MAX_READERS:,} readers")
        _, state = self._readers.pop(request.reader, (0, ReaderState()))
        if request.refusal is None:
            state = ReaderState(request.version)
        else:
            state = ReaderState(state.in_use, request.version, request.refusal)
        self._readers[request.reader] = (serial := self._serial.value + 1), state
        self._serial.set(serial)

    def _list(self, connection: rpc.Connection, request: ListReaders) -> Changes:
        newest_first = reversed(self._readers.items())
        changed = list(takewhile(lambda each: each[1][0] > request.after, newest_first))
        listed = changed[-_MAX_LISTED:]
        return Changes(
            {name: state for name, (_, state) in reversed(listed)},
            listed[0][1][0] if listed else request.after,
            len(changed) > len(listed),
            sorted(self._earlier_versions),
        )
