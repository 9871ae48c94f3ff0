"""`Device`, the simulated NPU of a process."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hixl.base import host
from hixl.base.arrays import as_array, as_dtype
from hixl.base.fork import after_fork
from hixl.base.locks import new_lock
from hixl.base.settings import Settings
from hixl.base.units import GiB, format_bytes
from hixl.errors import UsageError
from hixl.memory.buffer import Block, Buffer
from hixl.memory.exporter import Exporter
from hixl.memory.heap import Heap
from hixl.trace.recorder import current_recorder

CELL_BYTES = 64


@dataclass(frozen=True)
class MemoryUsage:
    """How much of a device's memory is in use.

    A buffer counts with its size rounded up to 64 bytes. It counts until it has no view left and
    no other process has it open.

    Attributes:
        capacity_bytes: The size of the device.
        used_bytes: The bytes in use now.
        peak_bytes: The highest `used_bytes` so far.
        num_buffers: The number of buffers in use now.
    """

    capacity_bytes: int
    used_bytes: int
    peak_bytes: int
    num_buffers: int

    @property
    def free_bytes(self) -> int:
        """The bytes that can still be allocated, if the host has them."""
        return self.capacity_bytes - self.used_bytes


class Device:
    """A simulated NPU: memory that other processes can map. All methods are thread-safe.

    Get the process's own device from `current_device`.

    Args:
        device_id: The number that identifies the device in messages.
        capacity_bytes: The most memory that its buffers may use together.

    Attributes:
        id: The device's number.
        capacity_bytes: The most memory that its buffers may use together.
    """

    def __init__(self, device_id: int, capacity_bytes: int) -> None:
        self.id = device_id
        self.capacity_bytes = capacity_bytes
        self._heap = Heap(device_id, capacity_bytes, Exporter())

    def __repr__(self) -> str:
        used, capacity = format_bytes(self._heap.used_bytes), format_bytes(self.capacity_bytes)
        return f"<hixl.Device {self.id}: {used} of {capacity} in use>"

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Buffer:
        """Allocate a buffer without initializing it.

        Args:
            shape: An integer, or up to 64 integers.
            dtype: A NumPy or PyTorch dtype, or a name such as `"bfloat16"`.

        Returns:
            A writable buffer, aligned to 64 bytes.

        Raises:
            DeviceMemoryError: The device or the host has too little free memory.
            UsageError: The shape or the dtype is invalid.
        """
        dimensions, dtype = _as_shape(shape), as_dtype(dtype)
        block = self._heap.allocate(math.prod(dimensions) * dtype.itemsize)
        return Buffer(block, dimensions, dtype, self._heap.exporter)

    def zeros(self, shape: int | Sequence[int], dtype: Any = "float32") -> Buffer:
        """Allocate a buffer that is filled with zero bytes.

        Args:
            shape: An integer, or up to 64 integers.
            dtype: A NumPy or PyTorch dtype, or a name such as `"bfloat16"`.

        Returns:
            A writable buffer, aligned to 64 bytes.

        Raises:
            DeviceMemoryError: The device or the host has too little free memory.
            UsageError: The shape or the dtype is invalid.
        """
        buffer = self.empty(shape, dtype)
        buffer.numpy().reshape(-1).view("uint8").fill(0)
        return buffer

    def array(self, source: Any) -> Buffer:
        """Copy an array to the device.

        Args:
            source: A NumPy array, a CPU tensor, or any object with DLPack or the buffer protocol.

        Returns:
            A contiguous buffer with the same shape, dtype and values.

        Raises:
            DeviceMemoryError: The device or the host has too little free memory.
            UsageError: `source` is not an array in host memory, or holds Python objects.
        """
        array = as_array(source)
        buffer = self.empty(array.shape, array.dtype)
        buffer.numpy()[...] = array
        return buffer

    def usage(self) -> MemoryUsage:
        """Report the device's memory use.

        Returns:
            The figures at this moment.
        """
        return MemoryUsage(self.capacity_bytes, *self._heap.usage())


def _heap_of(device: Device) -> Heap:
    return device._heap  # noqa: SLF001


def _as_shape(shape: Any) -> tuple[int, ...]:
    try:
        dimensions = tuple(map(operator.index, shape if hasattr(shape, "__len__") else [shape]))
        if min(dimensions, default=0) >= 0 and len(dimensions) <= 64:
            return dimensions
    except TypeError:
        pass
    raise UsageError(f"{shape!r} is not a shape: expected up to 64 integers, none negative")


_device: Device | None = None
_cells: Heap | None = None
_device_lock = new_lock()


def current_device() -> Device:
    """Get the device of this process, and create it on first use. No launcher is needed.

    Returns:
        The device. Its capacity is `HIXL_DEVICE_MEMORY`, by default half of the host's memory.
    """
    global _device
    if _device is None:
        with _device_lock:
            _device = _device or _create_device()
    return _device


def _create_device() -> Device:
    settings = Settings.from_environment()
    capacity = settings.device_memory
    device = Device(settings.device_id, host.total_bytes() // 2 if capacity is None else capacity)
    _heap_of(device).gauge = gauge = current_recorder().device_bytes
    gauge[1] = min(device.capacity_bytes, 1 << 62)
    return device


def current_exporter() -> Exporter:
    """The service through which other processes map the current device's memory."""
    return _heap_of(current_device()).exporter


def new_cell() -> Block:
    """Allocate one zeroed cache line of shared memory, outside the device's capacity."""
    global _cells
    device = current_device()
    with _device_lock:
        cells = _cells = _cells or Heap(device.id, GiB, _heap_of(device).exporter)
    cell = cells.allocate(CELL_BYTES)
    np.asarray(cell).fill(0)
    return cell


@after_fork
def _reset_after_fork() -> None:
    global _device, _cells, _device_lock
    _device, _cells, _device_lock = None, None, new_lock()
