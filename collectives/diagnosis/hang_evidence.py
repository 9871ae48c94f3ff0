"""Describe the wait-for graph of a hang: as lines of evidence, and as data for the report."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from collectives.diagnosis.calls import MAX_EVIDENCE_LINES, Call, some_ranks
from collectives.diagnosis.recorded_stacks import group_stacks
from collectives.diagnosis.timeline import Timeline
from collectives.diagnosis.wait_graph import BlockedOperation
from collectives.diagnosis.waits import Edges, Waits
from hixl.base.phrases import count, plain
from hixl.trace.records import Kind, Status


def describe_hang(
    timeline: Timeline, waits: Waits, layers: list[Edges], roots: Collection[int]
) -> tuple[str, ...]:
    """Say whom the victims wait for, where the other ranks are, and which stacks the ranks have."""
    calls = {rank: waits.stands.get(rank) or latest_call(timeline, rank) for rank in timeline.dumps}
    chains = list(_victim_lines(layers))
    chains = chains if len(chains) > 1 else []  # the summary says as much as one line
    described = {x.rank for layer in layers for each in layer.values() for x in each if chains}
    if waits.roots and (unsure := waits.unknown.difference(roots)):
        chains.insert(0, f"{some_ranks(unsure)} may be at fault too, but the data does not show it")
    return (
        *_limited(chains, "wait"),
        *_rank_states(timeline, {k: v for k, v in calls.items() if k not in described}),
        *group_stacks({rank: call.stack for rank, call in calls.items() if call}),
    )


def _victim_lines(layers: list[Edges]) -> Iterator[str]:
    """Say who waits for whom. Ranks in the same kind of call and of group share a line."""
    for layer in layers:
        alike: dict[object, tuple[set[int], list[Call]]] = defaultdict(lambda: (set(), []))
        for awaited, calls in layer.items():
            for key, same in _by_operation(calls).items():
                first = same[0]
                kind = first.name, first.purpose or key[0].partition("/")[0].strip("0123456789")
                alike[kind][0].update(awaited)
                alike[kind][1].extend(same)
        for targets, calls in alike.values():
            first, groups = calls[0], {call.group_name for call in calls}
            where = str(first)
            if len(_by_operation(calls)) > 1:
                names = ", ".join(repr(plain(each, 40)) for each in sorted(groups)[:3])
                names += f" and {len(groups) - 3:,} more" * (len(groups) > 3)
                where = f"{plain(first.name)} of group{'s' * (len(groups) > 1)} {names}"
                where += f" ({first.purpose})" * bool(first.purpose)
            verb = "waits" if len(calls) == 1 else "wait"
            who = some_ranks([call.rank for call in calls])
            yield f"{who} {verb} for {some_ranks(targets)} in {where}"


def _by_operation(calls: list[Call]) -> dict[tuple[str, str], list[Call]]:
    found = defaultdict(list)
    for call in calls:
        found[call.group_name, call.title].append(call)
    return found


def blocked_operations(layers: Iterable[Edges]) -> Iterator[BlockedOperation]:
    for layer in layers:
        for awaited, calls in layer.items():
            for (group, title), same in _by_operation(calls).items():
                waiters = tuple(sorted(call.rank for call in same))
                name = same[0].purpose or plain(group, 100)
                yield BlockedOperation(waiters, tuple(sorted(awaited)), title, name)


def _rank_states(timeline: Timeline, calls: dict[int, Call | None]) -> list[str]:
    """Describe where each rank is, with one line for ranks in the same state."""
    verbs = {
        Status.OPEN: "still in",
        Status.SUCCEEDED: "last finished",
        Status.TIMED_OUT: "timed out in",
    }
    states = defaultdict(list)
    for rank, call in sorted(calls.items()):
        if call is not None:
            state = f"{verbs.get(call.record['status'], 'failed in')} {call}"
        elif (progress := timeline.progress.get(rank)) is None:
            state = "started no operation"
        else:
            is_idle = progress.is_whole or bool(progress.entered)
            state = "no unfinished operation" if is_idle else "no record"
        states[state].append(rank)
    lines = [f"{some_ranks(ranks)}: {state}" for state, ranks in states.items()]
    return _limited(lines, "state")


def _limited(lines: list[str], noun: str) -> list[str]:
    if (more := len(lines) - MAX_EVIDENCE_LINES) > 0:
        lines[MAX_EVIDENCE_LINES:] = [f"and {count(more, f'more {noun}')}"]
    return lines


def latest_call(timeline: Timeline, rank: int) -> Call | None:
    if (dump := timeline.dumps.get(rank)) is None:
        return None
    chosen = np.flatnonzero(dump.operations["kind"] <= Kind.RECV)
    if not len(chosen):
        return None
    return Call(dump, dump.operations[chosen[-1]], timeline.progress.get(rank))
