"""Slow ranks and hot experts.

A rank is to blame for a step only as far as both are true: others waited for it, and it spent
more time than they did on its own. One that was late because it had itself been waiting, in
another group or further up a pipeline, has no more own time than the rest.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from collectives.diagnosis.charts import Charts
from collectives.diagnosis.episodes import Background, Episode, find_episode
from collectives.diagnosis.findings import Finding, plain, seconds, sentence
from collectives.diagnosis.onsets import course_of
from collectives.diagnosis.timeline import Circle, Lane, Timeline, quartile, runs
from hixl.arrays import Array
from hixl.trace.records import Kind

_AFTER_EXPERTS = ("combine", "dispatch backward")
_MIN_OPERATIONS = 4
_MOSTLY = 0.6  # of a rank's extra time, that its extra tokens must explain


class Grid:
    """A circle's operations: a row for each rank, and a column for each that most of them have."""

    def __init__(self, circle: Circle) -> None:
        self.circle, self.lanes = circle, [seat.lane for seat in circle.seats]
        sequences = [lane.operations["sequence"][indices] for lane, indices in circle.seats]
        distinct, counts = np.unique(np.concatenate(sequences), return_counts=True)
        columns = distinct[counts >= max(2, len(sequences) / 2)]
        self.indices = np.full((len(sequences), len(columns)), -1, np.int32)
        for row, (seat, own) in enumerate(zip(circle.seats, sequences, strict=True)):
            at = np.searchsorted(columns, own)
            is_kept = np.append(columns, -1)[at] == own
            self.indices[row, at[is_kept]] = seat.indices[is_kept]
        self._fullest = int(np.argmax((self.indices >= 0).sum(axis=1)))

    def gather(self, by_lane: Iterator[Array]) -> Array:
        """NaN where a rank lacks the operation."""
        rows = [values[indices] for values, indices in zip(by_lane, self.indices, strict=True)]
        return np.where(self.indices >= 0, rows, np.nan)

    def stretches(self, by_lane: Iterator[Array]) -> Array:
        """Sums from each column to the next. The first has none, so start-up counts for nothing."""
        return np.diff(self.gather(np.cumsum(values) for values in by_lane), axis=1)

    @cached_property
    def durations_s(self) -> Array:
        return self.gather(lane.duration_s for lane in self.lanes)[:, 1:]

    @cached_property
    def late_s(self) -> Array:
        """All leave together, so whoever spent the least time in it came last."""
        return np.maximum(0, -quartile(-self.durations_s) - self.durations_s)

    @cached_property
    def step_starts(self) -> Array:
        indices = self.indices[self._fullest, 1:]
        steps = np.maximum.accumulate(self.lanes[self._fullest].steps[indices] * (indices >= 0))
        return np.flatnonzero(np.diff(steps, prepend=-1))

    def by_step(self, stretches: Array) -> Array:
        return np.add.reduceat(stretches, self.step_starts, axis=-1)

    @cached_property
    def step_lengths_s(self) -> Array:
        ends_s = self.gather(lane.arrival_s + lane.duration_s for lane in self.lanes)
        return quartile(self.by_step(np.diff(ends_s, axis=1)))

    @cached_property
    def is_after_experts(self) -> Array:
        lane, indices = self.lanes[self._fullest], self.indices[self._fullest, 1:]
        names = [index for index, name in enumerate(lane.dump.names) if name in _AFTER_EXPERTS]
        return np.isin(lane.operations["name"][indices], names) & (indices >= 0)


