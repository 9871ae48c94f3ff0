"""Find slow ranks and hot experts.

A rank is the cause of a delay only if other ranks waited for it, and it also had more own time
(time outside communication) than they did. A rank that was late because it was waiting itself, in
another group or for an earlier pipeline stage, has no extra own time and is not reported.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from collectives.diagnosis.charts import Charts
from collectives.diagnosis.episodes import Baseline, Episode, find_episode
from collectives.diagnosis.evidence import describe_lateness
from collectives.diagnosis.findings import Finding, worst_first
from collectives.diagnosis.grid import Grid
from collectives.diagnosis.timeline import Timeline, lower_quartile
from hixl.base.arrays import Array
from hixl.base.phrases import seconds, sentence
from hixl.trace.records import Kind, Status

_MIN_OPERATIONS = 4
_ENOUGH_STEPS = 6  # with fewer, a result without findings gets a note
_MIN_SHARE_EXPLAINED = 0.6  # of a rank's extra time, by its extra tokens


def find_late_ranks(timeline: Timeline, charts: Charts) -> list[Finding]:
    grids = [Grid(sync_group) for sync_group in timeline.sync_groups]
    grids = [grid for grid in grids if grid.indices.shape[1] >= _MIN_OPERATIONS]
    timeline.is_too_short = all(len(grid.step_starts) < _ENOUGH_STEPS for grid in grids)
    # Prepare all grids before examining any, because a grid's sums include other groups.
    for grid in grids:
        _record_lateness(grid, charts)
        _explain_by_tokens(grid)
    findings = worst_first(
        [
            finding
            for grid in grids
            for finding in _examine(grid, charts)
            if not grid.sync_group.is_point_to_point or _works_more_than_median(timeline, finding)
        ]
    )
    if not timeline.has_end_times:
        caveat = (
            "these dumps have no durations, so a host whose clock runs ahead would give the same "
            "result; check that the hosts' clocks agree"
        )
        findings = [replace(each, evidence=(*each.evidence[1:], caveat)) for each in findings]
    return _unless_one_is_idle(timeline, findings) or list(_late_ranks_without_dumps(timeline))


def _works_more_than_median(timeline: Timeline, finding: Finding) -> bool:
    """A sender can have more work than its receiver, but still no more than most ranks."""
    assert finding.rank is not None and finding.lost_s is not None
    sample = list(timeline.traces.values())[:: 1 + len(timeline.traces) // 64]
    others = [trace for trace in sample if trace.rank != finding.rank]
    mine_s, *theirs_s = (
        trace.work_s[trace.arrival_s - trace.own_s >= (finding.onset_s or 0)].sum()
        for trace in (timeline.traces[finding.rank], *others)
    )
    return bool(mine_s - sorted(theirs_s)[(len(others) - 1) // 2] >= finding.lost_s / 2)


def _unless_one_is_idle(timeline: Timeline, findings: list[Finding]) -> list[Finding]:
    """If all ranks but one seem slow, keep only those that are clearly slower than the rest.

    That one rank is probably idle by design, like a parameter server.
    """
    servers = {rank: dump.process.server_id for rank, dump in timeline.dumps.items()}
    idle = servers.keys() - {each.rank for each in findings if each.kind == "slow_rank"}
    if len(idle) != 1 or len(servers) < 4 or list(servers.values()).count(servers[min(idle)]) == 1:
        return findings
    timeline.notes.append(
        f"rank {min(idle)} has less work than all other ranks and waits for them, "
        "so ranks that are all equally late are not reported"
    )
    usual_s = np.median([each.lost_s or 0 for each in findings])
    return [each for each in findings if (each.lost_s or 0) > 1.25 * usual_s]


def _late_ranks_without_dumps(timeline: Timeline) -> Iterator[Finding]:
    """Find a late rank that has no dump, from how long the other ranks waited for it."""
    for trace in timeline.traces.values() if len(timeline.dumps) < timeline.size else ():
        every, waits = trace.dump.operations, trace.dump.waits
        operations = every[waits["operation"]]
        is_counted = (operations["kind"] == Kind.COLLECTIVE) & (operations["sequence"] > 1)
        waits = waits[is_counted & (operations["status"] == Status.SUCCEEDED)]
        if len(waits) < _ENOUGH_STEPS or len(trace.arrival_s) < 3:
            continue
        waited_s = np.bincount(waits["peer"], waits["waited_s"] - waits["transit_s"])
        rank, (*rest_s, lost_s) = int(waited_s.argmax()), np.sort(waited_s).tolist()
        share = min(1, lost_s / max(float(np.ptp(trace.arrival_s[2:])), 1e-9))
        if rank not in timeline.dumps and share >= 0.2 and lost_s >= 3 * max(rest_s, default=0):
            yield Finding(
                kind="slow_rank",
                rank=rank,
                summary=sentence(
                    f"rank {rank}, whose dump is missing, seems to be late: rank {trace.rank} "
                    f"waited for it in collectives for {seconds(lost_s)} in total, or "
                    f"{share:.0%} of the time"
                ),
                evidence=(
                    f"only the dump of rank {rank} can show if it was waiting for another rank",
                ),
                lost_s=lost_s,
                lost_share=share,
            )


def _record_lateness(grid: Grid, charts: Charts) -> None:
    """Set `lateness_s`. Ranks leave together, so the one with the shortest call arrived last."""
    durations_s = grid.gather(trace.duration_s for trace in grid.traces)[:, 1:]
    blocked_s = grid.gather(trace.blocked_s for trace in grid.traces)[:, 1:]
    charts.add_waits([trace.rank for trace in grid.traces], durations_s, blocked_s)
    late_s = np.clip(-lower_quartile(-durations_s) - durations_s, 0, -lower_quartile(-blocked_s))
    for trace, indices, row_s in zip(grid.traces, grid.indices[:, 1:], late_s, strict=True):
        trace.lateness_s[indices[indices >= 0]] = row_s[indices >= 0]


def _explain_by_tokens(grid: Grid) -> None:
    """Set `load_s`, assuming that an expert's time grows at most linearly with its tokens."""
    if not (columns := np.flatnonzero(grid.is_after_experts)).size:
        return
    own_s = grid.sums_between_columns(trace.work_s for trace in grid.traces)[:, columns]
    rows = grid.gather(trace.operations["amount"] for trace in grid.traces)[:, columns + 1]
    usual_s, usual_rows = lower_quartile(own_s), lower_quartile(rows)
    with np.errstate(divide="ignore", invalid="ignore"):
        explained_s = np.fmin(own_s * (1 - usual_rows / rows), usual_s * (rows / usual_rows - 1))
    extra_s = own_s - usual_s
    is_load = (extra_s > 0) & (explained_s >= _MIN_SHARE_EXPLAINED * extra_s)
    for row, trace in enumerate(grid.traces):
        trace.load_s[grid.indices[row, columns + 1][is_load[row]]] = extra_s[row, is_load[row]]


