"""Loads the device's C++ extension, and gives it memory from the process's hixl device."""

import weakref
from pathlib import Path
from typing import Any, NoReturn

from collectives.npu.coverage import not_covered
from collectives.npu.graphs.state import capture_state
from collectives.torch.extension import load_extension
from hixl.base.units import format_bytes
from hixl.errors import DeviceMemoryError
from hixl.memory.buffer import Buffer
from hixl.memory.device import current_device

native = load_extension("hixl_npu", sorted(Path(__file__).with_name("native").glob("*.?pp")))


class Host:
    """Answers the extension's calls, which native/host.hpp declares.

    Attributes:
        chunks: The buffers that the caching allocator has taken, by address.
        memory_fraction: The share of the device's capacity that those may use.
        process_groups: The controls of the groups that have the backend "hccl".
    """

    def __init__(self) -> None:
        self.chunks: dict[int, Buffer] = {}
        self.memory_fraction = 1.0
        self.process_groups: weakref.WeakSet[Any] = weakref.WeakSet()

    def reserve(self, nbytes: int) -> tuple[int, str]:
        """Allocate a chunk. Returns its address, or 0 and the reason."""
        device = current_device()
        allowed = int(self.memory_fraction * device.capacity_bytes)
        if self.memory_fraction < 1 and device.usage().used_bytes + nbytes > allowed:
            return 0, f"device allows {format_bytes(allowed)} (set_per_process_memory_fraction)"
        try:
            chunk = device.empty(nbytes, "uint8")
        except DeviceMemoryError as error:
            return 0, str(error)
        address: int = chunk.numpy().ctypes.data
        self.chunks[address] = chunk
        return address, ""

    def release(self, address: int) -> None:
        self.chunks.pop(address).close()

    def find_chunk(self, address: int) -> tuple[Buffer, int] | None:
        """The chunk that contains the address, and the offset in it."""
        for start, chunk in list(self.chunks.items()):
            if start <= address < start + chunk.nbytes:
                return chunk, address - start
        return None

    def memory_info(self) -> tuple[int, int]:
        usage = current_device().usage()
        return usage.free_bytes, usage.capacity_bytes

    def synchronize(self) -> None:
        capture_state.check_synchronization("synchronize()")
        for group in list(self.process_groups):
            group.synchronize()

    def refuse(self, what: str) -> NoReturn:
        raise not_covered(what)


host = Host()
