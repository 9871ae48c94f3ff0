"""Find hangs: ranks that never entered an operation, and ranks that wait for each other.

The search starts at each wait that has lasted too long, and follows the ranks that it waits for.
It ends at a rank that waits for no other rank, or in a cycle, which is a deadlock.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from collectives.diagnosis.calls import MAX_EVIDENCE_LINES, Call, minority_ranks
from collectives.diagnosis.findings import Finding
from collectives.diagnosis.timeline import Timeline, group_key
from collectives.runtime.tracing import SET_UP
from hixl.base.phrases import count, name_ranks, plain, ranks_by_value, seconds, sentence
from hixl.trace.dumps import Dump
from hixl.trace.records import Kind, Status

_LONG_S = 1.0  # a hang also lasts 3 times as long as the longest successful operation
_LONG_SET_UP_S = 30.0  # for creating a group, while the process is still running
_MAX_CALLS = 64  # for each rank


class WaitGraph:
    """Which ranks wait for which other ranks."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._absent: dict[object, frozenset[int]] = {}  # by collective id
        self.current: dict[int, list[Call]] = {}  # the calls that each rank is stuck in
        self.waiters: dict[int, list[Call]] = defaultdict(list)  # by the rank they wait for
        self.awaits: dict[int, set[frozenset[int]]] = defaultdict(set)

        pending = []
        for rank, dump in timeline.dumps.items():
            self.current[rank], earlier = _unfinished_calls(dump)
            pending += earlier + [each for each in self.current[rank] if self._is_too_long(each)]
        followed = set()
        while pending:
            if id(call := pending.pop()) not in followed:
                followed.add(id(call))
                pending += self._follow(call)

    def reachable(self, rank: int) -> set[int]:
        """Return the ranks that this rank waits for, directly or through other ranks."""
        seen: set[frozenset[int]] = set()
        found, latest = set[int](), {rank}
        while latest:
            fresh = {each for waiter in latest for each in self.awaits.get(waiter, ())} - seen
            seen |= fresh
            latest = set[int]().union(*fresh) - found
            found |= latest
        return found

    def _follow(self, call: Call) -> Iterator[Call]:
        """Record the ranks that the call waits for, and yield the calls in which they wait."""
        culprits = self._culprits(call)
        if culprits and any(each is call for each in self.current[call.rank]):
            self.awaits[call.rank].add(culprits)
        for culprit in culprits:
            self.waiters[culprit].append(call)
            if len(self.waiters[culprit]) == 1:
                yield from self.current.get(culprit, ())

    def is_cause(self, rank: int) -> bool:
        """Check whether the rank waits for no other rank, or died or stopped during its wait."""
        if rank not in self.awaits:
            return True
        own, waiters = self.current[rank], self.waiters[rank]
        if not self._timeline.has_end_times or any(x.record["status"] != Status.OPEN for x in own):
            return False
        silence_ns = min(x.last_seen_ns for x in waiters) - max(x.last_seen_ns for x in own)
        is_lost = any(each.record["status"] == Status.PEER_LOST for each in waiters)
        return is_lost or silence_ns > _LONG_S * 1e9

    def _is_too_long(self, call: Call) -> bool:
        if call.record["status"] != Status.OPEN:
            exited_normally = call.dump.exit_reason.endswith(("status 0", "exited"))
            # A short timeout in a process that then exited normally was only a poll.
            return not (call.collective_id is None and exited_normally and call.waited_s < _LONG_S)
        if not self._timeline.has_end_times:
            return True
        trace = self._timeline.traces[call.rank]
        usual_s = trace.duration_s[trace.operations["sequence"] > 1].max(initial=0)
        is_starting = call.name == SET_UP and not call.dump.exit_reason
        long_s = _LONG_SET_UP_S if is_starting else max(_LONG_S, 3 * usual_s)
        since_ns = call.record["arrival"]
        if call.record["is_background"]:
            since_ns = max(since_ns, _blocked_since(call.dump) or 0)
        return bool((call.record["end"] - since_ns) * 1e-9 >= long_s)

    def _culprits(self, call: Call) -> frozenset[int]:
        if call.collective_id is None or call.record["status"] == Status.PEER_LOST:
            return frozenset({int(call.record["peer"])} - {-1})
        if call.collective_id not in self._absent:
            self._absent[call.collective_id] = frozenset(_absent_from(self._timeline, call))
        absent = self._absent[call.collective_id]
        return frozenset() if call.rank in absent else absent


