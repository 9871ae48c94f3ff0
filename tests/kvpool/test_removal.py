"""Once `remove` or `invalidate` has returned, no pool serves the value again."""

import errno
import os
import random
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
import redis

import hixl
from hixl.base.units import KiB, MiB
from kvpool import Pool, connect
from kvpool.pool import disk, disk_files, removal_log
from kvpool.pool.directory import LEASE_S
from kvpool.pool.removal_sync import RemovalSync
from kvpool.pool.store import Store
from tests.kvpool.conftest import ANY
from tests.kvpool.test_pool import get, put
from tests.support import HOST_IPS, caught, eventually

KEYS = ["removed", "invalidated", "kept"]
AFTER = [False, False, True]


def put_all(client):
    assert all(put(client, [key], version=key)[0] for key in KEYS)


def remove_two(client):
    client.remove(["removed"]), client.invalidate("invalidated")


def on_disk(tmp_path, name="d"):
    return {"disk": str(tmp_path / name), "disk_bytes": MiB}


def after_first_call(monkeypatch, owner, name, action):
    """Run `action` once, just after a call of the function has done its work."""
    original, actions = getattr(owner, name), [action]

    def call(*arguments):
        result = original(*arguments)
        if actions:
            actions.pop()()
        return result

    monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_a_put_that_is_writing_to_the_disk_does_not_undo_a_removal(
    tmp_path, monkeypatch, is_in_memory
):
    with Pool(MiB, **on_disk(tmp_path)) as pool:
        client, other = connect(pool.address), connect(pool.address)
        for key, remove in (("removed", other.remove), ("invalidated", other.invalidate)):
            if is_in_memory:  # a put writes a value again if only the disk has evicted it
                put(client, [key], version=key)
                pool._parts[0].disk.remove(list(pool._parts[0].disk.index.entries))
            argument = [key] if key == "removed" else key
            after_first_call(monkeypatch, disk_files, "_checksum", lambda: remove(argument))  # noqa: B023
            put(client, [key], version=key)
        put(client, ["kept"])
        assert get(client, KEYS) == AFTER and client.stats()["disk_used_bytes"] == 4 * KiB
    with Pool(MiB, **on_disk(tmp_path)) as pool:
        assert get(connect(pool.address), KEYS) == AFTER


def test_a_removal_during_a_read_takes_only_its_own_key(tmp_path, monkeypatch):
    with Pool(2 * KiB, **on_disk(tmp_path)) as pool:
        client, other = connect(pool.address), connect(pool.address)
        put(client, ["a", "b"]), put(client, ["x", "y"])
        after_first_call(monkeypatch, disk.Disk, "read", lambda: other.remove(["a"]))
        assert get(client, ["a", "b"]) == [False, True]


def test_a_long_invalidation_hides_its_values_at_once_and_delays_nobody(tmp_path, monkeypatch):
    keys, seen = [f"key {number}" for number in range(1000)], []
    with Pool(MiB) as pool:
        client, other = connect(pool.address), connect(pool.address, timeout_s=20)
        put(client, keys, 64, version=1), put(client, ["a"])

        def use_the_pool():
            seen.extend([any(get(other, keys, 64)), other.lookup(keys[-1:]), *other.remove(["a"])])
            seen.extend(put(other, ["b"]) + get(other, ["b"]))

        after_first_call(monkeypatch, Store, "remove", use_the_pool)
        assert client.invalidate(1) == 1000 and seen == [False, 0, True, True, True]


def test_a_file_that_cannot_be_deleted_fails_the_removal_until_it_can(tmp_path, monkeypatch):
    def refuse(path):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with Pool(MiB, **on_disk(tmp_path)) as pool:
        put_all(client := connect(pool.address))
        with monkeypatch.context() as patch:
            patch.setattr(os, "unlink", refuse)
            assert "Read-only file system" in str(caught(client.remove, ["removed"]))
        remove_two(client)
    with Pool(MiB, **on_disk(tmp_path)) as pool:
        assert get(connect(pool.address), KEYS) == AFTER


