"""Compute a job's slowdown, and what each finding costs, by replaying the job without it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from collectives.diagnosis.findings import Finding, worst_first
from collectives.diagnosis.imbalance import find_heavy_stages, find_variation, stage_loads
from collectives.diagnosis.replay import Replay
from collectives.diagnosis.stages import pipeline_stages
from collectives.diagnosis.timeline import Timeline
from collectives.diagnosis.typical import Typical
from hixl.base.arrays import Array

_MAX_REPLAYED = 10_000_000  # operations times findings. Further findings get no share

# Returns what a finding adds to the own times, and to the transfer times.
_Excess: TypeAlias = Callable[[], tuple[Array | float, Array | float]]


class Costs(NamedTuple):
    findings: list[Finding]
    slowdown: float | None  # None if the job cannot be replayed


def find_costs(timeline: Timeline, late: list[Finding], links: list[Finding]) -> Costs:
    """Add the findings that need a replay to those of late ranks and slow links, and price all."""
    replay = Replay(timeline)
    if not replay.is_faithful:
        return Costs([*late, *links], None)
    stages = pipeline_stages(timeline)
    typical = Typical(replay, stages)
    late, excused = _judge_by_stage(replay, stages, late)
    excesses: dict[Finding, _Excess] = {}

    # Remove one kind of fault after the other, so that none is counted twice.
    own_s, transfer_s = replay.own_s, replay.transfer_s
    if late:
        is_late = replay.is_of(each.rank for each in late if each.rank is not None)
        late_s = (own_s - typical.healthy(own_s, is_late)).clip(0) * is_late
        excesses |= {each: partial(_of_rank, replay, late_s, each) for each in late}
        own_s = own_s - late_s
    for find in (partial(find_heavy_stages, stages=stages, late=excused), find_variation):
        for finding, excess_s in list(find(replay, typical, own_s)):
            excesses[finding] = partial(_of_own_time, excess_s)
            own_s = own_s - excess_s
    max_findings = max(1, _MAX_REPLAYED // len(own_s))
    for each in worst_first(links)[:max_findings]:
        excesses[each] = partial(_of_link, replay, each)
        transfer_s = transfer_s - excesses[each]()[1]

    # The ideal job has the recorded total of work, divided as in the job without faults.
    own_s, transfer_s = typical.even(own_s), typical.types.median(transfer_s)
    ideal_s = replay.run(own_s * (replay.own_s.sum() / max(own_s.sum(), 1e-9)), transfer_s)
    findings = worst_first([*excesses, *links])
    if findings:
        price = partial(_priced, replay, own_s, transfer_s, replay.run(own_s, transfer_s))
        findings[:max_findings] = [price(x, excesses[x]) for x in findings[:max_findings]]
    return Costs(findings, _ratio(replay.recorded_s, ideal_s))


def _priced(
    replay: Replay,
    healthy_own_s: Array,
    healthy_transfer_s: Array,
    healthy_s: float,
    finding: Finding,
    excess: _Excess,
) -> Finding:
    """Replay the job without the finding, and a healthy job with only the finding."""
    own_s, transfer_s = excess()
    without_s = replay.run(replay.own_s - own_s, replay.transfer_s - transfer_s)
    alone_s = replay.run(healthy_own_s + own_s, healthy_transfer_s + transfer_s)
    share = float(np.clip((alone_s - healthy_s) / max(replay.recorded_s - healthy_s, 1e-9), 0, 1))
    share, speedup = round(share, 3), _ratio(replay.recorded_s, without_s)
    line = (
        f"by itself, this causes {share:.0%} of the job's slowdown; with only this fixed, a replay "
        f"of the job runs {speedup:.2f} times as fast"
    )
    evidence = (*finding.evidence[:1], line, *finding.evidence[1:])
    return replace(finding, slowdown_share=share, speedup=speedup, evidence=evidence)


def _ratio(longer_s: float, shorter_s: float) -> float:
    return round(max(1.0, longer_s / max(shorter_s, 1e-9)), 3)


def _of_own_time(excess_s: Array) -> tuple[Array, float]:
    return excess_s, 0


def _of_rank(replay: Replay, late_s: Array, finding: Finding) -> tuple[Array, float]:
    assert finding.rank is not None
    return late_s * replay.is_of([finding.rank]), 0


def _of_link(replay: Replay, finding: Finding) -> tuple[float, Array]:
    """Shorten, by the finding's delay, the operations in which all its ranks take part."""
    peers = replay.gather(lambda trace: trace.operations["peer"], np.int32)
    is_affected = np.ones(len(peers), bool)
    for rank in (finding.rank, finding.src, finding.dst):
        if rank is not None:
            takes_part = replay.is_of([rank]) | (peers == rank)
            is_affected &= np.bincount(replay.meetings, takes_part)[replay.meetings] > 0
    return 0, replay.transfer_s.clip(0, finding.delay_s) * is_affected


def _judge_by_stage(
    replay: Replay, stages: list[tuple[int, ...]], late: list[Finding]
) -> tuple[list[Finding], set[int]]:
    """Set apart the ranks that are late only by the work that their whole stage always has."""
    if not stages or not late:
        return late, set()
    surplus = stage_loads(replay, stages) - 1
    has_more = surplus.min(axis=1) > np.abs(surplus).max(axis=1) / 3
    busy = replay.sum_by_rank(replay.gather(lambda x: x.work_s, np.float32)) / replay.spans_s
    ranks = (trace.rank for trace in replay.traces)
    work_s = dict(zip(ranks, busy * np.median(replay.spans_s), strict=True))
    suspects = {
        rank: stage for stage, ranks in enumerate(stages) if has_more[stage] for rank in ranks
    }
    kept, excused = [], set()
    for each in late:
        if each.rank not in suspects or each.rank not in work_s:
            kept.append(each)
            continue
        stage = suspects[each.rank]
        least_s = min(work_s.get(rank, np.inf) for rank in stages[stage])
        if len(stages[stage]) == 1:
            kept.append(_as_slow_or_heavy(each, stage))
        elif work_s[each.rank] - least_s >= (each.lost_s or 0) / 2:
            kept.append(each)
        else:
            excused.add(each.rank)
    return kept, excused


def _as_slow_or_heavy(finding: Finding, stage: int) -> Finding:
    caveat = (
        f"pipeline stage {stage} has no other rank, so a stage with more work would look the same"
    )
    advice = (
        f"Check whether stage {stage} has more work than the others, and if so move layers from "
        f"it; otherwise run rank {finding.rank} on another device or host."
    )
    return replace(finding, evidence=(*finding.evidence, caveat), next_step=advice)
