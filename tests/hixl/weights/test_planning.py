"""Layouts, mappings and changes, on NumPy arrays in one process."""

import itertools

import numpy as np
import pytest

import hixl
from hixl.base.arrays import as_dtype
from hixl.weights import Concat, Select, Slice, Split, Stack, Transpose, attach, chunks
from hixl.weights.blocks import Block, chunks_of, published_tensors
from hixl.weights.directory import Chains
from hixl.weights.layout import describe, lay_out
from hixl.weights.manifest import CHUNK_BYTES
from hixl.weights.plan import plan_load
from hixl.weights.slices import Box
from hixl.weights.sources import as_sources
from tests.support import caught

BF16 = as_dtype("bfloat16")


def cut(array, random):
    """Cut an array into a grid of uneven slices, some of them empty."""
    edges = [[0, *sorted(random.integers(0, n + 1, random.integers(3))), n] for n in array.shape]
    grid = itertools.product(*(itertools.pairwise(each) for each in edges))
    return [
        Slice(array[*(slice(*x) for x in cell), ...], array.shape, [x[0] for x in cell])
        for cell in grid
    ]


def plan(states, hosts=None):
    hosts = hosts or [0] * len(states)
    sources = [as_sources(state, None) for state in states]
    shards = [
        [shard._replace(sample=x.sample and x.sample()) for shard, x in zip(describe(each), each)]  # noqa: B905
        for each in sources
    ]
    return sources, *lay_out("x", shards, hosts, [""] * (max(hosts) + 1))


@pytest.mark.parametrize("seed", range(30))
def test_any_shards_on_any_hosts_give_any_slices(seed):
    random = np.random.default_rng(seed)
    whole = {f"t{ndim}": random.random(random.integers(1, 7, ndim)) for ndim in range(4)}
    shards = {name: cut(np.asarray(array), random) for name, array in whole.items()}
    num_ranks = max(map(len, shards.values())) + 2  # the others are replicas
    states = [{k: v[rank % len(v)] for k, v in shards.items()} for rank in range(num_ranks)]
    hosts = [rank % (1 + seed % 3) for rank in range(num_ranks)]
    sources, manifest, writes = plan(states, hosts)

    data, written = np.zeros(manifest.nbytes, "u1"), 0
    for rank, of_rank in enumerate(writes):
        for number, offset, shape, box in of_rank:
            assert offset // CHUNK_BYTES in manifest.chunks_of(hosts[rank])
            sources[rank][number].fill(box.of(np.ndarray(shape, "f8", data, offset)))
            written += box.size
    assert written == sum(np.size(array) for array in whole.values())
    assert not manifest.pieces or max(hosts) > 0
    for name, tensor in published_tensors(manifest).items():
        for part in cut(np.asarray(whole[name]), random):
            found = np.full(part.array.shape, np.nan)
            box = Box(tuple(part.starts), found.shape)
            tensor.crop(box).copy_to(found, data)
            assert np.array_equal(found, part.array)


