"""Build the wait-for graph of an NCCL, HCCL or Gloo job, from Flight Recorder dumps or logs.

NCCL enqueues operations ahead of the device, so a rank has a *queue* of unfinished calls. The rank
*stands* at the earliest, and waits for the members that have not come as far. These inputs do not
show how long a call has waited, so the job is assumed to have stalled.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from collectives.diagnosis.calls import MAX_CALLS, Call
from collectives.diagnosis.timeline import Timeline
from collectives.diagnosis.waits import Reason, Waits
from hixl.trace.records import Kind, Status

# One member can finish these before another has entered them.
_HAS_ROOT = re.compile(r"_?(broadcast|gather|scatter|reduce(?!_?scatter)|collective)", re.I)


@dataclass
class _Collective:
    """The members of one unfinished collective, by how far they have come."""

    calls: dict[int, Call] = field(default_factory=dict)  # those that have it in their queue
    standing: set[int] = field(default_factory=set)
    behind: set[int] = field(default_factory=set)  # blocked in another call
    finished: set[int] = field(default_factory=set)
    absent: set[int] = field(default_factory=set)  # they never enqueued it
    unknown: set[int] = field(default_factory=set)

    @property
    def first(self) -> Call:
        return next(iter(self.calls.values()))


def queued_waits(timeline: Timeline) -> Waits:
    return _Search(timeline).waits


class _Search:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self.waits = timeline, Waits()
        self._queues = {rank: queue for rank in timeline.dumps if (queue := _queue(timeline, rank))}
        self._fronts = {rank: _front(queue) for rank, queue in self._queues.items()}
        self.waits.stands = {rank: front[0] for rank, front in self._fronts.items()}
        self._unblocked = frozenset(range(timeline.size if self._queues else 0)) - {*self._queues}
        self._idle = frozenset(rank for rank in self._unblocked if self._is_whole(rank))
        self._unknown = self._unblocked - self._idle
        self._crashed = frozenset(rank for rank in self._idle if timeline.dumps[rank].exit_reason)

        self._collectives: dict[tuple[str, int], _Collective] = defaultdict(_Collective)
        for rank, queue in self._queues.items():
            for call in queue:
                if call.record["kind"] == Kind.COLLECTIVE:
                    self._collectives[_key(call)].calls[rank] = call
        for key, collective in self._collectives.items():
            self._sort_members(collective, *key)

        self.waits.roots = dict(self._certain_roots())
        for collective in self._collectives.values():
            self._add_collective(collective)
        for rank, queue in self._queues.items():
            for call in queue:
                if call.record["kind"] != Kind.COLLECTIVE:
                    self._add_message(call, _is_in(call, self._fronts[rank]))
        self._settle_roots()

    def _is_whole(self, rank: int) -> bool:
        return rank in self._timeline.progress and self._timeline.progress[rank].is_whole

    def _sort_members(self, collective: _Collective, group: str, sequence: int) -> None:
        for rank in _members(collective.first):
            progress = self._timeline.progress.get(rank)
            if (call := collective.calls.get(rank)) is not None:
                is_standing = _is_in(call, self._fronts[rank])
                (collective.standing if is_standing else collective.behind).add(rank)
            elif progress is None:
                collective.unknown.add(rank)
            elif progress.finished.get(group, -1) >= sequence:
                collective.finished.add(rank)
            elif progress.entered.get(group, -1) < sequence and (
                progress.is_whole or group in progress.entered
            ):
                collective.absent.add(rank)
            else:
                (collective.behind if rank in self._queues else collective.unknown).add(rank)

    def _certain_roots(self) -> Iterator[tuple[int, Reason]]:
        """Yield the ranks whose own records show that no other rank holds them up."""
        num_passed = Counter[int]()
        for collective in self._collectives.values():
            for rank in self._stopped_enqueuing(collective, after_messages_only=True):
                yield rank, Reason.ABSENT
            if collective.finished and not _HAS_ROOT.match(collective.first.name):
                # A rank that dies inside a collective leaves many members in it, but only in one.
                few = len(collective.calls) <= len(collective.finished) and not collective.unknown
                num_passed.update(dict.fromkeys(collective.calls, 1 + few))
            states = {x: self._timeline.progress[x].has_started for x in collective.standing}
            if True in states.values():
                yield from ((x, Reason.NOT_STARTED) for x in states if states[x] is False)
        yield from ((rank, Reason.BEHIND) for rank, number in num_passed.items() if number > 1)

    def _stopped_enqueuing(self, collective: _Collective, after_messages_only: bool) -> list[int]:
        """Return the absent members whose own queue does not explain their absence.

        That is so if the queue is empty, or if most members had the same queue and went on.
        """
        found = [rank for rank in collective.absent if rank not in self._queues]
        if len(collective.calls) >= len(collective.absent) - len(found) > 0:
            model = self._queues[min(collective.calls)]
            for rank in collective.absent.difference(found):
                queue = self._queues[rank]
                if (
                    len(queue) < len(model)
                    and not any(x.collective_id for x in queue if after_messages_only)
                    and all(map(_is_alike, queue, model))
                ):
                    found.append(rank)
        return found

    def _add_collective(self, collective: _Collective) -> None:
        roots = self.waits.roots
        stuck = {rank for rank in collective.calls if rank in roots}
        missing = frozenset(collective.absent | stuck)
        awaited = missing | collective.behind or frozenset(collective.unknown)
        if not awaited and not collective.finished:
            awaited = self._unseen_members(collective.first)
        for rank, call in collective.calls.items():
            if rank in roots or call.record["status"] == Status.MISMATCH:
                continue
            if rank in collective.standing:
                self._add_blocking(call, awaited)
            elif missing:
                self.waits.others[missing].append(call)

    def _add_message(self, call: Call, is_blocking: bool) -> None:
        if call.rank in self.waits.roots:
            return
        if (peer := int(call.record["peer"])) < 0:
            awaited = self._unseen_members(call) or self._unblocked.intersection(_members(call))
        else:
            is_matched = peer not in self.waits.roots and any(
                other.record["peer"] == call.rank
                and other.record["kind"] != call.record["kind"]
                and other.group_name == call.group_name
                for other in self._fronts.get(peer, ())
            )
            awaited = frozenset(() if is_matched else (peer,))
        if is_blocking:
            self._add_blocking(call, awaited)
        elif awaited:
            self.waits.others[awaited].append(call)

    def _add_blocking(self, call: Call, awaited: frozenset[int]) -> None:
        if awaited:
            self.waits.blocking[awaited].append(call)
        if awaited is self._unknown or awaited <= self._unknown:
            self.waits.stalled.append(call)

    def _unseen_members(self, call: Call) -> frozenset[int]:
        """If the group's members are not listed, return the ranks that may be missing from it."""
        is_unlisted = call.progress is not None and call.group_name in call.progress.unlisted
        return (self._crashed or self._unknown or self._idle) if is_unlisted else frozenset()

    def _settle_roots(self) -> None:
        """Keep the roots that a rank waits for, and add those that are only likely."""
        waits, dumps = self.waits, self._timeline.dumps
        blocked_on = set[int]().union(*waits.blocking)
        awaited = blocked_on.union(*waits.others)
        roots = dict.fromkeys(self._idle, Reason.ABSENT) | waits.roots
        waits.roots = {rank: reason for rank, reason in roots.items() if rank in awaited}
        suspects = waits.unknown = self._unknown & blocked_on
        if waits.roots:  # they explain the hang, so other dumps may only have been lost
            suspects = suspects.difference(dumps)
            is_likely = len(self._unknown - dumps.keys()) <= len(waits.roots)
        elif any(call.record["status"] == Status.MISMATCH for call in waits.stands.values()):
            return
        else:
            is_likely = len(suspects) < len(self._queues) or len(self._unknown) == 1
        waits.roots |= dict.fromkeys(suspects if is_likely else (), Reason.UNKNOWN)
        self._explain_stalls()

    def _explain_stalls(self) -> None:
        """If all members stand in one collective, blame those that then enqueued less."""
        waits = self.waits
        stalled = {call.rank for call in waits.stalled} & set[int]().union(*waits.others)
        for collective in self._collectives.values():
            for rank in self._stopped_enqueuing(collective, after_messages_only=False):
                if rank in stalled:
                    waits.roots.setdefault(rank, Reason.ABSENT)
        # A collective that some members finished has not stalled, unless other ranks wait for it.
        awaited = set[int]().union(*waits.blocking)
        waits.stalled = [
            call
            for call in waits.stalled
            if call.rank in awaited
            or call.record["status"] == Status.TIMED_OUT
            or not (call.collective_id and self._collectives[_key(call)].finished)
        ]


def _queue(timeline: Timeline, rank: int) -> list[Call]:
    dump = timeline.dumps[rank]
    status, arrival = dump.operations["status"], dump.operations["arrival"]
    is_unfinished = status != Status.SUCCEEDED
    is_past = (status == Status.MISMATCH) & (arrival < arrival[~is_unfinished].max(initial=0))
    chosen = np.flatnonzero(is_unfinished & ~is_past)[:MAX_CALLS]
    return [Call(dump, dump.operations[index], timeline.progress[rank]) for index in chosen]


def _front(queue: list[Call]) -> list[Call]:
    """Return the calls at which the rank stands. A batch of sends and receives has several."""
    assert queue[0].progress is not None
    at_ns = queue[0].progress.stands_at_ns
    return [call for call in queue if call.record["arrival"] == at_ns] or queue[:1]


def _is_in(call: Call, calls: list[Call]) -> bool:
    return any(each is call for each in calls)


def _key(call: Call) -> tuple[str, int]:
    return call.group_name, int(call.record["sequence"])


def _members(call: Call) -> tuple[int, ...]:
    return call.dump.groups[call.record["group"]].members


def _is_alike(one: Call, other: Call) -> bool:
    return one.name == other.name and one.record["sequence"] == other.record["sequence"]
