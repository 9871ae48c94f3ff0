"""Slow and obvious: what each reduction must give, and seeded data to give it."""

import numpy as np

from hixl.base.arrays import as_dtype
from hixl.streams.reductions import DTYPES, OPS

_UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def is_float(dtype):
    return as_dtype(dtype).kind not in "biu"


def valid_reductions():
    for dtype in DTYPES:
        for op in OPS[:5] if is_float(dtype) else OPS:
            if (dtype, op) != ("bool", "avg"):
                yield dtype, op


def data(seed, shape, dtype="float32"):
    rng, dtype = np.random.default_rng(seed), as_dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return (rng.random(shape) * 4 - 2).astype(dtype)


def reduced(arrays, op="sum", servers=None):
    """In rank order; or in that order within each of `servers`, and then across them."""
    dtype = arrays[0].dtype
    if op == "avg" and not is_float(dtype):
        total = sum(array.astype(object) for array in arrays)
        return (np.where(total < 0, -1, 1) * (abs(total) // len(arrays))).astype(dtype)

    def fold(parts):
        total = parts[0]
        for part in parts[1:]:
            total = _UFUNCS[op](total, part)
        return total

    wide = [a.astype("float32") if is_float(dtype) and dtype.itemsize == 2 else a for a in arrays]
    with np.errstate(all="ignore"):
        total = fold([fold([wide[r] for r in server]) for server in servers or [range(len(wide))]])
        return (total / len(arrays) if op == "avg" else total).astype(dtype)


def assert_same(got, expected):
    got = np.asarray(got)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if not np.array_equal(got, expected):
        np.testing.assert_array_equal(got.astype("longdouble"), expected.astype("longdouble"))
