"""Clients on hosts with no pool, and what pools do for each other: leases and replicas."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hixl
from hixl.base.units import KiB, MiB
from kvpool import Pool, Tenant, connect, prefix_keys
from kvpool.pool.directory import LEASE_S
from tests.kvpool.conftest import ANY
from tests.kvpool.kv import SPEC, dense_kv, load, scattered, store
from tests.kvpool.test_pool import get, put, value
from tests.kvpool.test_pool_calls import KEYS, flood
from tests.support import HOST_IPS, caught, eventually


@pytest.fixture(autouse=True)
def sockets_only(monkeypatch):
    monkeypatch.setenv("HIXL_TRANSPORT", "zmq")


@pytest.mark.parametrize("tenant", ["", "private"])
def test_a_client_on_the_network_can_do_what_a_local_one_can(tmp_path, tenant):
    options = {"disk": tmp_path / "d", "disk_bytes": 8 * MiB, "tenants": {"private": Tenant()}}
    with Pool(2 * MiB, listen=ANY, **options) as pool:
        far, near = (connect(at, tenant=tenant) for at in (pool.network_address, pool.address))
        assert all(put(far, KEYS, 700_001)) and all(get(near, KEYS, 700_001))
        assert near.put(["empty", "pieces"], [b"", [b"ab", b"", b"c"]]) == [True] * 2
        assert get(far, [*KEYS, "absent"], 700_001) == [True] * 6 + [False]
        with far.borrow(["empty", "pieces", "absent"]) as (empty, pieces, absent):
            assert (bytes(empty), bytes(pieces), absent) == (b"", b"abc", None)

        (cache, blocks), keys = scattered(SPEC, 48), prefix_keys(range(48), SPEC)
        store(cache, blocks, whole := dense_kv(SPEC, 48))
        other, places = scattered(SPEC, 48, seed=5)
        assert all(far.start_put_blocks(keys, cache, blocks).wait())
        assert far.lease(keys).count == far.get_blocks(keys, other, places) == 3
        assert np.array_equal(load(other, places, 48), whole)
        far.close()
        eventually(lambda: (pool.stats()["num_clients"], pool.stats()["pinned_bytes"]) == (1, 0))


def test_a_client_that_the_pool_has_dropped_can_neither_read_nor_write_reused_memory():
    with Pool(KiB, listen=ANY) as pool:
        far, near = connect(pool.network_address), connect(pool.address)
        for kind, call in (("write", put), ("read", get)):
            put(near, ["old"])
            connection = far._session.connect()

            def drop_and_move(*pieces, move=getattr(connection, kind)):  # noqa: B008
                (dropped,) = (it for it, x in pool._parts[1]._callers.items() if x.region)
                dropped.close()
                assert put(near, ["new"], wait_s=20) == [True]
                move(*pieces)

            setattr(connection, kind, drop_and_move)
            assert call(far, ["late" if kind == "write" else "old"]) == [False]
            assert get(far, ["new"]) == [True]  # on a new connection


@pytest.mark.slow
def test_a_client_on_the_network_outlasts_a_stop_and_a_restart_of_its_pool(start_process):
    server = start_process()
    address = server(f"(pool := kvpool.Pool(1 << 20, listen={ANY!r})).network_address")
    client = connect(address, timeout_s=3)
    put(client, ["a"])
    server.pause()
    assert isinstance(caught(get, client, ["a"]), hixl.WaitTimeoutError)
    server.resume()
    eventually(lambda: get(client, ["a"]) == [True])
    server.kill(), server.wait()
    assert get(client, ["a"]) == put(client, ["a"]) == [False]
    assert "nothing listens" in str(caught(connect, address))
    with Pool(MiB, listen=address):
        assert put(client, ["a"]) == get(client, ["a"]) == [True]


@pytest.mark.slow
def test_a_host_with_no_pool_needs_the_secret(hosts, start_process):
    address, server = f"{HOST_IPS[0]}:7000", start_process(*hosts[0])
    server.run(f"pool = kvpool.Pool(8 << 20, listen={address!r})")
    source = "from tests.kvpool.test_pool import get, put"
    (client := start_process(*hosts[1])).run(f"{source}; client = kvpool.connect({address!r})")
    assert client("put(client, ['a'], 1 << 20) + get(client, ['a'], 1 << 20)") == [True] * 2
    outsider = start_process(*hosts[1], HIXL_SECRET="not the secret of this user")
    assert outsider(f"kvpool.connect({address!r})") == "UsageError"
    assert "secret" in outsider("str(last_error)")


def test_a_put_is_found_elsewhere_at_once_and_a_lease_holds_there(directory):
    options = {"listen": ANY, "directory": directory.where, "tenants": {"t": Tenant()}}
    with Pool(40 * KiB, **options) as first, Pool(8 * KiB, **options) as second:
        there, here = (connect(each.address, tenant="t") for each in (first, second))
        eventually(lambda: put(there, ["ready"]) == [True] and here.lookup(["ready"]))
        for number in range(30):
            assert put(there, [str(number)]) == [True] and here.lookup([str(number)]) == 1
        put(there, KEYS)
        with here.lease(KEYS) as lease:
            flood(there)
            assert lease.count == 6 and all(get(here, KEYS))  # more than `here` holds at once
        eventually(lambda: first.stats()["pinned_bytes"] == 0)
        assert second.stats()["remote_hits"] == 6 and second.stats()["lookup_remote_hits"] >= 36


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_with_two_replicas_a_killed_pool_loses_no_acknowledged_value(start_process, victim):
    """The first pool has the directory too."""
    servers, clients, where = [start_process() for _ in range(3)], [], None
    for server in servers:
        options = {"listen": ANY, "directory": where, "replicas": 2}
        name, address = server(
            f"(p := kvpool.Pool(8 << 20, **{options})).address, p.network_address"
        )
        clients.append(connect(name))
        where = where or address
    time.sleep(LEASE_S / 2 * (victim == 0))  # until each pool has seen the others' addresses
    threading.Timer(0.3, os.kill, [servers[victim].pid, signal.SIGKILL]).start()
    acknowledged = []
    while servers[victim].poll() is None or len(acknowledged) < 9:
        for client in clients:
            if put(client, [key := f"key {len(acknowledged)} {id(client)}"]) == [True]:
                acknowledged.append(key)
    for client in clients[:victim] + clients[victim + 1 :]:
        eventually(lambda: all(get(client, acknowledged)))  # noqa: B023


def test_a_put_is_not_acknowledged_without_its_replicas_and_a_drain_hands_over_pins():
    with Pool(MiB, listen=ANY) as first:
        client = connect(first.address)
        assert put(client, ["alone"], replicas=2) == [False]
        with Pool(MiB, listen=ANY, directory=first.network_address) as second:
            other = connect(second.address)
            assert put(other, ["a"], replicas=2, pin=True) == [True]
            assert put(other, ["b"], replicas=3) == [False]
            put(other, ["pinned"], pin=True), put(other, ["plain"])
            with ThreadPoolExecutor() as threads, client.lease(["plain"]) as lease:
                draining = threads.submit(second.drain)
                eventually(lambda: other.lookup(["plain"]) == 0)
                assert (lease.count, client.lease(["plain"]).count) == (
                    1,
                    0,
                ) and not draining.done()
            assert draining.result() and first.stats()["pinned_bytes"] == 2000
        with client.borrow(["a", "pinned", "plain"]) as (a, pinned, plain):
            assert np.array_equal([a, pinned], [value("a"), value("pinned")]) and plain is None
