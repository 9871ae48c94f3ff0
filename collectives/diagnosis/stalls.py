"""What stopped a job or spoilt its numbers: a rank that never came, differing calls, a NaN."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from collectives.diagnosis.findings import Finding, count, plain, seconds, sentence
from collectives.diagnosis.timeline import GroupKey, Timeline, key_of
from collectives.journal import SET_UP
from collectives.phrases import name_ranks, ranks_by_value
from hixl.trace.dumps import Dump
from hixl.trace.records import Kind, Status

_LONG_S = 1.0  # and several times as long as any wait that has ended well
_LONG_SET_UP_S = 30.0  # while the job is running
_MAX_LINES = 12


class Visit(NamedTuple):
    """One rank's record of an operation."""

    dump: Dump
    record: Any

    @property
    def rank(self) -> int:
        return self.dump.process.rank

    @property
    def name(self) -> str:
        return self.dump.names[self.record["name"]]

    @property
    def place(self) -> tuple[GroupKey, int] | None:
        """The same for all who take part in a collective."""
        if self.record["kind"] != Kind.COLLECTIVE or self.record["group"] < 0:
            return None
        return key_of(self.dump.groups[self.record["group"]]), int(self.record["sequence"])

    @property
    def waited_s(self) -> float:
        return max(0, int(self.record["end"]) - int(self.record["arrival"])) * 1e-9

    def fields(self) -> dict[str, Any]:
        record, dump = self.record, self.dump
        zero_ns = dump.process.started_ns or int(dump.operations["arrival"][0])
        return {
            "group": dump.groups[record["group"]].name if record["group"] >= 0 else None,
            "operation": self.name,
            "onset_s": (int(record["arrival"]) - zero_ns) * 1e-9,
            "onset_step": int(record["step"]) if record["step"] >= 0 else None,
            "onset_sequence": int(record["sequence"]) if record["sequence"] >= 0 else None,
        }

    def __str__(self) -> str:
        record, words = self.record, plain(self.name)
        if record["kind"] in (Kind.SEND, Kind.RECV) and record["peer"] >= 0:
            words += f" {'to' if record['kind'] == Kind.SEND else 'from'} rank {record['peer']}"
        elif record["sequence"] > 0:
            words += f" number {record['sequence']}"
        if record["group"] >= 0:
            words += f" of group {self.dump.groups[record['group']].name[:100]!r}"
        return words + f" in step {record['step']}" * int(record["step"] >= 0)


def find_stalls(timeline: Timeline) -> list[Finding]:
    if not timeline.shows_stalls:
        return []
    return [*_non_finite(timeline), *_mismatches(timeline), *_absences(timeline)]


def _visits(dump: Dump, *statuses: Status) -> list[Visit]:
    every = dump.operations
    chosen = every[np.isin(every["status"], statuses) & (every["kind"] <= Kind.RECV)]
    return [Visit(dump, record) for record in chosen[:64]]


def _latest(dump: Dump) -> Visit | None:
    chosen = np.flatnonzero(dump.operations["kind"] <= Kind.RECV)
    return Visit(dump, dump.operations[chosen[-1]]) if len(chosen) else None


def _absences(timeline: Timeline) -> Iterator[Finding]:
    """Whoever is waited for but waits for another is not the cause, unless they wait in a ring."""
    stuck = [
        visit
        for dump in timeline.dumps.values()
        for visit in _visits(dump, Status.OPEN, Status.TIMED_OUT, Status.PEER_LOST)
        if not dump.is_cut_short and _is_stuck(timeline, visit)
    ]
    absent: dict[object, set[int]] = {}  # by place, where all wait for the same ranks
    waiters: dict[int, list[Visit]] = defaultdict(list)  # by whom they wait for
    awaits: dict[int, set[int]] = defaultdict(set)  # of those that never went on
    for visit in stuck:
        if (place := visit.place) is None or visit.record["status"] == Status.PEER_LOST:
            culprits = {int(visit.record["peer"])} - {-1}
        else:
            if place not in absent:
                absent[place] = _absent_from(timeline, visit)
            culprits = absent[place]
        for culprit in culprits:
            waiters[culprit].append(visit)
        if culprits and not _went_on(visit):
            awaits[visit.rank] |= culprits

    if not waiters:
        return
    standings = _standings(timeline)
    for rank in sorted(waiters.keys() - awaits.keys()):
        yield _missing(timeline, rank, waiters[rank], standings)
    if waiters.keys() <= awaits.keys():
        yield from _deadlock([v for v in stuck if v.rank in waiters], waiters, standings)


def _is_stuck(timeline: Timeline, visit: Visit) -> bool:
    if visit.record["status"] != Status.OPEN:
        return visit.place is not None or not _went_on(visit)  # a program may poll for a message
    if not timeline.has_ends:
        return True
    lane = timeline.lanes[visit.rank]
    usual_s = lane.duration_s[lane.operations["sequence"] > 1].max(initial=0)
    is_starting = visit.name == SET_UP and not visit.dump.fate
    long_s = _LONG_SET_UP_S if is_starting else max(_LONG_S, 3 * usual_s)
    idle_s = (visit.record["end"] - lane.operations["end"].max(initial=0)) * 1e-9
    return bool(min(visit.waited_s, idle_s) >= long_s)


