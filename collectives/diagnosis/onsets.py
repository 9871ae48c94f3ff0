"""When an episode began and what it has cost, as fields of a finding and in words."""

from typing import Any, NamedTuple

from collectives.diagnosis.episodes import Episode
from collectives.diagnosis.timeline import Lane
from hixl.base.phrases import plain, seconds


class Course(NamedTuple):
    fields: dict[str, Any]
    how_often: str  # empty if it is steady
    since: str
    cost: str


def course_of(episode: Episode, lane: Lane, first: int, last: int, lost_s: float) -> Course:
    """`first` and `last` are the lane's operations at the episode's two ends."""
    operation = lane.operations[first]
    onset_s = float(lane.arrival_s[first] - lane.own_s[first])
    stop = last if episode.is_over else -1
    elapsed_s = float(lane.arrival_s[stop] + lane.duration_s[stop]) - onset_s
    share = min(1.0, lost_s / max(elapsed_s, 1e-9))
    if episode.hits[0] > max(1, episode.num_steps / len(episode.hits)) or episode.is_over:
        since = f"since {_moment(lane, first)} ({seconds(onset_s)} in)"
    else:
        since = "since before the oldest record" if lane.dump.num_dropped else "since the start"
    if episode.is_over:
        since = f"{since.replace('since', 'from', 1)} until {_moment(lane, last)}"
    fields = {
        "lost_s": lost_s,
        "lost_share": share,
        "onset_s": max(0.0, onset_s),
        "onset_step": int(operation["step"]) if operation["step"] >= 0 else None,
        "onset_sequence": int(operation["sequence"]) if operation["sequence"] >= 0 else None,
    }
    how_often = "" if episode.is_steady else f" in {len(episode.hits)} of {episode.num_steps} steps"
    cost = f"which has cost the job {seconds(lost_s)}, or {share:.0%} of that time"
    return Course(fields, how_often, since, cost)


def _moment(lane: Lane, index: int) -> str:
    step, sequence = lane.operations[["step", "sequence"]][index].tolist()
    if lane.is_marked and step >= 0:
        return f"step {step}"
    return f"{plain(lane.name(index))} number {sequence if sequence >= 0 else index}"
