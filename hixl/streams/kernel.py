"""`Kernel`, a function in C, and the use of any kernel as a reduction."""

import copy
import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from hixl import _native
from hixl.base.arrays import DType, memory_at
from hixl.errors import UsageError
from hixl.streams.constants import Template, c_name, c_type, macros_of
from hixl.streams.entries import KERNEL_PARAMETERS, TILING_PARAMETERS, Entries
from hixl.streams.program import Program


class Kernel:
    """A C function, for `Stream.launch` or as the `op` of a collective.

    It is compiled at once, unless the cache on disk has it or its constants depend on the launch.
    Nothing checks its memory accesses, so a faulty kernel can crash the process.

    Args:
        source: C code that defines `void name(int64_t block, int64_t num_blocks, ...)`.
        name: The name of that function.
        flags: More arguments for the compiler, such as `["-DSIZE=4"]`.
        constants: Macros for the source, by name: numbers, dtypes (which become C types) and tuples
            (which become initializers). Or a function that returns them. It gets the arguments of
            each launch, and the kernel is compiled once for each different result.
        template: The name of each template parameter, with the integers that it may be. Each
            combination is a variant of the kernel, in which the parameters are macros. There may be
            256 variants.
        tiling: The name of a function `void tiling(hixl_tiling* tiling, ...)` in the source. The
            stream calls it just before the kernel, with the same arguments. It may change
            `tiling->num_blocks`, and choose a variant with `tiling->key = TILING_KEY(...)`, which
            takes a value for each template parameter.

    Attributes:
        name: The name of the C function.

    Raises:
        CompileError: The code does not compile, or there is no C compiler.
        UsageError: An argument is invalid.
    """

    def __init__(
        self,
        source: str,
        name: str,
        *,
        flags: Sequence[str] = (),
        constants: Mapping[str, Any] | Callable[..., Mapping[str, Any]] | None = None,
        template: Mapping[str, Iterable[int]] | None = None,
        tiling: str | None = None,
    ) -> None:
        if not isinstance(source, str):
            raise UsageError(f"a kernel's source is text, not {type(source).__name__}")
        if isinstance(flags, str):
            raise UsageError("flags is a list of the compiler's arguments, not one string")
        self.name, flags, variants = c_name(name), tuple(map(str, flags)), Template(template or {})
        self._program = program = Program(
            Entries(source, name, flags, KERNEL_PARAMETERS),
            None if tiling is None else Entries(source, c_name(tiling), flags, TILING_PARAMETERS),
            constants if callable(constants) else macros_of(constants or {}),
            variants,
            0 if len(variants.macros_by_key) == 1 else None,
        )
        if isinstance(program.constants, str):
            for entries in (program.entries, program.tiling):
                if entries is not None:
                    entries.check(program.constants + variants.macros_by_key[0])

    def __repr__(self) -> str:
        program = self._program
        macros = program.template.macros_by_key[program.key or 0]
        inputs = repr((program.entries.source, program.entries.flags, program.constants, macros))
        return f"<hixl.Kernel {self.name} {hashlib.sha256(inputs.encode()).hexdigest()[:12]}>"

    def tiling_key(self, /, **parameters: int) -> int:
        """Compute the key of a variant, as `TILING_KEY` does in C.

        Args:
            **parameters: A value for each template parameter.

        Returns:
            The variant's index among all combinations, where the last parameter varies fastest.

        Raises:
            UsageError: A parameter is missing or unknown, or has a value that is not listed.
        """
        return self._program.template.key_of(parameters)

    def variant(self, key: int) -> "Kernel":
        """Choose a variant on the host. It is compiled at its first launch.

        Args:
            key: What `tiling_key` returns.

        Returns:
            A kernel that always runs that variant, without the tiling function.

        Raises:
            UsageError: No variant has that key.
        """
        count = len(self._program.template.macros_by_key)
        if not isinstance(key, int | np.integer) or not 0 <= key < count:
            raise UsageError(f"{self.name} has the tiling keys 0 to {count - 1}, not {key!r}")
        chosen = copy.copy(self)
        chosen._program = replace(self._program, tiling=None, key=int(key))  # noqa: SLF001
        return chosen

    def register_operator(
        self,
        schema: str,
        *,
        outputs: Callable[..., Any] | None = None,
        num_blocks: int | Callable[..., int] = 1,
    ) -> Any:
        """Register the kernel as a PyTorch operator, which `torch.compile` and graphs can contain.

        The operator runs on the calling thread, and has no gradient until one is registered with
        `torch.library.register_autograd`.

        Args:
            schema: Such as `"demo::scale(Tensor x, float factor) -> Tensor"`. The kernel gets these
                arguments, and then the outputs. A tensor that is not marked as written, as in
                `Tensor(a!) x`, is a `const` pointer.
            outputs: Gets the operator's arguments, and returns an uninitialized tensor for each of
                its results. Needed if the schema returns any.
            num_blocks: The number of blocks, or a function that computes it from the arguments.

        Returns:
            The operator, which is also `torch.ops.demo.scale`.

        Raises:
            UsageError: The schema is invalid, or the operator exists already.
        """
        from hixl.streams import operator  # imports PyTorch

        return operator.register(self._program, schema, outputs, num_blocks)


AnyKernel: TypeAlias = Kernel | Callable[..., object]


def program_of(kernel: Kernel) -> Program:
    """The internals of a `Kernel`, for the library's own modules."""
    return kernel._program  # noqa: SLF001


def kernel_name(kernel: AnyKernel) -> str:
    """A name that is equal in all processes that have the same kernel."""
    if isinstance(kernel, Kernel):
        return repr(kernel)
    return f"<kernel {getattr(kernel, '__qualname__', type(kernel).__name__)}>"


def as_reduction(kernel: AnyKernel, dtype: DType) -> _native.Kernel:
    """Wrap a kernel that takes `(total, next, count)` and reduces `next` into `total`."""
    if isinstance(kernel, Kernel):
        program, element = program_of(kernel), c_type(dtype)
        if callable(program.constants) or program.tiling is not None:
            raise UsageError("a reduction has no tiling function, and its constants are a mapping")
        entry = program.entry(program.constants, (f"{element}*", f"const {element}*", "int64_t"))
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
