"""Serves chunks to other hosts. The publisher's hosts do that, and so do those that pull."""

import os
import time
import weakref
from functools import partial

from hixl import rpc
from hixl.base.clock import running_part_s, running_s
from hixl.errors import StaleHandleError, UsageError
from hixl.weights import chunks
from hixl.weights.chunks import Encoded
from hixl.weights.memory import Copy
from hixl.weights.messages import MAX_CHUNKS, EndPull, GetChunks

_ARRIVAL_S = 4.0  # how long a request waits for chunks that this host is still fetching
_POLL_S = 0.001


class Served:
    """A version that is served for as long as this object is referenced."""

    def __init__(self, copy: Copy) -> None:
        self.copy = copy
        self.was_pulled = False
        # The changes as they arrived, by base stamp and chunk. A reader drops its base early.
        self.changes: dict[tuple[int, int], Encoded] = {}
        self._pulls: dict[rpc.Connection, float] = {}  # the time of each one's last request

    def note_pull(self, connection: rpc.Connection) -> None:
        if connection not in self._pulls:
            self._pulls = {peer: at for peer, at in self._pulls.items() if peer.failure is None}
        self._pulls[connection], self.was_pulled = time.monotonic(), True

    def end_pull(self, connection: rpc.Connection) -> None:
        self._pulls.pop(connection, None)

    def is_pulled(self, within_s: float) -> bool:
        """Whether a host that has not finished has asked for this version recently."""
        times = [at for peer, at in self._pulls.copy().items() if peer.failure is None]
        return bool(times) and running_part_s(time.monotonic() - max(times)) < within_s


class ChunkServer:
    def __init__(self) -> None:
        self.versions: weakref.WeakValueDictionary[int, Served] = weakref.WeakValueDictionary()

    @property
    def handlers(self) -> rpc.Handlers:
        return {GetChunks: self._get_chunks, EndPull: self._end_pull}

    def serve(self, copy: Copy) -> Served:
        """The result has the memory of `copy`, even if a failed pull has left another copy."""
        served = self.versions.get(copy.manifest.stamp)
        if served is None or not os.path.sameopenfile(served.copy.fd, copy.fd):
            served = self.versions[copy.manifest.stamp] = Served(copy)
        return served

    def find(self, stamp: int, wanted: range, max_chunks: int) -> Served:
        if (served := self.versions.get(stamp)) is None:
            raise StaleHandleError("the version has been replaced, and its host has dropped it")
        if not 0 <= wanted.start < wanted.stop <= len(served.copy.chunks):
            raise UsageError(f"the version has no chunks {wanted.start} to {wanted.stop}")
        if len(wanted) > max_chunks:
            raise UsageError(f"a request is for at most {max_chunks} chunks, not {len(wanted)}")
        return served

    def _get_chunks(self, connection: rpc.Connection, request: GetChunks) -> rpc.Blocking:
        wanted = range(request.start, request.stop)
        served = self.find(request.stamp, wanted, MAX_CHUNKS)
        served.note_pull(connection)
        return rpc.Blocking(partial(self._encode, served, wanted, request.base_stamp))

    def _end_pull(self, connection: rpc.Connection, message: EndPull) -> None:
        if served := self.versions.get(message.stamp):
            served.end_pull(connection)

    def _encode(self, served: Served, wanted: range, base_stamp: int) -> list[Encoded]:
        copy, deadline = served.copy, running_s() + _ARRIVAL_S
        while not copy.has(wanted):
            if running_s() > deadline:
                raise StaleHandleError("the host has not received these chunks")
            time.sleep(_POLL_S)
        older = self.versions.get(base_stamp)
        base = older.copy if older and older.copy.has(wanted) else None
        return [
            served.changes.get((base_stamp, index))
            or chunks.encode(copy.chunk(index), base.chunk(index) if base else None)
            for index in wanted
        ]
