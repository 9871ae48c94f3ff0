"""Comparing a run with its baseline."""

import json
import time

import numpy as np
import pytest

import collectives
import launcher
from collectives.diagnosis import diagnose
from tests.collectives.diagnosis import pipelines
from tests.collectives.diagnosis.pipelines import Pipeline
from tests.support import ZMQ, hixl


@pytest.fixture
def good(tmp_path):
    return Pipeline().save_dumps(tmp_path / "good")


def compare(good, job):
    found = diagnose(job.save_dumps(good.with_name("bad"))).compared_with(diagnose(good))
    return found, {each.kind: each for each in reversed(found.changes)}


def test_a_longer_run_of_the_same_job_has_no_changes(good):
    found, changes = compare(good, Pipeline(num_steps=40))
    assert changes == {} and found.verdict.endswith(" ms, about as in the baseline.")


def test_all_ranks_becoming_slower_is_a_change_but_no_finding(good):
    job = Pipeline(lambda *args: 1.5 * args[-1])
    found, changes = compare(good, job)
    assert found.findings == [] and list(changes) == ["waiting_time", "own_time", "step_time"]
    assert changes["step_time"].after == pytest.approx(job.seconds / 24, rel=0.02)
    assert (changes["own_time"].before, changes["own_time"].after) == pytest.approx(
        (0.18, 0.27), rel=0.02
    )
    assert "as long as in the baseline. The work of all ranks outside" in found.verdict


def test_a_slower_network_is_transfer_time(good, monkeypatch):
    monkeypatch.setattr(pipelines, "REDUCE_S", 0.05)
    found, changes = compare(good, Pipeline())
    transfers = [each for each in found.changes if each.kind == "transfer_time"]
    assert [each.after for each in transfers] == pytest.approx([0.05, 0.05], rel=0.06)
    assert "own_time" not in changes and "all_reduce of group '" in found.verdict


def test_findings_are_new_or_fixed(good):
    found, changes = compare(good, Pipeline(lambda rank, _, __, s: s * (1 + (rank == 3))))
    assert changes["own_time"].ranks == (3,) and found.verdict.startswith("Rank 3 has been")
    assert changes["new_finding"].summary.startswith("New: Rank 3")
    assert diagnose(good).compared_with(found).changes[-1].kind == "fixed_finding"


def test_without_steps_only_findings_are_compared(tmp_path, good):
    (tmp_path / "waits.json").write_text(json.dumps([[1, 1, 90, 1]] * 4))
    found = diagnose(tmp_path / "waits.json").compared_with(diagnose(good))
    assert [each.kind for each in found.changes] == ["new_finding"]
    assert found.notes == ["only the findings were compared, since one of the runs shows no steps"]


def train(work_s, size, num_barriers):
    comm, gradient = collectives.init(), np.zeros(size, np.uint8)
    for _ in range(10):
        time.sleep(work_s)
        comm.all_reduce(gradient)
        for _ in range(num_barriers):
            comm.barrier()


@pytest.mark.slow
def test_the_command_says_what_changed_in_a_real_job(tmp_path):
    good, bad = tmp_path / "good", tmp_path / "bad"
    launcher.spawn(train, 2, args=[0.01, 1024, 1], trace=good)
    launcher.spawn(train, 2, args=[0.15, 4096, 2], trace=bad, env=ZMQ)
    done = hixl("diagnose", "--baseline", good, bad, "--check")
    assert done.returncode == 1 and done.stdout.startswith("A step takes ")
    for line in (
        "The work of all ranks outside communication takes ",
        "Each all_reduce of group 'world' moves 4 KiB instead of 1 KiB.",
        "Each all_reduce of group 'world' uses ZeroMQ instead of shared memory.",
        "A rank calls barrier of group 'world' 2 times in a step instead of 1.",
    ):
        assert f"- {line}" in done.stdout
    done = hixl("diagnose", "--baseline", bad, good, "--check", "--json")
    step = json.loads(done.stdout)["changes"][0]
    assert (done.returncode, step["kind"]) == (0, "step_time") and step["before"] > 0.15
