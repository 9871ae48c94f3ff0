"""The contexts, streams and events behind pyACL's integer handles."""

import itertools
import threading
from typing import TypeVar

import hixl
from collectives.npu.acl.status import AclError, Code, check

_Item = TypeVar("_Item")
_numbers = itertools.count(1 << 20)  # never reused, so a destroyed handle stays invalid


class Handles(dict[int, _Item]):
    def __init__(self, kind: str) -> None:
        self._kind = kind

    def add(self, item: _Item) -> int:
        self[handle := next(_numbers)] = item
        return handle

    def remove(self, handle: int) -> _Item:
        item = self[handle]
        del self[handle]
        return item

    def __missing__(self, handle: int) -> _Item:
        message = f"{handle!r} is no {self._kind}, or it has been destroyed"
        raise AclError(Code.INVALID_PARAMETER, message)


class Context:
    """A device's streams. The handle 0 stands for the default one."""

    def __init__(self, device_id: int) -> None:
        self.device_id, self.streams = device_id, Handles[hixl.Stream]("stream")
        self.streams[0] = hixl.Stream()

    def synchronize(self) -> None:
        for stream in list(self.streams.values()):
            stream.synchronize()

    def close(self) -> None:
        while self.streams:
            self.streams.popitem()[1].close()


class _Current(threading.local):
    context = 0


contexts, events = Handles[Context]("context"), Handles[hixl.Event]("event")
current = _Current()


def current_context() -> Context:
    advice = "call acl.rt.set_device, create_context or set_context in it"
    check(current.context in contexts, f"this thread has no context; {advice}", Code.NO_CONTEXT)
    return contexts[current.context]


def stream_of(handle: int | None) -> hixl.Stream:
    streams, handle = current_context().streams, handle or 0
    if handle not in streams and any(handle in each.streams for each in list(contexts.values())):
        raise AclError(Code.STREAM_OF_OTHER_CONTEXT, "the stream belongs to another context")
    return streams[handle]
