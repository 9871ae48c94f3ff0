"""Real jobs that hang, lose a rank, make mismatched calls or produce NaN."""

import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import collectives
import hixl
import launcher
from collectives.diagnosis import diagnose
from hixl.trace.dumps import decode
from hixl.trace.records import Status
from tests.collectives.diagnosis.support import culprits
from tests.support import PATHS, caught


def fail(function, folder, nprocs=4, **options):
    caught(launcher.spawn, function, nprocs, trace=folder, **options)
    return diagnose(folder)


def join(timeout_s=1.5):
    comm = collectives.init()
    comm.timeout_s = timeout_s
    return comm


def ten_reductions():
    comm, values = join(), np.ones(8, "float32")
    for _ in range(10):
        comm.all_reduce(values, "max")
    return bool(np.isnan(values).any())


@pytest.mark.parametrize("path", ["shm", pytest.param("both", marks=pytest.mark.slow)])
def test_the_rank_that_never_entered_is_named_with_the_state_of_every_rank(tmp_path, path):
    found = fail(ten_reductions, tmp_path, inject=["hang=2:5"], **PATHS[path])
    (finding,) = found.findings
    assert (finding.kind, finding.rank, finding.onset_sequence) == ("missing_rank", 2, 5)
    assert found.verdict.startswith("Rank 2 never entered all_reduce number 5 of group 'world'")
    assert finding.evidence[:2] == (
        "ranks 0, 1, 3: timed out in all_reduce number 5 of group 'world'",
        "rank 2: last finished all_reduce number 4 of group 'world'",
    )
    assert "Who waited" not in found.to_html()  # earlier waits would point at another rank


def overlapping_groups():
    """No rank times out here, so rank 4 exits to make the launcher end the job."""
    comm = collectives.init()
    groups = [comm.split(None if comm.rank == 4 else x) for x in (comm.rank // 2, comm.rank % 2)]
    if comm.rank == 4:
        time.sleep(1)
        raise SystemExit(1)
    while True:
        for group in groups:
            group.barrier()


@pytest.mark.parametrize(("fault", "ending"), [("kill", "killed by SIGKILL"), ("hang", "stopped")])
@pytest.mark.slow
def test_ranks_that_wait_indirectly_are_not_blamed(tmp_path, fault, ending):
    found = fail(overlapping_groups, tmp_path, 5, inject=[f"{fault}=3:9"])
    assert [(each.kind, each.rank) for each in found.findings] == [("missing_rank", 3)]
    assert ending in found.verdict


@pytest.mark.slow
def test_a_restarted_job_is_not_killed_again_and_keeps_the_first_dumps(tmp_path):
    launcher.spawn(ten_reductions, 2, trace=tmp_path, inject=["kill=1:3"], max_restarts=1)
    assert culprits(tmp_path) == set() and "earlier job or attempt" in diagnose(tmp_path).notes[0]
    assert culprits(tmp_path / "rank0.trace", tmp_path / "rank1.trace") == {("missing_rank", 1)}


def stop_inside():
    comm = join()
    if comm.rank == 1:
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGSTOP]).start()
    else:
        time.sleep(0.8)
    comm.all_reduce(np.ones(1 << 20))


@pytest.mark.slow
def test_a_rank_that_stops_inside_an_operation(tmp_path):
    found = fail(stop_inside, tmp_path, 3)
    assert culprits(tmp_path) == {("missing_rank", 1)} and "never finished" in found.verdict


def never_join():
    time.sleep(60 * (os.environ["RANK"] == "1"))
    collectives.init(timeout_s=1.5)


@pytest.mark.slow
def test_a_rank_that_never_joins_has_a_dump_too(tmp_path):
    found = fail(never_join, tmp_path, 2)
    assert culprits(tmp_path) == {("missing_rank", 1)} and not found.notes


def relay():
    comm, values = join(), np.ones(4)
    while True:
        if comm.rank > 0:
            comm.recv(values, comm.rank - 1)
        if comm.rank < comm.size - 1:
            comm.send(values, comm.rank + 1)
        comm.barrier()


@pytest.mark.slow
def test_a_hang_in_a_pipeline(tmp_path):
    fail(relay, tmp_path, inject=["hang=1:5"])
    assert culprits(tmp_path) == {("missing_rank", 1)}


def differ():
    comm = join()
    with suppress(hixl.MismatchError):
        comm.all_reduce(np.ones(9 if comm.rank == 1 else 8, "float32"))
    comm.barrier()


