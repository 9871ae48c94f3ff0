"""Ranks that never came, and ranks that wait for each other.

From each wait that has gone on too long, the question "and whom does that one wait for?" leads to
a rank that waits for nobody, or into a ring.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from collectives.diagnosis.findings import Finding
from collectives.diagnosis.timeline import Timeline, key_of
from collectives.diagnosis.visits import MAX_LINES, Visit, odd_ones
from collectives.runtime.journal import SET_UP
from hixl.base.phrases import count, name_ranks, plain, ranks_by_value, seconds, sentence
from hixl.trace.dumps import Dump
from hixl.trace.records import Kind, Status

_LONG_S = 1.0  # and several times as long as any wait that has ended well
_LONG_SET_UP_S = 30.0  # while the job is running
_MAX_VISITS = 64  # of one rank


class Waits:
    """Who waits for whom."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._absent: dict[object, frozenset[int]] = {}  # by place
        self.current: dict[int, list[Visit]] = {}  # those that a rank never got past
        self.waiters: dict[int, list[Visit]] = defaultdict(list)  # by whom they wait for
        self.awaits: dict[int, set[frozenset[int]]] = defaultdict(set)

        pending = []
        for rank, dump in timeline.dumps.items():
            self.current[rank], earlier = _waits_of(dump)
            pending += earlier + [each for each in self.current[rank] if self._is_too_long(each)]
        followed = set()
        while pending:
            if id(visit := pending.pop()) not in followed:
                followed.add(id(visit))
                pending += self._follow(visit)

    def reachable(self, rank: int) -> set[int]:
        seen: set[frozenset[int]] = set()
        found, latest = set[int](), {rank}
        while latest:
            fresh = {each for waiter in latest for each in self.awaits.get(waiter, ())} - seen
            seen |= fresh
            latest = set[int]().union(*fresh) - found
            found |= latest
        return found

    def _follow(self, visit: Visit) -> Iterator[Visit]:
        """Note whom it waits for, and give the waits that those are in."""
        culprits = self._culprits(visit)
        if culprits and any(each is visit for each in self.current[visit.rank]):
            self.awaits[visit.rank].add(culprits)
        for culprit in culprits:
            self.waiters[culprit].append(visit)
            if len(self.waiters[culprit]) == 1:
                yield from self.current.get(culprit, ())

    def is_cause(self, rank: int) -> bool:
        """It waits for nobody, or it died or stopped in a wait of its own."""
        if rank not in self.awaits:
            return True
        own, waiters = self.current[rank], self.waiters[rank]
        if not self._timeline.has_ends or any(x.record["status"] != Status.OPEN for x in own):
            return False
        silence_ns = min(x.last_seen_ns for x in waiters) - max(x.last_seen_ns for x in own)
        is_lost = any(each.record["status"] == Status.PEER_LOST for each in waiters)
        return is_lost or silence_ns > _LONG_S * 1e9

    def _is_too_long(self, visit: Visit) -> bool:
        if visit.record["status"] != Status.OPEN:
            has_coped = visit.dump.fate.endswith(("status 0", "exited"))
            return not (visit.place is None and has_coped and visit.waited_s < _LONG_S)  # a poll
        if not self._timeline.has_ends:
            return True
        lane = self._timeline.lanes[visit.rank]
        usual_s = lane.duration_s[lane.operations["sequence"] > 1].max(initial=0)
        is_starting = visit.name == SET_UP and not visit.dump.fate
        long_s = _LONG_SET_UP_S if is_starting else max(_LONG_S, 3 * usual_s)
        since_ns = visit.record["arrival"]
        if visit.record["is_background"]:
            since_ns = max(since_ns, _blocked_since(visit.dump) or 0)
        return bool((visit.record["end"] - since_ns) * 1e-9 >= long_s)

    def _culprits(self, visit: Visit) -> frozenset[int]:
        if visit.place is None or visit.record["status"] == Status.PEER_LOST:
            return frozenset({int(visit.record["peer"])} - {-1})
        if visit.place not in self._absent:
            self._absent[visit.place] = frozenset(_absent_from(self._timeline, visit))
        absent = self._absent[visit.place]
        return frozenset() if visit.rank in absent else absent


def find_hangs(timeline: Timeline) -> Iterator[Finding]:
    if not (waits := Waits(timeline)).waiters:
        return
    standings, causes = _standings(timeline), set(filter(waits.is_cause, waits.waiters))
    for rank in sorted(causes):
        yield _missing(timeline, rank, waits.waiters[rank], standings)
    ring = {
        rank: waits.current[rank][-1]
        for rank in waits.waiters.keys() - causes
        if rank in (reached := waits.reachable(rank)) and not reached & causes
    }
    if not ring:
        return
    if len(ring) > 1 and all(x.record["status"] == Status.PEER_LOST for x in ring.values()):
        yield _cut_off(ring, waits.waiters, standings)
        return
    for rank in odd_ones({rank: visit.place or rank for rank, visit in ring.items()}):
        other = next((x for x in waits.waiters[rank] if x.rank in ring), waits.waiters[rank][0])
        yield Finding(
            kind="mismatch",
            rank=rank,
            summary=sentence(
                f"rank {rank} entered {ring[rank]} while rank {other.rank} entered {other}, "
                "so they wait for each other"
            ),
            evidence=standings,
            lost_s=ring[rank].waited_s,
            **ring[rank].fields(),
        )


