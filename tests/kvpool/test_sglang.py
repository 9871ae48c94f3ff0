"""The SGLang backend. SGLang has no build for CPUs, so this does not run it.

The classes below have the parts of SGLang 1.0.1's storage interface that the backend uses.
"""

import importlib
import random
import sys
from collections import namedtuple
from enum import StrEnum
from types import SimpleNamespace

import numpy as np
import pytest

from hixl.base.units import MiB
from kvpool import Pool
from tests.support import caught

PAGE, NUM_PAGES = 4, 8
KEYS = [f"{number:064x}" for number in range(6)]
INTERFACE = "sglang.srt.mem_cache.hicache_storage"

Policy = StrEnum("PoolHitPolicy", ["ALL_PAGES", "TRAILING_PAGES", "BLOCK_GROUPS"])
Result = namedtuple("Result", "kv_hit_pages extra_pool_hit_pages restorable_prefix_pages")


class Base:
    def register_mem_pool_host(self, mem_pool_host):
        self.mem_pool_host = mem_pool_host

    def register_mem_host_pool_v2(self, host_pool, host_pool_name):
        pass


class HostPool:
    """`kv_buffer` is [key or value, layer, slot, content] in either layout."""

    def __init__(self, seed, layout="layer_first"):
        self.layout, self.dtype, self.page_size = layout, "float32", PAGE
        values = np.random.default_rng(seed).random((2, 3, PAGE * NUM_PAGES, 5), "float32")
        is_by_layer = layout == "layer_first"
        self.kv_buffer = values if is_by_layer else values.swapaxes(1, 2).copy().swapaxes(1, 2)

    def get_page_buffer_meta(self, indices):
        pages = [self.kv_buffer[:, :, first : first + PAGE] for first in indices[::PAGE]]
        if self.layout == "layer_first":
            parts = [part[layer] for page in pages for layer in range(3) for part in page]
        else:
            parts = [part for page in pages for part in page]
        return [each.ctypes.data for each in parts], [each.nbytes for each in parts]


def slots(*pages):
    return np.array([page * PAGE + token for page in pages for token in range(PAGE)], int)


def transfer(name, keys=None, pages=(), policy=Policy.ALL_PAGES):
    return SimpleNamespace(name=name, keys=keys, host_indices=slots(*pages), hit_policy=policy)


@pytest.fixture
def pool():
    with Pool(MiB) as started:
        yield started


@pytest.fixture
def attach(monkeypatch, pool):
    """A function that creates a backend as SGLang does, for a host pool."""
    names = {"HiCacheStorage": Base, "PoolHitPolicy": Policy, "PoolTransferResult": Result}
    monkeypatch.setitem(sys.modules, INTERFACE, SimpleNamespace(**names))
    kind = importlib.import_module("kvpool.sglang").HixlStorage

    def create(host_pool, extra=(), **changes):
        config = {
            **dict.fromkeys(("tp_rank", "pp_rank", "attn_cp_rank", "dcp_rank"), 0),
            **dict.fromkeys(("tp_size", "pp_size", "attn_cp_size", "dcp_size"), 1),
            **dict.fromkeys(
                ("is_rank_replicated", "should_split_heads", "kv_sharded_store"), False
            ),
            "unified_suffixes": None,
            "unified_pool_plans": None,
            "model_name": "m",
            "extra_config": {"interface_v1": 1, "address": pool.address, **dict(extra)},
        }
        storage = kind(SimpleNamespace(**config | changes), {})
        storage.register_mem_pool_host(host_pool)
        return storage

    yield create
    for name in ("kvpool.sglang", "kvpool.sglang.storage"):
        del sys.modules[name]


