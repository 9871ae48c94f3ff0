"""pyACL's calls for memory and copies. A pointer is a real address in this process."""

import sys

import numpy as np

import hixl
from collectives.npu.acl.handles import current_context, stream_of
from collectives.npu.acl.status import check, returns_status
from hixl._native import locate
from hixl.base.arrays import Array, memory_at
from hixl.streams.stream import plan_copy

# For each kind of copy: whether its source, and whether its target, is on the device.
_KINDS = {0: (False, False), 1: (False, True), 2: (True, False), 3: (True, True)}
_ANY_KIND = 4
_FIRST_ADDRESS = 4096  # Linux never maps the first page
_ALIGNMENT = 64


class _Allocations(dict[int, Array]):
    """The live allocations of `malloc`, or of `malloc_host`, by address."""

    def add(self, memory: Array) -> int:
        self[address := memory.ctypes.data] = memory
        return int(address)

    def remove(self, address: int, allocator: str) -> None:
        check(address in self, f"{address:#x} is not from {allocator}, or is free already")
        del self[address]

    def find(self, address: int) -> Array | None:
        """The bytes from `address` to the end of its allocation."""
        if address in self:
            return self[address]
        for start, memory in list(self.items()):
            if start <= address < start + len(memory):
                return memory[address - start :]
        return None


_on_device, _on_host = _Allocations(), _Allocations()


@returns_status(1)
def malloc(size: int, policy: int = 0) -> int:
    """`policy` only chooses the size of a card's pages."""
    _check_size(size)
    return _on_device.add(hixl.current_device().empty(size, "uint8").numpy())


@returns_status()
def free(dev_ptr: int) -> None:
    _on_device.remove(dev_ptr, "malloc")


@returns_status(1)
def malloc_host(size: int) -> int:
    _check_size(size)
    padded = np.empty(size + _ALIGNMENT, np.uint8)
    return _on_host.add(padded[-padded.ctypes.data % _ALIGNMENT :][:size])


@returns_status()
def free_host(host_ptr: int) -> None:
    _on_host.remove(host_ptr, "malloc_host")


@returns_status(2)
def get_mem_info(attr: int = 0) -> tuple[int, int]:
    """The free and the total bytes. The device has only one kind of memory."""
    current_context()
    usage = hixl.current_device().usage()
    return usage.free_bytes, usage.capacity_bytes


@returns_status()
def memcpy(dst: int, dest_max: int, src: int, count: int, kind: int) -> None:
    plan_copy(*_operands(dst, dest_max, src, count, kind))()


@returns_status()
def memcpy_async(dst: int, dest_max: int, src: int, count: int, kind: int, stream: int) -> None:
    stream_of(stream).copy(*_operands(dst, dest_max, src, count, kind))


@returns_status()
def memset(dev_ptr: int, max_count: int, value: int, count: int) -> None:
    _target(dev_ptr, max_count, count).fill(value & 0xFF)


@returns_status()
def memset_async(dev_ptr: int, max_count: int, value: int, count: int, stream: int) -> None:
    stream_of(stream).call(_target(dev_ptr, max_count, count).fill, value & 0xFF)


def bytes_at(name: str, address: int, count: int, on_device: bool | None) -> Array:
    """View memory after the checks that are possible. `on_device` is None for either place."""
    check(address >= _FIRST_ADDRESS and count >= 0, f"{name} is no valid pointer and size")
    is_on_device = locate(address, 1)[0] != 0
    places = "the host", "the device"
    check(
        on_device in (None, is_on_device),
        f"{name} is on {places[is_on_device]}, not on {places[not is_on_device]}",
    )
    if (known := (_on_device if is_on_device else _on_host).find(address)) is not None:
        check(count <= len(known), f"{name} has {len(known)} bytes, and not {count}")
        return known[:count]
    if is_on_device:
        check(_is_in_tensors(address, count), f"{name} is not within allocated device memory")
    return memory_at(address, count)


def _is_in_tensors(address: int, count: int) -> bool:
    """Whether PyTorch's allocator holds these bytes, if the program has loaded it."""
    runtime = sys.modules.get("collectives.npu.torch_npu.runtime")
    found = runtime and runtime.host.find_chunk(address)
    return bool(found and found[1] + count <= found[0].nbytes)


def _check_size(size: int) -> None:
    current_context()
    check(size > 0, f"the size is {size}, but must be positive")


def _target(address: int, limit: int, count: int, on_device: bool | None = None) -> Array:
    current_context()
    check(count <= limit, f"{count} bytes do not fit the target's {limit}")
    return bytes_at("the target", address, count, on_device)


def _operands(dst: int, dest_max: int, src: int, count: int, kind: int) -> tuple[Array, Array]:
    check(kind in (*_KINDS, _ANY_KIND), f"{kind!r} is no kind of copy")
    from_device, to_device = _KINDS.get(kind, (None, None))
    return _target(dst, dest_max, count, to_device), bytes_at("the source", src, count, from_device)
