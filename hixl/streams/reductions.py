"""Choosing the native kernel for a dtype and a reduction."""

from enum import IntEnum
from typing import TypeAlias

import numpy as np

from hixl import _native
from hixl.base.arrays import DType, dtype_name
from hixl.errors import UsageError
from hixl.streams.kernel import AnyKernel, as_reduction

Op: TypeAlias = str | AnyKernel

# Both tuples are in the order of the enums in native/kernels/kernels.hpp.
OPS = ("sum", "prod", "min", "max", "avg", "band", "bor", "bxor")
DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "longdouble"),
)


class Stage(IntEnum):
    """A reduction in one step, or in two. Partial results keep the wider accumulator type."""

    WHOLE = 0
    TO_PARTIAL = 1
    FROM_PARTIALS = 2


def find_kernel(
    dtype: DType, op: Op, stage: Stage = Stage.WHOLE, instructions: str = ""
) -> _native.Kernel:
    if not isinstance(op, str):
        return as_reduction(op, dtype)
    if op not in OPS:
        raise UsageError(f"op is {op!r}, but must be one of {', '.join(OPS)}")
    name = "longdouble" if dtype == np.longdouble else dtype_name(dtype)
    if name not in DTYPES:
        raise UsageError(f"dtype {dtype} cannot be reduced; these can: {', '.join(DTYPES)}")
    kernel = _native.find_kernel(DTYPES.index(name), OPS.index(op), stage, instructions)
    if kernel is None:
        raise UsageError(f"op {op!r} has no meaning for dtype {dtype}")
    return kernel


def find_row_kernels(dtype: DType, instructions: str = "") -> _native.RowKernels:
    """The kernels that compute weighted sums of MoE tokens, and that quantize them."""
    return _native.row_kernels(DTYPES.index(dtype_name(dtype)), instructions)
