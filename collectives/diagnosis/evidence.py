"""Putting a late rank's episode into words: for what, by how much, and where its time went."""

import numpy as np

from collectives.diagnosis.episodes import Episode
from collectives.diagnosis.findings import Finding
from collectives.diagnosis.grid import Grid
from collectives.diagnosis.onsets import course_of
from collectives.diagnosis.timeline import Lane, describe, quartile, runs
from hixl.base.arrays import Array
from hixl.base.phrases import plain, seconds, sentence
from hixl.trace.records import Kind


def describe_lateness(
    kind: str, grid: Grid, row: int, episode: Episode, own_s: Array, delays_s: Array
) -> Finding:
    lane, late = grid.lanes[row], _late_operations(grid, row, episode)
    if kind == "hot_expert" and lane.load_s[late].any():
        late = late[lane.load_s[late] > 0]
    operations, awaited_s = lane.operations[late], lane.awaited_s[late]
    names = sorted(lane.dump.names[i] for i in np.unique(operations["name"]))
    groups = [lane.dump.groups[i] for i in np.unique(operations["group"])]
    lost_s, delay_s, when = float(delays_s[episode.hits].sum()), episode.delay_s, " in each step"
    if (operations["kind"] == Kind.COLLECTIVE).all():  # a pipeline's waits hide and add up
        times_a_step = max(1, round(len(late) / len(episode.hits)))
        delay_s = min(float(np.median(awaited_s)), delay_s / times_a_step)
        called = plain(" and ".join(names)) if len(names) < 3 else "operation"
        when = f" for each {called}" if episode.is_steady else f" for {called}"
    elif not episode.is_steady:
        when = ""
    course = course_of(episode, lane, late[0], late[-1], lost_s)

    sample = episode.hits[:: 1 + len(episode.hits) * len(grid.lanes) // 20_000]
    mine_s, usual_s = (np.median(each) for each in (own_s[row, sample], quartile(own_s[:, sample])))
    evidence = [
        f"the others waited {seconds(awaited_s.mean())} for it on average, {len(late):,} times, in "
        f"{' and '.join(map(describe, groups[:3]))}; once it had come, each "
        f"took {seconds(lane.duration_s[late].mean())}",
        f"in a step it spent {seconds(mine_s)} on its own, and they {seconds(usual_s)}",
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
            f"rank {lane.rank} {'was' if episode.is_over else 'has been'} {seconds(delay_s)} late"
            f"{when}{course.how_often} {course.since}"
            f"{because}, {course.cost}"
        ),
        evidence=tuple(evidence),
        group=groups[0].name if len(groups) == 1 else None,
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
