"""Find the slowdowns that no single rank causes: a heavy stage, uneven work, and pauses.

Each is a pattern in the ranks' own times. It is a finding only if a replay without it is clearly
faster. So a pipeline's bubbles are none, and neither is what all ranks do at the same time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from collectives.diagnosis.findings import Finding
from collectives.diagnosis.replay import Replay
from collectives.diagnosis.typical import Typical
from hixl.base.arrays import Array
from hixl.base.phrases import count, name_ranks, seconds, sentence

_MIN_STAGE_EXCESS = 1.1  # times the work of the average stage
_MIN_STAGE_GAIN, _MIN_GAIN = 1.05, 1.1  # how many times faster the replay must be
_NUM_PERIODS = 4  # a stage must have more work in each, or else its ranks became slow
_MIN_SERIES = 5  # operations
_MIN_PAUSE_S, _MIN_PAUSE_DEVIATIONS = 0.02, 10
_MIN_PAUSES = 5
_MIN_DEVIATION_S, _MIN_DEVIATION = 1e-3, 0.1  # the second is a share of a rank's work


class Fault(NamedTuple):
    """A finding, and how much it adds to each operation's own time."""

    finding: Finding
    excess_s: Array


def stage_loads(replay: Replay, stages: list[tuple[int, ...]]) -> Array:
    """Return each stage's work as a multiple of the average stage's, in each period of the job.

    A stage's work is that of its least busy rank, so that one slow rank does not count.
    """
    work_s = _work_s(replay, replay.own_s)
    edges = np.linspace(replay.bounds[:-1], replay.bounds[1:] - 1, _NUM_PERIODS + 1).astype(int)
    elapsed_s = np.diff(replay.gather(lambda trace: trace.arrival_s, np.float64)[edges], axis=0)
    busy = np.diff(np.cumsum(work_s, dtype=np.float64)[edges], axis=0) / elapsed_s.clip(1e-9)
    by_rank = {trace.rank: column for trace, column in zip(replay.traces, busy.T, strict=True)}
    known = [[by_rank[rank] for rank in ranks if rank in by_rank] for ranks in stages]
    if not stages or not all(known):
        return np.ones((len(stages), _NUM_PERIODS))
    loads = np.array([np.min(each, axis=0) for each in known])
    return loads / loads.mean(axis=0).clip(1e-12)


def find_heavy_stages(
    replay: Replay, typical: Typical, own_s: Array, stages: list[tuple[int, ...]], late: set[int]
) -> Iterator[Fault]:
    """`late` are ranks that others wait for, but that are no slower than the rest of their stage.

    A stage of one rank is left to `find_late_ranks`, since its device may be slow instead.
    """
    if not stages or len(stages[0]) < 2:
        return
    loads = stage_loads(replay, stages)
    heavy = [
        stage
        for stage, ranks in enumerate(stages)
        if loads[stage].min() >= _MIN_STAGE_EXCESS or late.issuperset(ranks)
    ]
    if not heavy:
        return
    excess_s = own_s - typical.balanced(own_s)
    before_s, after_s = (replay.run(x, replay.transfer_s) for x in (own_s, own_s - excess_s))
    if before_s < _MIN_STAGE_GAIN * after_s:
        return
    is_light = ~replay.is_of(rank for stage in heavy for rank in stages[stage])
    works_s = [own_s[replay.is_of(ranks)].sum() / len(ranks) for ranks in stages]
    works = ", ".join(seconds(each / np.median(replay.num_steps)) for each in works_s[:32])
    surplus = loads.mean(axis=1) - 1
    for stage in heavy:
        part = float(surplus[stage] / surplus[heavy].sum())
        what = (
            f"pipeline stage {stage} ({name_ranks(stages[stage])}) has {surplus[stage]:.0%} more "
            "work than the average stage, so the other stages wait for it"
        )
        evidence = (
            f"from the first stage on, a rank's work in a step takes {works}",
            "every rank of the stage takes longer, throughout the job, so no single device is slow",
        )
        lost_s = part * (before_s - after_s)
        finding = _finding(replay, "heavy_stage", what, evidence, lost_s, stages[stage], stage)
        yield Fault(finding, excess_s * (replay.is_of(stages[stage]) + part * is_light))


