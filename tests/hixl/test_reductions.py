import numpy as np
import pytest

from hixl import UsageError, _native
from hixl.base.arrays import as_dtype, bytes_of
from hixl.streams.reductions import Stage, find_kernel
from tests.reference import assert_same, data, reduced, valid_reductions

pytestmark = pytest.mark.parametrize("instructions", _native.instruction_sets())


def run(kernel, arrays, count, dtype, num_ranks):
    target = np.empty(count * kernel.target_itemsize, "uint8")
    kernel(target, [bytes_of(array) for array in arrays], num_ranks)
    return target.view(dtype)


@pytest.mark.parametrize(("dtype", "op"), list(valid_reductions()))
def test_a_kernel_matches_the_reference_whole_and_in_stages(instructions, dtype, op):
    whole, first, second = (find_kernel(as_dtype(dtype), op, s, instructions) for s in Stage)
    for count in (0, 1, 31, 257, 1031):
        arrays = [data(seed, count, dtype) for seed in range(5)]
        assert_same(run(whole, arrays, count, dtype, 5), reduced(arrays, op))
        partials = [run(first, part, count, "uint8", 5) for part in (arrays[:2], arrays[2:])]
        expected = reduced(arrays, op, servers=[[0, 1], [2, 3, 4]])
        assert_same(run(second, partials, count, dtype, 5), expected)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("op", ["sum", "prod", "min", "max", "avg"])
def test_every_half_precision_value_rounds_as_numpy_does(instructions, dtype, op):
    dtype = as_dtype(dtype)
    everything = np.arange(1 << 16, dtype="uint16").view(dtype)
    kernel = find_kernel(dtype, op, instructions=instructions)
    for seed in range(4):
        arrays = [everything, np.random.default_rng(seed).permutation(everything)]
        assert_same(run(kernel, arrays, 1 << 16, dtype, 2), reduced(arrays, op))


@pytest.mark.parametrize(
    ("dtype", "op", "cause"),
    [
        ("float32", "band", "no meaning"),
        ("bool", "avg", "no meaning"),
        ("complex64", "sum", "cannot be reduced"),
        (">f4", "sum", "cannot be reduced"),
        ("float32", "mean", "must be one of"),
    ],
)
def test_a_meaningless_reduction_is_refused(instructions, dtype, op, cause):
    with pytest.raises(UsageError, match=cause):
        find_kernel(np.dtype(dtype), op, instructions=instructions)
