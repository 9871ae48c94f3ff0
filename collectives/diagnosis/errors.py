"""What spoils a job without stopping it: calls that differ, and numbers that are not finite."""

from collections import defaultdict
from collections.abc import Iterator

from collectives.diagnosis.findings import Finding, count, plain, sentence
from collectives.diagnosis.timeline import Timeline, describe, key_of
from collectives.diagnosis.visits import MAX_LINES, Visit, odd_ones
from collectives.phrases import name_ranks, ranks_by_value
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


def find_non_finite(timeline: Timeline) -> Iterator[Finding]:
    """The first to give one to an operation, which then spread it to the rest."""
    firsts = {rank: dump.non_finite for rank, dump in timeline.dumps.items() if dump.non_finite}

    def place(rank: int) -> tuple[object, int]:
        first, groups = firsts[rank], timeline.dumps[rank].groups
        is_shared = first.group >= 0 and first.sequence >= 0
        return key_of(groups[first.group]) if is_shared else rank, first.sequence

    if not (places := {rank: place(rank) for rank in firsts}):
        return
    earliest: dict[object, int] = {}
    for group, sequence in places.values():
        earliest[group] = min(sequence, earliest.get(group, sequence))
    leaders = [rank for rank, (group, sequence) in places.items() if sequence == earliest[group]]
    origin = min(leaders, key=lambda r: firsts[r].time_ns + timeline.dumps[r].clock_offset_ns)
    origins = [rank for rank in leaders if places[rank] == places[origin]]
    later = firsts.keys() - set(origins)
    among = "of those that left a dump, " if len(timeline.dumps) < timeline.size else ""
    for rank in origins:
        first, dump = firsts[rank], timeline.dumps[rank]
        group = dump.groups[first.group].name if first.group >= 0 else None
        where = plain(first.operation) + f" number {first.sequence}" * (first.sequence >= 0)
        where += (
            f" of {describe(dump.groups[first.group])}" if group else ""
        ) + f" in step {first.step}" * (first.step >= 0)
        evidence = [f"{first.count:,} of its {count(first.size, 'value')} were not finite"]
        evidence += [f"the inputs of {name_ranks(later)} held some only later"] if later else []
        yield Finding(
            kind="non_finite",
            rank=rank,
            summary=sentence(
                f"{among}rank {rank} was the first to give NaN or infinity, to {where}"
            ),
            evidence=tuple(evidence),
            group=group,
            operation=first.operation,
            onset_s=(first.time_ns - dump.process.started_ns) * 1e-9,
            onset_step=first.step if first.step >= 0 else None,
            onset_sequence=first.sequence if first.sequence >= 0 else None,
        )
