"""The small objects that a store returns, and Mooncake's allocator."""

import mmap
from dataclasses import dataclass

import numpy as np

_allocated: dict[int, mmap.mmap] = {}  # by address


class BufferHandle(bytearray):
    """A copy of a value. It can be used as a buffer."""

    def ptr(self) -> int:
        """Get the copy's address.

        Returns:
            The address, which is valid while this object exists.
        """
        return _address_of(self)

    def size(self) -> int:
        """Get the value's size.

        Returns:
            The size in bytes.
        """
        return len(self)


class MooncakeHostMemAllocator:
    """Allocates host memory, as SGLang asks for its host cache."""

    def alloc(self, size: int) -> int:
        """Allocate memory that stays until it is freed.

        Args:
            size: The size in bytes.

        Returns:
            Its address, which is aligned to a page, or 0 on failure.
        """
        try:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except (OSError, OverflowError, ValueError):
            return 0
        _allocated[address := _address_of(memory)] = memory
        return address

    def free(self, ptr: int) -> int:
        """Free memory.

        Args:
            ptr: What `alloc` has returned.

        Returns:
            0, or -1 if the address is unknown.
        """
        return -1 if _allocated.pop(ptr, None) is None else 0


@dataclass(frozen=True)
class Replica:
    """One copy of a value. It stands for Mooncake's three nested descriptors."""

    transport_endpoint: str
    size: int

    @property
    def buffer_descriptor(self) -> "Replica":
        """This object."""
        return self

    def get_memory_descriptor(self) -> "Replica":
        """Return this object."""
        return self

    def is_memory_replica(self) -> bool:
        """Return True, since describing a value brings it into memory."""
        return True

    def is_disk_replica(self) -> bool:
        """Return False."""
        return False

    is_local_disk_replica = is_disk_replica


def _address_of(memory: bytearray | mmap.mmap) -> int:
    return int(np.frombuffer(memory, np.uint8).ctypes.data)
