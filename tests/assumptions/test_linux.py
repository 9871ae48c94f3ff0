import os
import secrets
import socket
import threading
from pathlib import Path

import pytest

import hixl
from hixl.base import host
from hixl.memory.importer import Owner
from hixl.transport import unix
from hixl.transport.secret import shared_secret
from tests.support import eventually


def test_the_programs_default_socket_timeout_changes_nothing(start_process):
    start_process().run(f"""
        import collectives, hixl.weights, socket
        socket.setdefaulttimeout(0.001)
        with kvpool.Pool(1 << 20) as pool, kvpool.connect(pool.address) as client:
            time.sleep(0.05)
            assert client.put([b"key"], [np.ones(1)]) == [True]
        with hixl.weights.Publisher("{secrets.token_hex(8)}") as publisher:
            for value in (1, 2):
                publisher.publish({{"a": np.array([value])}})
            assert hixl.weights.attach(publisher.name)["a"] == 2
    """)


def test_an_owner_whose_queue_is_full_is_slow_and_not_gone():
    name = f"hixl-test-{secrets.token_hex(8)}"
    with unix.bind(f"\0{name}") as listener:
        listener.listen(0)
        with unix.connect(f"\0{name}", "it", 1):
            with pytest.raises(hixl.WaitTimeoutError):
                Owner(name, 0.05)
            threading.Timer(0.05, lambda: listener.accept()[0].close()).start()
            assert Owner(name, 20).pid == os.getpid()


def test_received_descriptors_are_close_on_exec_and_excess_ones_are_closed():
    mine, its = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    reading, writing = os.pipe2(os.O_NONBLOCK)
    with mine, its, open(reading, "rb", buffering=0) as pipe:
        socket.send_fds(its, [b"!"], [writing] * 9)
        os.close(writing)
        data, fds = unix.receive(mine, memoryview(bytearray(1)))
        assert data == b"!" and len(fds) == 4 and not any(map(os.get_inheritable, fds))
        for fd in fds:
            os.close(fd)
        eventually(lambda: pipe.read(1) == b"")  # no copy is left open


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """Writes a file of the topmost control group, in every hierarchy."""
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)

    def write(name, text):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            (folder := tmp_path / line.split(":")[1]).mkdir(exist_ok=True)
            (folder / name).write_text(f"{text}\n")

    return write


def test_a_control_groups_cached_files_count_as_available_memory(limit):
    limit("memory.max", 1000)
    limit("memory.current", 990)
    limit("memory.stat", "shmem 400\nactive_file 300\ninactive_file 20")
    assert (host.total_bytes(), host.available_bytes()) == (1000, 330)


def test_a_quota_of_processor_time_counts_as_fewer_cores(limit, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    limit("cpu.max", "max 100000")
    limit("cpu.cfs_quota_us", -1)
    limit("cpu.cfs_period_us", 100_000)
    assert host.num_cores() == 64
    limit("cpu.cfs_quota_us", 800_000)
    assert host.num_cores() == 8
    limit("cpu.max", "250000 100000")
    assert host.num_cores() == 3


def test_a_user_with_no_home_is_asked_for_the_secret(monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 2**31 - 2)
    with pytest.raises(hixl.UsageError, match="set HIXL_SECRET"):
        shared_secret("")
