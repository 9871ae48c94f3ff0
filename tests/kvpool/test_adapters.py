"""Mooncake's classes, against Mooncake; and the part of the vLLM connector that needs no vLLM."""

import json
import os
import secrets
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

import hixl
import kvpool
from kvpool.mooncake import MooncakeDistributedStore, ReplicateConfig, TransferEngine
from kvpool.pool.strided import StridedBlocks
from tests.support import isolated, needs


def test_the_same_calls_give_what_mooncake_gives():
    def calls(library):
        program = Path(__file__).with_name("mooncake_calls.py")
        done = subprocess.run([*isolated(), sys.executable, "-P", program, library], **options)
        assert done.returncode == 0, done.stderr[-3000:]
        return [json.loads(line[1:]) for line in done.stdout.splitlines() if line.startswith("= ")]

    options = {"capture_output": True, "text": True, "timeout": 150}
    loads = subprocess.run([sys.executable, "-c", "import mooncake.engine"], **options)
    needs(loads.returncode == 0, f"Mooncake does not load; it needs libibverbs1: {loads.stderr}")
    ours = calls("hixl")
    assert ours == calls("mooncake") and ours[-1] == ["close", 0, 0]


@pytest.mark.parametrize("transport", ["auto", "zmq"])
def test_an_engine_follows_what_its_peer_registers(monkeypatch, transport):
    monkeypatch.setenv("HIXL_TRANSPORT", transport)
    ours, peer = TransferEngine(), TransferEngine()
    assert [
        each.initialize("127.0.0.1:1", "P2PHANDSHAKE", "rdma", "") for each in (ours, peer)
    ] == [0, 0]
    mine, theirs, name = np.ones(64, "u1"), np.zeros(64, "u1"), f"127.0.0.1:{peer.get_rpc_port()}"

    def write(nbytes):
        return ours.transfer_sync_write(name, mine.ctypes.data, theirs.ctypes.data, nbytes)

    for size in (16, 16, 64):
        assert write(8) < 0 and not theirs.any()
        assert peer.register_memory(theirs.ctypes.data, size) == 0
        assert write(size + 1) < 0 and write(size) == 0 and theirs.sum() == size
        assert peer.unregister_memory(theirs.ctypes.data) == 0
        theirs[:] = 0
    for _ in range(2):
        assert peer.register_memory(theirs.ctypes.data, 64) == 0
        batch = ours.batch_transfer_async_write(
            name, [mine.ctypes.data], [theirs.ctypes.data], [64]
        )
        assert (
            ours.get_batch_transfer_status([batch])
            == 0
            == peer.unregister_memory(theirs.ctypes.data)
        )
    peer.close()
    assert write(8) < 0
    ours.close()


def test_tenants_have_separate_keys_and_a_store_outlasts_its_first_segment():
    master, stores = secrets.token_hex(8), [MooncakeDistributedStore() for _ in range(3)]
    assert stores[0].setup_dummy(0, 0, master) < 0 and stores[0].batch_is_exist(["a"])[0] < 0
    for store, tenant in zip(stores, "xxy", strict=True):
        config = {"global_segment_size": "1MB", "master_server_addr": master, "tenant_id": tenant}
        assert store.setup(config) == 0
    in_first = ReplicateConfig()
    in_first.preferred_segment = stores[0].get_hostname()
    assert stores[0].put("a", b"1", in_first) == 0
    assert [each.get("a") for each in stores] == [b"1", b"1", b""]
    assert stores[1].put("large", bytes(2 << 20)) == -200
    stores[0].close()
    assert stores[1].is_exist("a") == 0 == stores[1].put("a", b"2") and stores[1].get("a") == b"2"
    assert [each.close() for each in stores] == [0, 0, 0]


def test_a_store_that_is_set_up_twice_still_closes_its_pool():
    store, master = MooncakeDistributedStore(), secrets.token_hex(8)
    config = {"global_segment_size": "1MB", "master_server_addr": master}
    assert store.setup(config) == store.setup(config) == store.close() == 0
    with pytest.raises(hixl.PeerLostError):
        kvpool.connect(master)


def layers_in(order, seed):
    """Three layers of [block, head, token, content], as views of one array with axes in `order`."""
    shape = dict(zip("LBHNC", (3, 6, 2, 4, 5), strict=True))
    whole = np.random.default_rng(seed).random([shape[axis] for axis in order], "float32")
    return list(whole.transpose([order.index(axis) for axis in "LBHNC"]))


def test_blocks_load_only_into_a_cache_with_the_same_layout():
    orders = ["".join(each) + "C" for each in permutations("LBHN")]
    with kvpool.Pool(1 << 20) as pool, kvpool.connect(pool.address) as client:
        for order in orders:
            source, target, keys = (
                layers_in(order, 0),
                layers_in(order, 1),
                [os.urandom(16) for _ in range(3)],
            )
            wanted = np.array(target)
            wanted[:, [0, 5]] = np.array(source)[:, [4, 1]]
            StridedBlocks(source, 6).save(client, keys[:2], [4, 1], "")
            assert StridedBlocks(target, 6).load(client, keys, [0, 5, 2]) == [True, True, False]
            assert np.array_equal(target, wanted) and client.contains(keys) == [True, True, False]
            other = order.translate(str.maketrans("HN", "NH"))
            assert StridedBlocks(layers_in(other, 1), 6).load(client, keys[:1], [0]) == [False]
