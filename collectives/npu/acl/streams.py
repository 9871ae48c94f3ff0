"""pyACL's calls for streams and events. A stream runs its work on a thread of its own."""

import hixl
from collectives.npu.acl.handles import current_context, events, stream_of
from collectives.npu.acl.status import AclError, Code, check, returns_status
from hixl.streams.event import state_of


@returns_status(1)
def create_stream() -> int:
    return current_context().streams.add(hixl.Stream())


@returns_status(1)
def create_stream_with_config(priority: int, flag: int) -> int:
    """Both arguments only tune a card."""
    return current_context().streams.add(hixl.Stream())


@returns_status()
def destroy_stream(stream: int) -> None:
    check(bool(stream), "the default stream cannot be destroyed")
    stream_of(stream).close()
    current_context().streams.remove(stream)


@returns_status()
def synchronize_stream(stream: int) -> None:
    stream_of(stream).synchronize()


@returns_status()
def synchronize_stream_with_timeout(stream: int, timeout: int) -> None:
    """`timeout` is in milliseconds, or -1 for none."""
    check(timeout == -1 or timeout > 0, f"the timeout is {timeout}, but must be positive or -1")
    stream_of(stream).synchronize(None if timeout == -1 else timeout / 1e3)


@returns_status(1)
def stream_query(stream: int) -> int:
    """0 if the stream is idle, and otherwise 1."""
    return int(not stream_of(stream).done())


@returns_status(1)
def create_event() -> int:
    current_context()
    return events.add(hixl.Event())


@returns_status(1)
def create_event_with_flag(flag: int) -> int:
    """Every event here can do what any flag asks for."""
    current_context()
    return events.add(hixl.Event())


@returns_status()
def destroy_event(event: int) -> None:
    events.remove(event)


@returns_status()
def record_event(event: int, stream: int) -> None:
    stream_of(stream).record(events[event])


@returns_status()
def reset_event(event: int, stream: int) -> None:
    """From now on the event counts as not recorded. Earlier waits are not affected."""
    stream_of(stream)
    events.remove(event)
    events[event] = hixl.Event()


@returns_status()
def stream_wait_event(stream: int, event: int) -> None:
    stream_of(stream).wait(events[event])


@returns_status()
def synchronize_event(event: int) -> None:
    events[event].synchronize()


@returns_status(1)
def query_event_status(event: int) -> int:
    """1 if the event has been recorded and reached, and otherwise 0."""
    return int(_is_reached(event))


@returns_status(1)
def query_event(event: int) -> int:
    """The older call, with the opposite result: 0 if the event has been reached."""
    return int(not _is_reached(event))


@returns_status(1)
def event_elapsed_time(start: int, end: int) -> float:
    """In milliseconds."""
    if not (_is_reached(start) and _is_reached(end)):
        raise AclError(Code.EVENT_HAS_NO_TIME, "an event has not been reached; synchronize first")
    return events[end].seconds_since(events[start]) * 1e3


def _is_reached(event: int) -> bool:
    return state_of(events[event]).latest() > 0 and events[event].done()
