"""Copies and casts values between arrays of any strides."""

from functools import lru_cache

import numpy as np

from hixl import _native
from hixl.base.arrays import Array, DType, dtype_name
from hixl.streams.reductions import DTYPES

_NATIVE_FLOATS = {"bfloat16", "float16", "float32"}
_MIN_ROW_LENGTH = 32  # NumPy is faster for shorter rows
_STRIP_COLUMNS = 16


def can_cast(source: DType, target: DType) -> bool:
    """Floats of 8 bits are left out, because their values mean nothing without their scales."""
    return source == target or (_is_wide_float(source) and _is_wide_float(target))


def copy_values(target: Array, source: Array) -> None:
    """Copy between arrays of the same shape. Another dtype is rounded to the nearest value."""
    if not target.size:
        return
    if target.flags.c_contiguous and source.flags.c_contiguous:
        target, source = target.reshape(1, -1), source.reshape(1, -1)
    elif target.ndim > 2 and target[0].size >= _MIN_ROW_LENGTH**2:
        for pair in zip(target, source, strict=True):
            copy_values(*pair)
        return

    if target.ndim != 2 or target.shape[1] < _MIN_ROW_LENGTH:
        np.copyto(target, source, casting="unsafe")
    elif (target.strides[1], source.strides[1]) == (target.itemsize, source.itemsize):
        _copy_rows(target, source)
    else:  # as for a transpose. The cache keeps a strip's lines until all their values are used
        for start in range(0, target.shape[1], _STRIP_COLUMNS):
            strip = np.s_[:, start : start + _STRIP_COLUMNS]
            np.copyto(target[strip], source[strip], casting="unsafe")


def _copy_rows(target: Array, source: Array) -> None:
    into, out_of = target.view(np.uint8), source.view(np.uint8)
    names = dtype_name(target.dtype), dtype_name(source.dtype)
    if target.dtype == source.dtype:
        _native.copy_rows(into, out_of)
    elif _NATIVE_FLOATS.issuperset(names):
        _native.cast_rows(into, DTYPES.index(names[0]), out_of, DTYPES.index(names[1]))
    else:
        np.copyto(target, source, casting="unsafe")


@lru_cache(64)
def _is_wide_float(dtype: DType) -> bool:
    return "float" in dtype.name and dtype.itemsize > 1