@pytest.mark.slow
def test_a_pool_that_was_stopped_and_skipped_applies_the_removals(local, start_remote):
    process, other = start_remote()
    put_all(other)
    eventually(lambda: local.lookup(KEYS) == 3)
    process.pause()
    assert get(local, KEYS) == [False] * 3
    remove_two(local)
    process.resume()
    assert get(other, KEYS[:2]) == get(local, KEYS[:2]) == [False] * 2
    eventually(lambda: get(other, KEYS) == AFTER)


@pytest.mark.parametrize("also_restarts", ["nothing", "directory"])
@pytest.mark.slow
def test_a_pool_that_was_down_applies_the_removals_to_its_disk(
    local, start_remote, directory, tmp_path, also_restarts
):
    process, other = start_remote(**on_disk(tmp_path))
    put_all(other)
    process.kill()
    remove_two(local)
    if also_restarts == "directory":
        directory.kill(), directory.start()
    process, other = start_remote(**on_disk(tmp_path))
    assert get(other, KEYS[:2]) == [False] * 2
    eventually(lambda: get(other, KEYS) == AFTER)

    put_all(other)  # the next pool in this folder must not apply the removals to these too
    eventually((tmp_path / "d/removals.jsonl").exists)
    process.kill(), process.wait()
    _, other = start_remote(**on_disk(tmp_path))
    eventually(lambda: get(other, KEYS) == [True] * 3)


@pytest.mark.slow
def test_a_pool_drops_its_values_if_nobody_has_the_removals_that_it_missed(
    tmp_path, monkeypatch, caplog
):
    with Pool(MiB, listen=ANY) as first:
        options = {"listen": ANY, "directory": first.network_address, **on_disk(tmp_path)}
        with Pool(MiB, **options) as second:
            put_all(connect(second.address))
        monkeypatch.setattr(removal_log, "MAX_BYTES", 0)
        connect(first.address).remove(["removed"])
        with Pool(MiB, **options) as second:
            client = connect(second.address)
            assert get(client, KEYS) == [False] * 3
            eventually(lambda: put(client, ["new"]) == get(client, ["new"]) == [True])
            assert get(client, KEYS) == [False] * 3 and "drops its values" in caplog.text


def test_a_value_is_not_fetched_from_a_pool_that_has_yet_to_remove_it(monkeypatch):
    with (
        Pool(MiB, listen=ANY) as first,
        Pool(MiB, listen=ANY, directory=first.network_address) as second,
    ):
        client = connect(first.address)
        put_all(connect(second.address))
        eventually(lambda: client.lookup(KEYS) == 3)
        monkeypatch.setattr(RemovalSync, "_catch_up", lambda *_: None)
        monkeypatch.setattr(RemovalSync, "_wait_for_other_pools", lambda _: None)
        remove_two(client)
        assert get(client, KEYS) == AFTER and second.stats()["num_values"] == 3


@pytest.mark.slow
def test_without_a_directory_pools_serve_their_own_values_but_cannot_remove(local, directory):
    put_all(local)
    eventually(lambda: local.lookup(KEYS) == 3)
    directory.kill()
    time.sleep(1.5 * LEASE_S)
    assert get(local, KEYS) == [True] * 3
    error = caught(local.remove, [*map(str, range(5000)), "removed"])
    assert get(local, KEYS) == [False, True, True]
    assert isinstance(error, hixl.PeerLostError) and "other pools may still serve" in str(error)


