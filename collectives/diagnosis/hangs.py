"""Find hangs: blame the roots of the wait-for graph, or the ranks of a cycle in it."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from collectives.diagnosis.calls import Call, minority_ranks, some_ranks
from collectives.diagnosis.findings import Finding
from collectives.diagnosis.hang_evidence import blocked_operations, describe_hang, latest_call
from collectives.diagnosis.queued_waits import queued_waits
from collectives.diagnosis.recorded_stacks import call_site
from collectives.diagnosis.timed_waits import timed_waits
from collectives.diagnosis.timeline import Timeline
from collectives.diagnosis.wait_graph import WaitForGraph
from collectives.diagnosis.waits import Edges, Reason, Waits
from hixl.base.phrases import count, plain, seconds, sentence
from hixl.trace.records import Kind, Status

_MAX_CYCLE_SHOWN = 6
_DEVICE_STEP = (
    "Look for a CUDA or NPU error in the log of rank {}, and for a device error in `dmesg` on its "
    "host; if there is none, look for a kernel that does not end."
)


class _Blame(NamedTuple):
    finding: Finding
    state: str  # of the rank, in a few words


def find_hangs(
    timeline: Timeline, mismatches: list[Finding]
) -> tuple[list[Finding], WaitForGraph | None]:
    """Return the findings, and the graph if any rank waits for a rank of a finding."""
    waits = queued_waits(timeline) if timeline.progress else timed_waits(timeline)
    roots = {each.rank: "made a different call" for each in mismatches if each.rank is not None}
    in_mismatch = {x.rank for x in waits.stands.values() if x.record["status"] == Status.MISMATCH}
    blamed = [_missing_rank(timeline, waits, rank) for rank in sorted(waits.roots)]
    explained = in_mismatch | waits.roots.keys()
    cycle: tuple[int, ...] = ()
    for ranks in waits.deadlocks(explained | _ranks(waits.victims(explained))):
        found, shown = _deadlock(waits, ranks)
        blamed, cycle, explained = blamed + found, cycle or shown, explained | ranks
    if not explained and waits.stalled:
        blamed.append(_stalled_operation(waits))
    if not blamed and not in_mismatch:
        return [], None

    for finding, state in blamed:
        roots |= dict.fromkeys(finding.ranks or [finding.rank or 0], state)
    bystanders = [waits.stands[rank] for rank in sorted(in_mismatch - roots.keys())]
    layers = waits.victims(in_mismatch | roots.keys())
    victims = tuple(sorted(_ranks(layers)))
    evidence = describe_hang(timeline, waits, layers, roots)
    findings = [
        replace(each, victims=victims, evidence=(*each.evidence, *evidence)) for each, _ in blamed
    ]
    in_cycle = {
        frozenset({after}): [_call_awaiting(waits, rank, after)] for rank, after in _pairs(cycle)
    }
    first = [in_cycle, {frozenset(roots): bystanders}]
    return findings, WaitForGraph(tuple(blocked_operations([*first, *layers])), roots, cycle)


def _missing_rank(timeline: Timeline, waits: Waits, rank: int) -> _Blame:
    waiters, reason = waits.waiters(rank), waits.roots[rank]
    dump, latest = timeline.dumps.get(rank), latest_call(timeline, rank)
    first = min(waiters, key=lambda call: (call.collective_id is None, call.entered_ns))
    next_step = None
    if reason is Reason.BEHIND and timeline.is_from_logs:
        first = waits.stands[rank]
        state, what = f"timed out in {first.title}", f"timed out in {first}, while others went on. "
        what += "It made different calls than they did, or its device has failed"
    elif reason in (Reason.BEHIND, Reason.NOT_STARTED):
        first, next_step = waits.stands[rank], _DEVICE_STEP.format(rank)
        verb = "finished" if reason is Reason.BEHIND else "started"
        state = f"never {verb} {first.title}"
        what = f"enqueued {first} but never {verb} it, while other ranks went on. "
        what += "Its device has stopped or failed"
    elif first.collective_id is None:
        state = f"never matched rank {first.rank}'s {first.title}"
        what = f"never sent a message for rank {first.rank}'s {first}"
        if first.record["kind"] != Kind.RECV:
            what = f"never made the call that matches rank {first.rank}'s {first}"
    elif latest and latest.collective_id == first.collective_id:
        state, what = f"never finished {first.title}", f"entered {first} but never finished it"
    else:
        state, what = f"never entered {first.title}", f"never entered {first}"
    if reason is Reason.UNKNOWN:
        state, what = "is not known to wait", f"is the likely cause: it has no record of {first}"
        if first.collective_id is None:
            what = f"is the likely cause: it has no record that matches rank {first.rank}'s {first}"

    lost_s = _waited_s(waiters)
    who = some_ranks({call.rank for call in waiters})
    sentences = [f"rank {rank} {what}"]
    whom = f"rank {rank}" if first.stack else "it"
    if site := call_site(first):
        sentences.append(f"rank {first.rank} made that call in {site}")
    sentences.append(f"{who} waited{f' {seconds(lost_s)}' if lost_s else ''} for {whom}")
    silence = "logged no timeout" if timeline.is_from_logs else "left no dump"
    if ending := silence if dump is None else plain(dump.exit_reason):
        sentences.append(f"rank {rank} {ending}")
    elif dump is not None and dump.is_cut_short:
        sentences.append(f"the dump of rank {rank} is truncated")
    elif latest and reason is Reason.ABSENT and (site := call_site(latest)):
        sentences.append(f"the last call of rank {rank} was in {site}")
    finding = Finding(
        kind="missing_rank",
        rank=rank,
        summary=" ".join(map(sentence, sentences)),
        cause="exception" if timeline.is_from_logs and dump and ending else None,
        next_step=next_step,
        lost_s=lost_s,
        **first.fields(),
    )
    return _Blame(finding, ending if dump is None else state)


def _deadlock(waits: Waits, ranks: set[int]) -> tuple[list[_Blame], tuple[int, ...]]:
    """Return the findings for ranks that wait for each other, and one of their cycles."""
    calls = {rank: waits.stands[rank] for rank in ranks}
    if len(ranks) > 1 and all(x.record["status"] == Status.PEER_LOST for x in calls.values()):
        return [_disconnected_rank(waits, calls)], ()
    blamed = minority_ranks({rank: call.collective_id or rank for rank, call in calls.items()})
    cycle = waits.cycle(blamed[0])
    steps = [
        f"rank {rank} waits for rank {after} in {_call_awaiting(waits, rank, after)}"
        for rank, after in _pairs(cycle)[:_MAX_CYCLE_SHOWN]
    ]
    if len(cycle) > _MAX_CYCLE_SHOWN:
        steps.append(f"and so on through {count(len(cycle), 'rank')}")
    found = []
    for rank in blamed:
        call, other = calls[rank], next(x for x in waits.waiters(rank) if x.rank in ranks)
        where = f" in {site}" if (site := call_site(call)) else ""
        why = "they wait for each other"
        if len(cycle) > 2:
            why = f"{count(len(cycle), 'rank')} wait for each other in a cycle"
        finding = Finding(
            kind="mismatch",
            rank=rank,
            summary=sentence(
                f"rank {rank} is deadlocked: it entered {call}{where} while rank {other.rank} "
                f"entered {other}, so {why}"
            ),
            evidence=(f"the cycle: {'; '.join(steps)}",),
            lost_s=_waited_s([call]),
            **call.fields(),
        )
        found.append(_Blame(finding, f"is deadlocked in {call.title}"))
    return found, cycle


def _disconnected_rank(waits: Waits, calls: dict[int, Call]) -> _Blame:
    """Ranks that lost each other were disconnected. Report the one that most ranks lost."""
    lost_by = {rank: {call.rank for call in waits.waiters(rank)} - {rank} for rank in calls}
    rank = max(calls, key=lambda each: (len(lost_by[each]), each))
    what = f"lost its connection to {some_ranks(lost_by[rank])} in {calls[rank]}"
    finding = Finding(
        kind="missing_rank",
        rank=rank,
        summary=f"Rank {rank} {what}. Each side reported the other as lost.",
        lost_s=calls[rank].waited_s,
        **calls[rank].fields(),
    )
    return _Blame(finding, "lost its connection")


def _stalled_operation(waits: Waits) -> _Blame:
    """Report the operation that blocks most ranks, when no rank can be blamed."""
    numbers = Counter((call.group_name, call.collective_id) for call in waits.stalled)
    key = numbers.most_common(1)[0][0]
    calls = [call for call in waits.stalled if (call.group_name, call.collective_id) == key]
    first, ranks = calls[0], {call.rank for call in calls}
    unknown = set[int]().union(
        *(awaited for awaited, each in waits.blocking.items() if any(x.rank in ranks for x in each))
    )
    operation = first if first.collective_id else f"sends or receives, such as {first},"
    where = f" in {site}" if (site := call_site(first)) else ""
    why = "no rank is known to be missing, so the network or a device may have failed"
    if unknown:
        why = f"there is no record from {some_ranks(unknown)}, so the cause may be any of those"
    finding = Finding(
        kind="stalled_operation",
        ranks=tuple(sorted(ranks)),
        summary=" ".join(
            map(sentence, [f"{some_ranks(ranks)} entered {operation}{where} and never left", why])
        ),
        lost_s=_waited_s(calls),
        **first.fields(),
    )
    return _Blame(finding, f"never finished {first.title}")


def _waited_s(calls: list[Call]) -> float | None:
    """The Flight Recorder does not show how long an unfinished call has waited."""
    timed = [x for x in calls if x.progress is None or x.record["status"] != Status.OPEN]
    return max((x.waited_s for x in timed if x.waited_s or x.progress is None), default=None)


def _call_awaiting(waits: Waits, rank: int, awaited: int) -> Call:
    return next(call for call in waits.waiters(awaited) if call.rank == rank)


def _pairs(cycle: tuple[int, ...]) -> list[tuple[int, int]]:
    return list(zip(cycle, (*cycle[1:], *cycle[:1]), strict=True))


def _ranks(layers: Collection[Edges]) -> set[int]:
    return {call.rank for layer in layers for calls in layer.values() for call in calls}
