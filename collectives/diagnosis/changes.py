"""Compare two runs of a job, step for step.

This shows what one run cannot: all ranks, or all links, becoming slower together.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from collectives.diagnosis.findings import Finding, identity_of
from collectives.diagnosis.replay import Replay
from collectives.diagnosis.timeline import Timeline, describe_path, indices_by_key
from hixl.base.phrases import count, name_ranks, plain, seconds, sentence
from hixl.base.units import format_bytes
from hixl.trace.records import PATHS

_MIN_RATIO = 1.1  # of the larger value to the smaller
_MIN_SHARE_OF_STEP = 0.05
_MIN_CALLS_PER_STEP = 0.25  # rarer calls count only by their time
_MAX_NAMED_GROUPS = 8
_MAX_OPERATION_CHANGES = 20

_Key = tuple[str, str]  # the names of an operation and of its group


@dataclass(frozen=True, kw_only=True)
class Change:
    """One difference between a run and its baseline.

    Attributes:
        kind: `"new_finding"`, `"fixed_finding"`, `"num_ranks"`, `"path"`, `"calls"` (in a step),
            `"bytes"` (of a call), or one of these times in seconds per step: `"step_time"`,
            `"own_time"`, `"transfer_time"` and `"waiting_time"`.
        summary: What changed, in words.
        before: The value in the baseline. None for a finding or a path.
        after: The value in the run.
        ranks: The ranks whose `own_time` changed.
        operation: The operation whose `transfer_time`, `calls`, `bytes` or `path` changed.
    """

    kind: str
    summary: str
    before: float | None = None
    after: float | None = None
    ranks: tuple[int, ...] | None = None
    operation: str | None = None


@dataclass
class _Usage:
    """One operation's totals in a step, summed over `ranks`."""

    ranks: set[int] = field(default_factory=set)
    totals: Counter[str] = field(default_factory=Counter)
    paths: Counter[str] = field(default_factory=Counter)

    def mean(self, name: str) -> float:
        return self.totals[name] / max(1, len(self.ranks))


class StepProfile:
    """Where the time of a run's mean step goes. `step_s` is 0 if its steps are unknown."""

    def __init__(self, timeline: Timeline) -> None:
        self.size, self.step_s, self.waiting_s = timeline.size, 0.0, 0.0
        self.own_s: dict[int, float] = {}  # by rank
        self._replay = replay = Replay(timeline)
        if timeline.num_steps and replay.traces:
            own_s = replay.sum_by_rank(replay.own_s) / replay.num_steps
            ranks = (trace.rank for trace in replay.traces)
            self.own_s = dict(zip(ranks, own_s.tolist(), strict=True))
            self.step_s = float(np.median(replay.spans_s / replay.num_steps))
            self._transfer_s = replay.transfer_s.clip(0, replay.blocked_s)
            busy_s = own_s + replay.sum_by_rank(self._transfer_s) / replay.num_steps
            self.waiting_s = max(0.0, self.step_s - float(busy_s.mean()))

    @property
    def group_names(self) -> set[str]:
        """The groups of all ranks."""
        return {group.name for trace in self._replay.traces for group in trace.dump.groups}

    def usages(self, group_names: set[str]) -> dict[_Key, _Usage]:
        """Groups that are not in `group_names` are taken together."""
        replay, found = self._replay, defaultdict[_Key, _Usage](_Usage)
        for row, (trace, window) in enumerate(replay.windows.items()):
            operations, weight = trace.operations[window], 1 / replay.num_steps[row]
            transfer_s = self._transfer_s[replay.bounds[row] : replay.bounds[row + 1]]
            for at in indices_by_key(operations["group"] * np.int64(1 << 16) + operations["name"]):
                name, index, path = operations[["name", "group", "path"]][at[-1]].tolist()
                group = trace.dump.groups[index].name if index >= 0 else ""
                usage = found[trace.dump.names[name], group * (group in group_names)]
                usage.ranks.add(trace.rank)
                usage.paths[PATHS[path]] += len(at)
                usage.totals["calls"] += len(at) * weight
                usage.totals["transfer_s"] += transfer_s[at].sum() * weight
                if trace.dump.process.pid:  # other tools' records have no size in bytes
                    usage.totals["bytes"] += operations["nbytes"][at].sum(dtype=float) * weight
        return found


def compare_findings(before: list[Finding], after: list[Finding]) -> Iterator[Change]:
    """Yield a change for each finding that only one of the runs has."""
    old, new = ({identity_of(each): each for each in findings} for findings in (before, after))
    for kind, label, these, those in (
        ("new_finding", "New", new, old),
        ("fixed_finding", "Only in the baseline", old, new),
    ):
        for identity, each in these.items():
            if identity not in those:
                yield Change(kind=kind, summary=f"{label}: {each.summary}")


