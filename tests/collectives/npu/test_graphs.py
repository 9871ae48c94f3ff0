"""The fused operators and graph mode. Each suite runs in a job that has the device."""

import importlib

import pytest

from collectives.diagnosis import diagnose
from launcher import spawn
from tests.support import ROOT, hixl

EXAMPLES = ROOT / "examples"


def run_suite(name):
    return importlib.import_module(f"tests.collectives.npu.{name}_suite").run()


@pytest.mark.parametrize(
    ("suite", "nprocs"),
    [
        ("operator", 1),
        pytest.param("graph", 1, marks=pytest.mark.slow),
        pytest.param("parallel", [3, 1], marks=pytest.mark.slow),
    ],
)
def test_suite(suite, nprocs):
    for outcomes in spawn(run_suite, nprocs, args=(suite,), env={"HIXL_NPU": "1"}):
        assert set(outcomes.values()) == {"passed"}, "\n".join(outcomes.values())


@pytest.mark.slow
def test_the_slow_rank_of_the_moe_example_is_named(tmp_path):
    done = hixl("run", "--npu", "-n", 4, "--trace", tmp_path, EXAMPLES / "npu_moe.py")
    assert done.returncode == 0, done.stderr
    # On a busy machine, other ranks may be late too.
    assert ("slow_rank", 2) in [(each.kind, each.rank) for each in diagnose(tmp_path).findings]


@pytest.mark.slow
def test_the_example_of_a_custom_pass():
    done = hixl("run", "--npu", EXAMPLES / "npu_fx_pass.py")
    assert done.returncode == 0 and "scope_enter" in done.stdout, done.stderr