@pytest.mark.parametrize("layout", ["layer_first", "page_first"])
def test_another_instance_loads_the_saved_pages_into_its_own_slots(attach, layout):
    source, target = HostPool(0, layout), HostPool(1, layout)
    first, second, wanted = attach(source), attach(target), target.kv_buffer.copy()
    wanted[:, :, slots(0, 7, 3)] = source.kv_buffer[:, :, slots(5, 1, 2)]
    assert first.batch_set_v1(KEYS[:3], slots(5, 1, 2)) == [True] * 3
    assert second.batch_exists(KEYS) == 3 and not second.exists(KEYS[3])
    assert second.batch_get_v1(KEYS[:4], slots(0, 7, 3, 4)) == [True, True, True, False]
    assert np.array_equal(target.kv_buffer, wanted)

    assert first.set("flat", np.arange(4)) and second.get("absent", np.zeros(4, int)) is None
    assert second.get("flat", np.zeros(4, int)).tolist() == [0, 1, 2, 3]
    second.clear(), second.close()
    assert first.batch_exists(KEYS) == 0


def test_pages_are_shared_only_where_their_bytes_would_be_equal(attach):
    host = HostPool(0)
    attach(host).batch_set_v1(KEYS[:1], slots(0))
    others = [
        *(attach(host, **{name: 2}) for name in ("tp_size", "pp_size", "attn_cp_size", "dcp_size")),
        *(attach(host, **{name: 1}) for name in ("tp_rank", "pp_rank", "attn_cp_rank", "dcp_rank")),
        *(attach(host, {name: "other"}) for name in ("tenant", "weight_version")),
        *(attach(host, model_name="n"), attach(HostPool(0, "page_first"))),
    ]
    assert attach(host).exists(KEYS[0]) and not any(each.exists(KEYS[0]) for each in others)
    attach(host, is_rank_replicated=True).batch_set_v1(KEYS[:1], slots(0))
    assert attach(host, is_rank_replicated=True, tp_rank=3, tp_size=4).exists(KEYS[0])


def test_a_hybrid_models_prefix_needs_all_its_pools(attach):
    rng, hosts = random.Random(0), {name: HostPool(0) for name in ("kv", "indexer", "swa")}
    storage = attach(hosts["kv"])
    for name, host in hosts.items():
        storage.register_mem_host_pool_v2(host, name)
    asked = [transfer("indexer"), transfer("swa", KEYS[-2:], policy=Policy.TRAILING_PAGES)]
    for _ in range(40):
        storage.clear()
        saved = {name: [at for at in range(6) if rng.random() < 0.85] for name in hosts}
        transfers = [transfer(name, [KEYS[at] for at in it], it) for name, it in saved.items()]
        assert all(map(all, storage.batch_set_v2(transfers).values()))
        usable = [
            end
            for end in range(1, 7)
            if set(range(end)) <= set(saved["kv"]) & set(saved["indexer"])
            and set(range(max(0, end - 2), end)) <= set(saved["swa"])
        ]
        result = storage.batch_exists_v2(KEYS, asked)
        assert (result.kv_hit_pages, result.restorable_prefix_pages) == (max([0, *usable]), usable)

    window, page = hosts["swa"].kv_buffer, saved["swa"][0]
    assert storage.batch_get_v2([transfer("swa", [KEYS[page]], [7])]) == {"swa": [True]}
    assert np.array_equal(window[:, :, slots(7)], window[:, :, slots(page)])


@pytest.mark.slow
def test_a_stopped_pool_costs_one_timeout_and_no_exception(attach, start_process, caplog):
    server = start_process()
    address = server("(pool := kvpool.Pool(1 << 20)).address")
    storage = attach(HostPool(0), {"address": address, "timeout_s": 3})
    server.pause()
    assert storage.batch_exists(KEYS) == 0 and storage.batch_set_v1(KEYS[:1], slots(0)) == [False]
    assert caplog.text.count("did not reply") == 1
    assert "interface_v1" in str(caught(attach, HostPool(0), {"interface_v1": 0}))
    assert "split heads" in str(caught(attach, HostPool(0), should_split_heads=True))