def find_hangs(timeline: Timeline) -> Iterator[Finding]:
    if not (waits := WaitGraph(timeline)).waiters:
        return
    states, causes = _rank_states(timeline), set(filter(waits.is_cause, waits.waiters))
    for rank in sorted(causes):
        yield _missing_rank(timeline, rank, waits.waiters[rank], states)
    cycle = {
        rank: waits.current[rank][-1]
        for rank in waits.waiters.keys() - causes
        if rank in (reached := waits.reachable(rank)) and not reached & causes
    }
    if not cycle:
        return
    if len(cycle) > 1 and all(x.record["status"] == Status.PEER_LOST for x in cycle.values()):
        yield _disconnected_rank(cycle, waits.waiters, states)
        return
    for rank in minority_ranks({rank: call.collective_id or rank for rank, call in cycle.items()}):
        other = next((x for x in waits.waiters[rank] if x.rank in cycle), waits.waiters[rank][0])
        yield Finding(
            kind="mismatch",
            rank=rank,
            summary=sentence(
                f"rank {rank} is deadlocked: it entered {cycle[rank]} while rank {other.rank} "
                f"entered {other}, so they wait for each other"
            ),
            evidence=states,
            lost_s=cycle[rank].waited_s,
            **cycle[rank].fields(),
        )


def _unfinished_calls(dump: Dump) -> tuple[list[Call], list[Call]]:
    """Return the calls that the rank is stuck in, and earlier collectives that failed."""
    if dump.is_cut_short:
        return [], []
    every = dump.operations[dump.operations["kind"] <= Kind.RECV]
    is_open = every["status"] == Status.OPEN
    has_failed = np.isin(every["status"], (Status.TIMED_OUT, Status.PEER_LOST))
    is_past = every["end"] < every["arrival"][every["status"] == Status.SUCCEEDED].max(initial=0)
    is_blocked = (every["is_background"] == 0) | (_blocked_since(dump) is not None)
    current = every[(is_open & is_blocked) | (has_failed & ~is_past)]
    earlier = every[has_failed & is_past & (every["kind"] == Kind.COLLECTIVE)]
    return (
        [Call(dump, record) for record in current[-_MAX_CALLS:]],
        [Call(dump, record) for record in earlier[:_MAX_CALLS]],
    )


def _blocked_since(dump: Dump) -> int | None:
    """Return when the rank began to wait for a background operation, if it still waits."""
    every = dump.operations
    waits = every["arrival"][(every["kind"] == Kind.WAIT) & (every["status"] == Status.OPEN)]
    return int(waits.min()) if len(waits) else None


def _absent_from(timeline: Timeline, waiter: Call) -> set[int]:
    """Return the ranks that never entered the collective or, if all did, that stopped inside it.

    If there are none, and exactly one rank's dump is missing or unusable, return that rank.
    """
    assert waiter.collective_id is not None
    (key, sequence), group = waiter.collective_id, waiter.dump.groups[waiter.record["group"]]
    since_ns = waiter.record["arrival"] + waiter.dump.clock_offset_ns
    absent, stopped, unknown = set[int](), set[int](), set[int]()
    for rank in group.members:
        dump = timeline.dumps.get(rank)
        is_stale = (
            dump and not dump.exit_reason and 0 < dump.taken_ns + dump.clock_offset_ns < since_ns
        )
        if dump is None or dump.is_cut_short or is_stale:
            unknown.add(rank)
            continue
        every, own = dump.operations, [i for i, g in enumerate(dump.groups) if group_key(g) == key]
        in_group = every[np.isin(every["group"], own) & (every["kind"] == Kind.COLLECTIVE)]
        if not len(reached := in_group[in_group["sequence"] >= sequence]):
            oldest_ns = every["arrival"].min(initial=1 << 62) + dump.clock_offset_ns
            if dump.num_dropped and oldest_ns > since_ns and not len(in_group):
                unknown.add(rank)  # its records of that time have been overwritten
            else:
                absent.add(rank)
        elif timeline.has_end_times and reached[0]["status"] == Status.OPEN:
            has_given_up = waiter.record["status"] != Status.OPEN
            if Call(dump, reached[0]).waited_s < waiter.waited_s / 2 or (
                has_given_up and dump.exit_reason
            ):
                stopped.add(rank)
    return absent or stopped or (unknown if timeline.has_end_times and len(unknown) == 1 else set())