@pytest.mark.parametrize(
    ("cut", "repair"),
    [
        ("link set cable down", "link set cable up"),  # connections fail at once
        pytest.param(  # they time out
            f"neighbour replace {HOST_IPS[0]} lladdr 2:0:0:0:0:1 dev cable",
            f"neighbour delete {HOST_IPS[0]} dev cable",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_pool_that_is_cut_off_serves_nothing_until_it_has_caught_up(
    hosts, start_process, cut, repair
):
    def start(host):
        process = start_process(*hosts[host])
        options = {"listen": f"{HOST_IPS[host]}:7000", "directory": f"{HOST_IPS[0]}:7000"}
        process.run(f"""
            from tests.kvpool.test_removal import *
            client = connect(Pool(MiB, **{options}).address)
        """)
        return process

    def ip(arguments):
        subprocess.run([*hosts[1], "ip", *arguments.split()], check=True)

    first, second = start(0), start(1)
    second("put_all(client)")
    eventually(lambda: second("get(client, KEYS)") == [True] * 3)
    ip(cut)
    first("remove_two(client)")
    assert second("get(client, KEYS), client.lookup(KEYS)") == ([False] * 3, 0)
    assert second("put(client, ['new'])") == [False]
    ip(repair)
    eventually(lambda: any(second("get(client, KEYS)")), timeout_s=60)
    assert second("get(client, KEYS)") == AFTER


@pytest.mark.parametrize("damage", [b"", b'{"counts":{"cut sh'])
def test_the_removals_in_a_folder_of_format_1_reach_a_pool_that_missed_them(tmp_path, damage):
    shutil.copytree(Path(__file__).with_name("fixtures") / "removals-1", tmp_path / "d")
    with (tmp_path / "d/removals.jsonl").open("ab") as file:
        file.write(damage)
    with Pool(MiB, **on_disk(tmp_path, "stale")) as pool:
        put_all(connect(pool.address))
    with Pool(MiB, listen=ANY, **on_disk(tmp_path)) as first:
        options = {"listen": ANY, "directory": first.network_address}
        with Pool(MiB, **options, **on_disk(tmp_path, "stale")) as second:
            assert get(connect(second.address), KEYS) == AFTER
            assert second.stats()["disk_hits"] == 1


@pytest.mark.parametrize("directory", ["redis"], indirect=True)
def test_the_first_get_of_a_restarted_pool_waits_for_its_lease(directory, tmp_path):
    with Pool(MiB, **on_disk(tmp_path)) as pool:
        put_all(connect(pool.address))
    with redis.from_url(directory.where) as server:
        eventually(lambda: is_answered(server.ping))
    with Pool(MiB, listen=ANY, directory=directory.where, **on_disk(tmp_path)) as pool:
        assert get(connect(pool.address), KEYS) == [True] * 3


def is_answered(ping):
    with suppress(redis.ConnectionError):
        return ping()
    return False


def test_a_pool_without_a_lease_gives_other_pools_nothing(local, start_remote):
    process, other = start_remote()
    put_all(other)
    eventually(lambda: local.lookup(KEYS) == 3)
    process.run("kvpool.pool.removal_sync.RemovalSync.has_lease = False")
    assert get(local, KEYS) == [False] * 3


def test_a_put_that_begins_during_a_removal_is_kept(monkeypatch):
    with Pool(MiB) as pool, ThreadPoolExecutor() as threads:
        client, other, puts = connect(pool.address), connect(pool.address), []
        put(client, ["a"], version=1)

        def start_put():
            puts.append(threads.submit(put, other, ["a"], version=1))
            wait(puts, 0.3)

        after_first_call(monkeypatch, Store, "remove", start_put)
        client.invalidate(1)
        assert puts[0].result() == get(client, ["a"]) == [True]


@pytest.mark.slow
def test_no_value_is_served_after_its_removal_while_pools_copy_it_from_each_other(tmp_path):
    """A value holds its generation. Each generation is removed in turn, on any host."""
    keys, removed, is_over = list("abcd"), [0], threading.Event()

    def read(pool):
        client, out = connect(pool.address), np.zeros((len(keys), 128), "i8")
        while not is_over.is_set():
            newest_removed = removed[0]
            found = client.get(keys, out)
            assert (out[found] > newest_removed).all()

    with ExitStack() as stack:
        pools = [stack.enter_context(Pool(MiB, listen=ANY))]
        for name in "xy":
            options = {"listen": ANY, "directory": pools[0].network_address}
            pools.append(stack.enter_context(Pool(2 * KiB, **options, **on_disk(tmp_path, name))))
        threads = stack.enter_context(ThreadPoolExecutor())
        stack.callback(is_over.set)
        readers = [threads.submit(read, pool) for pool in pools]
        clients, choose = [connect(pool.address) for pool in pools], random.Random(0).choice
        for generation in range(1, 41):
            values = np.full((1, 128), generation, "i8")
            for key in keys:
                choose(clients).put([key], values, version=generation, wait_s=20)
            time.sleep(0.02)
            remover = choose(clients)
            remover.remove(keys) if generation % 2 else remover.invalidate(generation)
            removed[0] = generation
        assert sum(client.stats()["remote_hits"] for client in clients) > 0
    assert [reader.result() for reader in readers] == [None] * 3
