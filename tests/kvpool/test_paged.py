from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hixl
import kvpool
from kvpool import CacheSpec, PagedCache
from tests.kvpool.kv import SPEC, dense_kv, load, num_written, scattered, share, store
from tests.support import caught

layouts = st.fixed_dictionaries(
    {
        "block_size": st.sampled_from([1, 3, 4, 16]),
        "axes": st.permutations("LKBTH").map(lambda axes: "".join(axes) + "D"),
        "tp_size": st.sampled_from([1, 2, 4, 8]),
    }
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(layouts, layouts, st.integers(1, 40), st.integers(0, 7))
def test_any_layout_can_be_filled_from_any_other(source, target, num_tokens, rank):
    whole, spec = (
        dense_kv(SPEC, num_tokens),
        replace(SPEC, **target, tp_rank=rank % target["tp_size"]),
    )
    cache, blocks = scattered(spec, num_tokens)
    for source_rank in range(source["tp_size"]):
        other, its_blocks = scattered(replace(SPEC, **source, tp_rank=source_rank), num_tokens, 1)
        store(other, its_blocks, whole)
        if set(other.spec.heads) & set(spec.heads):
            cache.copy_from(other, its_blocks, blocks, num_tokens)
        else:
            assert "share no head" in str(caught(cache.copy_from, other, its_blocks, blocks, 1))
    assert np.array_equal(load(cache, blocks, num_tokens), share(spec, whole))
    assert num_written(cache) == share(spec, whole).size


@pytest.mark.parametrize("axes", [kvpool.TOKEN_MAJOR, kvpool.HEAD_MAJOR, kvpool.MLA])
def test_write_and_read_agree_with_a_loop(axes):
    spec = replace(SPEC, axes=axes, num_heads=1 if axes == kvpool.MLA else 4, dtype="bfloat16")
    (cache, blocks), whole = scattered(spec, 40), dense_kv(spec, 40)
    for layer in range(spec.num_layers):
        for part in (slice(0, 5), slice(5, 39), slice(39, 40)):
            cache.write(layer, blocks, part.start, *whole[layer, :, part])
        assert np.array_equal(cache.read(layer, blocks, 33), whole[layer, :, :33])
    assert np.array_equal(load(cache, blocks, 40), whole)


def test_a_callers_tensors_are_used_in_place_however_they_are_split():
    import torch

    spec = replace(SPEC, dtype=torch.bfloat16, block_size=4)
    whole = dense_kv(spec, 8)
    source, blocks = scattered(spec, 8)
    store(source, blocks, whole)

    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    packed = [zeros(5, 4, 4, 16) for _ in range(3)]  # keys and values side by side in the last axis
    pairs = [(zeros(5, 4, 4, 8), zeros(5, 4, 4, 8)) for _ in range(3)]
    padded = zeros(3, 2, 5, 4, 4, 11)
    cases = [
        ("LBHTKD", [layer.view(5, 4, 4, 2, 8) for layer in packed], lambda: packed[2][3, 1, 2, 8:]),
        ("LKBTHD", pairs, lambda: pairs[2][1][3, 2, 1]),
        ("LKBTHD", padded[..., :8], lambda: padded[2, 1, 3, 2, 1, :8]),
    ]
    for axes, tensors, row in cases:
        cache = PagedCache.adopt(replace(spec, axes=axes), tensors)
        cache.copy_from(source, blocks, [1, 3])
        assert np.array_equal(load(cache, [1, 3], 8), whole) and cache.num_blocks == 5
        assert row().tolist() == whole[2, 1, 6, 1].tolist()
    assert not padded[..., 8:].any()


def test_blocks_are_counted_and_a_bad_call_changes_nothing():
    cache = PagedCache(SPEC, 4)
    blocks = cache.allocate(3)
    cache.retain(blocks[:1])
    error = caught(cache.allocate, 2)
    assert isinstance(error, kvpool.OutOfBlocksError) and "1 of 4 are free" in str(error)
    for bad in ([*blocks, 3], [*blocks, 4], [1, 1], [-1], [0.5]):
        assert isinstance(caught(cache.release, bad), hixl.UsageError)
    cache.release(blocks)
    assert (cache.num_free, cache.references(0)) == (3, 1)
    assert "not allocated" in str(caught(cache.retain, blocks))


def test_blocks_are_copied_and_swapped_out_and_back():
    (cache, blocks), whole = scattered(SPEC, 32), dense_kv(SPEC, 32)
    store(cache, blocks, whole)
    cache.copy_from(cache, blocks, copies := cache.allocate(2))
    assert "both a source and a target" in str(caught(cache.copy_from, cache, blocks, blocks[::-1]))
    assert "a target twice" in str(caught(cache.copy_from, cache, blocks, [copies[0]] * 2))
    host = PagedCache.adopt(replace(SPEC, block_size=8), np.zeros((3, 2, 5, 8, 4, 8), "float32"))
    away = cache.swap_to(host, copies)
    assert (cache.num_free, host.num_free) == (3, 1)
    assert isinstance(caught(cache.swap_to, host, blocks), kvpool.OutOfBlocksError)
    assert np.array_equal(load(cache, host.swap_to(cache, away), 32), whole) and host.num_free == 5


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: CacheSpec(0, 1, 1), "num_layers"),
        (lambda: CacheSpec(1, 6, 1, tp_size=4), "cannot share 6 heads"),
        (lambda: CacheSpec(1, 2, 1, tp_rank=1), "tp_rank"),
        (lambda: CacheSpec(1, 2, 1, axes=kvpool.MLA), "axes"),
        (lambda: CacheSpec(1, 2, 1, axes="LKBTDH"), "D last"),
        (
            lambda: PagedCache.adopt(SPEC, np.zeros((3, 2, 5, 16, 4, 8))),
            r"float32\[3, 2, 5, 16, 4, 8\], not float64",
        ),
        (lambda: PagedCache.adopt(SPEC, [np.zeros(1)] * 2), "list of 2"),
        (lambda: PagedCache.adopt(SPEC, np.zeros((3, 2, 5, 16, 4, 16), "f4")[..., ::2]), "dense"),
        (
            lambda: PagedCache.adopt(SPEC, [np.zeros((2, n, 16, 4, 8), "f4") for n in (2, 2, 3)]),
            "differ",
        ),
        (lambda: PagedCache(SPEC, 2).read(0, [0], 17), "do not lie in 1 blocks"),
        (lambda: PagedCache(SPEC, 2).write(0, [0], 0, np.zeros((1, 4, 8))), "takes 2 of"),
    ],
)
def test_invalid_specs_tensors_and_calls_are_refused(make, cause):
    with pytest.raises(hixl.UsageError, match=cause):
        make()
