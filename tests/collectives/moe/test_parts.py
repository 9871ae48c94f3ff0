"""MoE tests that need only one rank."""

import weakref

import numpy as np
import pytest

import collectives
import hixl
from collectives import ExpertParallel
from collectives.moe import exchange
from collectives.moe.recycler import Recycler
from hixl._native import instruction_sets
from hixl.base.arrays import as_dtype
from hixl.streams.reductions import find_row_kernels
from launcher import spawn
from tests.collectives.moe import reference, suite
from tests.collectives.moe.reference import assert_same, batches

every_dtype = pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
every_code = pytest.mark.parametrize("code", ["int8", "fp8"])


@pytest.fixture
def comm():
    with collectives.init() as comm:
        yield comm


@pytest.fixture(params=instruction_sets())
def moe(request, monkeypatch, comm):
    monkeypatch.setattr(exchange, "find_row_kernels", lambda d: find_row_kernels(d, request.param))
    return ExpertParallel(comm, 11)


def dispatch_to_expert_0(moe, tokens, code):
    return moe.dispatch(tokens, np.zeros((len(tokens), 1), int), quantize=code)


@every_dtype
def test_every_instruction_set_sums_alike(comm, moe, dtype):
    for hidden in (1, 17, 64, 333):
        suite.round_trip(comm, moe, batches(hidden, [20], hidden, 8, dtype=dtype))


@every_dtype
@every_code
def test_quantisation_rounds_to_nearest_and_keeps_its_bound(moe, dtype, code):
    rng = np.random.default_rng(0)
    exponents = rng.uniform(-20, 0, (300, 333)) + rng.uniform(-130, 13, (300, 1))
    tokens = (rng.standard_normal((300, 333)) * 2**exponents).astype(as_dtype(dtype))
    tokens[0], tokens[1] = 0, np.arange(333) % 128 / 2 - 63.5  # ties
    routed, (values, scales) = (
        dispatch_to_expert_0(moe, tokens, code),
        reference.quantized(tokens, code),
    )
    assert_same(routed.tokens, values)
    assert_same(routed.scales, scales)

    exact, scale = (
        tokens.astype(float),
        np.repeat(scales, 128 if code == "fp8" else 333, 1)[:, :333],
    )
    bound = scale / 2.0 if code == "int8" else np.maximum(abs(exact) / 16, scale / 1024.0)
    assert (abs(values.astype(float) * scale - exact) <= bound * 1.0001).all()
    assert_same(routed.dequantize(), (values.astype(np.float32) * scale).astype(tokens.dtype))


@every_code
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_turns_only_its_own_group_into_nan(moe, code, value):
    tokens = np.ones((2, 256), np.float32)
    tokens[1, 200] = value
    is_nan = np.isnan(dispatch_to_expert_0(moe, tokens, code).dequantize())
    assert is_nan.sum(axis=1).tolist() == [0, 256 if code == "int8" else 128] and is_nan[1, 200]


@every_code
def test_the_largest_float_stays_finite(moe, code):
    tokens = np.full((1, 4), np.finfo(np.float32).max)
    assert np.allclose(dispatch_to_expert_0(moe, tokens, code).dequantize(), tokens)


@every_dtype
def test_any_nan_in_the_weights_gives_nan(moe, dtype):
    routed = dispatch_to_expert_0(moe, np.ones((1, 70), as_dtype(dtype)), None)
    weights = np.array([[0x7FFFFFFF]], np.uint32).view(np.float32)
    assert np.isnan(moe.combine(routed.tokens, routed, weights)).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_experts": 0}, "num_experts is 0"),
        ({"num_experts": 10**12}, "to 1048576"),
        ({"num_experts": 2.0}, "must be an integer"),
        ({"num_shared_experts": -1}, "num_shared_experts is -1"),
        ({"placement": [[0, 1], [2]]}, "each of the 1 ranks"),
        ({"placement": [0]}, "a list of experts"),
        ({"placement": 3}, "a list of experts"),
        ({"placement": [[0, 1, 2, 3]]}, "has expert 3"),
        ({"placement": [[0]]}, "no rank for expert 1, nor for 1 more"),
        ({"placement": [[0, 1, 2]], "num_shared_experts": 1}, "no rank for expert 3"),
        ({"placement": [["0"]]}, "must be an integer"),
    ],
)
def test_a_bad_layout_is_refused(comm, options, cause):
    with pytest.raises(hixl.UsageError, match=cause):
        ExpertParallel(comm, **{"num_experts": 3, **options})


def test_memory_is_reused_only_once_its_last_view_is_gone():
    recycler, shape, dtype = Recycler(on_device=False), (512, 512), np.dtype(np.float32)
    first = recycler.empty(shape, dtype)
    address, view = first.ctypes.data, first[5:].T
    del first
    second = recycler.empty(shape, dtype)
    assert not np.shares_memory(second, view)
    del view
    assert recycler.empty((500, 512), dtype).ctypes.data == address


def test_a_spare_is_freed_when_batches_stay_smaller():
    recycler, dtype = Recycler(on_device=False), np.dtype(np.uint8)
    memory = weakref.ref(recycler.empty((1 << 22,), dtype).base.base.owner)
    assert memory() is not None
    for _ in range(10):
        recycler.empty((8,), dtype)
    assert memory() is None


def test_spares_and_headroom_are_dropped_when_the_device_is_full():
    def rank():
        recycler, dtype = Recycler(on_device=True), np.dtype(np.uint8)
        return [recycler.empty((size << 20,), dtype).nbytes >> 20 for size in (40, 20, 60)]

    assert spawn(rank, 1, env={"HIXL_DEVICE_MEMORY": "64M"}) == [[40, 20, 60]]
