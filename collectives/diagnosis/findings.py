"""`Finding`, and the order in which findings are listed."""

from collections.abc import Sequence
from dataclasses import dataclass

# Problems that stop a job or corrupt its results come before problems that only slow it down.
_SEVERITY = {"non_finite": 3, "mismatch": 2, "missing_rank": 1, "stalled_operation": 1}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One problem in a job, such as a slow rank or a hang.

    Ranks are global ranks, not ranks within a group. A field is None if it does not apply, or if
    the input does not contain it.

    Attributes:
        kind: `"non_finite"`, `"mismatch"`, `"missing_rank"`, `"stalled_operation"`,
            `"slow_rank"`, `"hot_expert"`, `"heavy_stage"`, `"uneven_work"`, `"pauses"`,
            `"slow_link"`, `"slow_receiver"` or `"slow_path"`.
        rank: The rank that causes the problem. None if no single rank does.
        ranks: The ranks of a `heavy_stage`, or those that have `uneven_work` or `pauses`, or
            those that are in a `stalled_operation`.
        victims: In a hang, the ranks that wait for a reported rank, directly or through others.
        stage: For a `heavy_stage`, its position in the pipeline, counted from 0.
        src: The sending rank of a `slow_link` or `slow_path`.
        dst: The receiving rank of a `slow_link` or `slow_path`.
        summary: What happened, in one to three sentences.
        cause: Why the rank is late or missing: `"data_loader"`, `"waiting"`, `"computing"`,
            `"other_thread"`, `"garbage_collection"`, `"cpu_contention"`, `"throttling"`,
            `"io_wait"`, `"page_faults"` or `"exception"`. Only hixl's own dumps show it.
        next_step: What to do about the problem, in one sentence. Every finding has one.
        evidence: The observations that support the finding, one for each line of the report.
        group: The name of the affected group.
        operation: The name of the affected operation. For a wait matrix, the phase.
        expert: For a `hot_expert`, the expert on `rank` that received the most tokens.
        delay_s: The typical delay of one affected operation, in seconds. For a late rank in a
            pipeline, the delay of one step.
        lost_s: The total time lost, in seconds. For a hang, how long the ranks waited. Ranks that
            are late together share one loss, so do not add their values.
        lost_share: The share of time lost while the problem lasted, from 0 to 1. For a wait matrix,
            the share of the total wait time.
        slowdown_share: The share of the job's slowdown that this problem causes, from 0 to 1.
        speedup: How many times faster the job would run if only this problem were fixed.
        onset_s: When the problem began, in seconds after the job started.
        onset_step: The step in which the problem began, as marked by `hixl.trace.step`. For wait
            matrices, the round, counted from 1.
        onset_sequence: The sequence number, within its group, of the first affected operation.
    """

    kind: str
    rank: int | None = None
    ranks: tuple[int, ...] | None = None
    victims: tuple[int, ...] | None = None
    stage: int | None = None
    src: int | None = None
    dst: int | None = None
    summary: str
    cause: str | None = None
    next_step: str | None = None
    evidence: tuple[str, ...] = ()
    group: str | None = None
    operation: str | None = None
    expert: int | None = None
    delay_s: float | None = None
    lost_s: float | None = None
    lost_share: float | None = None
    slowdown_share: float | None = None
    speedup: float | None = None
    onset_s: float | None = None
    onset_step: int | None = None
    onset_sequence: int | None = None


def identity_of(finding: Finding) -> tuple[object, ...]:
    """Return what two findings of the same problem have in common."""
    return finding.kind, finding.rank, finding.stage, finding.src, finding.dst


def worst_first(findings: list[Finding]) -> list[Finding]:
    """Sort the findings, and keep only the worst for each kind and rank, stage or link."""
    ordered = sorted(
        findings,
        key=lambda each: (_SEVERITY.get(each.kind, 0), each.lost_s or 0, each.lost_share or 0),
        reverse=True,
    )
    distinct: dict[tuple[object, ...], Finding] = {}
    for each in ordered:
        distinct.setdefault(identity_of(each), each)
    return list(distinct.values())


def blamed_ranks(findings: Sequence[Finding]) -> list[int]:
    """Return each rank that the findings name, in their order. A link names both its ends."""
    named = (x for each in findings for x in (each.rank, *(each.ranks or ()), each.src, each.dst))
    return [rank for rank in dict.fromkeys(named) if rank is not None]
