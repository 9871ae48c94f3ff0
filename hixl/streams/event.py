"""`Event`: a point in a stream that other streams, threads and processes can wait for."""

from collections.abc import Generator
from typing import Any

import numpy as np

from hixl.base.settings import parse_seconds
from hixl.base.work import Work
from hixl.errors import StaleHandleError, UsageError
from hixl.memory.buffer import Buffer
from hixl.memory.device import current_exporter, new_cell
from hixl.memory.importer import open_buffer, owner_of
from hixl.streams.event_state import CELL_SHAPE, EventState

_HANDLE_PREFIX = b"event"


class Event:
    """A point in a stream, which `Stream.record` sets. All methods are thread-safe.

    An event can be recorded many times. Each method refers to the latest record at the time of
    the call. An event that has never been recorded counts as done. In a coroutine, `await event`
    does what `synchronize` does.
    """

    def __init__(self) -> None:
        cell = Buffer(new_cell(), CELL_SHAPE, np.dtype("u1"), current_exporter())
        self._state = EventState(cell, None)

    def done(self) -> bool:
        """Check whether the stream has reached the event. Never blocks.

        Returns:
            True if it has, even if the stream failed before the event.
        """
        number = self._state.latest()
        return self._state.reached.value >= number

    def synchronize(self, timeout_s: float | None = None) -> None:
        """Block until the stream has reached the event.

        Args:
            timeout_s: The longest time to wait, in seconds. By default there is no limit, except
                `HIXL_TIMEOUT` for another process's event.

        Raises:
            AbortedError: The stream failed before the event.
            PeerLostError: The process that owns the event ended before reaching it.
            WaitTimeoutError: The event was not reached in time.
        """
        timeout_s = None if timeout_s is None else parse_seconds(timeout_s)
        self._state.wait(self._state.latest(), timeout_s)

    def completion(self) -> Work:
        """Get a handle for the event's latest record. Later records do not delay it.

        Returns:
            A handle whose `wait` returns None, or raises what `synchronize` raises. Cancelling it
            ends only this wait, and affects neither the event nor the stream.
        """
        return self._state.completion()

    def __await__(self) -> Generator[Any, None, None]:
        """Like `synchronize`, in a coroutine. Cancelling the coroutine ends only the wait."""
        work = self.completion()
        try:
            yield from work.__await__()
        finally:
            work.cancel()

    def seconds_since(self, earlier: "Event") -> float:
        """Wait for both events, and measure the time between them.

        Args:
            earlier: The event at the start of the interval. It may be on another stream.

        Returns:
            The seconds from when `earlier` was reached until this event was reached.

        Raises:
            UsageError: One of the events has never been recorded.
            HixlError: What `synchronize` raises for one of the events.
        """
        start = state_of(earlier)
        for state in (start, self._state):
            if (number := state.latest()) == 0:
                raise UsageError("an event that has never been recorded has no time")
            state.wait(number, None)
        return (self._state.time_ns.value - start.time_ns.value) / 1e9

    def export(self) -> bytes:
        """Let other processes of this user on this host wait for the event.

        Returns:
            A handle for `open_event`. It is valid while this process references the event.

        Raises:
            UsageError: The event belongs to another process.
        """
        # The cell must be writable, because each sleeping thread counts itself in it.
        return _HANDLE_PREFIX + self._state.cell.export(writable=True)


class _OpenedEvent(Event):
    def __init__(self, state: EventState) -> None:
        self._state = state


def state_of(event: Event) -> EventState:
    """Get the event's internal state, or raise `UsageError` if this is not an event."""
    if not isinstance(event, Event):
        raise UsageError(f"expected a hixl.Event, not {type(event).__name__}")
    return event._state  # noqa: SLF001


def open_event(handle: bytes) -> Event:
    """Open an event of another process on this host.

    Args:
        handle: What the owner's `Event.export` returned.

    Returns:
        An event to wait for and to time. Only the owner can record it.

    Raises:
        StaleHandleError: The owner has dropped the event, or has ended.
        WaitTimeoutError: The owner did not reply within 30 seconds.
        UsageError: The bytes are not the handle of an event.
    """
    if not isinstance(handle, bytes) or not handle.startswith(_HANDLE_PREFIX):
        raise UsageError("this is not the handle of an event")
    handle = handle.removeprefix(_HANDLE_PREFIX)
    try:
        cell = open_buffer(handle)
        if cell.shape != CELL_SHAPE or cell.dtype != np.uint8 or not cell.writable:
            raise UsageError("this is the handle of a buffer, not of an event")
        return _OpenedEvent(EventState(cell, owner_of(handle)))
    except StaleHandleError:
        raise StaleHandleError(
            "the event is gone: its owner has dropped it, or has ended"
        ) from None
