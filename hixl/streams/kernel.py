"""`Kernel`, a function in C, and the use of any kernel as a reduction."""

import hashlib
import inspect
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from hixl import _native
from hixl.base.arrays import DType, as_array, dtype_name, memory_at
from hixl.errors import UsageError
from hixl.streams.entries import Entries

_C_TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": "bool",
    "float16": "_Float16",
    "float32": "float",
    "float64": "double",
    "complex64": "float _Complex",
    "complex128": "double _Complex",
    "bfloat16": "uint16_t",
}


class Kernel:
    """A C function, for `Stream.launch` or as the `op` of a collective.

    It is compiled at once, unless the cache on disk has it. Nothing checks its memory accesses,
    so a faulty kernel can crash the process.

    Args:
        source: C code that defines `void name(int64_t block, int64_t num_blocks, ...)`.
        name: The name of that function.
        flags: More arguments for the compiler, such as `["-DSIZE=4"]`.

    Attributes:
        name: The name of the C function.

    Raises:
        CompileError: The code does not compile, or there is no C compiler.
        UsageError: An argument has the wrong type.
    """

    def __init__(self, source: str, name: str, *, flags: Sequence[str] = ()) -> None:
        if not isinstance(source, str):
            raise UsageError(f"a kernel's source is text, not {type(source).__name__}")
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise UsageError(f"{name!r} is not the name of a C function")
        if isinstance(flags, str):
            raise UsageError("flags is a list of the compiler's arguments, not one string")
        self.name, self._entries = name, Entries(source, name, tuple(map(str, flags)))

    def __repr__(self) -> str:
        inputs = repr((self._entries.source, self._entries.flags))
        return f"<hixl.Kernel {self.name} {hashlib.sha256(inputs.encode()).hexdigest()[:12]}>"


AnyKernel: TypeAlias = Kernel | Callable[..., object]


def _entry_of(kernel: Kernel, c_types: tuple[str, ...]) -> int:
    return kernel._entries[c_types]  # noqa: SLF001


def plan_launch(kernel: Kernel, num_blocks: int, arguments: Sequence[Any]) -> _native.Launches:
    """Check the arguments, and return a callable that runs the kernel and keeps them alive."""
    held = [each if _is_number(each) else as_array(each) for each in arguments]
    encoded = [_encode(each) for each in held]
    entry = _entry_of(kernel, tuple(c_type for c_type, _ in encoded))
    words = b"".join(word for _, word in encoded)
    return _native.Launches.of_kernel(entry, num_blocks, words, held)


def kernel_name(kernel: AnyKernel) -> str:
    """A name that is equal in all processes that have the same kernel."""
    if isinstance(kernel, Kernel):
        return repr(kernel)
    return f"<kernel {getattr(kernel, '__qualname__', type(kernel).__name__)}>"


def as_reduction(kernel: AnyKernel, dtype: DType) -> _native.Kernel:
    """Wrap a kernel that takes `(total, next, count)` and reduces `next` into `total`."""
    if isinstance(kernel, Kernel):
        element = _c_type(dtype)
        entry = _entry_of(kernel, (f"{element}*", f"const {element}*", "int64_t"))
        return _native.Fold(dtype.itemsize, entry).kernel()

    try:
        inspect.signature(kernel).bind(*range(5))
    except (TypeError, ValueError):  # as for a ufunc, `max` or PyTorch's ReduceOp
        raise UsageError(
            'op must be a name, such as "sum", or a kernel that takes '
            f"(block, num_blocks, total, next, count), not {kernel!r}"
        ) from None

    def fold(total: int, other: int, count: int) -> None:
        running = memory_at(total, count * dtype.itemsize).view(dtype)
        operand = memory_at(other, count * dtype.itemsize, writable=False).view(dtype)
        returned = kernel(0, 1, running, operand, count)
        if returned is not None and returned is not running:
            raise UsageError("a reduction must write into `total`, not return a new array")

    return _native.Fold(dtype.itemsize, fold).kernel()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_)


def _encode(value: Any) -> tuple[str, bytes]:
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous or not value.flags.aligned:
            raise UsageError("a C kernel takes only arrays that are contiguous and aligned")
        const = "" if value.flags.writeable else "const "
        return f"{const}{_c_type(value.dtype)}*", struct.pack("Q", value.ctypes.data)
    if isinstance(value, float | np.floating):
        return "double", struct.pack("d", value)
    if not -(2**63) <= int(value) < 2**64:
        raise UsageError(f"{value} does not fit 64 bits")
    return "int64_t", struct.pack("Q", int(value) % 2**64)


def _c_type(dtype: DType) -> str:
    return _C_TYPES.get(dtype_name(dtype), "uint8_t" if dtype.itemsize == 1 else "void")
