"""A replay must predict what the job takes when it is simulated again without the fault."""

import json
import random
import time

import numpy as np
import pytest

import collectives
import launcher
from benchmarks.simulated import SimulatedFault, simulate
from collectives.diagnosis import diagnose
from collectives.diagnosis.verdict import pictures_of
from tests.collectives.diagnosis.pipelines import Pipeline
from tests.collectives.diagnosis.support import culprits, load, lockstep

formats = pytest.mark.parametrize("save", [Pipeline.save_table, Pipeline.save_dumps])


def slow(factors):
    return lambda rank, step, batch, usual_s: usual_s * factors.get(rank, 1)


def uneven(rank, step, batch, usual_s):
    return usual_s * random.Random(f"{rank % 2} {step} {batch}").uniform(0.3, 1.7)


def pausing(rank, step, batch, usual_s):
    return usual_s + 0.1 * (step % 12 == rank + 1 and batch == rank % 6)


def evened_out(job):
    return Pipeline(lambda *args, factor=job.mean_work: args[-1] * factor)


@formats
@pytest.mark.parametrize(("stages", "replicas"), [(2, 1), (3, 1), (4, 2), (6, 3)])
def test_bubbles_are_no_fault_and_no_slowdown(tmp_path, save, stages, replicas):
    found = diagnose(save(Pipeline(stages=stages, replicas=replicas), tmp_path))
    assert (found.findings, found.notes, found.num_steps) == ([], [], 24)
    assert found.slowdown < 1.02


@formats
@pytest.mark.parametrize(
    ("work", "kind", "who", "is_removed"),
    [
        (slow({2: 2}), "slow_rank", (2, None, None), True),
        (slow({6: 1.6, 7: 1.6}), "heavy_stage", (None, (6, 7), 3), False),
        (slow({0: 1.8, 1: 1.8}), "heavy_stage", (None, (0, 1), 0), False),
        (uneven, "uneven_work", (None, tuple(range(8)), None), False),
        (pausing, "pauses", (None, tuple(range(8)), None), True),
    ],
)
def test_each_fault_has_its_kind_and_its_cost(tmp_path, save, work, kind, who, is_removed):
    job = Pipeline(work)
    found, ideal = diagnose(save(job, tmp_path)), evened_out(job)
    (finding,) = found.findings
    assert (finding.kind, finding.rank, finding.ranks, finding.stage) == (kind, *who)
    assert found.slowdown == pytest.approx(job.seconds / ideal.seconds, rel=0.03)
    fixed = Pipeline() if is_removed else ideal
    assert finding.speedup == pytest.approx(job.seconds / fixed.seconds, rel=0.04)
    assert finding.slowdown_share > 0.85


@formats
def test_a_slow_rank_in_a_heavy_stage_is_a_finding_of_its_own(tmp_path, save):
    job, only_heavy = Pipeline(slow({6: 1.6, 7: 2.6})), Pipeline(slow({6: 1.6, 7: 1.6}))
    rank, stage = diagnose(save(job, tmp_path)).findings
    assert (rank.kind, rank.rank, stage.kind, stage.stage) == ("slow_rank", 7, "heavy_stage", 3)
    assert rank.speedup == pytest.approx(job.seconds / only_heavy.seconds, rel=0.03)
    assert rank.slowdown_share > stage.slowdown_share > 0.1


def test_a_stage_that_becomes_slow_has_slow_ranks(tmp_path):
    job = Pipeline(lambda rank, step, _, usual_s: usual_s * (1 + (rank in (4, 5) and step >= 10)))
    assert culprits(job.save_dumps(tmp_path)) == {("slow_rank", 4), ("slow_rank", 5)}


def test_a_stage_of_one_rank_may_be_slow_or_heavy(tmp_path):
    (finding,) = diagnose(Pipeline(slow({2: 2}), replicas=1).save_dumps(tmp_path)).findings
    assert (finding.kind, finding.rank) == ("slow_rank", 2)
    assert "a stage with more work would look the same" in finding.evidence[-1]


def test_two_slow_ranks_each_have_a_share_but_only_the_slower_gives_a_gain(tmp_path):
    job = Pipeline(slow({0: 3, 1: 2}), stages=1, replicas=4)
    first, second = diagnose(job.save_dumps(tmp_path)).findings
    assert (first.rank, second.rank) == (0, 1)
    assert (first.slowdown_share, second.slowdown_share) == pytest.approx((1, 0.5), abs=0.03)
    assert (first.speedup, second.speedup) == pytest.approx((1.49, 1), abs=0.03)


@pytest.mark.parametrize(
    "work",
    [
        lambda rank, step, batch, usual_s: usual_s + 0.2 * (step % 6 == 3 and batch == 0),
        lambda rank, step, batch, usual_s: uneven(0, step, batch, usual_s),
    ],
)
def test_what_all_ranks_do_together_is_no_fault(tmp_path, work):
    found = diagnose(Pipeline(work, stages=1, replicas=4).save_dumps(tmp_path))
    assert found.findings == [] and found.slowdown < 1.02


