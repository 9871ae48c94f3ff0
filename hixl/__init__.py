"""A simulated NPU: one device per process, with memory that other processes can access."""

from importlib import import_module
from typing import TYPE_CHECKING

from hixl import trace
from hixl.base.work import Work
from hixl.engine.engine import Engine
from hixl.engine.inbox import Notification
from hixl.engine.peer import Peer, RemoteRegion
from hixl.engine.prepared import PreparedTransfer
from hixl.engine.region import Region
from hixl.engine.transfer import Transfer
from hixl.errors import (
    AbortedError,
    CompileError,
    DeviceMemoryError,
    HixlError,
    MismatchError,
    PeerLostError,
    QueueFullError,
    StaleHandleError,
    UsageError,
    WaitTimeoutError,
)
from hixl.memory.buffer import Buffer
from hixl.memory.device import Device, MemoryUsage, current_device
from hixl.memory.importer import open_buffer
from hixl.streams.event import Event, open_event
from hixl.streams.graph import Graph
from hixl.streams.kernel import Kernel
from hixl.streams.stream import Stream

if TYPE_CHECKING:
    from hixl import weights
else:

    def __getattr__(name):
        """Most ranks never use `weights`, so it is imported on first use."""
        if name != "weights":
            raise AttributeError(f"module 'hixl' has no attribute {name!r}")
        return import_module("hixl.weights")


__all__ = [
    "AbortedError",
    "Buffer",
    "CompileError",
    "Device",
    "DeviceMemoryError",
    "Engine",
    "Event",
    "Graph",
    "HixlError",
    "Kernel",
    "MemoryUsage",
    "MismatchError",
    "Notification",
    "Peer",
    "PeerLostError",
    "PreparedTransfer",
    "QueueFullError",
    "Region",
    "RemoteRegion",
    "StaleHandleError",
    "Stream",
    "Transfer",
    "UsageError",
    "WaitTimeoutError",
    "Work",
    "current_device",
    "open_buffer",
    "open_event",
    "trace",
    "weights",
]
