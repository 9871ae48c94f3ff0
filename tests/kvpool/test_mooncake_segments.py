"""What the comparison with Mooncake cannot show: how stores find each other, and failures."""

import secrets
import time

import numpy as np
import pytest

import kvpool
from hixl.base.units import KiB, MiB
from kvpool.mooncake import MooncakeDistributedStore, ReplicateConfig, TransferEngine, backend
from tests.kvpool.conftest import ANY
from tests.support import eventually, reserved_port

VALUE = bytes(range(256)) * 400


@pytest.fixture
def join(request):
    def set_up(master, segment_bytes, **more):
        store = MooncakeDistributedStore()
        request.addfinalizer(store.close)
        config = {"master_server_addr": master, "global_segment_size": segment_bytes, **more}
        assert store.setup(config) == 0
        return store

    return set_up


def test_without_a_master_any_client_may_come_or_die_in_any_order(join, start_process):
    master = secrets.token_hex(8)
    early, first = join(master, 0), start_process()
    assert early.put("a", VALUE) == -200
    first.run(f"""
        from kvpool.mooncake import MooncakeDistributedStore
        (store := MooncakeDistributedStore()).setup("", "", 1 << 20, master_server_addr={master!r})
    """)
    assert early.put("a", VALUE) == 0 and kvpool.connect(master).stats()["num_values"] == 1
    second, third = join(master, MiB), join(master, MiB)
    keys = [f"key {number}" for number in range(29)]  # with "a", they fill all three segments
    assert early.put_batch(keys, [VALUE] * 29) == 0 and third.get_batch(keys) == [VALUE] * 29
    first.kill(), first.wait()
    assert [sum(each.batch_is_exist(keys)) for each in (early, second, join(master, 0))] == [20] * 3
    assert join(master, MiB).put("b", VALUE) == 0 and second.close() == 0
    assert early.get("b") == VALUE and sum(early.batch_is_exist(keys)) == 10


@pytest.mark.slow
def test_segments_join_a_pool_on_the_network_and_come_back_empty(join, monkeypatch):
    monkeypatch.setenv("HIXL_TRANSPORT", "zmq")
    with reserved_port() as port:
        master = f"127.0.0.1:{port.getsockname()[1]}"
        with kvpool.Pool(KiB, listen=master) as pool:
            reader, holder = join(master, 0), join(master, MiB, local_hostname="holder:1")
            assert reader.put("a", VALUE) == 0 and reader.put("b", b"1", ReplicateConfig(2)) == 0
            assert holder.get("a") == VALUE and pool.stats()["num_values"] == 1
            assert reader.get_replica_desc("a")[0].transport_endpoint == "holder:1"
        assert reader.remove("a", force=True) == -900
        with kvpool.Pool(KiB, listen=master):
            eventually(lambda: reader.put("c", VALUE) == 0)
            assert reader.get_batch(["a", "c"]) == [b"", VALUE]


def test_a_pool_on_this_host_takes_the_place_of_its_clients_segments(join):
    with kvpool.Pool(MiB, listen=ANY) as pool:
        store = join(pool.address, 8 * MiB, tenant_id="t")
        assert store.put("a", VALUE) == store.close() == 0
        assert join(pool.address, 0, tenant_id="t").get("a") == VALUE
        assert pool.stats()["tenants"]["t"]["used_bytes"] == len(VALUE)
    assert MooncakeDistributedStore().setup("", master_server_addr="/absent/pool.sock") == -1


def test_a_leased_value_is_removed_without_force(join):
    store = join(secrets.token_hex(8), 4 * len(VALUE))
    assert store.put_batch(["a", "b"], [VALUE] * 2) == 0
    assert store.get("a") == store.get("b") == VALUE
    assert (store.remove("a"), store.remove_all()) == (0, 1)
    assert store.batch_is_exist(["a", "b"]) == [0, 0]


