"""A finding, and the order in which findings are told."""

from dataclasses import dataclass

# Whatever stops or spoils a job comes before whatever slows it.
_GRAVITY = {"non_finite": 3, "mismatch": 2, "missing_rank": 1}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Ranks are the job's. A field that does not apply, or that the dumps cannot give, is None."""

    kind: str
    rank: int | None = None
    src: int | None = None
    dst: int | None = None
    summary: str
    evidence: tuple[str, ...] = ()
    group: str | None = None
    operation: str | None = None
    expert: int | None = None
    delay_s: float | None = None  # each time that it strikes
    lost_s: float | None = None  # in all
    lost_share: float | None = None  # of the time since the onset; in a matrix, of all waiting
    onset_s: float | None = None  # after the job began
    onset_step: int | None = None  # as the program marked it; in a log, the round
    onset_sequence: int | None = None  # in the group


def worst_first(findings: list[Finding]) -> list[Finding]:
    """Each culprit once for each kind, as it showed most plainly."""
    ordered = sorted(
        findings,
        key=lambda each: (_GRAVITY.get(each.kind, 0), each.lost_s or 0, each.lost_share or 0),
        reverse=True,
    )
    distinct: dict[tuple[object, ...], Finding] = {}
    for each in ordered:
        distinct.setdefault((each.kind, each.rank, each.src, each.dst), each)
    return list(distinct.values())