def _examine(grid: Grid, charts: Charts) -> Iterator[Finding]:
    causes = {
        "slow_rank": grid.sums_between_columns(trace.work_s - trace.load_s for trace in grid.traces)
    }
    if grid.is_after_experts.any():
        causes["hot_expert"] = grid.sums_between_columns(trace.load_s for trace in grid.traces)
    own_s = {kind: grid.by_step(sums) for kind, sums in causes.items()}
    extra_s = {kind: each - lower_quartile(each) for kind, each in own_s.items()}
    late_s = grid.by_step(grid.sums_between_columns(trace.lateness_s for trace in grid.traces))
    total_s = np.clip(sum(extra_s.values()), 0, late_s)
    healthy_s = grid.step_lengths_s - np.fmax.reduce(total_s)
    if np.isnan(healthy_s).all():
        return
    step_s = float(np.nanmedian(healthy_s))
    charts.add_lateness(grid.traces, grid.indices[:, 1:][:, grid.step_starts], total_s, step_s)

    all_own_s = np.sum(list(own_s.values()), axis=0)
    for kind, extra in extra_s.items():
        baseline = Baseline(extra, step_s)
        delays_s = np.minimum(extra, late_s)
        num_hits = (delays_s >= baseline.thresholds_s[0]).sum(axis=1)
        for row in np.flatnonzero(num_hits > 2).tolist():
            episode = find_episode(delays_s[row], baseline)
            if episode is None or (
                grid.sync_group.is_point_to_point and _evens_out(own_s[kind], row, episode)
            ):
                continue
            yield describe_lateness(kind, grid, row, episode, all_own_s, delays_s[row])


def _evens_out(own_s: Array, row: int, episode: Episode) -> bool:
    """Check whether the extra time cancels out: pipeline stages work at different times."""
    since = own_s[:, episode.hits[0] : episode.hits[-1] + 1]
    net_s = np.nansum(since[row] - np.delete(since, row, axis=0)[0])
    return bool(net_s < episode.delay_s * len(episode.hits) / 2)