def test_cores_whose_speed_changes_now_and_then_are_no_uneven_work(tmp_path):
    def work(rank, step, batch, usual_s):
        return usual_s * (1 + 0.25 * ((step // 4 + rank) % 3))

    found = diagnose(Pipeline(work, stages=1, replicas=3).save_dumps(tmp_path))
    assert found.findings == [] and found.slowdown > 1.15


def test_waits_for_a_core_are_no_pauses(tmp_path):
    job = Pipeline(lambda rank, step, batch, s: s + 0.2 * (step % 4 == rank and batch == 0), 1, 4)
    assert culprits(job.save_dumps(tmp_path)) == {("pauses", None)}
    for path in tmp_path.iterdir():
        dump = load(path)
        dump.operations = operations = dump.operations.copy()
        own_s = (operations["arrival"][1:] - operations["end"][:-1]) * 1e-9
        operations["queued"][1:] = (own_s > 0.3) * 255 * 0.4 / own_s.clip(0.4)
        dump.save(path)
    assert culprits(tmp_path) == set()


def test_rings_that_hold_different_steps_give_the_same_slowdown(tmp_path):
    whole = diagnose(Pipeline(slow({6: 1.6, 7: 1.6}), num_steps=40).save_dumps(tmp_path))
    for path in tmp_path.iterdir():
        dump = load(path)
        dump.operations, dump.num_dropped = dump.operations[-400:], 1
        dump.save(path)
    wrapped = diagnose(tmp_path)
    assert [(each.kind, each.stage) for each in wrapped.findings] == [("heavy_stage", 3)]
    assert wrapped.slowdown == pytest.approx(whole.slowdown, rel=0.03)


def test_a_slow_link_has_a_cost(tmp_path):
    simulate(tmp_path, 16, 400, SimulatedFault(0.5, receiver=5), jitter=0.002)
    (finding,) = (found := diagnose(tmp_path)).findings
    assert (found.slowdown, finding.speedup) == pytest.approx((1.48, 1.48), rel=0.05)


def save_profiles(folder, names, **options):
    for rank, times in enumerate(zip(*lockstep(**options), strict=True)):
        events = [
            {"ph": "X", "name": names[rank], "ts": 1e6 * (start + rank), "dur": 1e6 * (end - start)}
            for start, end in zip(*times, strict=True)
        ]
        trace = {"traceEvents": events, "distributedInfo": {"rank": rank}}
        (folder / f"{rank}.json").write_text(json.dumps(trace))
    return folder


def test_profiler_traces_are_replayed(tmp_path):
    found = diagnose(save_profiles(tmp_path, ["gloo:all_reduce"] * 4, late=[2])).to_dict()
    assert found["slowdown"] == pytest.approx(31 / 16, rel=0.02)
    assert found["findings"][0]["speedup"] == pytest.approx(31 / 11, rel=0.02)


def test_there_is_no_slowdown_where_the_dependencies_are_unknown(tmp_path):
    assert diagnose(save_profiles(tmp_path, ["gloo:send", "gloo:recv"], size=2)).slowdown is None


def pause_in_turn():
    comm, values = collectives.init(), np.zeros(8)
    for step in range(30):
        time.sleep(0.005 + 0.15 * (step % 8 == 1 + 4 * comm.rank))
        comm.nonblocking.all_reduce(values).wait()


def test_a_real_job_whose_ranks_pause_in_turn(tmp_path):
    launcher.spawn(pause_in_turn, 2, trace=tmp_path)
    (finding,) = diagnose(tmp_path).findings
    assert (finding.kind, finding.ranks) == ("pauses", (0, 1))
    assert finding.lost_s == pytest.approx(7 * 0.15, rel=0.3)


@pytest.mark.parametrize(
    ("queued", "slow_ranks"), [((0.6, 0.4, 0.4), set()), ((2, 0.4, 0.4), {("slow_rank", 0)})]
)
def test_a_busy_host_is_no_fault_but_a_busy_core_is(tmp_path, queued, slow_ranks):
    Pipeline(lambda rank, _, __, s: s * (1 + queued[rank]), 1, 3).save_dumps(tmp_path)
    for path in tmp_path.iterdir():
        dump = load(path)
        ratio, dump.operations = queued[dump.process.rank], dump.operations.copy()
        dump.operations["queued"] = 255 * ratio / (1 + ratio)
        dump.process = dump.process._replace(host="one")
        dump.save(path)
    assert culprits(tmp_path) == slow_ranks


@formats
@pytest.mark.parametrize("blamed", [(), (4,), (0, 1), (6, 7)])
def test_the_heat_map_is_dark_only_for_the_ranks_of_a_finding(tmp_path, save, blamed):
    found = diagnose(save(Pipeline(slow(dict.fromkeys(blamed, 2))), tmp_path))
    waits = pictures_of(found).heat_maps[0]
    assert tuple(np.flatnonzero(waits.values.max(axis=0) > waits.most / 4)) == blamed
