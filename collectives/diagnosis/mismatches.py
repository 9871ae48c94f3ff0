"""Find ranks that called a different operation, or used different arguments, than the others."""

from collections import defaultdict
from collections.abc import Iterator

from collectives.diagnosis.calls import MAX_CALLS, MAX_EVIDENCE_LINES, Call, minority_ranks
from collectives.diagnosis.findings import Finding
from collectives.diagnosis.recorded_stacks import group_stacks
from collectives.diagnosis.timeline import Timeline
from hixl.base.phrases import plain, ranks_by_value, sentence
from hixl.trace.records import Kind, Status


def find_mismatches(timeline: Timeline) -> Iterator[Finding]:
    by_operation: dict[object, dict[int, Call]] = defaultdict(dict)
    for rank, dump in timeline.dumps.items():
        every = dump.operations
        chosen = every[(every["status"] == Status.MISMATCH) & (every["kind"] <= Kind.RECV)]
        for record in chosen[:MAX_CALLS]:
            call = Call(dump, record, timeline.progress.get(rank))
            by_operation[call.collective_id or _detail(call)].setdefault(rank, call)
    for calls in by_operation.values():
        signatures = {rank: _signature(call) for rank, call in calls.items()}
        evidence = tuple(
            f"{who}: called {text}" for text, who in ranks_by_value(signatures).items()
        )
        stacks = group_stacks({rank: call.stack for rank, call in calls.items()})
        for rank, what in _differing_calls(timeline, calls, signatures):
            yield Finding(
                kind="mismatch",
                rank=rank,
                summary=sentence(what),
                evidence=(*evidence[:MAX_EVIDENCE_LINES], *stacks),
                **calls.get(rank, calls[min(calls)]).fields(),
            )


def _differing_calls(
    timeline: Timeline, calls: dict[int, Call], signatures: dict[int, str]
) -> Iterator[tuple[int, str]]:
    first = calls[min(calls)]
    members = first.dump.groups[first.record["group"]].members if first.collective_id else ()
    if (
        len(set(signatures.values())) == 1
        and len(absent := set(members) - timeline.dumps.keys()) == 1
    ):
        yield (
            min(absent),
            f"rank {min(absent)}, whose dump is missing, made a call that does not match "
            f"{first} on the other ranks",
        )
        return
    for rank in minority_ranks(signatures):
        other = next((each for each in signatures if signatures[each] != signatures[rank]), None)
        if other is None or not first.collective_id:
            yield rank, f"rank {rank} had a mismatch in {calls[rank]}: {_detail(calls[rank])}"
        else:
            theirs = f"rank {other} called {signatures[other]}"
            where = f"The mismatch is in {calls[other]}"
            yield rank, f"rank {rank} called {signatures[rank]}, but {theirs}. {where}"


def _detail(call: Call) -> str:
    return plain(call.dump.names[call.record["detail"]])


def _signature(call: Call) -> str:
    name, detail = plain(call.name), _detail(call)
    return f"{name} ({detail})" if detail and name != "barrier" else name
