"""Add to the findings of a job that stopped where each rank was, and why one never arrived."""

from dataclasses import replace
from typing import Any

import numpy as np

from collectives.diagnosis.findings import Finding
from collectives.diagnosis.recorded_stacks import describe_site, group_stacks
from collectives.diagnosis.samples import (
    behind_the_gil,
    count_activities,
    describe_other_threads,
    main_samples,
    most_common,
    stack_of,
)
from collectives.diagnosis.timeline import Timeline
from hixl.base.arrays import Array
from hixl.base.phrases import plain, sentence
from hixl.trace.dumps import Dump
from hixl.trace.records import Frame, Kind, Raised, Status

_MIN_SAMPLES, _NUM_SAMPLES = 3, 10  # the latest ones show what a missing rank is doing
_MAX_SILENCE_NS = 2 * 10**9  # after which a process without samples is taken to be stopped


def with_stacks(findings: list[Finding], timeline: Timeline) -> list[Finding]:
    """Explain the findings of mismatches and hangs. Only hixl's own dumps have samples."""
    dumps = {rank: dump for rank, dump in timeline.dumps.items() if len(dump.samples)}
    if not findings or not dumps:
        return findings
    missing = {each.rank for each in findings if each.kind == "missing_rank"}
    # After a failure, ranks handle errors and exit. So look at each rank just before it.
    failures = {
        rank: (int(failure["end"]) + dump.clock_offset_ns, failure["status"])
        for rank, dump in dumps.items()
        if rank not in missing and (failure := _failure(dump)) is not None
    }
    first_ns, status = min(failures.values(), default=(None, Status.OPEN))

    stacks: dict[int, tuple[Frame, ...]] = {}
    explained: dict[int, Finding] = {}
    for rank, dump in dumps.items():
        job_ns = failures[rank][0] if rank in failures else first_ns
        until_ns = dump.taken_ns if job_ns is None else job_ns - dump.clock_offset_ns
        since_ns = _last_call_ns(dump, until_ns)
        samples = main_samples(dump)
        samples = samples[(samples["time"] >= since_ns) & (samples["time"] <= until_ns)]
        stacks[rank] = stack_of(dump, samples["stack"][-1]) if len(samples) else ()
        for at, finding in enumerate(findings):
            if finding.rank != rank:
                continue
            raised = dump.exception
            if finding.kind == "mismatch":
                explained[at] = _with_call_site(finding, stacks[rank])
            elif raised and since_ns <= raised.time_ns <= until_ns:
                explained[at], stacks[rank] = _with_exception(finding, raised), raised.stack
            elif status != Status.PEER_LOST and _is_sampled_until(samples, until_ns):
                explained[at] = _with_activity(finding, dump, samples)
    lines = group_stacks(stacks)
    findings = [explained.get(at, each) for at, each in enumerate(findings)]
    return [replace(each, evidence=(*each.evidence, *lines)) for each in findings]


def with_call_site_of_nan(finding: Finding, timeline: Timeline) -> Finding:
    """The rank took a sample when it found the values."""
    assert finding.rank is not None
    dump = timeline.dumps[finding.rank]
    assert dump.non_finite is not None
    samples = main_samples(dump)
    before = samples[samples["time"] <= dump.non_finite.time_ns]
    return _with_call_site(finding, stack_of(dump, before["stack"][-1])) if len(before) else finding


def _calls(dump: Dump) -> Array:
    return dump.operations[dump.operations["kind"] <= Kind.WAIT]


def _failure(dump: Dump) -> Any:
    """Return the record of the first call that failed after the last success, or None."""
    calls = _calls(dump)
    succeeded_ns = calls["arrival"][calls["status"] == Status.SUCCEEDED].max(initial=0)
    failed = calls[(calls["status"] > Status.SUCCEEDED) & (calls["end"] >= succeeded_ns)]
    return failed[failed["end"].argmin()] if len(failed) else None


def _last_call_ns(dump: Dump, until_ns: int) -> int:
    """Return when the rank last began a call, or finished one successfully."""
    calls = _calls(dump)
    times = np.append(calls["arrival"], calls["end"][calls["status"] == Status.SUCCEEDED])
    return int(times[times <= until_ns].max(initial=0))


def _is_sampled_until(samples: Array, until_ns: int) -> bool:
    return len(samples) >= _MIN_SAMPLES and until_ns - samples["time"][-1] < _MAX_SILENCE_NS


def _with_call_site(finding: Finding, stack: tuple[Frame, ...]) -> Finding:
    if not (site := describe_site(stack)):
        return finding
    return replace(finding, summary=f"{finding.summary} Rank {finding.rank} was then in {site}.")


def _with_exception(finding: Finding, raised: Raised) -> Finding:
    where = f" in {site}" if (site := describe_site(raised.stack)) else ""
    text = plain(raised.text).rstrip(".")
    what = sentence(f"rank {finding.rank} had raised an exception{where}: {text}")
    return replace(finding, summary=f"{finding.summary} {what}", cause="exception")


def _with_activity(finding: Finding, dump: Dump, samples: Array) -> Finding:
    latest = samples[-_NUM_SAMPLES:]
    activity = behind_the_gil(dump, latest, most_common(count_activities(dump, latest)))
    return replace(
        finding,
        summary=f"{finding.summary} Meanwhile, rank {finding.rank} was {activity}.",
        cause=activity.cause,
        evidence=(*finding.evidence, *describe_other_threads(dump, samples)),
    )
