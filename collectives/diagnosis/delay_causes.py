"""Say why a rank is late: compare its samples with other ranks', in the steps when it was late."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from collectives.diagnosis.findings import Finding
from collectives.diagnosis.recorded_stacks import describe_site, describe_stack
from collectives.diagnosis.samples import (
    Activity,
    behind_the_gil,
    count_activities,
    describe_other_threads,
    function_of,
    main_samples,
    most_common,
)
from collectives.diagnosis.timeline import RankTrace, Timeline, blocked_until
from hixl.base.arrays import Array
from hixl.base.phrases import seconds
from hixl.trace.records import Kind, Status

_KINDS = ("slow_rank", "heavy_stage", "uneven_work", "pauses")
_MAX_FINDINGS, _MAX_RANKS = 32, 4  # that are explained, and that are compared on each side
_PERIOD = np.dtype([("arrival", np.int64), ("end", np.int64)])  # as `blocked_until` takes them
_MIN_SAMPLES = 4
_MIN_SHARE = 0.4  # of the extra time, that a cause must explain
_MIN_IO_SHARE = 0.2  # lower, since each request also takes CPU time and a wait for a core
_MIN_CPU_RATIO = 2  # to a healthy rank: with this much more work, waits for a core follow from it
# A core is up to about twice as slow while its other hardware thread is busy, or its clock is
# lowered. On a shared host, that comes and goes within seconds.
_MAX_CORE_RATIO, _MAX_SLOW_CORE_S = 2, 10
_MINOR_FAULT_S, _MAJOR_FAULT_S = 2e-6, 30e-6  # about the CPU time that a page fault takes


class _Usage(NamedTuple):
    """Totals for the main thread, outside communication calls."""

    own_s: float
    cpu_s: float
    queued_s: float
    throttled_s: float
    gc_s: float
    minor_faults: float
    major_faults: float


class _Profile:
    """One rank's samples in some periods, which are given as rows of start and end."""

    def __init__(self, trace: RankTrace, periods_ns: Array) -> None:
        self.dump = dump = trace.dump
        every, samples = dump.operations, main_samples(dump)
        blocks = every[(every["kind"] <= Kind.WAIT) & (every["is_background"] == 0)]
        blocks = blocks[blocks["status"] != Status.OPEN]
        periods = (periods_ns - dump.clock_offset_ns).view(_PERIOD)[:, 0]

        def own_until(times: Array) -> Array:
            return times - blocked_until(blocks, times)

        times = samples["time"]
        starts = times - (samples["seconds"].clip(0, 1e6) * 1e9).astype(np.int64)
        in_period = blocked_until(periods, times + 1) > blocked_until(periods, times)
        is_own = own_until(times + 1) > own_until(times)
        self.own, self.blocked = samples[in_period & is_own], samples[in_period & ~is_own]

        # A sample's counters cover the time since the previous one, so count them in proportion.
        lengths_ns = (times - starts).clip(1)
        own_share = (own_until(times) - own_until(starts)) / lengths_ns
        weights = (blocked_until(periods, times) - blocked_until(periods, starts)) / lengths_ns
        self.usage = _Usage(
            float((own_until(periods["end"]) - own_until(periods["arrival"])).sum() * 1e-9),
            *(
                float(samples[x] @ (weights * own_share))
                for x in ("cpu_s", "queued_s", "throttled_s")
            ),
            *(float(samples[x] @ weights) for x in ("gc_s", "minor_faults", "major_faults")),
        )

    def activities_us(self) -> Counter[Activity]:
        """Divide the own time between the activities, by their numbers of samples."""
        each_us = 1e6 * self.usage.own_s / max(1, len(self.own))
        counts = count_activities(self.dump, self.own)
        return Counter({each: round(number * each_us) for each, number in counts.items()})