def compare_steps(before: StepProfile, after: StepProfile) -> list[Change]:
    """Return the change of the step time, then of its parts by size, and then all others."""
    least_s = _MIN_SHARE_OF_STEP * min(before.step_s, after.step_s)
    # Many groups are copies of one another, and some tools name them anew in each run.
    shared = before.group_names & after.group_names
    old, new = (
        x.usages(shared if len(shared) <= _MAX_NAMED_GROUPS else set()) for x in (before, after)
    )
    of_operations = [
        change
        for key in sorted(old.keys() | new.keys())
        for change in _compare_usages(key, old[key], new[key], least_s)
    ]
    parts = [
        *_compare_own_times(before, after, least_s),
        *(each for each in of_operations if each.kind == "transfer_time"),
        *_time(
            "waiting_time", "waiting for late ranks", before.waiting_s, after.waiting_s, least_s
        ),
    ]
    # Waiting follows from the other parts, so it comes last.
    parts.sort(key=lambda x: (x.kind == "waiting_time", -abs((x.after or 0) - (x.before or 0))))
    others = [each for each in of_operations if each.kind != "transfer_time"]
    if before.size != after.size:
        text = f"The job has {count(after.size, 'rank')} instead of {before.size:,}."
        others.insert(
            0, Change(kind="num_ranks", summary=text, before=before.size, after=after.size)
        )
    step = []
    if _differ(before.step_s, after.step_s):
        text = (
            f"A step takes {seconds(after.step_s)} instead of {seconds(before.step_s)}, or "
            f"{after.step_s / before.step_s:.2f} times as long as in the baseline."
        )
        step = [Change(kind="step_time", summary=text, before=before.step_s, after=after.step_s)]
    return [*step, *parts, *others[:_MAX_OPERATION_CHANGES]]


def _compare_own_times(before: StepProfile, after: StepProfile, least_s: float) -> Iterator[Change]:
    shared = sorted(before.own_s.keys() & after.own_s.keys())
    for sign in (1, -1):
        ranks = tuple(
            rank
            for rank in shared
            if sign * (after.own_s[rank] - before.own_s[rank]) >= least_s
            and _differ(before.own_s[rank], after.own_s[rank])
        )
        if ranks:
            old_s, new_s = (fmean(run.own_s[rank] for rank in ranks) for run in (before, after))
            who = "all ranks" if len(ranks) == len(after.own_s) > 1 else name_ranks(ranks)
            what = f"the work of {who} outside communication"
            yield from _time("own_time", what, old_s, new_s, least_s, ranks=ranks)


def _compare_usages(key: _Key, before: _Usage, after: _Usage, least_s: float) -> Iterator[Change]:
    name = plain(key[0]) + (f" of group {key[1][:100]!r}" if key[1] else "")
    old_s, new_s = before.mean("transfer_s"), after.mean("transfer_s")
    what = f"the data transfer in {name}"
    yield from _time("transfer_time", what, old_s, new_s, least_s, operation=key[0])
    old, new = before.mean("calls"), after.mean("calls")
    if max(old, new) >= _MIN_CALLS_PER_STEP and _differ(old, new):
        text = f"A rank calls {name} {new:.3g} times in a step instead of {old:.3g}."
        yield Change(kind="calls", summary=text, before=old, after=new, operation=key[0])
    if min(old, new) < _MIN_CALLS_PER_STEP:
        return
    old, new = before.mean("bytes") / old, after.mean("bytes") / new
    if old and new and _differ(old, new):
        text = (
            f"Each {name} moves {format_bytes(round(new))} instead of {format_bytes(round(old))}."
        )
        yield Change(kind="bytes", summary=text, before=old, after=new, operation=key[0])
    old_path, new_path = (usage.paths.most_common(1)[0][0] for usage in (before, after))
    if old_path and new_path and old_path != new_path:
        text = f"Each {name} uses {describe_path(new_path)} instead of {describe_path(old_path)}."
        yield Change(kind="path", summary=text, operation=key[0])


def _time(
    kind: str,
    what: str,
    before_s: float,
    after_s: float,
    least_s: float,
    ranks: tuple[int, ...] | None = None,
    operation: str | None = None,
) -> Iterator[Change]:
    if abs(after_s - before_s) >= least_s and _differ(before_s, after_s):
        text = sentence(f"{what} takes {seconds(after_s)} per step instead of {seconds(before_s)}")
        yield Change(
            kind=kind,
            summary=text,
            before=before_s,
            after=after_s,
            ranks=ranks,
            operation=operation,
        )


def _differ(before: float, after: float) -> bool:
    return max(before, after) > _MIN_RATIO * min(before, after)
