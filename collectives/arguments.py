"""The checks at the door. Each raises `UsageError` before anything has moved."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hixl.arrays import Array, as_array, like
from hixl.errors import UsageError

Shape = tuple[int, ...]


def as_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be an integer, not {value!r}") from None


def as_rank(name: str, value: Any, size: int) -> int:
    if not 0 <= (rank := as_integer(name, value)) < size:
        raise UsageError(f"{name} is {rank}, but the ranks are 0 to {size - 1}")
    return rank


def as_target(value: Any) -> Array:
    array = value if type(value) is np.ndarray else as_array(value)
    flags = array.flags
    if not flags.writeable:
        raise UsageError("the output array is read-only")
    if not flags.c_contiguous and _is_expanded(array):
        raise UsageError("the output array is expanded: its elements share memory")
    return array


def _is_expanded(array: Array) -> bool:
    return any(stride == 0 and n > 1 for stride, n in zip(array.strides, array.shape, strict=True))


def as_rows(value: Any) -> Array:
    if (array := as_array(value)).ndim == 0:
        raise UsageError("an uneven operation counts rows, so the array needs at least one axis")
    return array


def as_counts(counts: Sequence[int], size: int, num_rows: int) -> list[int]:
    if not hasattr(counts, "__len__") or len(counts) != size:
        raise UsageError(f"counts must have one entry for each of the {size} ranks")
    checked = [as_integer("a count", count) for count in counts]
    if min(checked) < 0:
        raise UsageError(f"counts cannot be negative: {checked}")
    if sum(checked) != num_rows:
        raise UsageError(f"counts add up to {sum(checked)}, but the array has {num_rows} rows")
    return checked


def matching_target(out: Any, source: Array, count: int | None = None) -> Array:
    """`out` may have any shape, but must have the input's dtype and hold `count` elements."""
    target = as_target(out)
    if target.dtype != source.dtype:
        raise UsageError(f"out has dtype {target.dtype}, but the input has {source.dtype}")
    if count is not None and target.size != count:
        raise UsageError(f"out has {target.size} elements, but the result has {count}")
    return target


def output(out: Any, model: Any, source: Array, shape: Shape) -> tuple[Array, Any]:
    """Where a result goes, and what the caller gets: `out`, or a new array of `model`'s kind."""
    if out is not None:
        return matching_target(out, source, math.prod(shape)), out
    target = np.empty(shape, source.dtype)
    return target, like(model, target)


def piece_shape(source: Array, size: int) -> Shape:
    """One rank's share of the first axis. The inverse of stacking drops that axis."""
    shape = source.shape
    if not shape or shape[0] % size:
        raise UsageError(f"an array of shape {shape} does not split by rows among {size} ranks")
    return shape[1:] if shape[0] == size and len(shape) > 1 else (shape[0] // size, *shape[1:])
