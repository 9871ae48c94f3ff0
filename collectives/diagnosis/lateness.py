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
    timeline.is_too_short = not grids
    for grid in grids:  # all of them first: what a rank does in one group shows in its others
        _note_waiting(grid, charts)
        _explain_by_tokens(grid)
    return [finding for grid in grids for finding in _examine(grid, charts)]


def _note_waiting(grid: Grid, charts: Charts) -> None:
    """All leave together, so whoever spent the least time in an operation came last."""
    durations_s = grid.gather(lane.duration_s for lane in grid.lanes)[:, 1:]
    charts.add_waits([lane.rank for lane in grid.lanes], durations_s)
    late_s = np.maximum(0, -quartile(-durations_s) - durations_s)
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
            yield _finding(kind, grid, row, episode, all_own_s, delays_s[row])


def _evens_out(own_s: Array, row: int, episode: Episode) -> bool:
    """The stages of a pipeline do the same work at different times."""
    since = own_s[:, episode.hits[0] : episode.hits[-1] + 1]
    net_s = np.nansum(since[row] - np.delete(since, row, axis=0)[0])
    return bool(net_s < episode.delay_s * len(episode.hits) / 2)


def _finding(
    kind: str, grid: Grid, row: int, episode: Episode, own_s: Array, delays_s: Array
) -> Finding:
    lane, late = grid.lanes[row], _late_operations(grid, row, episode)
    awaited_s, lost_s = lane.awaited_s[late], float(delays_s[episode.hits].sum())
    times_a_step = max(1, round(len(late) / len(episode.hits)))
    delay_s = min(float(np.median(awaited_s)), episode.delay_s / times_a_step)
    names = sorted(lane.dump.names[i] for i in np.unique(lane.operations["name"][late]))
    groups = [lane.dump.groups[i].name for i in np.unique(lane.operations["group"][late])]
    operation = plain(" and ".join(names)) if len(names) < 3 else "operation"
    course = course_of(episode, lane, late[0], late[-1], lost_s)

    sample = episode.hits[:: 1 + len(episode.hits) * len(grid.lanes) // 20_000]
    mine_s, usual_s = (np.median(each) for each in (own_s[row, sample], quartile(own_s[:, sample])))
    evidence = [
        f"the others waited {seconds(awaited_s.mean())} for it on average, {len(late):,} times, in "
        f"group {' and '.join(repr(name[:100]) for name in groups[:3])}; once it had come, each "
        f"took {seconds(lane.duration_s[late].mean())}",
        f"in a step it spent {seconds(mine_s)} outside all operations, and they {seconds(usual_s)}",
    ]
    expert, because = None, ""
    if kind == "slow_rank":
        evidence += _slow_span(lane, grid.lanes, delay_s)
    else:
        expert, because, lines = _overload(grid, row, late)
        evidence += lines
    return Finding(
        kind=kind,
        rank=lane.rank,
        summary=sentence(
            f"rank {lane.rank} {'was' if episode.is_over else 'has been'} {seconds(delay_s)} late "
            f"for {'each ' * episode.is_steady}{operation}{course.how_often} {course.since}"
            f"{because}, {course.cost}"
        ),
        evidence=tuple(evidence),
        group=groups[0] if len(groups) == 1 else None,
        operation=names[0] if len(names) == 1 else None,
        expert=expert,
        delay_s=delay_s,
        **course.fields,
    )


def _late_operations(grid: Grid, row: int, episode: Episode) -> Array:
    """Of all the rank's operations in the steps that were hit, those it was really late for."""
    lane, ends = grid.lanes[row], grid.indices[row, np.append(grid.step_starts, -1)]
    bounds = np.sort([ends[episode.hits], ends[episode.hits + 1]], axis=0).T
    indices = np.unique(np.concatenate([np.arange(start, stop) + 1 for start, stop in bounds]))
    ordered_s = np.sort(lane.awaited_s[indices])
    typical_s = ordered_s[np.searchsorted(np.cumsum(ordered_s), ordered_s.sum() / 4)]  # by time
    return indices[lane.awaited_s[indices] >= min(typical_s, episode.delay_s) / 4]


def _overload(grid: Grid, row: int, late: Array) -> tuple[int | None, str, list[str]]:
    """The hottest expert, the cause in words, and the evidence."""
    columns = 1 + np.flatnonzero(grid.is_after_experts & (grid.indices[row, 1:] >= late[0]))
    rows = grid.gather(lane.operations["amount"] for lane in grid.lanes)[:, columns]
    mine, usual = (np.nansum(each) / max(len(columns), 1) for each in (rows[row], quartile(rows)))
    evidence = [f"it had {mine:,.0f} tokens each time and they {usual:,.0f}, so the card is sound"]
    expert, share = _hottest_expert(grid.lanes[row])
    if expert is None:
        return None, " because it has too many tokens", evidence
    evidence.append(f"expert {expert} got {share:.0%} of its tokens")
    return expert, f" because its expert {expert} draws too many tokens", evidence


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
