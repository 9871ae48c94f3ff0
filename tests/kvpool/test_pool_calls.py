"""Leases, pins, non-blocking calls, and batches that are larger than the memory."""

import asyncio
import os
import threading
from contextlib import ExitStack

import numpy as np
import pytest

import hixl
from hixl.base.units import KiB, MiB
from kvpool import Pool, connect, prefix_keys
from kvpool.pool import getting
from kvpool.pool.connection import LocalConnection
from kvpool.pool.disk import Disk
from kvpool.pool.retries import Retries
from kvpool.pool.strided import StridedBlocks
from tests.kvpool.kv import SPEC, dense_kv, load, scattered, store
from tests.kvpool.test_pool import get, put, value
from tests.support import caught, eventually

KEYS = [f"key {number}" for number in range(6)]


def flood(client, count=40):
    for _ in range(count):
        assert put(client, [os.urandom(8).hex()]) == [True]


@pytest.fixture(params=["memory", "disk"])
def small(request, tmp_path):
    """A pool for 10 values. With a disk, its memory holds only 2."""
    disk = {"disk": tmp_path / "d", "disk_bytes": 40 * KiB}
    with Pool(10 * KiB) if request.param == "memory" else Pool(2 * KiB, **disk) as pool:
        yield pool


def test_a_lease_keeps_what_it_found_until_it_is_closed(small):
    client, other = connect(small.address), connect(small.address)
    put(client, KEYS[:4] + KEYS[5:])
    with client.lease(KEYS) as lease:
        put(other, KEYS[:4])
        flood(other)
        assert lease.count == 4 and get(other, KEYS) == [True] * 4 + [False] * 2
        assert other.remove(KEYS[:1]) == [True] and get(other, KEYS[:1]) == [False]
    client.stats()  # the pool has now seen the lease's end
    put(other, [str(number) for number in range(10)])
    assert not any(client.contains(KEYS)) and small.stats()["pinned_bytes"] == 0


@pytest.mark.parametrize("end", ["time", "reference", "client", "process"])
def test_a_lease_ends_with_its_time_or_its_holder(end, start_process):
    with Pool(MiB) as pool:
        put(client := connect(pool.address), KEYS)
        if end == "process":
            holder = start_process()
            holder.run(
                f"lease = (client := kvpool.connect({pool.address!r})).lease({KEYS}, ttl_s=999)"
            )
            leases = []
        else:
            leases = [client.lease(KEYS, ttl_s=0.2 if end == "time" else 999)]
            assert leases[0].count == 6
        assert end == "time" or pool.stats()["pinned_bytes"] == 6000
        ends = {"time": list, "reference": leases.clear, "client": client.close}
        holder.kill() if end == "process" else ends[end]()
        eventually(lambda: pool.stats()["pinned_bytes"] == 0)


def test_pinned_values_outlast_their_client_until_they_are_unpinned_or_removed():
    with Pool(10 * KiB) as pool:
        with connect(pool.address) as first:
            assert put(first, KEYS[:2], pin=True, version=1) == put(first, KEYS[2:4]) == [True] * 2
            assert first.pin(KEYS[1:5]) == [True, True, True, False]
        flood(client := connect(pool.address))
        assert client.lookup(KEYS) == 4 and client.invalidate(1) == 2
        assert client.unpin(KEYS[1:3]) == [False, True] and pool.stats()["pinned_bytes"] == 1000
        assert put(client, list("abcdefghij"), pin=True) == [True] * 9 + [False]
        assert client.contains(KEYS[2:4]) == [False, True] and put(client, ["more"]) == [False]