def _waits_of(dump: Dump) -> tuple[list[Visit], list[Visit]]:
    """Those that the rank never got past, and collectives that failed before it went on."""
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
        [Visit(dump, record) for record in current[-_MAX_VISITS:]],
        [Visit(dump, record) for record in earlier[:_MAX_VISITS]],
    )


def _blocked_since(dump: Dump) -> int | None:
    """When it began to wait for something in the background, if it still does."""
    every = dump.operations
    waits = every["arrival"][(every["kind"] == Kind.WAIT) & (every["status"] == Status.OPEN)]
    return int(waits.min()) if len(waits) else None


def _absent_from(timeline: Timeline, waiter: Visit) -> set[int]:
    """Those that never entered; or if all did, those that fell silent inside."""
    assert waiter.place is not None
    (key, sequence), group = waiter.place, waiter.dump.groups[waiter.record["group"]]
    since_ns = waiter.record["arrival"] + waiter.dump.clock_offset_ns
    absent, silent, unknown = set[int](), set[int](), set[int]()
    for rank in group.members:
        dump = timeline.dumps.get(rank)
        is_stale = dump and not dump.fate and 0 < dump.taken_ns + dump.clock_offset_ns < since_ns
        if dump is None or dump.is_cut_short or is_stale:
            unknown.add(rank)
            continue
        every, own = dump.operations, [i for i, g in enumerate(dump.groups) if key_of(g) == key]
        in_group = every[np.isin(every["group"], own) & (every["kind"] == Kind.COLLECTIVE)]
        if not len(reached := in_group[in_group["sequence"] >= sequence]):
            oldest_ns = every["arrival"].min(initial=1 << 62) + dump.clock_offset_ns
            if dump.num_dropped and oldest_ns > since_ns and not len(in_group):
                unknown.add(rank)  # its ring no longer reaches back so far
            else:
                absent.add(rank)
        elif timeline.has_ends and reached[0]["status"] == Status.OPEN:
            has_given_up = waiter.record["status"] != Status.OPEN
            if Visit(dump, reached[0]).waited_s < waiter.waited_s / 2 or (
                has_given_up and dump.fate
            ):
                silent.add(rank)
    return absent or silent or (unknown if timeline.has_ends and len(unknown) == 1 else set())


def _missing(
    timeline: Timeline, rank: int, waiters: list[Visit], standings: tuple[str, ...]
) -> Finding:
    first = min(waiters, key=lambda visit: (visit.place is None, visit.record["sequence"]))
    dump, lost_s = timeline.dumps.get(rank), max(visit.waited_s for visit in waiters)
    latest = dump and _latest(dump)
    if first.place is None:
        what = f"never sent what rank {first.rank} expected"
        if first.record["kind"] != Kind.RECV:
            what = f"never took part in rank {first.rank}'s {first}"
    elif latest and latest.place == first.place:
        what = f"entered {first} but never finished it"
    else:
        what = f"never entered {first}"
    fate = ", and left no dump" if dump is None else dump.fate and f", and {plain(dump.fate)}"
    waited = f" for {seconds(lost_s)}" if timeline.has_ends else ""
    who = name_ranks({visit.rank for visit in waiters})
    return Finding(
        kind="missing_rank",
        rank=rank,
        summary=sentence(f"rank {rank} {what}{fate}; {who} waited for it{waited}"),
        evidence=standings,
        lost_s=lost_s if timeline.has_ends else None,
        **first.fields(),
    )


def _cut_off(
    ring: dict[int, Visit], waiters: dict[int, list[Visit]], standings: tuple[str, ...]
) -> Finding:
    """Ranks that lost each other were parted. The one that more of them lost is named."""
    losers = {rank: {visit.rank for visit in waiters[rank]} - {rank} for rank in ring}
    rank = max(ring, key=lambda each: (len(losers[each]), each))
    what = f"was cut off from {name_ranks(losers[rank])} in {ring[rank]}: each side lost the other"
    return Finding(
        kind="missing_rank",
        rank=rank,
        summary=sentence(f"rank {rank} {what}"),
        evidence=standings,
        lost_s=ring[rank].waited_s,
        **ring[rank].fields(),
    )


def _standings(timeline: Timeline) -> tuple[str, ...]:
    verbs = {Status.OPEN: "in", Status.SUCCEEDED: "finished", Status.TIMED_OUT: "timed out in"}
    stands = {}
    for rank, dump in timeline.dumps.items():
        if (latest := _latest(dump)) is None:
            stands[rank] = "began no operation"
        else:
            verb = (
                verbs.get(latest.record["status"], "failed in") if timeline.has_ends else "reached"
            )
            stands[rank] = f"{verb} {latest}"
    lines = [f"{who}: {stand}" for stand, who in ranks_by_value(stands).items()]
    if (more := len(lines) - MAX_LINES) > 0:
        lines[MAX_LINES:] = [f"and {count(more, 'more place')}"]
    return tuple(lines)


def _latest(dump: Dump) -> Visit | None:
    chosen = np.flatnonzero(dump.operations["kind"] <= Kind.RECV)
    return Visit(dump, dump.operations[chosen[-1]]) if len(chosen) else None
