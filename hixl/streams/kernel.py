"""Kernels in C, and any kernel as a reduction.

The native core calls every kernel through one kind of *entry*, which takes its arguments as an
array of words. An entry is compiled for each list of argument types, and calls the kernel as C
code would. So the compiler converts the numbers, and refuses an array of the wrong dtype.
"""

import ctypes
import hashlib
import inspect
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from hixl import _native
from hixl.base.arrays import DType, as_array, dtype_name, memory_at
from hixl.errors import CompileError, UsageError
from hixl.streams import compiler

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
_ENTRY = """\
#include "{name}.c"
#pragma GCC diagnostic error "-Wincompatible-pointer-types"
#pragma GCC diagnostic error "-Wdiscarded-qualifiers"
#pragma GCC diagnostic error "-Wint-conversion"
#pragma GCC diagnostic error "-Wpointer-sign"
union hixl_word {{ void* pointer; int64_t integer; double real; }};
__attribute__((visibility("default")))
void hixl_entry(int64_t hixl_block, int64_t hixl_num_blocks, const union hixl_word* hixl_words) {{
  {statement};
}}
"""
_STRICT = '#pragma GCC diagnostic error "-Wfloat-conversion"\n  '


class Kernel:
    """The C function `void name(int64_t block, int64_t num_blocks, ...)` in `source`.

    It is compiled now, or found in the cache. `flags` go to the compiler.
    """

    def __init__(self, source: str, name: str, *, flags: Sequence[str] = ()) -> None:
        if not isinstance(source, str):
            raise UsageError(f"a kernel's source is text, not {type(source).__name__}")
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise UsageError(f"{name!r} is not the name of a C function")
        if isinstance(flags, str):
            raise UsageError("flags is a list of the compiler's arguments, not one string")
        self.name, self._source, self._flags = name, source, tuple(map(str, flags))
        self._entries: dict[tuple[str, ...], int] = {}
        self._compile(f"void* volatile hixl_kernel = (void*)&{name}")

    def __repr__(self) -> str:
        digest = hashlib.sha256(repr((self._source, self._flags)).encode()).hexdigest()
        return f"<hixl.Kernel {self.name} {digest[:12]}>"

    def _launches(self, num_blocks: int, arguments: Sequence[Any]) -> _native.Launches:
        held = [each if _is_number(each) else as_array(each) for each in arguments]
        encoded = [_encode(each) for each in held]
        entry = self._entry(tuple(c_type for c_type, _ in encoded))
        words = b"".join(word for _, word in encoded)
        return _native.Launches.of_kernel(entry, num_blocks, words, held)

    def _entry(self, c_types: tuple[str, ...]) -> int:
        if c_types not in self._entries:
            members = {"int64_t": "integer", "double": "real"}
            words = [
                f"({c_type})hixl_words[{index}].{members.get(c_type, 'pointer')}"
                for index, c_type in enumerate(c_types)
            ]
            # Never run: a half is exact in any floating type, and an error for an integer.
            halves = ["0.5f" if word.startswith("(double)") else word for word in words]
            call, trial = (
                ",\n      ".join([f"{self.name}(hixl_block, hixl_num_blocks", *each]) + ")"
                for each in (words, halves)
            )
            try:
                entry = self._compile(
                    call if words == halves else f"{call};\n{_STRICT}if (0) {trial}"
                )
            except CompileError as error:
                given = ", ".join(["block", "num_blocks", *c_types])
                raise CompileError(f"called as {self.name}({given}), {error}") from None
            self._entries[c_types] = entry
        return self._entries[c_types]

    def _compile(self, statement: str) -> int:
        """The entry's address. Libraries are never unloaded."""
        entry = _ENTRY.format(name=self.name, statement=statement)
        files = {f"{self.name}.c": self._source, "hixl-entry.c": entry}
        library = compiler.load(files, "hixl-entry.c", self._flags)
        return ctypes.cast(library.hixl_entry, ctypes.c_void_p).value or 0


AnyKernel: TypeAlias = Kernel | Callable[..., object]


def kernel_name(kernel: AnyKernel) -> str:
    """The same in every process that has the same kernel."""
    if isinstance(kernel, Kernel):
        return repr(kernel)
    return f"<kernel {getattr(kernel, '__qualname__', type(kernel).__name__)}>"


def as_reduction(kernel: AnyKernel, dtype: DType) -> _native.Kernel:
    """It is launched over one block, with `(total, next, count)`, to fold `next` into `total`."""
    if isinstance(kernel, Kernel):
        element = _c_type(dtype)
        entry = kernel._entry((f"{element}*", f"const {element}*", "int64_t"))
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
        lent = memory_at(other, count * dtype.itemsize, writable=False).view(dtype)
        returned = kernel(0, 1, running, lent, count)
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
