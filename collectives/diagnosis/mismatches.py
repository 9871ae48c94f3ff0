"""Ranks that made another call than the rest."""

from collections import defaultdict
from collections.abc import Iterator

from collectives.diagnosis.findings import Finding
from collectives.diagnosis.timeline import Timeline
from collectives.diagnosis.visits import MAX_LINES, Visit, odd_ones
from hixl.base.phrases import plain, ranks_by_value, sentence
from hixl.trace.records import Kind, Status

_MAX_MISMATCHES = 64  # of one rank


def find_mismatches(timeline: Timeline) -> Iterator[Finding]:
    meetings: dict[object, dict[int, Visit]] = defaultdict(dict)
    for rank, dump in timeline.dumps.items():
        every = dump.operations
        chosen = every[(every["status"] == Status.MISMATCH) & (every["kind"] <= Kind.RECV)]
        for visit in (Visit(dump, record) for record in chosen[:_MAX_MISMATCHES]):
            meetings[visit.place or _detail(visit)].setdefault(rank, visit)
    for visits in meetings.values():
        calls = {rank: _call(visit) for rank, visit in visits.items()}
        evidence = tuple(f"{who}: {call}" for call, who in ranks_by_value(calls).items())
        for rank, what in _odd_calls(timeline, visits, calls):
            yield Finding(
                kind="mismatch",
                rank=rank,
                summary=sentence(what),
                evidence=evidence[:MAX_LINES],
                **visits.get(rank, visits[min(visits)]).fields(),
            )


def _odd_calls(
    timeline: Timeline, visits: dict[int, Visit], calls: dict[int, str]
) -> Iterator[tuple[int, str]]:
    first = visits[min(visits)]
    members = first.dump.groups[first.record["group"]].members if first.place else ()
    if len(set(calls.values())) == 1 and len(absent := set(members) - timeline.dumps.keys()) == 1:
        yield (
            min(absent),
            f"rank {min(absent)}, whose dump is missing, made another call at {first}",
        )
        return
    for rank in odd_ones(calls):
        other = next((each for each in calls if calls[each] != calls[rank]), None)
        if other is None or not first.place:
            yield rank, f"the {visits[rank]} on rank {rank} did not match: {_detail(visits[rank])}"
        else:
            theirs = f"rank {other} called {calls[other]}"
            yield rank, f"rank {rank} called {calls[rank]} where {theirs}, at {visits[other]}"


def _detail(visit: Visit) -> str:
    return plain(visit.dump.names[visit.record["detail"]])


def _call(visit: Visit) -> str:
    name, detail = plain(visit.name), _detail(visit)
    return f"{name} ({detail})" if detail and name != "barrier" else name