@pytest.mark.parametrize("seed", range(10))
def test_a_slice_needs_exactly_the_chunks_that_hold_its_elements(seed):
    random = np.random.default_rng(seed)
    shape = random.permutation([3, 7, 30_000])
    offsets = 4 * np.arange(shape.prod()).reshape(shape)
    for part in cut(offsets, random):
        if (array := part.array.transpose(random.permutation(3))).size:
            strides = tuple(stride // 2 for stride in array.strides)
            block = Block(Box.whole(array.shape), array.min(), strides, np.dtype("f4"))
            found = [index for run in chunks_of([block], 20) for index in run]
            assert found == np.flatnonzero(np.bincount(array.ravel() // CHUNK_BYTES)).tolist()


def test_replicas_share_the_writing_and_tied_shards_are_stored_once():
    state = {f"t{n}": np.full(64, n) for n in range(6)}
    assert [len(each) for each in plan([state] * 3)[2]] == [2, 2, 2]
    halves = [Slice(np.ones(32), (64,), (start,)) for start in (0, 32)]
    assert plan([{"a": half, "b": half} for half in halves])[1].offsets == (0, 0)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (Slice(np.ones(3), (8,), (5,)), "have 7 of its 8 elements"),
        (Slice(np.ones(4), (8,), (3,)), r"overlap: \[0:4\] on rank 0 and \[3:7\] on rank 1"),
        (Slice(np.ones(4), (9,), (4,)), r"float64\[8\] on rank 0; float64\[9\] on rank 1"),
        (Slice(np.ones(4, "f4"), (8,), (4,)), r"float32\[8\] on rank 1"),
        (Slice(np.zeros(4), (8,), (0,)), "different values on ranks 0, 1"),
        (Slice(np.ones(4), (8,), (5,)), r"\[5:9\] lies outside the shape \[8\]"),
        (Slice(np.ones(4), (8, 1), (4, 0)), "must be 1 integers each"),
    ],
)
def test_shards_that_form_no_tensor_are_refused(second, cause):
    with pytest.raises(hixl.UsageError, match=cause):
        plan([{"a": Slice(np.ones(4), (8,), (0,))}, {"a": second}])


RANDOM = np.random.default_rng(0)
Q, K, V = (RANDOM.random((rows, 6), "f4") for rows in (8, 4, 4))
GATE, UP = RANDOM.random((2, 3, 4, 6), "f4")
TRAINER = {
    "model.0.q": Q,
    "model.0.k": K,
    "model.0.v": V,
    "model.0.stacked": GATE,
    **{f"model.0.expert.{e}.gate": GATE[e] for e in range(3)},
    **{f"model.0.expert.{e}.up": UP[e] for e in range(3)},
    "steps": np.array(7),
}
QKV = "model.{n}.q", "model.{n}.k", "model.{n}.v"
EXPERT = Concat("model.{n}.expert.{e}.gate", "model.{n}.expert.{e}.up")


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (QKV[0], Q),
        (Concat(*QKV), np.concatenate([Q, K, V])),
        (Concat(*QKV[1:], dim=-1), np.concatenate([K, V], 1)),
        (Concat(*QKV, interleave=2), np.concatenate([Q[:4], K[:2], V[:2], Q[4:], K[2:], V[2:]])),
        (Concat(Split(QKV[0], 4, 3), Split(QKV[1], 2, 1)), np.concatenate([Q[6:], K[2:]])),
        (Split(Concat(*QKV), [7, 3, 6], 1), np.concatenate([Q[7:], K[:2]])),
        (Split(QKV[0], 3, "{n}", dim=1), Q[:, :2]),
        (Stack(EXPERT, over="e"), np.concatenate([GATE, UP], 1)),
        (Stack("model.0.expert.{e}.up", over="e", dim=-1), np.stack(list(UP), -1)),
        (Select("model.0.stacked", "{n}"), GATE[0]),
        (Select("model.0.stacked", -1, dim=1), GATE[:, -1]),
        (Transpose(Stack(EXPERT, over="e")), np.concatenate([GATE, UP], 1).swapaxes(1, 2)),
    ],
)
def test_each_rule_gives_what_numpy_gives(name, publisher, rule, expected):
    publisher.publish(TRAINER)
    weights, random = attach(name), np.random.default_rng(1)
    for dtype in ("f4", BF16, "f2"):
        found = np.zeros(expected.shape, dtype)
        for part in cut(found, random):
            weights.load_into({"layer.0": part}, mapping={"layer.{n}": rule}, ignore=["{any}"])
        assert np.array_equal(found, expected.astype(dtype))


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("model.0.x", "'a' is in the model, but not in the weights: they lack 'model.0.x'"),
        ("model.0.k", r"its shape is \[8, 6\], but the weights give \[4, 6\]"),
        ("model.{m}.q", "placeholder {m} in 'model.{m}.q' has no value"),
        (Concat("model.0.q", "model.0.k", dim=1), r"cannot join the shapes \[8, 6\], \[4, 6\]"),
        (Concat("model.0.q", "model.0.stacked"), "cannot join"),
        (Concat("model.0.q", dim=2), "dim must be an integer below 2"),
        (Concat(), "is not a rule"),
        (["model.0.q"], "a rule must be a name"),
        (Split("model.0.q", 3, 0), "cannot cut a dimension of length 8 into 3 parts"),
        (Split("model.0.q", 0, 0), "into 0 parts"),
        (Split("model.0.q", [8, 1], 0), r"into \(8, 1\) parts"),
        (Select("model.0.stacked", 3), "index must be an integer below 3"),
        (Stack("model.0.q", over="e"), "has no placeholder {e}"),
        (Stack("model.0.other.{e}", over="e"), "they lack 'model.0.other.0'"),
        (Transpose("steps"), "needs 2 dimensions"),
    ],
)
def test_a_wrong_rule_is_named_and_changes_nothing(name, publisher, rule, cause):
    publisher.publish(TRAINER)
    model = {"model.0.v": np.zeros_like(V), "a": np.zeros_like(Q)}
    with pytest.raises(hixl.UsageError, match=cause):
        attach(name).load_into(model, mapping={"a": rule}, ignore=["{any}"])
    assert not model["model.0.v"].any()