def _went_on(visit: Visit) -> bool:
    every = visit.dump.operations
    is_later = (every["arrival"] > visit.record["end"]) & (every["kind"] <= Kind.RECV)
    is_ended = visit.record["status"] != Status.OPEN
    return bool(is_ended and np.any(is_later & (every["status"] == Status.SUCCEEDED)))


def _absent_from(timeline: Timeline, waiter: Visit) -> set[int]:
    """Those that never entered; or if all did, those that fell silent inside."""
    assert waiter.place is not None
    (key, sequence), group = waiter.place, waiter.dump.groups[waiter.record["group"]]
    since_ns = waiter.record["arrival"] + waiter.dump.clock_offset_ns
    absent, silent, unknown = set(), set(), set()
    for rank in group.members:
        dump = timeline.dumps.get(rank)
        is_stale = dump and not dump.fate and 0 < dump.taken_ns + dump.clock_offset_ns < since_ns
        if dump is None or dump.is_cut_short or is_stale:
            unknown.add(rank)
            continue
        every, own = dump.operations, [i for i, g in enumerate(dump.groups) if key_of(g) == key]
        in_group = every[np.isin(every["group"], own) & (every["kind"] == Kind.COLLECTIVE)]
        if not len(reached := in_group[in_group["sequence"] >= sequence]):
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
        what = f"never answered the {first} on rank {first.rank}"
    elif latest and latest.place == first.place:
        what = f"entered {first} but never finished it"
    else:
        what = f"never entered {first}"
    fate = (
        f", and {plain(dump.fate)}" if dump and dump.fate else "" if dump else ", and left no dump"
    )
    waited = f" for {seconds(lost_s)}" * timeline.has_ends
    who = name_ranks({visit.rank for visit in waiters})
    return Finding(
        kind="missing_rank",
        rank=rank,
        summary=sentence(f"rank {rank} {what}{fate}; {who} waited for it{waited}"),
        evidence=standings,
        lost_s=lost_s if timeline.has_ends else None,
        **first.fields(),
    )


def _deadlock(
    stuck: list[Visit], waiters: dict[int, list[Visit]], standings: tuple[str, ...]
) -> Iterator[Finding]:
    visits = {visit.rank: visit for visit in stuck}
    for rank in _odd_ones({rank: visit.place or rank for rank, visit in visits.items()}):
        other = waiters[rank][0]
        yield Finding(
            kind="mismatch",
            rank=rank,
            summary=sentence(
                f"rank {rank} entered {visits[rank]} while rank {other.rank} entered {other}, "
                "so they wait for each other"
            ),
            evidence=standings,
            lost_s=visits[rank].waited_s,
            **visits[rank].fields(),
        )


def _mismatches(timeline: Timeline) -> Iterator[Finding]:
    meetings: dict[object, dict[int, Visit]] = defaultdict(dict)
    for rank, dump in timeline.dumps.items():
        for visit in _visits(dump, Status.MISMATCH):
            meetings[visit.place or visit.dump.names[visit.record["detail"]]].setdefault(
                rank, visit
            )
    for visits in meetings.values():
        details = {rank: plain(v.dump.names[v.record["detail"]]) for rank, v in visits.items()}
        calls = {rank: f"{plain(visits[rank].name)} ({each})" for rank, each in details.items()}
        evidence = tuple(f"{who}: {call}" for call, who in ranks_by_value(calls).items())
        for rank in _odd_ones(calls):
            others = [each for each in calls if calls[each] != calls[rank]]
            if others and visits[rank].place:
                theirs = f"rank {others[0]} called {calls[others[0]]}"
                what = f"rank {rank} called {calls[rank]} where {theirs}, at {visits[others[0]]}"
            else:
                what = f"the {visits[rank]} on rank {rank} did not match: {details[rank]}"
            yield Finding(
                kind="mismatch",
                rank=rank,
                summary=sentence(what),
                evidence=evidence[:_MAX_LINES],
                **visits[rank].fields(),
            )


def _odd_ones(choices: dict[int, Any]) -> list[int]:
    """Those outside the largest camp; if none is the largest, all."""
    (usual, most), *rest = Counter(choices.values()).most_common(2)
    is_tied = not rest or rest[0][1] == most
    return [rank for rank, choice in sorted(choices.items()) if is_tied or choice != usual]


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
    more = len(lines) - _MAX_LINES
    return (*lines[:_MAX_LINES], *[f"and {count(more, 'more place')}"] * (more > 0))


def _non_finite(timeline: Timeline) -> Iterator[Finding]:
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
    for rank in origins:
        first, dump = firsts[rank], timeline.dumps[rank]
        group = dump.groups[first.group].name if first.group >= 0 else None
        where = plain(first.operation) + f" number {first.sequence}" * (first.sequence >= 0)
        where += f" of group {group!r}" * bool(group) + f" in step {first.step}" * (first.step >= 0)
        evidence = [f"{first.count:,} of its {count(first.size, 'value')} were not finite"]
        evidence += [f"the inputs of {name_ranks(later)} held some only later"] if later else []
        yield Finding(
            kind="non_finite",
            rank=rank,
            summary=sentence(f"rank {rank} was the first to give NaN or infinity, to {where}"),
            evidence=tuple(evidence),
            group=group,
            operation=first.operation,
            onset_s=(first.time_ns - dump.process.started_ns) * 1e-9,
            onset_step=first.step if first.step >= 0 else None,
            onset_sequence=first.sequence if first.sequence >= 0 else None,
        )
