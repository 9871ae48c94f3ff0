"""Tenants, socket paths and other users."""

import os
import random
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

import hixl
from hixl import rpc
from hixl.base.units import KiB, MiB
from kvpool import Pool, Tenant, connect
from kvpool.keys import as_keys
from kvpool.mooncake import MooncakeDistributedStore, ReplicateConfig
from kvpool.pool import messages
from kvpool.pool.session import tenant_keys
from tests.kvpool.test_pool import get, put, value
from tests.support import caught, needs

PAGE = 4 * KiB


@pytest.fixture
def folder():
    """Unlike `tmp_path`, it is short enough for a socket, and other users can enter it."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


def names(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


def flood(client, count=200):
    for key in names("flood", count):
        assert put(client, [key], PAGE) == [True]


@pytest.mark.parametrize("tenants", [None, {"a": Tenant()}], ids=["shared", "private"])
def test_tenants_have_separate_keys_and_versions_also_after_a_restart(tmp_path, tenants):
    options = {"disk": tmp_path / "d", "disk_bytes": MiB, "tenants": tenants}
    keys = [bytes(15) + bytes([last]) for last in range(2)]
    with Pool(MiB, **options) as pool:
        clients = [connect(pool.address, tenant=name) for name in ("", "a", "b")]
        for number, client in enumerate(clients):
            assert client.lookup(keys) == 0
            assert (
                client.put(keys, [bytes([number, 0]), bytes([number, 1])], version=1) == [True] * 2
            )
    with Pool(MiB, address=pool.address, **options):
        for number, client in enumerate(clients):
            assert client.get(keys, out := [bytearray(2), bytearray(2)]) == [True] * 2
            assert out == [bytes([number, 0]), bytes([number, 1])]
            assert client.remove(keys[:1]) == [True] and client.invalidate(1) == 1


def test_without_settings_a_busy_tenant_takes_no_more_than_its_equal_part():
    with Pool(40 * PAGE) as pool:
        quiet, busy = (connect(pool.address, tenant=name) for name in ("quiet", "busy"))
        put(quiet, names("k", 30), PAGE)
        flood(busy)
        assert quiet.lookup(names("k", 30)) == 20
        assert pool.stats()["tenants"]["quiet"]["evictions"] == 10


def test_quotas_and_shares_hold_in_memory_and_on_disk(tmp_path):
    tenants = {"safe": Tenant(share_bytes=30 * PAGE), "small": Tenant(quota_bytes=4 * PAGE)}
    options = {"disk": tmp_path / "d", "disk_bytes": 80 * PAGE, "tenants": tenants}
    with Pool(40 * PAGE, **options) as pool:  # with its checksum, a file takes two pages
        safe, small, other = (connect(pool.address, tenant=x) for x in ("safe", "small", ""))

        def used(tenant):
            its = pool.stats()["tenants"][tenant]
            return its["used_bytes"] // PAGE, its["disk_used_bytes"] // (2 * PAGE)

        flood(small, 10), flood(other, 50)
        assert (used("small"), used("")) == ((4, 4), (36, 36))  # an unused share is lent
        assert "cannot fit a quota of 16384" in str(caught(put, small, ["big"], 5 * PAGE))
        assert all(put(safe, names("k", 30), PAGE))
        flood(other, 50), flood(small, 10)
        assert used("safe") == (30, 30) and all(get(safe, names("k", 30), PAGE))
    with Pool(40 * PAGE, address=pool.address, **options) as pool:
        flood(other, 80)
        assert all(get(safe, names("k", 30), PAGE))


def test_pins_leave_room_for_the_shares_of_others():
    with Pool(10 * PAGE, tenants={"safe": Tenant(share_bytes=6 * PAGE)}) as pool:
        other, safe = connect(pool.address), connect(pool.address, tenant="safe")
        assert put(other, names("k", 10), PAGE, pin=True) == [True] * 4 + [False] * 6
        assert all(put(safe, names("k", 6), PAGE, pin=True))


def test_a_private_tenant_maps_no_byte_of_another_and_all_together_fit_the_capacity(folder):
    tenants = {name: Tenant(address=str(folder / name)) for name in "ab"}
    with Pool(64 * PAGE, tenants=tenants) as pool:
        clients = {1: connect(pool.address), 2: connect(str(folder / "a"))}
        clients[3], rng = connect(str(folder / "b")), random.Random(0)
        for number in range(300):
            mark, nbytes = rng.choice(list(clients)), rng.randrange(6 * PAGE)
            assert clients[mark].put([str(number)], [bytes([mark]) * nbytes]) == [True]
            assert clients[mark].get([str(number)], [out := bytearray(nbytes)]) == [True]
            assert out == bytes([mark]) * nbytes
        segments = [pool._parts[0].memory.segment(name) for name in ("", "a", "b")]
        assert sum(os.fstat(each.fd).st_blocks * 512 for each in segments) <= 64 * PAGE
        for mark, client in clients.items():
            assert set(client._session.connect()._readable.tolist()) == {0, mark}


def test_a_tenants_own_address_gives_nothing_of_other_tenants(folder):
    address = str(folder / "a.sock")
    with Pool(MiB, tenants={"a": Tenant(address=address), "b": Tenant()}) as pool:
        put(connect(pool.address), ["k"]), put(connect(pool.address, tenant="b"), ["k"])
        put(connect(pool.address, tenant="a"), ["mine"])
        own = connect(address)
        assert own.tenant == "a" and get(own, ["mine", "k"]) == [True, False]
        assert "only for tenant 'a'" in str(caught(connect, address, tenant="b"))
        assert list(own.stats()["tenants"]) == ["a"] and own.stats()["put_bytes"] == 1000

        raw = rpc.BlockingConnection(address, "the pool", 10)  # it skips what a client does
        keys = [*pool._parts[0].keys(), *tenant_keys("b", as_keys(["k"]))]
        assert not any(raw.call(messages.Contains(b"".join(keys)), 10))
        entries = pool._parts[0].store.index.entries
        versions = {entry.version for entry in entries.get_each(entries)}
        assert not any(raw.call(messages.Invalidate(each), 10) for each in versions)


def test_a_socket_path_is_taken_over_only_from_a_dead_pool(folder, start_process):
    address, server = str(folder / "pool.sock"), start_process()
    server.run(f"pool = kvpool.Pool(1 << 20, address={address!r})")
    server("os.fork() or os._exit(len(os.read(0, 1)))")  # its child must not keep the lock
    client = connect(address)
    assert "already running" in str(caught(Pool, MiB, address=address))
    assert put(client, ["a"]) == [True]
    server.kill(), server.wait()
    with Pool(MiB, address=address):
        assert get(client, ["a"]) == [False] and put(client, ["a"]) == [True]
    assert not os.path.exists(address)


def test_clients_in_other_namespaces_and_of_allowed_users_share_the_memory(folder, start_process):
    needs(os.geteuid() == 0 and shutil.which("unshare"), "becoming another user needs root")
    container = ["unshare", "--net", "--pid", "--ipc", "--mount", "--kill-child"]
    needs(subprocess.run([*container, "true"]).returncode == 0, "this needs namespaces")
    main, own = str(folder / "pool.sock"), str(folder / "a.sock")
    tenants = {"a": Tenant(address=own, users=["4002"])}
    with Pool(MiB, address=main, users=[4001], tenants=tenants):
        put(connect(main), ["k"]), put(connect(own), ["k"], 7)
        other = start_process(*container)
        other.run("""
            def borrow(user, address):
                os.seteuid(0), os.seteuid(user)
                with kvpool.connect(address).borrow(["k"]) as (view,):
                    return view.tobytes(), view.flags.owndata
        """)
        assert other(f"borrow(4001, {main!r})") == (value("k").tobytes(), False)
        assert other(f"borrow(4002, {own!r})") == (value("k", 7).tobytes(), False)
        for user, address in ((4002, main), (4001, own), (4003, main)):
            assert other(f"borrow({user}, {address!r})") == "PeerLostError"
        assert "does not admit this user" in other("str(last_error)")


def test_bad_settings_are_refused_and_leave_files_alone(folder):
    (folder / "notes").write_text("x")
    cases = [
        ("not a socket", {"address": str(folder / "notes")}),
        ("No such file", {"address": str(folder / "absent/pool.sock")}),
        ("path of up to 107", {"address": "/" + "x" * 107}),
        ("only to a path", {"users": [4001]}),
        ("not known", {"address": str(folder / "s"), "users": ["no such user"]}),
        ("must be a list", {"users": "root"}),
        ("add up to 2 MiB", {"tenants": {name: Tenant(share_bytes=MiB) for name in "ab"}}),
        ("at least its share", {"tenants": {"a": Tenant(quota_bytes=1, share_bytes=2)}}),
        ("number of bytes", {"tenants": {"a": Tenant(share_bytes="1G")}}),
        ("address of its own", {"tenants": {"a": Tenant(users=[4001])}}),
        ("printable", {"tenants": {"a\n": Tenant()}}),
        ("kvpool.Tenant", {"tenants": {"a": 5}}),
        ("must also listen", {"replicas": 2}),
        ("from 1 to 16", {"replicas": 0}),
        ("needs the events", {"events_replay": 0}),
    ]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for cause, options in [*cases, ("in use", {"events": taken.getsockname()[1]})]:
            with pytest.raises(hixl.UsageError, match=cause):
                Pool(MiB, **options)
    assert (folder / "notes").read_text() == "x"


def test_a_value_with_no_possible_place_evicts_nothing():
    tenants = {name: Tenant(share_bytes=20 * PAGE) for name in "ab"}
    with Pool(40 * PAGE, tenants=tenants) as pool:
        a, b = (connect(pool.address, tenant=name) for name in tenants)
        for key in names("k", 20):
            put(a, [key], PAGE), put(b, [key], PAGE)
        assert put(b, ["large"], 2 * PAGE) == [False] and pool.stats()["evictions"] == 0
        assert a.remove(["k7"]) == put(b, ["large"], 2 * PAGE) == [True]
        assert sum(a.contains(names("k", 20))) == 19


def test_a_pin_counts_with_the_whole_pages_that_it_takes():
    with Pool(10 * PAGE, tenants={"safe": Tenant(share_bytes=6 * PAGE)}) as pool:
        assert sum(put(connect(pool.address), names("k", 10), 1, pin=True)) == 4
        assert all(put(connect(pool.address, tenant="safe"), names("k", 6), PAGE))


def test_a_tenant_at_its_quota_ends_no_soft_pin_of_another():
    with Pool(40 * PAGE, tenants={"small": Tenant(quota_bytes=2 * PAGE)}) as pool:
        (store := MooncakeDistributedStore()).setup_dummy(0, 0, pool.address)
        store.put_batch(names("k", 10), [bytes(PAGE)] * 10, ReplicateConfig(with_soft_pin=True))
        assert put(connect(pool.address, tenant="small"), list("abc"), PAGE) == [True, True, False]
        assert pool.stats()["pinned_bytes"] == 10 * PAGE
