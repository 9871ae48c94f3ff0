"""Describe when an episode began and how much time it cost, as fields of a finding and as text."""

from typing import Any, NamedTuple

from collectives.diagnosis.episodes import Episode
from collectives.diagnosis.steps import MIN_STEPS
from collectives.diagnosis.timeline import RankTrace
from hixl.base.phrases import plain, seconds


class Onset(NamedTuple):
    fields: dict[str, Any]
    when: str  # such as "in 10 of 28 steps since step 12 (1.2 s into the job)"
    cost: str  # a whole sentence


def describe_onset(
    episode: Episode, trace: RankTrace, first: int, last: int, lost_s: float
) -> Onset:
    """`first` and `last` are the indices in `trace` of the first and last delayed operations."""
    operation = trace.operations[first]
    onset_s = float(trace.arrival_s[first] - trace.own_s[first])
    stop = last if episode.is_over else -1
    elapsed_s = float(trace.arrival_s[stop] + trace.duration_s[stop]) - onset_s
    share = min(1.0, lost_s / max(elapsed_s, 1e-9))
    if episode.hits[0] > max(1, episode.num_steps / len(episode.hits)) or episode.is_over:
        since = f"since {_describe_position(trace, first)} ({seconds(onset_s)} into the job)"
    else:
        since = (
            "since before the oldest recorded operation"
            if trace.dump.num_dropped
            else "since the start"
        )
    if episode.is_over:
        since = f"{since.replace('since', 'from', 1)} until {_describe_position(trace, last)}"
    fields = {
        "lost_s": lost_s,
        "lost_share": share,
        "onset_s": max(0.0, onset_s),
        "onset_step": int(operation["step"]) if operation["step"] >= 0 else None,
        "onset_sequence": int(operation["sequence"]) if operation["sequence"] >= 0 else None,
    }
    unit = "steps" if trace.num_steps >= MIN_STEPS else "rounds of calls"
    how_often = f"in {len(episode.hits)} of {episode.num_steps} {unit} " * (not episode.is_steady)
    cost = f"This has cost the job {seconds(lost_s)}, or {share:.0%} of the time in that period."
    return Onset(fields, how_often + since, cost)


def _describe_position(trace: RankTrace, index: int) -> str:
    step, sequence = trace.operations[["step", "sequence"]][index].tolist()
    if trace.has_step_marks and step >= 0:
        return f"step {step}"
    return f"{plain(trace.name(index))} number {sequence if sequence >= 0 else index}"
