"""Streams and events. An operator has finished when its call returns, so neither ever waits."""

import time
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import torch

from collectives.npu.coverage import missing_names
from collectives.npu.graphs.state import capture_state
from collectives.npu.torch_npu.npu import devices
from collectives.npu.torch_npu.npu.devices import DeviceLike, index_of

__getattr__ = missing_names("torch.npu.streams")

_NPU = int(torch._C._autograd.DeviceType.PrivateUse1)  # noqa: SLF001
_IPC_HANDLE = b"hixl-npu-event"


class Stream(torch.Stream):
    def __new__(cls, device: DeviceLike = None, priority: int = 0, **identity: int) -> Self:
        devices.init()
        where = identity or {"device": torch.device("npu", index_of(device)), "priority": priority}
        stream: Self = super().__new__(cls, **where)
        return stream

    @property
    def npu_stream(self) -> int:
        """The number that stands for the runtime's handle."""
        return int(self.stream_id)

    def synchronize(self) -> None:
        capture_state.check_synchronization("A stream's synchronize()")
        super().synchronize()

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event


class Event(torch.Event):
    _recorded_at_s: float | None = None

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Self:
        devices.init()
        event: Self = super().__new__(cls, "npu")
        event._is_timed, event._is_interprocess = enable_timing, interprocess
        return event

    def record(self, stream: torch.Stream | None = None) -> None:
        super().record(stream)
        self._recorded_at_s = time.perf_counter()

    def elapsed_time(self, end_event: Self) -> float:
        """In milliseconds. `torch.Event` has this method too, but refuses a subclass."""
        return 1000 * (end_event._time_s() - self._time_s())

    def _time_s(self) -> float:
        if not self._is_timed or self._recorded_at_s is None:
            raise RuntimeError("both events must have enable_timing=True, and be recorded")
        return self._recorded_at_s

    def synchronize(self) -> None:
        capture_state.check_synchronization("An event's synchronize()")
        super().synchronize()

    def ipc_handle(self) -> bytes:
        """A handle for another process. It needs no state: the event is always complete."""
        if not self._is_interprocess:
            raise RuntimeError("only an event with interprocess=True has an IPC handle")
        return _IPC_HANDLE

    @classmethod
    def from_ipc_handle(cls, device: DeviceLike, handle: bytes) -> Self:
        if handle != _IPC_HANDLE:
            raise ValueError("these bytes are not an event's IPC handle")
        event = cls(interprocess=True)
        event.record(current_stream(device))
        return event


ForkingPickler.register(Event, lambda event: (Event.from_ipc_handle, (None, event.ipc_handle())))


def _stream_with(stream_id: int, index: int) -> Stream:
    return Stream(stream_id=stream_id, device_index=index, device_type=_NPU)


def current_stream(device: DeviceLike = None) -> Stream:
    devices.init()
    index = index_of(device)
    return _stream_with(torch.accelerator.current_stream(index).stream_id, index)


def default_stream(device: DeviceLike = None) -> Stream:
    return _stream_with(0, index_of(device))


def set_stream(stream: torch.Stream | None) -> None:
    """Make the stream current, and its device too."""
    if stream is not None:
        torch.accelerator.set_stream(stream)


class StreamContext:
    """A context in which `stream` and its device are current. None changes nothing."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream is not None:
            self._previous = current_stream(self.stream.device), current_stream()
            set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        if self.stream is not None:
            for previous in self._previous:
                set_stream(previous)


stream = StreamContext
