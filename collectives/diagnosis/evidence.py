"""Build the finding for a late rank: which operations, how late, and where the time went."""

import numpy as np

from collectives.diagnosis.episodes import Episode
from collectives.diagnosis.findings import Finding
from collectives.diagnosis.grid import Grid
from collectives.diagnosis.onsets import describe_onset
from collectives.diagnosis.timeline import (
    RankTrace,
    describe_operations,
    indices_by_key,
    lower_quartile,
)
from hixl.base.arrays import Array
from hixl.base.phrases import count, seconds
from hixl.trace.records import Kind


def describe_lateness(
    kind: str, grid: Grid, row: int, episode: Episode, own_s: Array, delays_s: Array
) -> Finding:
    trace, late = grid.traces[row], _late_operations(grid, row, episode)
    if kind == "hot_expert" and trace.load_s[late].any():
        late = late[trace.load_s[late] > 0]
    operations, lateness_s = trace.operations[late], trace.lateness_s[late]
    names = [trace.dump.names[i] for i in np.unique(operations["name"])]
    groups = [trace.dump.groups[i] for i in np.unique(operations["group"])]
    called, of_groups = describe_operations(trace.dump, operations)
    who, lost_s = f"rank {trace.rank}", float(delays_s[episode.hits].sum())
    delay_s, is_steady = episode.delay_s, episode.is_steady
    if (operations["kind"] == Kind.COLLECTIVE).all():
        times_a_step = max(1, round(len(late) / len(episode.hits)))
        delay_s = min(float(np.median(lateness_s)), delay_s / times_a_step)
        late_for = f"for {'each ' * is_steady}{called}{of_groups}"
    else:  # the waits in a pipeline overlap, so only the delay of a whole step is meaningful
        late_for = f"{'in each step' if is_steady else 'per step'} for {called}{of_groups}"
    onset = describe_onset(episode, trace, late[0], late[-1], lost_s)

    sample = episode.hits[:: 1 + len(episode.hits) * len(grid.traces) // 20_000]
    mine_s, usual_s = (
        np.median(each) for each in (own_s[row, sample], lower_quartile(own_s[:, sample]))
    )
    evidence = [
        f"other ranks waited for {who} in {count(len(late), 'operation')}, for "
        f"{seconds(lateness_s.mean())} on average; after {who} arrived, an operation took "
        f"{seconds(trace.duration_s[late].mean())} on average",
        f"in a typical step, {who} spent {seconds(mine_s)} outside communication calls, and a "
        f"healthy rank spent {seconds(usual_s)}",
    ]
    expert, cause = None, ""
    if kind == "slow_rank":
        evidence += _slow_span(trace, grid.traces, delay_s)
    else:
        expert, cause, lines = _overload(grid, row, late)
        evidence += lines
    return Finding(
        kind=kind,
        rank=trace.rank,
        summary=(
            f"Rank {trace.rank} {'was' if episode.is_over else 'has been'} {seconds(delay_s)} late "
            f"{late_for} {onset.when}{cause}. {onset.cost}"
        ),
        evidence=tuple(evidence),
        group=groups[0].name if len(groups) == 1 else None,
        operation=names[0] if len(names) == 1 else None,
        expert=expert,
        delay_s=delay_s,
        **onset.fields,
    )


def _late_operations(grid: Grid, row: int, episode: Episode) -> Array:
    """Return the operations in the episode's steps for which the rank was really late."""
    trace, ends = grid.traces[row], grid.indices[row, np.append(grid.step_starts, -1)]
    bounds = np.sort([ends[episode.hits], ends[episode.hits + 1]], axis=0).T
    indices = np.unique(np.concatenate([np.arange(start, stop) + 1 for start, stop in bounds]))
    ordered_s = np.sort(trace.lateness_s[indices])
    # The lower quartile, weighted by time, so that many tiny waits do not count.
    typical_s = ordered_s[np.searchsorted(np.cumsum(ordered_s), ordered_s.sum() / 4)]
    return indices[trace.lateness_s[indices] >= min(typical_s, episode.delay_s) / 4]


def _overload(grid: Grid, row: int, late: Array) -> tuple[int | None, str, list[str]]:
    """Return the expert with the most tokens, the cause as a clause, and the evidence."""
    columns = 1 + np.flatnonzero(grid.is_after_experts & (grid.indices[row, 1:] >= late[0]))
    rows = grid.gather(trace.operations["amount"] for trace in grid.traces)[:, columns]
    mine, usual = (
        np.nansum(each) / max(len(columns), 1) for each in (rows[row], lower_quartile(rows))
    )
    rank = grid.traces[row].rank
    evidence = [
        f"rank {rank} processed {mine:,.0f} tokens per dispatch, and a healthy rank {usual:,.0f}; "
        "the extra tokens explain the delay, so the device itself is not slow"
    ]
    expert, share = _hottest_expert(grid.traces[row])
    if expert is None:
        return None, ", because it receives too many tokens", evidence
    evidence.append(f"expert {expert} received {share:.0%} of the tokens sent to rank {rank}")
    return expert, f", because its expert {expert} receives too many tokens", evidence


def _hottest_expert(trace: RankTrace) -> tuple[int | None, float]:
    loads = [
        pair
        for load in trace.dump.expert_loads
        for pair in zip(load.rows, load.experts, strict=True)
    ]
    if not (total := sum(rows for rows, _ in loads)):
        return None, 0
    rows, expert = max(loads)
    return expert, rows / total


def _slow_span(trace: RankTrace, traces: list[RankTrace], delay_s: float) -> list[str]:
    """Name the shortest `hixl.trace.span` that contains the rank's extra time."""
    if not (mine := _span_lengths_s(trace)):
        return []
    others = [
        _span_lengths_s(each) for each in traces[:: 1 + len(traces) // 8] if each is not trace
    ]
    usual = {name: min((each[name] for each in others if name in each), default=0) for name in mine}
    longer = [name for name in mine if mine[name] - usual[name] >= delay_s / 4]
    return [
        f"the span {name[:100]!r} takes {seconds(mine[name])} on rank {trace.rank}, and "
        f"{seconds(usual[name])} on a healthy rank"
        for name in sorted(longer, key=mine.__getitem__)[:1]
    ]


def _span_lengths_s(trace: RankTrace) -> dict[str, float]:
    every = trace.dump.operations
    spans = every[(every["kind"] == Kind.SPAN) & (every["end"] > 0)]
    lengths_s = (spans["end"] - spans["arrival"]) * 1e-9
    return {
        trace.dump.names[spans["name"][part[0]]]: float(lengths_s[part].mean())
        for part in indices_by_key(spans["name"])
        if len(part) > 2
    }