def test_everything_unmatched_is_listed(name, publisher):
    publisher.publish({"module.a": Q, "module.tied": Q, "module.b": K, "module.n": np.array(7)})
    weights, model = attach(name), {"a": np.zeros_like(Q), "c": np.zeros(1), "n": np.array(0.0)}
    assert str(caught(weights.load_into, model)).splitlines()[1:] == [
        "  'n': it is float64, to which int64 is not cast",
        "  'c' is in the model, but not in the weights",
        "  'module.b' is in the weights, but not in the model",
    ]
    del model["n"]
    assert weights.load_matching(model) == (["c"], ["module.b", "module.n"])
    assert np.array_equal(model["a"], Q)
    assert "are tied here" in str(caught(weights.load_matching, {"a": model["a"], "b": model["a"]}))
    assert "read-only" in str(caught(weights.load_matching, {"a": weights["module.a"]}))


def test_the_plan_is_made_once_for_all_versions(name, publisher):
    found, before = np.zeros((16, 6), BF16), plan_load.cache_info().misses
    for scale in (1, 2, 3):
        publisher.publish({"q": Q * scale, "k": K, "v": V, "steps": np.array(7)}, dtype="bfloat16")
        weights = attach(name)
        weights.load_into({"qkv": found}, mapping={"qkv": Concat(*"qkv")}, ignore=["steps"])
        assert np.array_equal(found, np.concatenate([Q * scale, K, V]).astype(BF16))
    assert plan_load.cache_info().misses == before + 1
    assert (weights["q"].dtype, weights["steps"].dtype) == (BF16, "i8")


@pytest.mark.parametrize("share", [0, 0.02, 0.49, 1])
def test_changes_are_exact_and_never_larger_than_the_chunk(share):
    random = np.random.default_rng(2)
    base = random.integers(0, 256, CHUNK_BYTES, "u1")  # as floats, it has NaNs and both zeros
    changed = random.permutation(CHUNK_BYTES // 2)[: int(share * CHUNK_BYTES / 2)]
    new = base.copy()
    new.view("u2")[changed] ^= 0x8000
    encoded = chunks.encode(new, base)
    assert len(encoded.data) == min(4 * changed.size, CHUNK_BYTES)
    assert np.array_equal(chunks.decode(encoded, base), new)


def test_damage_and_a_wrong_base_are_detected():
    base, new = np.zeros(CHUNK_BYTES, "u1"), np.zeros(CHUNK_BYTES, "u1")
    new[5] = 1
    changes, whole = chunks.encode(new, base), chunks.encode(new, None)
    for encoded, given_base in [
        (changes, base + 1),
        (changes, None),
        (changes._replace(data=changes.data[:3]), base),
        (whole._replace(data=base.data), None),
    ]:
        assert isinstance(caught(chunks.decode, encoded, given_base), chunks.ChecksumError)


def test_each_host_is_sent_to_the_last_one_with_the_same_base():
    chains = Chains(4)
    assert chains.join("a", range(2), 1, True) == ["", ""]
    assert chains.join("b", range(1, 3), 1, True) == ["a", ""]
    assert chains.join("late", range(4), 0, False) == ["a", "b", "b", ""]
    assert chains.join("", range(4), 1, True) == ["a", "b", "b", ""]  # it cannot serve
    assert chains.join("b", range(4), 1, True) == ["a", "", "", ""]