def find_variation(replay: Replay, typical: Typical, own_s: Array) -> Iterator[Fault]:
    """Compare each own time with the same rank's, at the same place in the other steps."""
    series, work_s = typical.series, _work_s(replay, own_s)
    extra_s = (work_s - series.median(work_s)) * (series.size >= _MIN_SERIES)
    deviation_s = series.median(np.abs(extra_s))
    is_pause = extra_s >= np.maximum(_MIN_PAUSE_S, _MIN_PAUSE_DEVIATIONS * deviation_s)
    pauses_s = (own_s - series.median(own_s)).clip(0) * is_pause if is_pause.any() else 0 * own_s
    yield from _find_pauses(replay, typical, own_s, pauses_s)

    own_s, work_s = own_s - pauses_s, work_s - extra_s * is_pause
    if not _variation(replay, work_s, deviation_s).any():  # saves the next two sorts
        return
    # A core whose speed changes now and then deviates too, but little from one step to the next.
    deviation_s = np.minimum(deviation_s, series.median(series.change(work_s)) / np.sqrt(2))
    deviations = _variation(replay, work_s, deviation_s)
    if not (is_uneven := deviations > 0).any():
        return
    # On a busy host, more work also means more waiting for a core.
    stretch = (replay.sum_by_rank(own_s) / replay.sum_by_rank(work_s).clip(1e-9))[replay.rows]
    excess_s = (work_s - typical.types.mean(work_s)) * stretch * (deviation_s >= _MIN_DEVIATION_S)
    excess_s = np.minimum(excess_s, own_s)
    before_s, after_s = (replay.run(x, replay.transfer_s) for x in (own_s, own_s - excess_s))
    if replay.recorded_s >= _MIN_GAIN * (replay.recorded_s - before_s + after_s):
        ranks = _ranks(replay, is_uneven)
        what = (
            f"the work of {name_ranks(ranks)} is uneven: it varies by about "
            f"{np.median(deviations[is_uneven]):.0%} from step to step, and the rank that the "
            "others wait for keeps changing"
        )
        evidence = ("the ranks' work varies at different times, as with sequences of mixed length",)
        finding = _finding(replay, "uneven_work", what, evidence, before_s - after_s, ranks)
        yield Fault(finding, excess_s)


def _variation(replay: Replay, work_s: Array, deviation_s: Array) -> Array:
    """Return the share by which each rank's work varies. It is 0 if too little, or too few, do."""
    total_s = replay.sum_by_rank(deviation_s * (deviation_s >= _MIN_DEVIATION_S))
    shares = total_s / replay.sum_by_rank(work_s).clip(1e-9)
    is_uneven = shares >= _MIN_DEVIATION
    return shares * is_uneven * (is_uneven.sum() >= max(2, len(shares) / 2))


def _find_pauses(
    replay: Replay, typical: Typical, own_s: Array, pauses_s: Array
) -> Iterator[Fault]:
    counts = replay.sum_by_rank(pauses_s > 0)
    if np.mean(counts > 0) <= 0.5 or counts.sum() < _MIN_PAUSES:
        return
    # Count only what the ranks would save by pausing at the same time.
    together_s = own_s - pauses_s + typical.series.mean(pauses_s)
    before_s = replay.run(own_s, replay.transfer_s)
    if before_s < _MIN_GAIN * replay.run(together_s, replay.transfer_s):
        return
    ranks, lengths_s = _ranks(replay, counts > 0), pauses_s[pauses_s > 0]
    what = (
        f"{name_ranks(ranks)} pause at different times, typically for "
        f"{seconds(np.median(lengths_s))}, and the other ranks wait each time"
    )
    every = np.median((replay.num_steps / counts.clip(1))[counts > 0])
    evidence = (
        f"there were {count(len(lengths_s), 'pause')}, of up to {seconds(lengths_s.max())}; "
        f"a rank pauses about once in {count(max(1, round(every)), 'step')}",
    )
    lost_s = before_s - replay.run(own_s - pauses_s, replay.transfer_s)
    yield Fault(_finding(replay, "pauses", what, evidence, lost_s, ranks), pauses_s)


def _work_s(replay: Replay, own_s: Array) -> Array:
    """Leave out the waits for a core: on a busy host they vary, and look like pauses."""
    queued_s = replay.gather(lambda trace: trace.queued_s, np.float32)
    return own_s * (1 - queued_s / replay.own_s.clip(1e-9))


def _ranks(replay: Replay, is_chosen: Array) -> tuple[int, ...]:
    return tuple(replay.traces[row].rank for row in np.flatnonzero(is_chosen))


def _finding(
    replay: Replay,
    kind: str,
    what: str,
    evidence: tuple[str, ...],
    lost_s: float,
    ranks: tuple[int, ...],
    stage: int | None = None,
) -> Finding:
    share = min(1, lost_s / replay.recorded_s)
    cost = f"This has cost the job {seconds(lost_s)}, or {share:.0%} of its time."
    return Finding(
        kind=kind,
        ranks=ranks,
        stage=stage,
        summary=f"{sentence(what)} {cost}",
        evidence=evidence,
        lost_s=lost_s,
        lost_share=share,
    )
