"""Hung NCCL jobs from a model, and hung Gloo jobs that are real."""

import json
import os
import random
import threading
import time
from contextlib import suppress
from datetime import timedelta

import pytest

import launcher
from collectives.diagnosis import diagnose
from collectives.diagnosis.verdict import pictures_of
from tests.collectives.diagnosis.nccl_job import FRAMES, Job
from tests.collectives.diagnosis.support import culprits
from tests.collectives.diagnosis.test_sources import flight_recorder, write_job

FORMS = {
    "whole": {},
    "only active": {"only_active": True},
    "batched": {"is_batched": True},
    "batched, only active": {"is_batched": True, "only_active": True},
    "wrapped": {"ring": 20},
    "overwritten": {"ring": 5},
}


def missing(*ranks):
    return {("missing_rank", rank) for rank in ranks}


@pytest.mark.parametrize("form", FORMS)
def test_a_job_that_finished_has_no_finding(tmp_path, form):
    assert culprits(Job().run().write(tmp_path, **FORMS[form])) == set()


@pytest.mark.parametrize("form", FORMS)
def test_the_ranks_that_stopped_enqueuing_are_blamed_and_all_others_are_victims(tmp_path, form):
    job, rng = Job(), random.Random(form)
    for _ in range(8):
        hosts = {rank: rng.randrange(16, 26) for rank in rng.sample(range(12), rng.choice([1, 2]))}
        job.run(hosts)
        # A second rank shows that it stopped only if its device has nothing left to do.
        stopped = {rank for rank in hosts if job.done[rank] == hosts[rank]}
        found = diagnose(job.write(tmp_path, **FORMS[form]))
        blamed = {each.rank for each in found.findings if each.kind == "missing_rank"}
        assert stopped <= blamed <= hosts.keys() and len(found.findings) == len(blamed), hosts
        assert set(found.findings[0].victims) == set(range(12)) - blamed
        (graph,) = pictures_of(found).wait_graphs
        assert graph.roots.keys() == blamed and not graph.cycle
        assert blamed & set(graph.operations[0].awaited)


def test_a_finding_shows_the_groups_and_the_call_sites(tmp_path):
    (finding,) = diagnose(Job().run({4: 20}).write(tmp_path)).findings
    assert finding.summary == (
        "Rank 4 never entered all_reduce number 10 of group '9' (TENSOR). Rank 5 made that call in "
        "`train_step` (train.py:2). Ranks 0, 5, 6, 8 waited for rank 4. The last call of rank 4 "
        "was in `train_step` (train.py:1)."
    )
    assert (
        "rank 5 waits for rank 4 in all_reduce number 10 of group '9' (TENSOR)" in finding.evidence
    )
    assert "the stack of ranks 8, 9: `train_step` (train.py:0)" in finding.evidence


@pytest.mark.parametrize("only_active", [False, True])
def test_a_device_error_hides_the_end_of_operations_that_others_finished(tmp_path, only_active):
    job = Job().run(devices={6: 27})
    job.done[6] -= 6
    found = diagnose(job.write(tmp_path, only_active=only_active))
    assert culprits(tmp_path) == missing(6) and "Its device has stopped" in found.verdict
    assert "CUDA" in found.findings[0].next_step


def test_a_device_that_never_starts_an_operation_needs_timing_to_be_named(tmp_path):
    job = Job().run(devices={6: 20})
    assert culprits(job.write(tmp_path, is_timed=True)) == missing(6)
    (finding,) = diagnose(job.write(tmp_path)).findings
    assert (finding.kind, finding.ranks) == ("stalled_operation", (6, 7))
    assert len(finding.victims) == 10


def test_of_the_ranks_in_a_stalled_operation_the_one_that_enqueued_less_is_blamed(tmp_path):
    assert culprits(Job().run({6: 22}, {6: 20}).write(tmp_path)) == missing(6)


def test_two_faults_of_different_kinds(tmp_path):
    assert culprits(Job().run({6: 22, 4: 20}, {6: 20}).write(tmp_path)) == missing(4, 6)


def test_a_coalesced_collective_that_is_never_marked_does_not_hide_a_rank(tmp_path):
    job = Job().run({4: 20}).write(tmp_path, only_active=True)
    document = Job().run({4: 20}).document(4)
    stale = next(x for x in document["entries"] if x["process_group"][1] == "TENSOR")
    document["entries"] = [stale | {"state": "scheduled", "retired": False}]
    (job / "trace_4").write_text(json.dumps(document))
    assert diagnose(tmp_path).verdict.startswith("Rank 4 never entered all_reduce number 10")


def test_a_gloo_rank_that_never_made_a_call_is_found_after_the_timeout(tmp_path):
    for rank in range(4):
        document = flight_recorder(rank, [1] * (rank != 2), [2] * (rank != 2))
        for entry in document["entries"]:
            entry |= {"profiling_name": "gloo:barrier", "state": "scheduled", "retired": True}
        (tmp_path / f"trace_{rank}").write_text(json.dumps(document))
    assert culprits(tmp_path) == missing(2)


def test_long_lists_of_ranks_are_shortened(tmp_path):
    job = Job(stages=1, replicas=40, num_steps=1).run({0: 8})
    (finding,) = diagnose(job.write(tmp_path, only_active=True)).findings
    assert any(x.startswith("39 ranks (2, 4, 6, 8, ...) wait for rank 0") for x in finding.evidence)
    assert len(finding.victims) == 79


def test_a_receive_that_was_posted_early_does_not_hide_a_rank_that_stopped(tmp_path):
    job = Job().run({4: 20})
    for rank in range(job.size):
        document = job.document(rank)
        if rank in (4, 5):  # both wait in the background for the next stage
            early = next(x for x in document["entries"] if "recv 1<-2" in x["profiling_name"])
            early |= {"state": "scheduled", "retired": False}
        (tmp_path / f"trace_{rank}").write_text(json.dumps(document))
    assert culprits(tmp_path) == missing(4)


