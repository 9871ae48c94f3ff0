import functools
import os
import subprocess
import sys

import pytest

from launcher import spawn
from tests.collectives.npu import device_suite
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("npu")  # one worker builds the extension


def run_module(name, *arguments, **env):
    command = [sys.executable, "-m", f"tests.collectives.npu.{name}", *map(str, arguments)]
    env = os.environ | {"HIXL_NPU": "1"} | env
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@functools.cache
def results():
    env = {
        "HIXL_NPU": "1",
        "HIXL_DEVICE_MEMORY": str(device_suite.CAPACITY),
        "ASCEND_RT_VISIBLE_DEVICES": "0,1,4,7",
    }
    return spawn(device_suite.run, 1, env=env)[0]


@pytest.mark.parametrize("check", device_suite.CHECKS)
def test_device(check):
    outcome = results().get(check, "not reached")
    assert outcome == "passed", outcome


def test_tensors_are_shared_between_processes_and_the_notice_is_printed_once():
    done = run_module("ipc_job")
    assert done.stdout == "shared\n" and done.stderr.count("NPU is simulated") == 1


@pytest.mark.slow
def test_pytorchs_own_samples_of_its_operators_give_the_cpus_results():
    *differences, num_compared = run_module("opinfo", 5).stdout.splitlines()
    assert not differences and int(num_compared) > 1000