def _missing_rank(
    timeline: Timeline, rank: int, waiters: list[Call], states: tuple[str, ...]
) -> Finding:
    first = min(waiters, key=lambda call: (call.collective_id is None, call.record["sequence"]))
    dump, lost_s = timeline.dumps.get(rank), max(call.waited_s for call in waiters)
    latest = dump and _latest(dump)
    if first.collective_id is None:
        what = f"never sent a message for rank {first.rank}'s {first}"
        if first.record["kind"] != Kind.RECV:
            what = f"never made the call that matches rank {first.rank}'s {first}"
    elif latest and latest.collective_id == first.collective_id:
        what = f"entered {first} but never finished it"
    else:
        what = f"never entered {first}"
    ending = "left no dump" if dump is None else plain(dump.exit_reason)
    waited = f" {seconds(lost_s)}" if timeline.has_end_times else ""
    who = name_ranks({call.rank for call in waiters})
    sentences = [f"rank {rank} {what}", f"{who} waited{waited} for it"]
    if ending:
        sentences.append(f"rank {rank} {ending}")
    return Finding(
        kind="missing_rank",
        rank=rank,
        summary=" ".join(map(sentence, sentences)),
        evidence=states,
        lost_s=lost_s if timeline.has_end_times else None,
        **first.fields(),
    )


def _disconnected_rank(
    cycle: dict[int, Call], waiters: dict[int, list[Call]], states: tuple[str, ...]
) -> Finding:
    """Ranks that lost each other were disconnected. Report the one that most ranks lost."""
    lost_by = {rank: {call.rank for call in waiters[rank]} - {rank} for rank in cycle}
    rank = max(cycle, key=lambda each: (len(lost_by[each]), each))
    what = f"lost its connection to {name_ranks(lost_by[rank])} in {cycle[rank]}"
    return Finding(
        kind="missing_rank",
        rank=rank,
        summary=f"Rank {rank} {what}. Each side reported the other as lost.",
        evidence=states,
        lost_s=cycle[rank].waited_s,
        **cycle[rank].fields(),
    )


def _rank_states(timeline: Timeline) -> tuple[str, ...]:
    """Describe the last operation of each rank, with one line for ranks in the same state."""
    verbs = {
        Status.OPEN: "still in",
        Status.SUCCEEDED: "last finished",
        Status.TIMED_OUT: "timed out in",
    }
    states = {}
    for rank, dump in timeline.dumps.items():
        if (latest := _latest(dump)) is None:
            states[rank] = "started no operation"
        else:
            verb = (
                verbs.get(latest.record["status"], "failed in")
                if timeline.has_end_times
                else "last entered"
            )
            states[rank] = f"{verb} {latest}"
    lines = [f"{who}: {state}" for state, who in ranks_by_value(states).items()]
    if (more := len(lines) - MAX_EVIDENCE_LINES) > 0:
        lines[MAX_EVIDENCE_LINES:] = [f"and {count(more, 'more set')} of ranks in other states"]
    return tuple(lines)


def _latest(dump: Dump) -> Call | None:
    chosen = np.flatnonzero(dump.operations["kind"] <= Kind.RECV)
    return Call(dump, dump.operations[chosen[-1]]) if len(chosen) else None
