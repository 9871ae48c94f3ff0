"""A short chaos run, and tests that each of its checks can fail."""

import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from soak.scenarios import SCENARIOS
from soak.workloads import WORKLOADS
from tests.support import ROOT, script

SEED = 8  # its four faults kill the pool and stop it for long, and the survivor is a client

# Defects for the pool's client, which every worker inherits, by the violation that each must cause.
PLANTED = {
    "wrong bytes: client ., get: 1 of": """
        def get(self, keys, out, get=Client.get):
            found = get(self, keys, out)
            out[0].view("u1")[-1] ^= 1
            return found
        Client.get = get
    """,
    "overrun: client .'s \\w+ is more than": """
        def init(self, address, _, tenant, init=Client.__init__):
            init(self, address, 1e6, tenant)
        Client.__init__ = init
    """,
    "leak: in client ., descriptors went from": """
        from kvpool.pool.session import Session
        def connect(self, connect=Session.connect, kept=set()):
            kept.add(connection := connect(self))
            return connection
        Session.connect = connect
    """,
    "unexpected error: client": """
        def remove(self, keys, remove=Client.remove):
            try:
                return remove(self, keys)
            except hixl.HixlError:
                raise ConnectionResetError from None
        Client.remove = remove
    """,
}


def run(*arguments, **env):
    command = [sys.executable, *map(str, arguments)]
    env = {**os.environ, "PYTHONPATH": str(ROOT), **env}
    return subprocess.run(command, capture_output=True, text=True, timeout=170, env=env)


def rows_of(report):
    """Map the name of each row to its cells, as numbers."""
    rows = [line.strip("| ").split("|") for line in report.splitlines() if line.startswith("| ")]
    return {
        name.strip(): [float(cell.strip(" s").replace(",", "")) for cell in cells]
        for name, *cells in rows[2:]
    }


@pytest.mark.slow
def test_every_scenario_survives_every_kind_of_fault():
    faults = 4 * len(SCENARIOS)
    done = run("-m", "soak", "--faults", faults, "--operations", 0, "--slack", 5, "--jobs", 5)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = rows_of(done.stdout)
    for name in SCENARIOS:
        *kinds, _, verified, _, _, _ = rows[name]
        assert kinds == [1, 1, 1, 1] and verified > 0, done.stdout
    assert "PeerLostError" in done.stdout and "WaitTimeoutError" in done.stdout


@pytest.mark.slow
def test_small_operations_leave_nothing_behind():
    done = run("-m", "soak", "--faults", 0, "--operations", 2000, "--jobs", 6)
    assert done.returncode == 0, done.stdout + done.stderr
    assert rows_of(done.stdout).keys() == WORKLOADS.keys()


@pytest.mark.slow
def test_planted_defects_are_found():
    def run_with(defect):
        imports = "import hixl, soak.__main__; from kvpool.pool.client import Client"
        program = f"{imports}\n{textwrap.dedent(defect)}\nexit(soak.__main__.main())"
        return run(
            "-c", program, "--only", "pool", "--faults", 4, "--operations", 0, "--seed", SEED
        )

    with ThreadPoolExecutor() as threads:
        for violation, done in zip(PLANTED, threads.map(run_with, PLANTED.values()), strict=True):
            assert done.returncode and re.search(violation, done.stdout), done.stdout + done.stderr


@pytest.mark.slow
def test_a_planted_growth_is_found(tmp_path):
    script(
        tmp_path,
        """
        import os
        if "RANK" in os.environ:
            from hixl import Engine
            def read(*arguments, read=Engine.read, kept=[]):
                kept.append(object())
                return read(*arguments)
            Engine.read = read
        """,
        "sitecustomize.py",
    )
    options = "--only", "transfers-mapped", "--faults", 0, "--operations", 4000
    done = run("-m", "soak", *options, PYTHONPATH=f"{tmp_path}:{ROOT}")
    assert done.returncode == 1 and "leak: Python objects went" in done.stdout, done.stderr
