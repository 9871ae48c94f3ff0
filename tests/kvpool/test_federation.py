"""Pools that find each other's values, through each kind of directory."""

import shutil
import subprocess
from contextlib import ExitStack

import pytest

from hixl.base.units import MiB
from kvpool import Pool, connect
from tests.kvpool.test_pool import get, put
from tests.support import HOST_IPS, eventually, needs, reserved_port

ANY = "127.0.0.1:0"
KEYS = list("abcdef")


@pytest.fixture(params=["embedded", "redis"])
def directory(request, start_process, tmp_path):
    """Its `where`, and a way to kill it and to start it again, empty."""
    with ExitStack() as stack:
        listen = f"127.0.0.1:{stack.enter_context(reserved_port()).getsockname()[1]}"

        class Directory:
            where = listen if request.param == "embedded" else f"redis://{listen}"

            def start(self):
                if request.param == "embedded":
                    self.process = start_process()
                    return self.process.run(f"kvpool.Pool(64, listen={listen!r})")
                needs(shutil.which("redis-server"), "this needs redis-server")
                command = (
                    f"redis-server --bind 127.0.0.1 --port {listen.split(':')[1]} --save".split()
                )
                self.process = subprocess.Popen(
                    [*command, ""], cwd=tmp_path, stdout=subprocess.DEVNULL
                )
                stack.enter_context(self.process)
                return stack.callback(self.process.kill)

            def kill(self):
                self.process.kill()
                self.process.wait()

        (started := Directory()).start()
        yield started


@pytest.fixture
def far(start_process, directory):
    """Starts a pool in another process, and gives that and a client of it."""

    def start(**options):
        process = start_process(HIXL_TRANSPORT="zmq")
        options = {"capacity_bytes": MiB, "listen": ANY, "directory": directory.where, **options}
        return process, connect(process(f"kvpool.Pool(**{options}).address"))

    return start


@pytest.fixture
def near(directory):
    with Pool(MiB, listen=ANY, directory=directory.where) as pool:
        yield connect(pool.address)


def test_a_prefix_is_gathered_from_several_pools_and_their_disks(near, far, tmp_path):
    (_, first), (_, second) = (
        far(),
        far(capacity_bytes=2048, disk=str(tmp_path / "d"), disk_bytes=MiB),
    )
    (
        put(near, KEYS[:1]),
        put(first, KEYS[1:3], version=1),
        put(second, KEYS[3:5]),
        put(second, ["x", "y"]),
    )
    eventually(lambda: near.lookup(KEYS) == 5)
    assert get(near, KEYS) == [True] * 5 + [False] and near.stats()["remote_hits"] == 4
    assert get(near, KEYS) == [True] * 5 + [False] and near.stats()["remote_hits"] == 4
    assert first.stats()["pinned_bytes"] == 0

    assert near.invalidate(1) == 2 and near.remove(KEYS[3:4]) == [True]
    for client in (near, first, second):
        assert get(client, KEYS[1:4]) == [False] * 3
    eventually(lambda: near.lookup(KEYS) == 1)


@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_losing_a_pool_costs_only_its_values(near, far, fault):
    (doomed, first), (_, second) = far(), far()
    put(first, KEYS[:4]), put(second, KEYS[2:5])
    eventually(lambda: near.lookup(KEYS) == 5 and first.lookup(KEYS) == 5)
    getattr(doomed, fault)()
    assert get(near, KEYS) == [False, False, True, True, True, False]
    assert near.lookup(KEYS) == 0 and near.stats()["used_bytes"] == 3 * 1024


def test_a_restarted_directory_fills_again_by_itself(near, far, directory):
    _, other = far()
    put(other, KEYS[:3])
    eventually(lambda: near.lookup(KEYS) == 3)
    directory.kill()
    assert get(near, KEYS) == [False] * 6 and put(other, KEYS[3:]) == [True] * 3
    directory.start()
    eventually(lambda: near.lookup(KEYS) == 6)
    assert get(near, KEYS) == [True] * 6


def test_a_value_whose_pin_ended_during_the_read_is_a_miss(near, far):
    holder, other = far()
    holder.run("""
        from kvpool.pool.holds import Holds
        add = Holds.add
        def add_and_disconnect(holds, peer, *rest):
            if not peer.pid:
                peer.close()
            return add(holds, peer, *rest)
        Holds.add = add_and_disconnect
    """)
    put(other, KEYS)
    eventually(lambda: near.lookup(KEYS) == 6)
    assert get(near, KEYS) == [False] * 6 and near.stats()["used_bytes"] == 0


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

    first, second, intruder = (
        start(0),
        start(1),
        start(1, HIXL_SECRET="not the secret of this user"),
    )
    first("put(client, ['a'], 1 << 20)"), second("put(client, ['b'], 1 << 20)")
    for process in (first, second):
        eventually(lambda: process("get(client, ['a', 'b'], 1 << 20)") == [True, True])  # noqa: B023
    assert intruder("get(client, ['a', 'b'], 1 << 20)") == [False, False]
