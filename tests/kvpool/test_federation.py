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
    """A directory with its address in `where`. It can be killed, and started again empty."""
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
def start_remote(start_process, directory):
    """A function that starts a pool in a new process, and returns the process and a client."""

    def start(**options):
        process = start_process(HIXL_TRANSPORT="zmq")
        options = {"capacity_bytes": MiB, "listen": ANY, "directory": directory.where, **options}
        return process, connect(process(f"kvpool.Pool(**{options}).address"))

    return start


@pytest.fixture
def local(directory):
    with Pool(MiB, listen=ANY, directory=directory.where) as pool:
        yield connect(pool.address)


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
def test_losing_a_pool_costs_only_its_values(local, start_remote, fault):
    (failing, first), (_, second) = start_remote(), start_remote()
    put(first, KEYS[:4]), put(second, KEYS[2:5])
    eventually(lambda: local.lookup(KEYS) == 5 and first.lookup(KEYS) == 5)
    getattr(failing, fault)()
    assert get(local, KEYS) == [False, False, True, True, True, False]
    assert local.lookup(KEYS) == 0 and local.stats()["used_bytes"] == 3 * 1024


def test_a_restarted_directory_fills_again_by_itself(local, start_remote, directory):
    _, other = start_remote()
    put(other, KEYS[:3])
    eventually(lambda: local.lookup(KEYS) == 3)
    directory.kill()
    assert get(local, KEYS) == [False] * 6 and put(other, KEYS[3:]) == [True] * 3
    directory.start()
    eventually(lambda: local.lookup(KEYS) == 6)
    assert get(local, KEYS) == [True] * 6


def test_a_value_whose_pin_ended_during_the_read_is_a_miss(local, start_remote):
    holder, other = start_remote()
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
