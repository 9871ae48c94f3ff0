"""Names of the rendezvous host. Each made-up host has its own /etc/hosts, and no DNS."""

import sys
from contextlib import ExitStack

import pytest

from collectives.ranktable import generate
from tests.launcher.test_clusters import outputs, start_all
from tests.support import HIXL, HOST_IPS, script

SECRET = {"HIXL_SECRET": "the secret of both hosts"}
JOB = """
    import collectives, hixl, numpy as np
    comm = collectives.init()
    print(comm.all_reduce(np.array(comm.rank + 1)), hixl.Engine().address.split(":")[0])
"""


@pytest.fixture
def on_host(hosts, tmp_path):
    """`on_host(n, names)` is a prefix for a command. Its /etc/hosts is `tmp_path / "hosts<n>"`."""
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")

    def on_host(n, names=""):
        (tmp_path / f"hosts{n}").write_text(f"127.0.0.1 localhost\n{names}\n")
        steps = [
            f"hostname host{n}",
            f"mount --bind {tmp_path}/hosts{n} /etc/hosts",
            f"mount --bind {tmp_path}/resolv.conf /etc/resolv.conf",
            'exec "$@"',
        ]
        return [*hosts[n], "unshare", "--uts", "--mount", "sh", "-c", " && ".join(steps), "sh"]

    return on_host


def ranks(tmp_path, *places, **env):
    """Each place is a prefix and a MASTER_ADDR."""
    command = [sys.executable, script(tmp_path, JOB)]
    env |= {"WORLD_SIZE": str(len(places)), "MASTER_PORT": "23456"}
    return [
        ([*prefix, *command], {**env, "RANK": str(rank), "MASTER_ADDR": master})
        for rank, (prefix, master) in enumerate(places)
    ]


@pytest.mark.slow
def test_kubeflows_master_sees_localhost_and_its_name_resolves_late(on_host, tmp_path):
    first, second = on_host(0), on_host(1)
    job = ranks(tmp_path, (first, "localhost"), (first, "localhost"), (second, "master"), **SECRET)
    with ExitStack() as stack:
        started = start_all(stack, job)
        assert "cannot resolve the host in 'master:" in started[2].stderr.readline()
        (tmp_path / "hosts1").write_text(f"{HOST_IPS[0]} master\n")
        assert outputs(started) == [f"6 {HOST_IPS[n]}\n" for n in (0, 0, 1)]


@pytest.mark.slow
def test_a_masters_own_name_may_resolve_to_loopback(on_host, tmp_path):
    first, second = on_host(0, "127.0.1.1 host0"), on_host(1, f"{HOST_IPS[0]} host0.cluster")
    places = (first, "host0"), (first, "host0"), (first, "::1"), (second, "host0.cluster")
    with ExitStack() as stack:
        printed = outputs(start_all(stack, ranks(tmp_path, *places, **SECRET)))
    assert printed == [f"10 {HOST_IPS[n]}\n" for n in (0, 0, 0, 1)]


def test_ranks_of_one_host_meet_under_any_name(on_host, tmp_path):
    here = on_host(0)
    job = ranks(tmp_path, (here, "localhost"), (here, "127.0.0.1"), (here, HOST_IPS[0]))
    with ExitStack() as stack:
        assert outputs(start_all(stack, job))[:2] == ["6 127.0.0.1\n"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, {**SECRET, "HIXL_IP": "127.0.0.1"}])
def test_a_late_rank_does_not_move_a_job_off_loopback_without_a_secret(on_host, tmp_path, env):
    here = on_host(0)
    late = [*here, "sh", "-c", 'sleep 8; exec "$@"', "sh"]
    with ExitStack() as stack:
        job = ranks(tmp_path, (here, "localhost"), (late, "localhost"), **env)
        assert outputs(start_all(stack, job)) == ["3 127.0.0.1\n"] * 2
    assert not (tmp_path / "config").exists()


@pytest.mark.slow
def test_launchers_wait_for_the_name_too(on_host, tmp_path):
    (tmp_path / "table.json").write_text(generate([1, 1]))
    run = [HIXL, "run", "--no-prefix", "--rank-table", tmp_path / "table.json"]
    run += ["--rendezvous", "host0:29400", "--server-id"]
    prefixes, job = [on_host(0, "127.0.1.1 host0"), on_host(1)], script(tmp_path, JOB)
    with ExitStack() as stack:
        started = start_all(stack, [([*prefixes[n], *run, f"server{n}", job], {}) for n in (0, 1)])
        assert "Trying again" in started[1].stderr.readline()
        (tmp_path / "hosts1").write_text(f"{HOST_IPS[0]} host0\n")
        assert outputs(started) == [f"3 {ip}\n" for ip in HOST_IPS]


@pytest.mark.parametrize("cause", ["[Errno", "the resolver does not answer"])
def test_a_name_that_never_resolves_fails_at_the_timeout(on_host, start_process, cause):
    env = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "master", "HIXL_TIMEOUT": "1"}
    rank = start_process(*on_host(1), **env, RES_OPTIONS="timeout:30")
    if "resolver" in cause:
        rank.run("""
            import socket
            (silent := socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", 53))
        """)
    assert rank("__import__('collectives').init()") == "UsageError"
    assert all(words in rank("last_error") for words in ("'master:", cause, "tried for 1 s"))
