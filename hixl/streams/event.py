"""Events: marks in a stream that other streams, threads and processes can wait for.

An event can be *recorded* again and again. Its cell of shared memory counts the records that have
been enqueued and those that have been reached, so one mechanism serves in and between processes.
"""

import math
import threading
import time

import numpy as np

from hixl._native import Counter
from hixl.base.settings import Settings, parse_seconds
from hixl.errors import AbortedError, PeerLostError, StaleHandleError, UsageError, WaitTimeoutError
from hixl.memory.buffer import Buffer
from hixl.memory.device import CELL_BYTES, current_exporter, new_cell
from hixl.memory.importer import Owner, open_buffer, owner_of

_HANDLE_PREFIX = b"event"
_CELL_SHAPE = 4, CELL_BYTES // 4  # a row for each counter


class Event:
    """Every question is about the latest record at the time of asking. With none, it is done."""

    def __init__(self) -> None:
        self._use(Buffer(new_cell(), _CELL_SHAPE, np.dtype("u1"), current_exporter()), None)

    def done(self) -> bool:
        number = self._latest()
        return self._reached.value >= number

    def synchronize(self, timeout_s: float | None = None) -> None:
        """Raises if the stream failed before the event, or if its process has died."""
        self._await(self._latest(), None if timeout_s is None else parse_seconds(timeout_s))

    def seconds_since(self, earlier: "Event") -> float:
        """The time between the moments at which streams reached the two. It waits for both."""
        for event in (earlier, self):
            if event._latest() == 0:
                raise UsageError("an event that has never been recorded has no time")
            event.synchronize()
        return (self._time_ns.value - earlier._time_ns.value) / 1e9

    def export(self) -> bytes:
        """A handle for `open_event`, good for as long as this event is referenced."""
        return _HANDLE_PREFIX + self._cell.export(writable=True)  # sleepers count themselves in it

    def _use(self, cell: Buffer, owner: Owner | None) -> None:
        self._cell, self._owner = cell, owner
        self._timeout_s = math.inf if owner is None else Settings.from_environment().timeout_s
        self._recorded, self._reached, self._failed, self._time_ns = map(Counter, cell.numpy())
        self._early: set[int] = set()  # reached on one stream, before an earlier one on another
        self._cause: BaseException | None = None
        self._lock = threading.Lock()

    def _latest(self) -> int:
        self._cell.numpy()  # raises in a forked child
        return self._recorded.value

    def _begin_record(self) -> int:
        if self._owner is not None:
            raise UsageError("only the process that made an event can record it")
        with self._lock:
            self._recorded.value = number = self._latest() + 1
        return number

    def _reach(self, number: int, failure: BaseException | None = None) -> None:
        with self._lock:
            self._time_ns.value = time.monotonic_ns()
            if failure is not None:
                self._cause, self._failed.value = failure, max(number, self._failed.value)
            self._early.add(number)
            while (following := self._reached.value + 1) in self._early:
                self._early.remove(following)
                self._reached.value = following

    def _await(self, number: int, timeout_s: float | None) -> None:
        """By default, only a wait for another process has a limit."""
        timeout_s = timeout_s or self._timeout_s
        deadline = time.monotonic() + timeout_s
        while not self._reached.wait_for(number):
            if self._owner is not None and self._owner.is_gone() and self._reached.value < number:
                raise PeerLostError("the event's process ended before its stream reached it")
            if time.monotonic() > deadline:
                raise WaitTimeoutError(f"the event was not reached within {timeout_s:g} s")
        if 0 < number <= self._failed.value:
            raise AbortedError("the event's stream failed before reaching it") from self._cause


def open_event(handle: bytes) -> Event:
    """Another process's event, to wait for and to time. Only its owner records it."""
    if not isinstance(handle, bytes) or not handle.startswith(_HANDLE_PREFIX):
        raise UsageError("this is not the handle of an event")
    handle = handle.removeprefix(_HANDLE_PREFIX)
    event = Event.__new__(Event)
    try:
        cell = open_buffer(handle)
        if cell.shape != _CELL_SHAPE or cell.dtype != np.uint8 or not cell.writable:
            raise UsageError("this is the handle of a buffer, not of an event")
        event._use(cell, owner_of(handle))
    except StaleHandleError:
        raise StaleHandleError(
            "the event is gone: its owner has dropped it, or has ended"
        ) from None
    return event