def find_late_ranks(timeline: Timeline, charts: Charts) -> list[Finding]:
    grids = [Grid(circle) for circle in timeline.circles()]
    grids = [grid for grid in grids if grid.indices.shape[1] >= _MIN_OPERATIONS]
    if not grids:
        timeline.notes.append("the ranks share too few operations to tell whether one is slow")
    for grid in grids:  # all of them first: tokens delay a rank in its other groups too
        _explain_by_tokens(grid)
    findings: list[tuple[int, Finding]] = []
    while grids:
        grid = grids.pop()
        charts.add_waits([lane.rank for lane in grid.lanes], grid.durations_s)
        findings += [(grid.indices.shape[1], each) for each in _examine(grid, charts)]
    # Of the groups that saw it, the busiest says best how late a rank is each time.
    best: dict[tuple[str, int | None], Finding] = {}
    for _, each in sorted(findings, key=lambda pair: pair[0], reverse=True):
        known = best.setdefault((each.kind, each.rank), each)
        if (each.lost_s or 0) > 1.25 * (known.lost_s or 0):
            best[each.kind, each.rank] = each
    return list(best.values())


def _explain_by_tokens(grid: Grid) -> None:
    """Experts take time in proportion to their rows, or less."""
    if not (columns := np.flatnonzero(grid.is_after_experts)).size:
        return
    own_s = grid.stretches(lane.own_s for lane in grid.lanes)[:, columns]
    rows = grid.gather(lane.operations["amount"] for lane in grid.lanes)[:, columns + 1]
    usual_s, usual_rows = quartile(own_s), quartile(rows)
    with np.errstate(divide="ignore", invalid="ignore"):
        explained_s = np.fmin(own_s * (1 - usual_rows / rows), usual_s * (rows / usual_rows - 1))
    extra_s = own_s - usual_s
    is_load = (extra_s > 0) & (explained_s >= _MOSTLY * extra_s)
    for row, lane in enumerate(grid.lanes):
        lane.load_s[grid.indices[row, columns + 1][is_load[row]]] = extra_s[row, is_load[row]]


def _examine(grid: Grid, charts: Charts) -> Iterator[Finding]:
    causes = {"slow_rank": grid.stretches(lane.own_s - lane.load_s for lane in grid.lanes)}
    if grid.is_after_experts.any():
        causes["hot_expert"] = grid.stretches(lane.load_s for lane in grid.lanes)
    own_s = {kind: grid.by_step(stretches) for kind, stretches in causes.items()}
    extra_s = {kind: each - quartile(each) for kind, each in own_s.items()}
    late_s = grid.by_step(grid.late_s)
    total_s = np.clip(sum(extra_s.values()), 0, late_s)
    healthy_s = grid.step_lengths_s - np.fmax.reduce(total_s)
    if np.isnan(healthy_s).all():
        return
    step_s = float(np.nanmedian(healthy_s))
    charts.add_lateness(grid.lanes, grid.indices[:, 1:][:, grid.step_starts], total_s, step_s)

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
            yield _finding(kind, grid, row, episode, causes[kind], delays_s[row])


def _evens_out(own_s: Array, row: int, episode: Episode) -> bool:
    """The stages of a pipeline do the same work at different times."""
    since = own_s[:, episode.hits[0] : episode.hits[-1] + 1]
    net_s = np.nansum(since[row] - np.delete(since, row, axis=0)[0])
    return bool(net_s < episode.delay_s * len(episode.hits) / 2)


