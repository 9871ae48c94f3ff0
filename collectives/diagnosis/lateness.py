"""Slow ranks and hot experts.

A rank is to blame for a step only as far as both are true: others waited for it, and it spent
more time than they did on its own. One that was late because it had itself been waiting, in
another group or further up a pipeline, has no more own time than the rest.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from collectives.diagnosis.charts import Charts
from collectives.diagnosis.episodes import Background, Episode, find_episode
from collectives.diagnosis.evidence import describe_lateness
from collectives.diagnosis.findings import Finding, worst_first
from collectives.diagnosis.grid import Grid
from collectives.diagnosis.timeline import Timeline, quartile
from hixl.base.arrays import Array
from hixl.base.phrases import seconds, sentence
from hixl.trace.records import Kind, Status

_MIN_OPERATIONS = 4
_ENOUGH_STEPS = 6  # to vouch for a job
_MOSTLY = 0.6  # of a rank's extra time, that its extra tokens must explain


def find_late_ranks(timeline: Timeline, charts: Charts) -> list[Finding]:
    grids = [Grid(circle) for circle in timeline.circles()]
    grids = [grid for grid in grids if grid.indices.shape[1] >= _MIN_OPERATIONS]
    timeline.is_too_short = all(len(grid.step_starts) < _ENOUGH_STEPS for grid in grids)
    for grid in grids:  # all of them first: what a rank does in one group shows in its others
        _note_waiting(grid, charts)
        _explain_by_tokens(grid)
    findings = worst_first(
        [
            finding
            for grid in grids
            for finding in _examine(grid, charts)
            if not grid.circle.is_messages or _stands_out(timeline, finding)
        ]
    )
    if not timeline.has_ends:
        caveat = (
            "these dumps have no durations, so a host's clock that is ahead would look the same"
        )
        findings = [replace(each, evidence=(*each.evidence[1:], caveat)) for each in findings]
    return _unless_one_is_idle(timeline, findings) or list(_unseen(timeline))


def _stands_out(timeline: Timeline, finding: Finding) -> bool:
    """A rank may do more than the one it sends to, and yet no more than most of the job."""
    assert finding.rank is not None and finding.lost_s is not None
    sample = list(timeline.lanes.values())[:: 1 + len(timeline.lanes) // 64]
    others = [lane for lane in sample if lane.rank != finding.rank]
    mine_s, *theirs_s = (
        lane.work_s[lane.arrival_s - lane.own_s >= (finding.onset_s or 0)].sum()
        for lane in (timeline.lanes[finding.rank], *others)
    )
    return bool(mine_s - sorted(theirs_s)[(len(others) - 1) // 2] >= finding.lost_s / 2)


def _unless_one_is_idle(timeline: Timeline, findings: list[Finding]) -> list[Finding]:
    """If all but one seem slow, as beside a parameter server, only those that stand out are."""
    servers = {rank: dump.process.server_id for rank, dump in timeline.dumps.items()}
    idle = servers.keys() - {each.rank for each in findings if each.kind == "slow_rank"}
    if len(idle) != 1 or len(servers) < 4 or list(servers.values()).count(servers[min(idle)]) == 1:
        return findings
    timeline.notes.append(f"rank {min(idle)} does less than all the others, and waits for them")
    usual_s = np.median([each.lost_s or 0 for each in findings])
    return [each for each in findings if (each.lost_s or 0) > 1.25 * usual_s]


def _unseen(timeline: Timeline) -> Iterator[Finding]:
    """A rank that left no dump may still be known by how long the others waited for it."""
    for lane in timeline.lanes.values() if len(timeline.dumps) < timeline.size else ():
        every, waits = lane.dump.operations, lane.dump.waits
        operations = every[waits["operation"]]
        is_counted = (operations["kind"] == Kind.COLLECTIVE) & (operations["sequence"] > 1)
        waits = waits[is_counted & (operations["status"] == Status.SUCCEEDED)]
        if len(waits) < _ENOUGH_STEPS or len(lane.arrival_s) < 3:
            continue
        waited_s = np.bincount(waits["peer"], waits["waited_s"] - waits["transit_s"])
        rank, (*rest_s, lost_s) = int(waited_s.argmax()), np.sort(waited_s).tolist()
        share = min(1, lost_s / max(float(np.ptp(lane.arrival_s[2:])), 1e-9))
        if rank not in timeline.dumps and share >= 0.2 and lost_s >= 3 * max(rest_s, default=0):
            yield Finding(
                kind="slow_rank",
                rank=rank,
                summary=sentence(
                    f"rank {rank}, whose dump is missing, seems to be late: rank {lane.rank} "
                    f"waited {seconds(lost_s)} for it, or {share:.0%} of the time"
                ),
                evidence=("only its dump can show whether it was itself waiting for another",),
                lost_s=lost_s,
                lost_share=share,
            )


def _note_waiting(grid: Grid, charts: Charts) -> None:
    """All leave together, so whoever spent the least time in an operation came last."""
    durations_s = grid.gather(lane.duration_s for lane in grid.lanes)[:, 1:]
    blocked_s = grid.gather(lane.blocked_s for lane in grid.lanes)[:, 1:]
    charts.add_waits([lane.rank for lane in grid.lanes], durations_s, blocked_s)
    late_s = np.clip(-quartile(-durations_s) - durations_s, 0, -quartile(-blocked_s))
    for lane, indices, its_s in zip(grid.lanes, grid.indices[:, 1:], late_s, strict=True):
        lane.awaited_s[indices[indices >= 0]] = its_s[indices >= 0]


def _explain_by_tokens(grid: Grid) -> None:
    """Experts take time in proportion to their rows, or less."""
    if not (columns := np.flatnonzero(grid.is_after_experts)).size:
        return
    own_s = grid.stretches(lane.work_s for lane in grid.lanes)[:, columns]
    rows = grid.gather(lane.operations["amount"] for lane in grid.lanes)[:, columns + 1]
    usual_s, usual_rows = quartile(own_s), quartile(rows)
    with np.errstate(divide="ignore", invalid="ignore"):
        explained_s = np.fmin(own_s * (1 - usual_rows / rows), usual_s * (rows / usual_rows - 1))
    extra_s = own_s - usual_s
    is_load = (extra_s > 0) & (explained_s >= _MOSTLY * extra_s)
    for row, lane in enumerate(grid.lanes):
        lane.load_s[grid.indices[row, columns + 1][is_load[row]]] = extra_s[row, is_load[row]]


def _examine(grid: Grid, charts: Charts) -> Iterator[Finding]:
    causes = {"slow_rank": grid.stretches(lane.work_s - lane.load_s for lane in grid.lanes)}
    if grid.is_after_experts.any():
        causes["hot_expert"] = grid.stretches(lane.load_s for lane in grid.lanes)
    own_s = {kind: grid.by_step(stretches) for kind, stretches in causes.items()}
    extra_s = {kind: each - quartile(each) for kind, each in own_s.items()}
    late_s = grid.by_step(grid.stretches(lane.awaited_s for lane in grid.lanes))
    total_s = np.clip(sum(extra_s.values()), 0, late_s)
    healthy_s = grid.step_lengths_s - np.fmax.reduce(total_s)
    if np.isnan(healthy_s).all():
        return
    step_s = float(np.nanmedian(healthy_s))
    charts.add_lateness(grid.lanes, grid.indices[:, 1:][:, grid.step_starts], total_s, step_s)

    all_own_s = np.sum(list(own_s.values()), axis=0)
    for kind, extra in extra_s.items():
        background = Background(extra, step_s)
        delays_s = np.minimum(extra, late_s)
        num_hits = (delays_s >= background.thresholds_s[0]).sum(axis=1)
        for row in np.flatnonzero(num_hits > 2).tolist():
            episode = find_episode(delays_s[row], background)
            if episode is None or (
                grid.circle.is_messages and _evens_out(own_s[kind], row, episode)
            ):
                continue
            yield describe_lateness(kind, grid, row, episode, all_own_s, delays_s[row])


def _evens_out(own_s: Array, row: int, episode: Episode) -> bool:
    """The stages of a pipeline do the same work at different times."""
    since = own_s[:, episode.hits[0] : episode.hits[-1] + 1]
    net_s = np.nansum(since[row] - np.delete(since, row, axis=0)[0])
    return bool(net_s < episode.delay_s * len(episode.hits) / 2)
