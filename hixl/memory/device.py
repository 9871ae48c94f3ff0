"""The device: a budget of memory, carved out of segments."""

import math
import operator
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hixl.base import host
from hixl.base.arrays import as_array, as_dtype
from hixl.base.fork import after_fork
from hixl.base.segment import PAGE, Segment, round_up
from hixl.base.settings import Settings
from hixl.base.units import MiB, format_bytes
from hixl.errors import DeviceMemoryError, UsageError
from hixl.memory.allocator import Allocator
from hixl.memory.buffer import Block, Buffer
from hixl.memory.exporter import Exporter, Grant
from hixl.trace.recorder import current_recorder

CELL_BYTES = 64

_ALIGNMENT = 64
_MIN_SEGMENT_BYTES = 64 * MiB
_SEGMENTS_PER_CAPACITY = 128  # keeps a full device far below 1,024 descriptors
_HOST_CHECK_BYTES = 16 * MiB  # the host is asked for its free memory once per this much


@dataclass(frozen=True)
class MemoryUsage:
    """A buffer counts, rounded up to 64 bytes, until its last view and importer are gone."""

    capacity_bytes: int
    used_bytes: int
    peak_bytes: int
    num_buffers: int

    @property
    def free_bytes(self) -> int:
        return self.capacity_bytes - self.used_bytes


