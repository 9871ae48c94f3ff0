"""Copies and casts, against NumPy's."""

import itertools

import numpy as np
import pytest

from hixl import _native
from hixl.base.arrays import as_dtype
from hixl.streams.reductions import DTYPES
from hixl.weights.copying import copy_values

FLOATS = "bfloat16", "float16", "float32"
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")


@pytest.mark.parametrize("instructions", _native.instruction_sets())
def test_every_cast_rounds_as_numpy_does(instructions):
    upper = np.arange(1 << 16, dtype="u4") << 16
    around_ties = [upper | lower for lower in (0, 1, 0x0FFF, 0x1000, 0x3000, 0x8000, 0xFFFF)]
    for source_type, target_type in itertools.permutations(FLOATS, 2):
        bits = np.concatenate(around_ties) if source_type == "float32" else np.arange(1 << 16)
        dtype = as_dtype(source_type)
        source = bits.astype(f"u{dtype.itemsize}").view(dtype)[None, :-3]
        expected = source.astype("f4").astype(as_dtype(target_type))
        found = np.zeros_like(expected)
        types = DTYPES.index(target_type), DTYPES.index(source_type)
        _native.cast_rows(found.view("u1"), types[0], source.view("u1"), types[1], instructions)
        is_nan = np.isnan(expected.astype("f4"))
        assert np.array_equal(np.isnan(found.astype("f4")), is_nan)
        assert found[~is_nan].tobytes() == expected[~is_nan].tobytes()


@pytest.mark.parametrize("target_type", ["float32", "bfloat16", "float64", ">f4"])
def test_any_strides_are_copied_and_nothing_beside_them(target_type):
    views = [
        lambda x: x,
        lambda x: x[:, 3:, 5:-2],
        lambda x: x[::-1, ::-2],
        lambda x: x[:, :2, :3],
        lambda x: x[1, :, ::2],
        lambda x: x[0, 0, 0, ...],
        lambda x: x[:0],
        lambda x: x.swapaxes(1, 2),
    ]
    values = np.random.default_rng(0).random((2, 230, 301), "f4")
    for view, is_source_dense, is_target_dense in itertools.product(views, [0, 1], [0, 1]):
        source = view(values).copy() if is_source_dense else view(values)
        shape, select = (source.shape, views[0]) if is_target_dense else (values.shape, view)
        found, expected = np.zeros((2, *shape), as_dtype(target_type))[:, None]
        select(expected.reshape(shape))[...] = source
        copy_values(select(found.reshape(shape)), source)
        assert found.tobytes() == expected.tobytes()
