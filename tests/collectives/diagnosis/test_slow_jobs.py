"""Real jobs with injected faults. Delays are several steps long, to stand out on a busy machine."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

import collectives
import hixl
import launcher
from benchmarks.training import train
from collectives.diagnosis import diagnose
from tests.collectives.diagnosis.support import culprits, load
from tests.support import PATHS, ZMQ


def run(folder, shape, *inject, nprocs=4, num_steps=24, marks=True, hot=None, **options):
    args = [shape, num_steps, 0.02, 0, 0, marks, hot]
    launcher.spawn(train, nprocs, args=args, trace=folder, inject=inject, **options)
    return folder


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.slow
def test_the_late_rank_is_reported_and_its_delay_is_not_transit_time(tmp_path, path):
    found = diagnose(run(tmp_path, "data_parallel", "slow-rank=1:50ms", marks=False, **PATHS[path]))
    (finding,) = found.findings
    assert (finding.kind, finding.rank, finding.operation) == ("slow_rank", 1, "all_reduce")
    assert 0.04 < finding.delay_s < 0.07 and 0.8 < finding.lost_s < 2
    assert found.verdict.startswith("Rank 1 has been")
    assert "late for each all_reduce of group 'world' since the start" in found.verdict
    waits = load(tmp_path / "rank0.trace").waits
    for_rank_1 = waits[waits["peer"] == 1]
    assert np.median(for_rank_1["waited_s"]) > 0.04 > 0.01 > np.median(for_rank_1["transit_s"])


@pytest.mark.parametrize("shape", ["data_parallel", "pipeline"])
@pytest.mark.slow
def test_a_healthy_job_has_no_finding(tmp_path, shape):
    assert culprits(run(tmp_path, shape, nprocs=[2, 2])) == set()


@pytest.mark.slow
def test_an_intermittent_fault_and_its_onset_are_found_with_two_ranks(tmp_path):
    found = diagnose(
        run(tmp_path, "buckets", "slow-rank=0:25ms:from=12:every=3", nprocs=2, num_steps=40)
    )
    (finding,) = found.findings
    assert (finding.kind, finding.rank, finding.onset_step) == ("slow_rank", 0, 12)
    assert "in 10 of 28 steps since step 12" in found.verdict


@pytest.mark.slow
def test_a_whole_server_can_be_slow(tmp_path):
    found = diagnose(run(tmp_path, "data_parallel", "slow-rank=2-3:40ms", nprocs=[2, 2]))
    assert {each.rank for each in found.findings} == {2, 3}
    assert "so all ranks of server 'server1' are affected" in found.verdict


@pytest.mark.parametrize("shape", ["tensor_by_data", "pipeline"])
@pytest.mark.slow
def test_ranks_that_pass_a_delay_on_are_not_blamed(tmp_path, shape):
    assert culprits(run(tmp_path, shape, "slow-rank=1:20ms", marks=False)) == {("slow_rank", 1)}


@pytest.mark.parametrize(
    ("shape", "fault", "options"),
    [
        ("data_parallel", "slow-link=1-0:40ms", {"nprocs": 2}),
        ("buckets", "slow-link=1-0:10MB/s", {}),
        ("buckets", "slow-link=1-0:10MB/s", {"env": ZMQ}),
        ("experts", "slow-link=1-0:30ms", {"nprocs": [1, 2]}),
    ],
)
@pytest.mark.slow
def test_a_slow_link_is_distinguished_from_a_slow_rank(tmp_path, shape, fault, options):
    assert culprits(run(tmp_path, shape, fault, **options)) == {("slow_link", 1, 0)}


@pytest.mark.slow
def test_a_slow_link_in_a_pipeline(tmp_path):
    assert culprits(run(tmp_path, "pipeline", "slow-link=1-2:15ms")) == {("slow_link", 1, 2)}


@pytest.mark.parametrize(("link", "kind"), [("{}-2", "slow_receiver"), ("2-{}", "slow_rank")])
@pytest.mark.slow
def test_when_all_links_of_a_rank_are_slow_the_rank_is_reported(tmp_path, link, kind):
    faults = [f"slow-link={link.format(peer)}:20ms" for peer in (0, 1, 3, 4, 5)]
    assert culprits(run(tmp_path, "data_parallel", *faults, nprocs=6)) == {(kind, 2)}


@pytest.mark.slow
def test_a_hot_expert_is_distinguished_from_a_slow_device(tmp_path):
    found = diagnose(run(tmp_path, "experts", "slow-rank=0:40ms", hot=(9, 0.9))).findings
    assert {(each.kind, each.rank, each.expert) for each in found} == {
        ("hot_expert", 2, 9),
        ("slow_rank", 0, None),
    }


def overlap(extra_s):
    """Rank 1 always starts the all_reduce 20 ms late, but the other rank is still computing."""
    comm, values = collectives.init(), np.zeros(8)
    for _ in range(15):
        time.sleep(before_s := (0.02 + extra_s) * (comm.rank == 1))
        pending = comm.nonblocking.all_reduce(values)
        time.sleep(0.06 - min(before_s, 0.02))
        pending.wait()


@pytest.mark.parametrize("extra_s", [0, 0.1])
@pytest.mark.slow
def test_only_a_wait_that_work_does_not_hide_counts(tmp_path, extra_s):
    launcher.spawn(overlap, 2, args=[extra_s], trace=tmp_path)
    assert culprits(tmp_path) == ({("slow_rank", 1)} if extra_s else set())


def test_a_slow_rank_is_named_even_without_its_dump(tmp_path):
    (run(tmp_path, "data_parallel", "slow-rank=2:60ms", num_steps=12) / "rank2.trace").unlink()
    assert culprits(tmp_path) == {("slow_rank", 2)} and "seems" in diagnose(tmp_path).verdict


def load_slowly():
    comm = collectives.init()
    for _ in range(12):
        with hixl.trace.span("step"):
            with hixl.trace.span("load"):
                time.sleep(0.002 + 0.04 * comm.rank)
            time.sleep(0.005)
        comm.barrier()


def test_the_evidence_names_the_span_that_holds_the_delay(tmp_path):
    launcher.spawn(load_slowly, 2, trace=tmp_path)
    assert "the span 'load' takes" in "\n".join(diagnose(tmp_path).findings[0].evidence)


def read_from_all(transport_of_last):
    comm, mine = collectives.init(), hixl.current_device().zeros(1 << 16, "uint8")
    with hixl.Engine(transport=transport_of_last if comm.rank == 2 else None) as engine:
        descriptors = comm.all_gather_values(engine.register(mine).descriptor)
        if comm.rank == 0:
            remotes = [engine.open(each) for each in descriptors[1:]]
            for _ in range(12):
                hixl.trace.step()
                for remote in remotes:
                    engine.read(mine, 0, remote, 0, mine.nbytes).wait()
        comm.barrier()


def test_transfers_show_a_slow_link_and_a_slow_path(tmp_path):
    launcher.spawn(read_from_all, 4, args=["zmq"], trace=tmp_path, inject=["slow-link=3-0:30ms"])
    found = {(each.kind, each.src, each.dst) for each in diagnose(tmp_path).findings}
    assert found == {("slow_link", 3, 0), ("slow_path", 2, 0)}


def lose_shared_memory():
    def refuse(*_):
        raise hixl.StaleHandleError("as in another container")

    if hixl.current_device().id == 2:
        collectives.runtime.links.open_segment = refuse
    collectives.init().barrier()


def test_a_rank_that_fell_back_to_sockets_is_named(tmp_path):
    launcher.spawn(lose_shared_memory, 3, trace=tmp_path)
    assert culprits(tmp_path) == {("slow_path", 2)}


def test_an_injected_fault_is_not_recorded_in_the_dumps(tmp_path, capfd):
    faults = "slow-rank=1:1234us", "slow-link=0-1:1234us", "kill=0:99"
    run(tmp_path, "data_parallel", *faults, nprocs=2, num_steps=3)
    headers = [path.read_bytes().partition(b"\n")[0] for path in sorted(tmp_path.glob("*.trace"))]
    assert len(headers) == 2
    assert not any(text in each for each in headers for text in (b"slow-", b"1234us", b"inject"))
    assert capfd.readouterr().err.count("never acted") == 1


def share_a_core_with_another_program():
    """The job has a core for each rank. Then both ranks move to one core, next to a busy loop."""
    comm, core = collectives.init(), min(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [core])
    busy = "import time\nwhile time.process_time() < 5: pass"
    with subprocess.Popen([sys.executable, "-c", busy]) as hog:
        os.nice(15)
        for _ in range(15):
            time.sleep(0.005 * (1 + comm.rank))
            comm.barrier()
        hog.kill()


def test_a_wait_for_a_core_that_another_program_holds_is_not_transit_time(tmp_path):
    launcher.spawn(share_a_core_with_another_program, 2, trace=tmp_path)
    dump = load(tmp_path / "rank0.trace")
    assert dump.operations["queued"].any() and np.quantile(dump.waits["transit_s"], 0.9) < 1e-3
    assert "slow_link" not in {each[0] for each in culprits(tmp_path)}