def _finding(
    kind: str, grid: Grid, row: int, episode: Episode, stretches_s: Array, delays_s: Array
) -> Finding:
    lane, indices = grid.lanes[row], grid.indices[row, 1:]
    columns = _late_columns(grid, row, episode)
    late_s = grid.late_s[row, columns]
    delay_s = min(float(np.median(late_s)), episode.delay_s)
    names = sorted(
        {lane.dump.names[i] for i in np.unique(lane.operations["name"][indices[columns]])}
    )
    operation = plain(" and ".join(names)) if len(names) < 3 else "operation"

    lost_s = float(delays_s[episode.hits].sum())
    course = course_of(episode, lane, indices[columns[0]], indices[columns[-1]], lost_s)
    mine_s, inside_s = (np.nanmean(each[row, columns]) for each in (stretches_s, grid.durations_s))
    others = np.arange(len(grid.lanes)) != row
    sample = columns[:: 1 + len(columns) * len(grid.lanes) // 20_000]
    usual_s = np.nanmean(quartile(stretches_s[:, sample][others]))
    evidence = [
        f"in group {grid.circle.name!r} the others waited {seconds(late_s.mean())} for it on "
        f"average, {len(columns):,} times; with all there, one took {seconds(inside_s)}"
    ]
    late = f"{seconds(delay_s)} late for {'each ' * episode.is_steady}{operation}{course.how_often}"
    expert = None
    if kind == "slow_rank":
        evidence.append(
            f"before each it spent {seconds(mine_s)} on its own, they {seconds(usual_s)}"
        )
        evidence += _slow_span(lane, grid.lanes, delay_s)
        summary = f"rank {lane.rank} has been {late} {course.since}, {course.cost}"
    else:
        rows = grid.gather(each.operations["amount"] for each in grid.lanes)[:, columns + 1]
        expert, share = _hottest_expert(lane)
        mine, usual = np.nanmean(rows[row]), np.nanmean(quartile(rows[others]))
        evidence.append(
            f"it had {mine:,.0f} tokens each time and they {usual:,.0f}: the card is sound"
        )
        evidence += [f"expert {expert} got {share:.0%} of its tokens"] * (expert is not None)
        holder = "its experts have" if expert is None else f"its expert {expert} has"
        late += f" {course.since} because {holder} too many tokens"
        summary = f"rank {lane.rank} has been {late}, {course.cost}"
    if episode.is_over:
        summary = summary.replace("has been", "was", 1)
    return Finding(
        kind=kind,
        rank=lane.rank,
        summary=sentence(summary),
        evidence=tuple(evidence),
        group=grid.circle.name,
        operation=names[0] if len(names) == 1 else None,
        expert=expert,
        delay_s=delay_s,
        **course.fields,
    )


def _late_columns(grid: Grid, row: int, episode: Episode) -> Array:
    """Of the operations in the steps that were hit, those that it was really late for."""
    steps = np.searchsorted(grid.step_starts, np.arange(grid.late_s.shape[1]), "right") - 1
    columns = np.flatnonzero(np.isin(steps, episode.hits))
    late_s = np.sort(grid.late_s[row, columns])
    typical_s = late_s[np.searchsorted(np.cumsum(late_s), late_s.sum() / 4)]  # by time, not count
    return columns[grid.late_s[row, columns] >= min(typical_s, episode.delay_s) / 2]


def _hottest_expert(lane: Lane) -> tuple[int | None, float]:
    loads = [
        pair
        for load in lane.dump.expert_loads
        for pair in zip(load.rows, load.experts, strict=True)
    ]
    if not (total := sum(rows for rows, _ in loads)):
        return None, 0
    rows, expert = max(loads)
    return expert, rows / total


def _slow_span(lane: Lane, lanes: list[Lane], delay_s: float) -> list[str]:
    """The narrowest of the program's spans that holds the extra time."""
    if not (mine := _span_lengths_s(lane)):
        return []
    others = [_span_lengths_s(each) for each in lanes[:: 1 + len(lanes) // 8] if each is not lane]
    usual = {name: min((each[name] for each in others if name in each), default=0) for name in mine}
    longer = [name for name in mine if mine[name] - usual[name] >= delay_s / 4]
    return [
        f"its span {name[:100]!r} takes {seconds(mine[name])}, theirs {seconds(usual[name])}"
        for name in sorted(longer, key=mine.__getitem__)[:1]
    ]


def _span_lengths_s(lane: Lane) -> dict[str, float]:
    every = lane.dump.operations
    spans = every[(every["kind"] == Kind.SPAN) & (every["end"] > 0)]
    lengths_s = (spans["end"] - spans["arrival"]) * 1e-9
    return {
        lane.dump.names[spans["name"][part[0]]]: float(lengths_s[part].mean())
        for part in runs(spans["name"])
        if len(part) > 2
    }
