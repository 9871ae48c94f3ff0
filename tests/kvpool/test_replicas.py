"""Where replicas go, and how they follow a pin, a slow pool and a lost one."""

import threading
from contextlib import ExitStack

import pytest

from hixl.base.units import KiB, MiB
from kvpool import Pool, connect
from kvpool.pool import directory, federation, repair, replication
from kvpool.pool.disk import Disk
from tests.kvpool.conftest import ANY
from tests.kvpool.test_pool import get, put
from tests.support import eventually

KEYS = [f"key {number}" for number in range(200)]


@pytest.fixture
def start(monkeypatch):
    """A function that starts a pool. The first one has the directory."""
    monkeypatch.setenv("HIXL_TRANSPORT", "zmq")
    monkeypatch.setattr(repair, "PERIOD_S", 0.05)
    monkeypatch.setattr(federation, "_BACKOFF_S", 0.5)
    addresses = []
    with ExitStack() as stack:

        def start(capacity_bytes=MiB, listen=ANY, **options):
            where = addresses[0] if addresses else None
            pool = Pool(capacity_bytes, listen=listen, directory=where, **options)
            addresses.append(stack.enter_context(pool).network_address)
            eventually(lambda: put(connect(pool.address), [pool.address], 0) == [True])
            return pool

        yield start


def used(pool):
    """How many of the test's values it has, and how many of those are pinned."""
    return pool.stats()["used_bytes"] // KiB, pool.stats()["pinned_bytes"] // 1000


def test_a_replica_may_exceed_its_pools_memory_and_follows_an_unpin(start, tmp_path):
    first, second = start(), start(64 * KiB, disk=tmp_path / "d", disk_bytes=MiB)
    client = connect(first.address)
    assert all(put(client, KEYS, replicas=2))
    assert second.stats()["disk_values"] == 201
    assert put(client, KEYS[:1], replicas=2, pin=True) == [True]
    eventually(lambda: used(second)[1] == 1)
    assert client.unpin(KEYS[:1]) == [True] and used(second)[1] == 0


def test_only_on_loopback_may_two_replicas_share_a_host():
    assert replication._are_separate("10.0.0.1:1", "10.0.0.2:1")
    assert not replication._are_separate("10.0.0.1:1", "10.0.0.1:2")
    assert replication._are_separate("[::1]:1", "[::1]:2")


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [2, 3])
def test_lost_replicas_are_made_again_with_their_pins(start, monkeypatch, replicas):
    monkeypatch.setattr(repair, "LOST_AFTER_S", 1)
    first = start(64)  # too small for a copy
    pools = [start() for _ in range(replicas)]
    client = connect(pools[0].address)
    assert all(put(client, KEYS[:150], replicas=replicas))
    assert all(put(client, KEYS[150:], replicas=replicas, pin=True))
    for _ in range(replicas):  # until no pool is left that the put has reached
        pools.pop(0).close()
        pools.append(start())
        eventually(lambda: used(pools[-1]) == (200, 50))
    for pool in pools[:-1]:
        pool.close()
    assert all(get(connect(pools[-1].address), KEYS)) and used(first) == (0, 0)


@pytest.mark.slow
def test_a_pool_that_restarts_empty_gets_its_replicas_back_but_no_removed_value(start):
    first, second = start(), start()
    client = connect(first.address)
    assert all(put(client, KEYS, replicas=2))
    second.close(), client.remove(KEYS[:10])
    second = start(listen=second.network_address)
    eventually(lambda: used(second) == (190, 0))


@pytest.mark.slow
def test_a_slow_disk_of_another_pool_delays_only_the_get_that_needs_it(
    start, tmp_path, monkeypatch
):
    first, second = start(KiB, disk=tmp_path / "d", disk_bytes=MiB), start()
    put(connect(first.address), ["far"]), put(connect(first.address), ["evicts it"])
    put(client := connect(second.address), ["own"])
    is_read, read = threading.Event(), Disk.read
    monkeypatch.setattr(Disk, "read", lambda *arguments: is_read.wait(60) and read(*arguments))
    slow = client.start_get(["far"], [bytearray(1000)])
    threading.Event().wait(max(directory.LEASE_S, federation.TIMEOUT_S) + 0.5)
    eventually(lambda: get(client, ["own"]) == put(client, ["new"]) == [True])
    is_read.set()
    assert slow.wait() == [True]