class _Comparison:
    """Late ranks and healthy ranks in the same steps. Sums are over the steps of all late ranks."""

    def __init__(self) -> None:
        self.late: list[_Profile] = []
        self.healthy: list[_Profile] = []
        self.num_steps = 0
        self.extra_us: Counter[Activity] = Counter()  # negative where a healthy rank spends more
        self.totals = np.zeros((2, len(_Usage._fields)))

    def add(self, trace: RankTrace, others: list[RankTrace], periods_ns: Array) -> None:
        late, healthy = _Profile(trace, periods_ns), [_Profile(x, periods_ns) for x in others]
        self.late.append(late)
        self.healthy += healthy
        self.num_steps += len(periods_ns)
        self.totals += [late.usage, np.mean([each.usage for each in healthy], axis=0)]
        self.extra_us.update(late.activities_us())
        for each in healthy:
            self.extra_us.subtract({x: n // len(healthy) for x, n in each.activities_us().items()})


def with_causes(findings: list[Finding], timeline: Timeline) -> list[Finding]:
    """Set `cause` where the samples show it, and drop the findings that are then no faults.

    Only hixl's own dumps have samples.
    """
    if not any(len(dump.samples) for dump in timeline.dumps.values()):
        return findings
    slow = {each.rank for each in findings if each.kind == "slow_rank"}
    explained = [
        _explain(each, timeline, slow) if each.kind in _KINDS and at < _MAX_FINDINGS else each
        for at, each in enumerate(findings)
    ]
    findings = [each for each in explained if each is not None]
    # A rank without a core is also slow to copy its messages.
    starved = {each.rank for each in findings if each.cause in ("cpu_contention", "throttling")}
    return [x for x in findings if x.kind != "slow_link" or starved.isdisjoint([x.src, x.dst])]


def _explain(finding: Finding, timeline: Timeline, slow: set[int | None]) -> Finding | None:
    comparison = _compare(finding, timeline, slow)
    if sum(len(each.own) for each in comparison.late) < _MIN_SAMPLES:
        return finding
    mine, usual = (_Usage(*each) for each in comparison.totals)
    if mine.own_s - usual.own_s <= (finding.delay_s or 0) * comparison.num_steps / 4:
        return finding  # it is not the rank's own time, but for example its links
    who = "the late rank" if finding.rank is None else f"rank {finding.rank}"
    evidence = [
        f"in a late step, {name} spends {_describe(usage / comparison.num_steps)}"
        for name, usage in zip((who, "a healthy rank"), comparison.totals, strict=True)
    ]
    waiter = max(comparison.healthy, key=lambda each: len(each.blocked))
    waits = count_activities(waiter.dump, waiter.blocked)
    if waits and (site := describe_site(most_common(waits).stack)):
        evidence.append(f"rank {waiter.dump.process.rank} waits mostly in {site}")
    if (activity := _find_activity(comparison, mine, usual)) is None:
        return replace(finding, evidence=(*finding.evidence, *evidence))
    if _may_be_a_slow_core(finding, comparison, activity, mine.cpu_s / max(usual.cpu_s, 1e-9)):
        timeline.notes.append(
            f"rank {finding.rank} was briefly slower at the same computation as other ranks, which "
            f"cost {seconds(finding.lost_s or 0)}; a core's speed varies that much, so this is a "
            f"finding only if it lasts {_MAX_SLOW_CORE_S} s"
        )
        return None

    if stack := describe_stack(activity.stack):
        evidence.append(f"the extra time is spent in {stack}")
    if activity.cause == "waiting":
        evidence += describe_other_threads(comparison.late[0].dump, comparison.late[0].own)
    what, _, cost = finding.summary.rpartition(". ")
    why = f". The late rank is {activity}" if finding.rank is None else f", {activity}"
    return replace(
        finding,
        summary=f"{what}{why}. {cost}",
        cause=activity.cause,
        next_step=finding.next_step if activity.cause == "computing" else None,
        evidence=(*finding.evidence, *evidence),
    )


def _may_be_a_slow_core(
    finding: Finding, comparison: _Comparison, activity: Activity, cpu_ratio: float
) -> bool:
    """Check whether a rank only ran the same code as the others somewhat slower, and not long."""
    if finding.kind != "slow_rank" or activity.cause != "computing" or cpu_ratio >= _MAX_CORE_RATIO:
        return False
    if (finding.lost_s or 0) >= _MAX_SLOW_CORE_S * (finding.lost_share or 0):
        return False
    return any(
        function_of(each) == function_of(activity)
        for healthy in comparison.healthy
        for each in count_activities(healthy.dump, main_samples(healthy.dump))
    )


def _compare(finding: Finding, timeline: Timeline, slow: set[int | None]) -> _Comparison:
    comparison, ranks = _Comparison(), finding.ranks or (finding.rank,)
    excluded = slow | set(ranks if finding.kind == "heavy_stage" else ())
    sampled = {rank: x for rank, x in timeline.traces.items() if x.dump.samples["is_main"].any()}
    for trace in _some([sampled[rank] for rank in ranks if rank in sampled]):
        if not trace.lateness_s.any():
            continue
        group = trace.operations["group"][trace.lateness_s.argmax()]
        members = set(trace.dump.groups[group].members) - excluded
        others = _some([x for rank, x in sampled.items() if rank in members and x is not trace])
        periods_ns = _late_steps_ns(trace, finding.onset_s or 0)
        # The ring of samples may hold a shorter time than the ring of operations.
        first_ns = max(x.dump.samples["time"][0] + x.dump.clock_offset_ns for x in (trace, *others))
        periods_ns = periods_ns[periods_ns[:, 0] >= first_ns]
        if others and len(periods_ns):
            comparison.add(trace, others, periods_ns)
    return comparison


def _some(traces: list[RankTrace]) -> list[RankTrace]:
    return traces[:: 1 + (len(traces) - 1) // _MAX_RANKS] if traces else []


def _late_steps_ns(trace: RankTrace, onset_s: float) -> Array:
    """Return the start and the end of each step in which the rank was late, on the job's clock."""
    ends = np.flatnonzero(np.diff(trace.rounds, append=-1))
    is_after_onset = trace.arrival_s[ends[1:]] >= onset_s
    late_s = np.bincount(trace.rounds, trace.lateness_s)[1:] * is_after_onset
    # The fifth longest delay is the measure, because a finding needs five and one may be huge.
    is_late = late_s > np.sort(late_s)[-5:][:1].sum() / 4
    ends_ns = trace.operations["arrival"][ends] + trace.dump.clock_offset_ns
    return np.column_stack([ends_ns[:-1], ends_ns[1:]])[is_late]


def _find_activity(comparison: _Comparison, mine: _Usage, usual: _Usage) -> Activity | None:
    activity, extra = most_common(comparison.extra_us), _Usage(*np.subtract(mine, usual))
    io_us = Counter({x: n for x, n in comparison.extra_us.items() if x.cause == "io_wait"})
    if activity.cause in ("computing", "io_wait") and (
        1e-6 * io_us.total() >= _MIN_IO_SHARE * extra.own_s
    ):
        activity = most_common(io_us)
        if extra.major_faults >= comparison.num_steps:
            return Activity("page_faults", "waiting for pages from disk", activity.stack)
        return activity
    extra_s = 1e-6 * sum(n for x, n in comparison.extra_us.items() if x.cause == activity.cause)
    enough_s = _MIN_SHARE * extra_s
    if extra_s < _MIN_SHARE * extra.own_s:
        return None
    if activity.doing == "computing":
        works_more = mine.cpu_s >= _MIN_CPU_RATIO * usual.cpu_s and extra.cpu_s >= enough_s / 4
        if mine.throttled_s >= enough_s and not (works_more and extra.cpu_s >= enough_s):
            return Activity("throttling", "throttled by its container's CPU limit", ())
        if extra.queued_s >= max(enough_s, extra.cpu_s) and not works_more:
            return Activity("cpu_contention", "waiting for a CPU core", ())
        if extra.cpu_s + extra.queued_s < enough_s:
            return None  # the process was stopped, or the hypervisor took its core
        faults_s = extra.minor_faults * _MINOR_FAULT_S + extra.major_faults * _MAJOR_FAULT_S
        if faults_s >= _MIN_SHARE * extra.cpu_s > 0:
            return Activity("page_faults", "taking page faults", activity.stack)
    return behind_the_gil(comparison.late[0].dump, comparison.late[0].own, activity)


def _describe(totals: Array) -> str:
    usage = _Usage(*totals)
    times_s = {
        "waiting for a core": usage.queued_s,
        "throttled": usage.throttled_s,
        "in garbage collection": usage.gc_s,
    }
    faults = {"minor": usage.minor_faults, "major": usage.major_faults}
    parts = [
        f"{seconds(usage.cpu_s)} of CPU time",
        *(f"{seconds(x)} {name}" for name, x in times_s.items() if x > usage.own_s / 20),
        *(f"{x:,.0f} {name} page faults" for name, x in faults.items() if x >= 2),
    ]
    return f"{seconds(usage.own_s)} outside communication calls, with {', '.join(parts)}"