def test_leases_and_soft_pins_end_and_a_hard_pin_does_not(join, monkeypatch):
    store, keys = join(secrets.token_hex(8), 4 * len(VALUE)), ["hard", "soft", "brief", "read"]
    store.put("hard", VALUE, ReplicateConfig(with_hard_pin=True))
    store.put("brief", VALUE, ReplicateConfig(with_soft_pin=True, soft_pin_ttl_ms=1))
    store.put("soft", VALUE, ReplicateConfig(with_soft_pin=True))
    monkeypatch.setattr(backend, "LEASE_S", 0.05)
    assert store.put("read", VALUE) == 0 and store.get("read") == VALUE

    time.sleep(0.1)  # the lease and the brief pin end
    assert store.put_batch(list("vw"), [VALUE] * 2) == 0
    assert store.batch_probe_key(keys) == [1, 1, 0, 0]
    assert store.put_batch(list("xyz"), [VALUE] * 3) == 0  # the soft pin gives way, as the last
    assert store.batch_probe_key(keys[:2]) == [1, 0]
    assert store.upsert("hard", VALUE * 5) == -200 and store.get("hard") == VALUE
    assert store.upsert("hard", b"1", ReplicateConfig(0)) == -600 and store.get("hard") == VALUE


def test_names_may_end_with_a_device():
    ours, peer, mine, theirs = TransferEngine(), TransferEngine(), np.ones(8), np.zeros(8)
    for engine in (ours, peer):
        assert engine.initialize("127.0.0.1:12345:npu_0", "P2PHANDSHAKE", "ascend", "") == 0
    peer.register_memory(theirs.ctypes.data, 64)
    port = peer.get_rpc_port()
    for name in (f"127.0.0.1:{port}:npu_3", f"127.0.0.1:12345:npu_0:{port}"):
        theirs[:] = 0
        assert ours.transfer_sync_write(name, mine.ctypes.data, theirs.ctypes.data, 64) == 0
        assert ours.send_probe(name) == 0 and theirs.all()
    ours.close(), peer.close()


@pytest.mark.slow
def test_the_stand_in_gives_our_classes_unless_mooncake_is_installed(start_process):
    process = start_process()
    process.run("""
        import importlib.util, sys
        from importlib.machinery import PathFinder
        from _hixl_autoload import npu
        npu.install()
        real = PathFinder.find_spec("mooncake")
        assert real is None or importlib.util.find_spec("mooncake").origin == real.origin
        find = PathFinder.find_spec
        PathFinder.find_spec = lambda name, *more: None if name == "mooncake" else find(name, *more)
        from mooncake.engine import TransferEngine
        from mooncake.store import MooncakeDistributedStore, ObjectDataType, ReplicateConfig
    """)
    assert process("TransferEngine is kvpool.mooncake.TransferEngine")
    assert process("MooncakeDistributedStore is kvpool.mooncake.MooncakeDistributedStore")


def test_a_batch_never_evicts_its_own_values(join):
    master, keys = secrets.token_hex(8), [f"key {number}" for number in range(9)]
    store, _ = join(master, 3 * len(VALUE)), join(master, 3 * len(VALUE))
    assert store.put_batch(keys, [VALUE] * 9) == -200
    assert store.batch_probe_key(keys) == [1] * 6 + [0] * 3


def test_a_client_that_came_before_the_master_keeps_no_later_one_from_it(join):
    with reserved_port() as port:
        join(master := f"127.0.0.1:{port.getsockname()[1]}", MiB)
        with kvpool.Pool(MiB, listen=master) as pool:
            assert join(master, 0).put("a", VALUE) == 0 and pool.stats()["num_values"] == 1


def test_a_drain_waits_for_the_leases_of_is_exist(join):
    store = join((pool := kvpool.Pool(MiB)).address, 0)
    assert store.put("a", VALUE) == 0 and store.is_exist("a") == 1
    assert not pool.drain(0.02)
