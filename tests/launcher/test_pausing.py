"""Ctrl-Z and `fg`, typed into a real shell on a terminal."""

import os
import shlex
import subprocess
import time
from contextlib import ExitStack

import pexpect
import psutil
import pytest

from collectives.ranktable import generate
from tests.launcher.test_clusters import start_all
from tests.support import HIXL, HOST_IPS, eventually, is_gone, script

TIMEOUT_S = 4
PROMPT = "prompt> "
# Until the file `go` exists, the other ranks wait for rank 0, each in several ways.
JOB = f"""
    import collectives, hixl, numpy as np, os, pathlib, time
    from concurrent.futures import ThreadPoolExecutor
    comm, engine, folder = collectives.init(), hixl.Engine(), pathlib.Path(__file__).parent
    if comm.rank == 2:
        os.setsid()
    side, addresses = comm.split(0), comm.all_gather_values(engine.address)
    peers = [engine.connect(each) for each in addresses[1:] if comm.rank == 0]
    comm.barrier()
    comm.timeout_s = side.timeout_s = {TIMEOUT_S}
    (folder / f"{{os.getpid()}}.pid").touch()
    if comm.rank == 0:
        while not (folder / "go").exists():
            time.sleep(0.01)
        for rank, peer in enumerate(peers, 1):
            comm.send(np.ones(1), rank)
            peer.notify(b"").wait()
        side.barrier(), comm.split(0)
    else:
        with ThreadPoolExecutor(4) as threads:
            waits = [
                threads.submit(comm.recv, np.zeros(1), 0),
                threads.submit(engine.receive, timeout_s={TIMEOUT_S}),
                threads.submit(side.barrier),
                threads.submit(comm.split, 0),
            ]
        [each.result() for each in waits]
    comm.timeout_s = 60
    comm.barrier()
"""


@pytest.fixture
def shell():
    env = {**os.environ, "PS1": PROMPT, "TERM": "dumb", "HISTFILE": ""}
    with pexpect.spawn("bash", ["--norc", "-i"], env=env, encoding="utf-8", timeout=60) as bash:
        bash.expect_exact(PROMPT)
        yield bash
        for child in psutil.Process(bash.pid).children():
            child.kill()


def start_and_pause(shell, folder, command):
    """Returns the ranks' pids once all of them are stopped."""
    shell.sendline(shlex.join(map(str, command)))
    eventually(lambda: len(list(folder.glob("*.pid"))) == 3, 60)
    pids = [int(path.stem) for path in folder.glob("*.pid")]
    press_ctrl_z(shell, pids)
    return pids


def press_ctrl_z(shell, pids):
    shell.sendcontrol("z")
    shell.expect_exact("Stopped")
    shell.expect_exact(PROMPT)
    eventually(lambda: all(map(is_stopped, pids)))


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def status_of(shell, command):
    shell.sendline(f"{command}; echo status=$?")
    shell.expect(r"status=(\d+)")
    return int(shell.match[1])


@pytest.mark.slow
def test_a_pause_longer_than_the_timeouts_does_not_fail_the_job(shell, tmp_path):
    pids = start_and_pause(shell, tmp_path, [HIXL, "run", "-n", 3, script(tmp_path, JOB)])
    shell.sendline("fg")
    eventually(lambda: not any(map(is_stopped, pids)))
    press_ctrl_z(shell, pids)
    time.sleep(TIMEOUT_S)
    (tmp_path / "go").touch()
    assert status_of(shell, "fg") == 0, shell.before


@pytest.mark.parametrize("name", ["TERM", pytest.param("KILL", marks=pytest.mark.slow)])
def test_no_rank_outlives_a_launcher_that_is_killed_while_paused(shell, tmp_path, name):
    pids = start_and_pause(shell, tmp_path, [HIXL, "run", "-n", 3, script(tmp_path, JOB)])
    assert status_of(shell, f"kill -{name} %1") == 0
    eventually(lambda: all(map(is_gone, pids)))


@pytest.mark.parametrize("typed_at", [0, 1])
@pytest.mark.slow
def test_ctrl_z_on_one_host_pauses_the_other_too(hosts, shell, tmp_path, typed_at):
    (tmp_path / "table.json").write_text(generate([2, 1]))
    launchers = [
        [
            *(*host, "env", "HIXL_HEARTBEAT_TIMEOUT=2", HIXL, "run", "--server-id", f"server{n}"),
            *("--rank-table", tmp_path / "table.json", "--rendezvous", f"{HOST_IPS[0]}:29400"),
            script(tmp_path, JOB),
        ]
        for n, host in enumerate(hosts)
    ]
    with ExitStack() as stack:
        (other,) = start_all(stack, [(launchers[1 - typed_at], {})], subprocess.DEVNULL)
        start_and_pause(shell, tmp_path, launchers[typed_at])
        time.sleep(TIMEOUT_S)
        (tmp_path / "go").touch()
        assert status_of(shell, "fg") == 0, shell.before
        assert other.wait(60) == 0


@pytest.mark.slow
def test_the_time_limit_leaves_out_a_pause(shell, tmp_path):
    rank = "touch $0/$$.pid; until test -e $0/go; do sleep 0.05; done"
    command = [HIXL, "run", "-n", 3, "--timeout", TIMEOUT_S, "bash", "-c", rank, tmp_path]
    start_and_pause(shell, tmp_path, command)
    time.sleep(TIMEOUT_S)
    assert status_of(shell, f"(sleep 0.5; touch {tmp_path}/go) & fg %1") == 0, shell.before