@pytest.mark.parametrize("form", ["whole", "only active"])
def test_a_dump_that_is_missing_or_truncated(tmp_path, form):
    job = Job().run({4: 20})
    for rank in range(job.size):
        path = job.write(tmp_path, **FORMS[form]) / f"trace_{rank}"
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
        assert culprits(tmp_path) == missing(4)
    job.write(tmp_path).joinpath("trace_4").unlink()
    assert culprits(tmp_path) == missing(4) and "left no dump" in diagnose(tmp_path).verdict
    job.write(tmp_path)
    for rank in (1, 5, 7):  # killed by the launcher before they wrote their dumps
        (tmp_path / f"trace_{rank}").unlink()
    assert culprits(tmp_path) == missing(4)


def test_with_few_dumps_no_rank_is_blamed_for_having_none(tmp_path):
    Job().run({4: 20}).write(tmp_path)
    (finding,) = diagnose(tmp_path / "trace_5").findings
    assert finding.kind == "stalled_operation" and "no record from rank 4" in finding.summary


def test_a_deadlock_shows_its_cycle(tmp_path):
    job = Job(tensor=1, stages=4, replicas=1)
    job.programs[0].insert(0, job.programs[0][-1])  # rank 0 begins with a world all_reduce
    found = diagnose(job.run().write(tmp_path))
    assert culprits(tmp_path) == {("mismatch", rank) for rank in range(4)}
    assert found.findings[0].evidence[0] == (
        "the cycle: rank 0 waits for rank 1 in all_reduce number 1 of group '0'; "
        "rank 1 waits for rank 0 in recv from rank 0 in group '9' (PIPELINE)"
    )
    assert pictures_of(found).wait_graphs[0].cycle == (0, 1)


def test_the_ranks_behind_a_mismatch_are_not_blamed(tmp_path):
    job = Job(tensor=4, stages=2, replicas=1).run(devices={1: 15})
    job.programs[1][15].name = "broadcast"
    found = diagnose(job.write(tmp_path))
    assert culprits(tmp_path) == {("mismatch", 1)}
    assert pictures_of(found).wait_graphs[0].roots == {1: "made a different call"}


def test_durations_show_a_slow_device_although_the_hosts_enqueue_ahead(tmp_path):
    def ahead(rank, *times):
        document = flight_recorder(rank, *times, is_timed=True)
        for index, entry in enumerate(entries := document["entries"]):
            entry["time_created_ns"] = entries[index - index % 2]["time_created_ns"] + index % 2
            entry["frames"] = FRAMES
        return document

    write_job(tmp_path, ahead)
    (finding,) = diagnose(tmp_path).findings
    assert (finding.kind, finding.rank) == ("slow_rank", 2)
    assert finding.summary.endswith("The late call is made in `train_step` (train.py:0).")
    assert not any("no durations" in line for line in finding.evidence)


def hang_with_gloo(folder):
    import torch
    import torch.distributed as dist

    rank, values = int(os.environ["RANK"]), torch.ones(4)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=4)
    rows = [dist.new_group(x, group_desc="rows") for x in ([0, 1], [2, 3])][rank // 2]
    columns = [dist.new_group(x) for x in ([0, 2], [1, 3])][rank % 2]

    def step(groups=(rows, columns)):
        with suppress(RuntimeError):
            for group in groups:
                dist.all_reduce(values, group=group)

    def dump(name, num_entries, num_retired):
        recorder = torch._C._distributed_c10d
        while (
            len(entries := json.loads(recorder._dump_fr_trace_json())["entries"]) != num_entries
            or sum(each["retired"] for each in entries) != num_retired
        ):
            time.sleep(0.01)
        (folder / name / f"fr_{rank}").write_bytes(recorder._dump_fr_trace())
        while len(os.listdir(folder / name)) < 4:
            time.sleep(0.01)

    def in_background(*groups):
        (thread := threading.Thread(target=step, args=[groups])).start()
        return thread

    step()
    dump("healthy", 2, 2)

    # Rank 3 comes late. Ranks 1 and 2 wait for it, and rank 0 waits for rank 2.
    thread = in_background(*(rows, columns) * (rank != 3))
    dump("hung", *[(4, 3), (4, 3), (3, 2), (2, 2)][rank])
    step((rows, columns) * (rank == 3))
    thread.join()

    # Ranks 0 and 3 use their groups in the other order, and the calls time out.
    for group in (rows, columns):
        group.set_timeout(timedelta(seconds=1))
    step([columns if rank in (0, 3) else rows])
    dump("deadlocked", 5, 5)


@pytest.mark.slow
def test_dumps_of_real_gloo_jobs(tmp_path):
    for name in ("healthy", "hung", "deadlocked"):
        (tmp_path / name).mkdir()
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    launcher.spawn(hang_with_gloo, 4, args=[tmp_path], env=env, timeout_s=200)
    assert culprits(tmp_path / "healthy") == set()

    (finding,) = diagnose(tmp_path / "hung").findings
    assert (finding.kind, finding.rank, finding.victims) == ("missing_rank", 3, (0, 1, 2))
    assert "made that call in `step` (" in finding.summary
    assert "rank 2 waits for rank 3 in all_reduce number 2 of group '2' (rows)" in finding.evidence
    assert any(line.startswith("the stack of ranks 0-2: `step`") for line in finding.evidence)

    found = diagnose(tmp_path / "deadlocked")
    assert {each.kind for each in found.findings} == {"mismatch"}
    assert pictures_of(found).wait_graphs[0].cycle == (0, 2, 3, 1)
