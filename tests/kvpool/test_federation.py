"""Pools that find each other's values, through each kind of directory."""

import pytest
import redis

from hixl.base.units import MiB
from kvpool import Pool, connect
from tests.kvpool.conftest import ANY
from tests.kvpool.test_pool import get, put
from tests.support import HOST_IPS, eventually

KEYS = list("abcdef")


def test_a_prefix_is_gathered_from_several_pools_and_their_disks(local, start_remote, tmp_path):
    (_, first), (_, second) = (
        start_remote(),
        start_remote(capacity_bytes=2048, disk=str(tmp_path / "d"), disk_bytes=MiB),
    )
    (
        put(local, KEYS[:1]),
        put(first, KEYS[1:3], version=1),
        put(second, KEYS[3:5]),
        put(second, ["x", "y"]),
    )
    eventually(lambda: local.lookup(KEYS) == 5)
    assert get(local, KEYS) == [True] * 5 + [False] and local.stats()["remote_hits"] == 4
    assert get(local, KEYS) == [True] * 5 + [False] and local.stats()["remote_hits"] == 4
    assert first.stats()["pinned_bytes"] == 0

    assert local.invalidate(1) == 2 and local.remove(KEYS[3:4]) == [True]
    for client in (local, first, second):
        assert get(client, KEYS[1:4]) == [False] * 3
    eventually(lambda: local.lookup(KEYS) == 1)


@pytest.mark.parametrize("fault", ["kill", "pause"])
@pytest.mark.slow
def test_losing_a_pool_costs_only_its_values(local, start_remote, fault):
    (failing, first), (_, second) = start_remote(), start_remote()
    put(first, KEYS[:4]), put(second, KEYS[2:5])
    eventually(lambda: local.lookup(KEYS) == 5 and first.lookup(KEYS) == 5)
    getattr(failing, fault)()
    assert get(local, KEYS) == [False, False, True, True, True, False]
    assert local.lookup(KEYS) == 0 and local.stats()["used_bytes"] == 3 * 1024


@pytest.mark.slow
def test_a_restarted_directory_fills_again_by_itself(local, start_remote, directory):
    _, other = start_remote()
    put(other, KEYS[:3])
    eventually(lambda: local.lookup(KEYS) == 3)
    directory.kill()
    assert not any(get(local, KEYS[3:])) and put(other, KEYS[3:]) == [True] * 3
    directory.start()
    eventually(lambda: local.lookup(KEYS) == 6)
    assert get(local, KEYS) == [True] * 6


@pytest.mark.parametrize("directory", ["redis"], indirect=True)
def test_keys_are_sent_again_if_redis_goes_back_to_a_snapshot(start_remote, directory):
    _, other = start_remote()
    where = f"{directory.where}?decode_responses=true"
    with Pool(MiB, listen=ANY, directory=where) as pool, redis.from_url(directory.where) as server:
        local = connect(pool.address)
        put(other, KEYS[:3])
        eventually(lambda: local.lookup(KEYS) == 3)
        snapshot = {name: server.dump(name) for name in server.keys("hixl:pool:*")}
        put(other, KEYS[3:])
        eventually(lambda: local.lookup(KEYS) == 6)
        for name, saved in snapshot.items():
            server.restore(name, 10_000, saved, replace=True)
        eventually(lambda: local.lookup(KEYS) == 6)


def test_a_value_whose_pin_ended_during_the_read_is_a_miss(local, start_remote):
    holder, other = start_remote()
    holder.run("""
        from kvpool.pool.connection_holds import Holds
        add = Holds.add
        def add_and_disconnect(holds, peer, *rest):
            if not peer.pid:
                peer.close()
            return add(holds, peer, *rest)
        Holds.add = add_and_disconnect
    """)
    put(other, KEYS)
    eventually(lambda: local.lookup(KEYS) == 6)
    assert get(local, KEYS) == [False] * 6 and local.stats()["used_bytes"] == 0


def test_pools_of_two_hosts_share_values_only_with_the_secret(hosts, start_process):
    def start(host, **env):
        process = start_process(*hosts[host], **env)
        options = {
            "listen": f"{HOST_IPS[host]}:{0 if host else 7000}",
            "directory": f"{HOST_IPS[0]}:7000",
        }
        process.run(f"""
            from tests.kvpool.test_pool import get, put
            client = kvpool.connect(kvpool.Pool(8 << 20, **{options}).address)
        """)
        return process

    first, second, outsider = (
        start(0),
        start(1),
        start(1, HIXL_SECRET="not the secret of this user"),
    )
    first("put(client, ['a'], 1 << 20)"), second("put(client, ['b'], 1 << 20)")
    for process in (first, second):
        eventually(lambda: process("get(client, ['a', 'b'], 1 << 20)") == [True, True])  # noqa: B023
    assert outsider("get(client, ['a', 'b'], 1 << 20)") == [False, False]