class Device:
    """This process's simulated NPU; get it from `current_device`. Safe from any thread."""

    def __init__(self, device_id: int, capacity_bytes: int) -> None:
        self.id = device_id
        self.capacity_bytes = capacity_bytes
        self._exporter = Exporter()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._allocators: dict[Segment, Allocator] = {}
        self._dropped: deque[tuple[Segment, int, int]] = deque()
        self._used_bytes = self._peak_bytes = self._num_buffers = self._unchecked_bytes = 0
        self._gauge: Any = [0]  # where others can see how much is in use

    def __repr__(self) -> str:
        used, capacity = format_bytes(self._used_bytes), format_bytes(self.capacity_bytes)
        return f"<hixl.Device {self.id}: {used} of {capacity} in use>"

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Buffer:
        """Allocate a buffer and leave its contents as they are."""
        dimensions, dtype = _as_shape(shape), as_dtype(dtype)
        block = self._allocate(math.prod(dimensions) * dtype.itemsize)
        return Buffer(block, dimensions, dtype, self._exporter)

    def zeros(self, shape: int | Sequence[int], dtype: Any = "float32") -> Buffer:
        buffer = self.empty(shape, dtype)
        buffer.numpy().reshape(-1).view("uint8").fill(0)
        return buffer

    def array(self, source: Any) -> Buffer:
        """Copy an array or a tensor to the device."""
        array = as_array(source)
        buffer = self.empty(array.shape, array.dtype)
        buffer.numpy()[...] = array
        return buffer

    def usage(self) -> MemoryUsage:
        with self._locked():
            return MemoryUsage(
                self.capacity_bytes, self._used_bytes, self._peak_bytes, self._num_buffers
            )

    def _allocate(self, nbytes: int) -> Block:
        if os.getpid() != self._pid:
            raise UsageError("this device is the parent process's; call current_device() again")
        taken = round_up(max(nbytes, 1), _ALIGNMENT)
        with self._locked():
            self._check_room(nbytes, taken)
            segment, offset = self._find_range(taken)
            try:
                segment.reserve(offset, taken)
            except BaseException:
                self._return_range(segment, offset, taken)
                raise
            self._gauge[0] = self._used_bytes = self._used_bytes + taken
            self._peak_bytes = max(self._peak_bytes, self._used_bytes)
            self._num_buffers += 1
        block = Block(segment.mapping, offset, nbytes, writable=True, segment=segment)
        weakref.finalize(block, self._drop, segment, offset, taken).atexit = False
        return block

    def _check_room(self, nbytes: int, taken: int) -> None:
        free = self.capacity_bytes - self._used_bytes
        where = f"of its {format_bytes(self.capacity_bytes)} (HIXL_DEVICE_MEMORY sets that)"
        if taken <= free:
            # Past the host's own limit the kernel would not refuse: it would kill a process.
            if self._unchecked_bytes + taken < _HOST_CHECK_BYTES:
                self._unchecked_bytes += taken
                return
            free, where = max(0, host.available_bytes() - _HOST_CHECK_BYTES), "on the host"
            if taken <= free:
                self._unchecked_bytes = 0
                return
        raise DeviceMemoryError(
            f"device {self.id} is out of memory: {nbytes} bytes ({format_bytes(nbytes)}) "
            f"requested, {free} bytes ({format_bytes(free)}) free {where}",
            nbytes,
            free,
        )

    def _find_range(self, nbytes: int) -> tuple[Segment, int]:
        for segment, allocator in self._allocators.items():
            if (offset := allocator.take(nbytes)) is not None:
                return segment, offset
        for segment in [each for each, ranges in self._allocators.items() if ranges.is_unused]:
            self._exporter.revoke(segment.id)  # too small, or the loop above had used it
            del self._allocators[segment]

        usual = max(_MIN_SEGMENT_BYTES, self.capacity_bytes // _SEGMENTS_PER_CAPACITY)
        try:
            segment = Segment.create(max(nbytes, usual), f"device{self.id}")
        except OSError as error:
            message = f"device {self.id} cannot map {nbytes} more bytes: {error.strerror}"
            raise DeviceMemoryError(message, nbytes) from None
        segment.mapping.lend_as(segment.id)
        self._exporter.grant(Grant(segment, writable=False), token=segment.id)
        self._allocators[segment] = Allocator(segment.nbytes)
        return self._find_range(nbytes)

    def _return_range(self, segment: Segment, offset: int, nbytes: int) -> None:
        start, stop = self._allocators[segment].give_back(offset, nbytes)
        start, stop = max(start, offset - PAGE), min(stop, offset + nbytes + PAGE)
        segment.release(start, stop - start)

    def _drop(self, segment: Segment, offset: int, nbytes: int) -> None:
        """The garbage collector calls this anywhere, also where the lock is already held."""
        if os.getpid() == self._pid:  # a forked child must not release its parent's pages
            self._dropped.append((segment, offset, nbytes))
            self._collect_unless_locked()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._lock:
                self._collect()
                yield
        finally:
            self._collect_unless_locked()

    def _collect_unless_locked(self) -> None:
        while self._dropped and self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._dropped:
            segment, offset, nbytes = self._dropped.popleft()
            self._return_range(segment, offset, nbytes)
            self._gauge[0] = self._used_bytes = self._used_bytes - nbytes
            self._num_buffers -= 1


def _as_shape(shape: Any) -> tuple[int, ...]:
    try:
        dimensions = tuple(map(operator.index, shape if hasattr(shape, "__len__") else [shape]))
        if min(dimensions, default=0) >= 0 and len(dimensions) <= 64:
            return dimensions
    except TypeError:
        pass
    raise UsageError(f"{shape!r} is not a shape: expected up to 64 integers, none negative")


_device: Device | None = None
_cells: Device | None = None
_device_lock = threading.Lock()


def current_device() -> Device:
    """The device of this process, made on first use. It needs no launcher."""
    global _device
    with _device_lock:
        if _device is None:
            settings = Settings.from_environment()
            capacity = settings.device_memory
            _device = Device(
                settings.device_id, host.total_bytes() // 2 if capacity is None else capacity
            )
            _device._gauge = current_recorder().device_bytes
            _device._gauge[1] = min(_device.capacity_bytes, 1 << 62)
        return _device


def current_exporter() -> Exporter:
    return current_device()._exporter


def new_cell() -> Block:
    """A line of zeroed shared memory for the library's own use, outside the device's budget."""
    global _cells
    device = current_device()
    with _device_lock:
        if (cells := _cells) is None:
            cells = _cells = Device(device.id, 1024 * MiB)
            cells._exporter = device._exporter
    return cells.zeros(CELL_BYTES, "uint8")._contents()[0]


@after_fork
def _reset_after_fork() -> None:
    global _device, _cells, _device_lock
    _device, _cells, _device_lock = None, None, threading.Lock()
