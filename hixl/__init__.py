"""A simulated NPU: one device per process, with memory that other processes can map."""

from hixl.errors import (
    AbortedError,
    DeviceMemoryError,
    HixlError,
    MismatchError,
    PeerLostError,
    StaleHandleError,
    UsageError,
    WaitTimeoutError,
)
from hixl.memory.buffer import Buffer
from hixl.memory.device import Device, MemoryUsage, current_device
from hixl.memory.importer import open_buffer

__all__ = [
    "AbortedError",
    "Buffer",
    "Device",
    "DeviceMemoryError",
    "HixlError",
    "MemoryUsage",
    "MismatchError",
    "PeerLostError",
    "StaleHandleError",
    "UsageError",
    "WaitTimeoutError",
    "current_device",
    "open_buffer",
]