@pytest.mark.parametrize("count", [16, 700])
def test_a_batch_may_be_larger_than_the_memory_and_keeps_its_beginning(tmp_path, count):
    keys = [f"key {number}" for number in range(count + 5)]
    with Pool(count // 3 * KiB, disk=tmp_path / "d", disk_bytes=count * 4 * KiB) as pool:
        client = connect(pool.address)
        assert put(client, keys) == [True] * count + [False] * 5
        put(client, ["x", "y"])
        assert client.lookup(keys) == count - 2
        assert get(client, keys) == [True] * (count - 2) + [False] * 7
        stats = client.stats()
        assert (stats["hits"], stats["misses"], stats["pinned_bytes"]) == (count - 2, 7, 0)


def test_a_get_from_the_disk_misses_rather_than_waits_while_all_memory_is_pinned(tmp_path):
    with Pool(KiB, disk=tmp_path / "d", disk_bytes=MiB) as pool:
        put(client := connect(pool.address), KEYS)
        assert client.pin(KEYS[2:3]) == [True]
        assert get(client, KEYS) == [False, False, True, False, False, False]


def test_a_prefetch_fills_the_memory_with_the_first_values(tmp_path):
    with Pool(3 * MiB, disk=tmp_path / "d", disk_bytes=8 * MiB) as pool:
        put(client := connect(pool.address), KEYS, MiB)
        assert client.prefetch(["absent", *KEYS[:3]]).wait() == 3 and pool.stats()["hits"] == 0
        assert all(get(client, KEYS[:3], MiB)) and pool.stats()["disk_hits"] == 0
        assert client.prefetch(KEYS).wait() == 3


def test_background_calls_delay_no_other_kind_and_run_in_order(tmp_path, monkeypatch):
    with Pool(MiB, disk=tmp_path / "d", disk_bytes=MiB) as pool:
        put(client := connect(pool.address), ["a"])
        began, release, write = threading.Event(), threading.Event(), Disk.write
        monkeypatch.setattr(Disk, "write", lambda *x: (began.set(), release.wait(60), write(*x))[2])
        first, second, cancelled = (
            client.start_put([key], [value(source)]) for key, source in ("bb", "bx", "cc")
        )
        assert began.wait(20) and cancelled.cancel() and not first.done()
        assert client.start_get(["a"], [out := np.zeros(1000, "u1")]).wait(20) == [True]
        assert np.array_equal(out, value("a")) and client.lookup(["a", "b"]) == 1
        client.close()  # what has been started still ends
        release.set()
        assert not first.cancel() and first.wait() == second.wait() == [True]
        assert isinstance(cancelled.error(), hixl.AbortedError)
        assert get(connect(pool.address), ["b", "c"]) == [True, False]
        assert "closed" in str(caught(client.start_get, ["a"], [out]))
        eventually(lambda: pool.stats()["num_clients"] == 0)


def test_blocks_move_in_the_background_and_errors_come_where_they_belong():
    (cache, blocks), whole, keys = (
        scattered(SPEC, 48),
        dense_kv(SPEC, 48),
        prefix_keys(range(48), SPEC),
    )
    store(cache, blocks, whole)
    other, places = scattered(SPEC, 48, seed=5)

    async def move(client):
        assert await client.start_put_blocks(keys, cache, blocks, version=3) == [True] * 3
        return await client.start_get_blocks(keys, other, places)

    with Pool(MiB) as pool, connect(pool.address) as client:
        assert asyncio.run(move(client)) == 3 and np.array_equal(load(other, places, 48), whole)
        assert "1 keys, but 0" in str(caught(client.start_put, ["a"], []))
        assert "output has 1" in str(caught(client.start_get(keys[:1], [bytearray(1)]).wait))
        assert "up to 3600" in str(caught(client.lease, keys, ttl_s=float("inf")))
        assert "does not listen" in str(caught(put, client, ["a"], replicas=2))
        assert client.lookup(["a"]) == 0 and client.invalidate(3) == 3


def test_a_large_value_among_small_ones_evicts_at_most_three_times_its_size():
    keys = [f"key {number}" for number in range(200)]
    with Pool(200 * KiB, policy="lru") as pool:
        put(client := connect(pool.address), keys)
        get(client, np.random.default_rng(0).permutation(keys).tolist())
        assert put(client, ["large"], 10 * KiB) == [True] and pool.stats()["evictions"] <= 30
        assert sum(get(client, keys)) >= 170 and get(client, ["large"], 10 * KiB) == [True]


def test_a_key_that_is_only_on_the_disk_keeps_its_value_and_can_be_pinned(tmp_path):
    with Pool(KiB, disk=tmp_path / "d", disk_bytes=MiB) as pool:
        put(client := connect(pool.address), KEYS, version=1)
        assert client.put(KEYS, [bytes(1000)] * 6) == get(client, KEYS) == [True] * 6
        assert client.put(KEYS[:1], [bytes(1000)], pin=True) == [True]
        assert pool.stats()["pinned_bytes"] == 1000 and client.invalidate(1) == 6


def test_a_get_from_the_disk_waits_for_memory_that_another_call_holds(tmp_path, monkeypatch):
    with Pool(KiB, disk=tmp_path / "d", disk_bytes=MiB) as pool, ExitStack() as held:
        put(client := connect(pool.address), ["a", "b"])
        held.enter_context(connect(pool.address).borrow(["b"]))
        monkeypatch.setattr(getting, "_WAIT_S", 0)
        assert get(client, ["a"]) == [False] and pool.stats()["misses"] == 1
        monkeypatch.setattr(getting, "_WAIT_S", 60)
        monkeypatch.setattr(Retries, "pause", lambda _: held.close())
        assert get(client, ["a"]) == [True] and pool.stats()["misses"] == 1


def test_a_value_that_a_leased_disk_has_no_room_for_is_written_later(tmp_path):
    options = {"disk": tmp_path / "d", "disk_bytes": 24 * KiB}
    with Pool(MiB, **options) as pool:
        put(client := connect(pool.address), KEYS)
        with client.lease(KEYS):
            assert put(client, ["new"]) == [True]
        assert client.stats()["disk_failures"] == 1
    with Pool(MiB, **options) as pool:
        assert get(connect(pool.address), ["new"]) == [True]


def test_threads_that_reconnect_together_keep_each_others_leases():
    with Pool(MiB) as pool:
        put(client := connect(pool.address), KEYS)
        with client.lease(KEYS):
            first = client._session.connect()
            assert client._session.open() is first  # as for a thread that has found no connection
            assert client.stats()["pinned_bytes"] == 6000


def test_a_block_whose_get_breaks_off_is_not_reported_as_loaded(monkeypatch):
    def read_first_piece(connection, *pieces, read=LocalConnection.read):
        read(connection, *(each[:1] for each in pieces))
        raise hixl.PeerLostError("the pool has died")

    source, target, keys = np.ones((1, 64)), np.zeros((1, 64)), [bytes(16)]
    with Pool(MiB) as pool:
        StridedBlocks([source], 1).save(client := connect(pool.address), keys, [0], "")
        assert StridedBlocks([target], 1).load(client, keys, [0]) == [True] and target.all()
        monkeypatch.setattr(LocalConnection, "read", read_first_piece)
        assert StridedBlocks([target], 1).load(client, keys, [0]) == [False]
