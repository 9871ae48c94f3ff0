"""One job with several launchers, as on several hosts."""

import os
import subprocess
from contextlib import ExitStack

import pytest

from collectives.ranktable import generate
from tests.support import HIXL, HOST_IPS, reserved_port, script

JOB = """
    import collectives, numpy as np, os, sys, time
    comm = collectives.init()
    total, peer = comm.all_reduce(np.full(500_000, comm.rank)), comm.size - 1 - comm.rank
    comm.batch([collectives.Send(total.copy(), peer), collectives.Recv(total, peer)])
    print("sum", total.min(), total.max())
    if sys.argv[1] == "fail once" and comm.rank == 2 and os.environ["HIXL_RESTART_COUNT"] == "0":
        raise OSError("the cause")
    while sys.argv[1] == "forever":
        comm.barrier()
    comm.barrier()
"""


@pytest.fixture
def start(tmp_path):
    """Starts the launcher of one server."""
    (tmp_path / "table.json").write_text(generate([2, 1]))
    job = script(tmp_path, JOB)
    with ExitStack() as stack:
        port = stack.enter_context(reserved_port()).getsockname()[1]

        def start(server, mode="", *options, host="127.0.0.1", within=(), **env):
            command = [*within, HIXL, "run", "--rank-table", tmp_path / "table.json", *options]
            command += [
                "--rendezvous",
                f"{host}:{port}",
                "--server-id",
                f"server{server}",
                job,
                mode,
            ]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = subprocess.Popen(command, text=True, env={**os.environ, **env}, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def finish(process):
    out, err = process.communicate(timeout=100)
    return process.returncode, out, err


def test_two_launchers_make_one_job_whichever_starts_first(start):
    second, first = start(1), start(0)
    assert finish(second)[:2] == (0, "[2] sum 3 3\n")
    status, out, _ = finish(first)
    assert (status, sorted(out.splitlines())) == (0, ["[0] sum 3 3", "[1] sum 3 3"])


def test_every_host_shows_the_cause(start):
    for status, _, err in map(finish, [start(0, "fail once"), start(1, "fail once")]):
        assert status == 1 and "rank 2 (server server1)" in err
        assert err.endswith("OSError: the cause\n")


@pytest.mark.slow
def test_hosts_restart_together(start):
    launchers = [start(server, "fail once", "--max-restarts", "1") for server in (0, 1)]
    assert [finish(launcher)[0] for launcher in launchers] == [0, 0]


@pytest.mark.parametrize("killed", [0, 1])
def test_a_lost_launcher_ends_the_job(start, killed):
    launchers = [start(server, "forever") for server in (0, 1)]
    assert all("sum" in launcher.stdout.readline() for launcher in launchers)
    launchers.pop(killed).kill()
    status, _, err = finish(launchers[0])
    assert status == 1 and ("lost with its server's" if killed else "coordinator") in err


def test_a_wrong_secret_is_refused_and_the_job_keeps_waiting(start):
    first = start(0)
    status, _, err = finish(start(1, HIXL_SECRET="not the secret of this job"))
    assert status == 2 and "secret" in err
    assert [finish(each)[0] for each in (start(1), first)] == [0, 0]


def test_hosts_that_disagree_or_never_connect_are_named(start):
    for status, _, err in map(finish, [start(0), start(1, "", "--keep-going")]):
        assert status == 2 and "jobs differ" in err
    status, _, err = finish(start(0, HIXL_TIMEOUT="1"))
    assert status == 1 and "the launcher of server 'server1' did not connect" in err


@pytest.mark.slow
def test_across_a_network_links_are_encrypted_and_a_cut_is_noticed(hosts, start):
    env = {"HIXL_HEARTBEAT_TIMEOUT": "4"}
    first = start(0, "forever", host=HOST_IPS[0], within=hosts[0], **env)
    for odd in ({"HIXL_ENCRYPT": "0"}, {"HIXL_SECRET": "not the secret of this job"}):
        status, _, err = finish(start(1, host=HOST_IPS[0], within=hosts[1], **odd))
        assert status == 2 and "secret or encryption differs" in err
    second = start(1, "forever", host=HOST_IPS[0], within=hosts[1], **env)
    assert all("sum 3 3" in launcher.stdout.readline() for launcher in (first, second))

    subprocess.run([*hosts[1], "ip", "link", "set", "cable", "down"], check=True)
    status, _, err = finish(first)
    assert status == 1 and "PeerLostError" in err and "rank 2 (server server1)" in err
    assert finish(second)[0] == 1
