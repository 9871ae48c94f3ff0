"""The stand-in for `acl.util`: converts between Python's objects and pointers to host memory."""

import numpy as np

from collectives.npu.acl.memory import bytes_at
from collectives.npu.acl.status import AclError
from collectives.npu.coverage import missing_names, not_covered
from hixl.base.arrays import Array

__getattr__ = missing_names("acl.util")

# By NumPy's type numbers, which pyACL uses.
_DTYPES = {int(np.dtype(code).num): np.dtype(code) for code in "?bBhHiIlLqQfde"}


def bytes_to_ptr(data: bytes) -> int:
    """The address of the bytes. It is valid only while the program keeps them."""
    return int(np.frombuffer(data, np.uint8).ctypes.data)


def ptr_to_bytes(ptr: int, size: int) -> bytes:
    return _host_bytes(ptr, size).tobytes()


def numpy_to_ptr(array: Array) -> int:
    if not array.flags.c_contiguous:
        raise ValueError("numpy_to_ptr takes a contiguous array; use numpy_contiguous_to_ptr")
    return int(array.ctypes.data)


def numpy_contiguous_to_ptr(array: Array) -> tuple[int, Array]:
    array = np.ascontiguousarray(array)
    return numpy_to_ptr(array), array


def ptr_to_numpy(ptr: int, shape: tuple[int, ...], type_number: int) -> Array:
    """A view of the memory, and not a copy."""
    if (dtype := _DTYPES.get(type_number)) is None:
        raise not_covered(f"acl.util.ptr_to_numpy with the type number {type_number}")
    return _host_bytes(ptr, int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)


def _host_bytes(address: int, count: int) -> Array:
    """With a card, reading device memory through a pointer would crash the process."""
    try:
        return bytes_at("the pointer", address, count, on_device=False)
    except AclError as error:
        raise ValueError(str(error)) from None