def test_the_rank_with_a_different_call_is_named(tmp_path):
    launcher.spawn(differ, 3, trace=tmp_path)
    assert culprits(tmp_path) == {("mismatch", 1)}
    assert "Rank 1 called all_reduce (dtype float32, count 9, op sum)" in diagnose(tmp_path).verdict
    (tmp_path / "rank1.trace").unlink()
    assert culprits(tmp_path) == {("mismatch", 1)}


def cross():
    comm = join()
    other = comm.split(0)
    (other if comm.rank == 2 else comm).barrier()


@pytest.mark.slow
def test_ranks_that_wait_for_each_other_in_different_groups(tmp_path):
    found = fail(cross, tmp_path, 3)
    assert culprits(tmp_path) == {("mismatch", 2)} and "wait for each other" in found.verdict


def chain_to_a_deadlock():
    comm = join()
    comm.recv(np.ones(1), [1, 0, 0, 2][comm.rank])


def test_only_the_ranks_in_the_cycle_are_blamed_for_a_deadlock(tmp_path):
    fail(chain_to_a_deadlock, tmp_path)
    assert culprits(tmp_path) == {("mismatch", 0), ("mismatch", 1)}

    # Edit the dumps to look like a network failure while both sides wait, which is hard to time.
    for path in tmp_path.glob("*.trace"):
        dump = decode(path.read_bytes())
        operations = dump.operations.copy()
        operations["status"][operations["status"] == Status.TIMED_OUT] = Status.PEER_LOST
        replace(dump, operations=operations).save(path)
    assert culprits(tmp_path) == {("missing_rank", 0)}
    assert diagnose(tmp_path).verdict.startswith("Rank 0 lost its connection to ranks 1, 2 in ")


def die_waiting():
    comm = join(30)
    if comm.rank == 0:
        threading.Timer(1.5, os.kill, [os.getpid(), signal.SIGKILL]).start()
    comm.recv(np.ones(1), 1 - comm.rank)


def test_a_rank_that_is_killed_while_it_waits_is_missing(tmp_path):
    fail(die_waiting, tmp_path, 2)
    assert culprits(tmp_path) == {("missing_rank", 0)}


def poll_and_listen(folder):
    comm, values = join(30), np.ones(1)
    pending = comm.nonblocking.recv(values, 1 - comm.rank)
    time.sleep(1.5)
    hixl.trace.dump(folder / f"listening{comm.rank}")
    comm.send(values + 1, 1 - comm.rank)
    pending.wait()
    comm.timeout_s = 0.05
    caught(comm.recv, values, 1 - comm.rank, tag=1)
    time.sleep(0.5)


@pytest.mark.slow
def test_a_background_receive_and_a_final_poll_are_not_hangs(tmp_path):
    launcher.spawn(poll_and_listen, 2, args=[tmp_path], trace=tmp_path / "end")
    assert culprits(*tmp_path.glob("listening*")) == culprits(tmp_path / "end") == set()


def spread_nan():
    comm, values = collectives.init(), np.ones(8, "float32")
    groups = comm.split(comm.rank // 2), comm.split(comm.rank % 2)
    for step in range(100):  # more operations than the trace's ring buffer holds
        hixl.trace.step(step)
        for group in groups:
            group.all_reduce(values, "avg")
    return bool(np.isnan(values[0]))


def test_the_first_rank_with_a_nan_is_named_however_far_it_has_spread(tmp_path):
    env = {"HIXL_CHECK_FINITE": "1", "HIXL_TRACE_RECORDS": "64"}
    assert all(launcher.spawn(spread_nan, 4, trace=tmp_path, inject=["nan=3:7"], env=env))
    (finding,) = [each for each in diagnose(tmp_path).findings if each.kind == "non_finite"]
    assert (finding.rank, finding.onset_step) == (3, 7)


def test_inputs_are_not_checked_unless_that_is_asked_for(tmp_path):
    assert all(launcher.spawn(ten_reductions, 2, trace=tmp_path, inject=["nan=1:3"]))
    assert culprits(tmp_path) == set()


def test_a_healthy_job_that_is_stopped_has_no_finding(tmp_path):
    def forever():
        comm = collectives.init()
        while True:
            time.sleep(0.05)
            comm.barrier()

    assert fail(forever, tmp_path, 3, timeout_s=3).findings == []
