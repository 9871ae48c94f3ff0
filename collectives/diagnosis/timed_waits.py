"""Build the wait-for graph from hixl's own dumps, which show how long each rank has waited.

The search starts at each wait that has lasted too long, and follows the ranks that it waits for.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from collectives.diagnosis.calls import MAX_CALLS, Call
from collectives.diagnosis.timeline import Timeline, group_key
from collectives.diagnosis.waits import Reason, Waits
from collectives.runtime.tracing import SET_UP
from hixl.trace.dumps import Dump
from hixl.trace.records import Kind, Status

_LONG_S = 1.0  # a hang also lasts 3 times as long as the longest successful operation
_LONG_SET_UP_S = 30.0  # for creating a group, while the process is still running


def timed_waits(timeline: Timeline) -> Waits:
    return _Search(timeline).waits


class _Search:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self.waits = timeline, Waits()
        self._absent: dict[object, frozenset[int]] = {}  # by collective id
        self._current: dict[int, list[Call]] = {}  # the calls that each rank is stuck in
        self._waiters: dict[int, list[Call]] = defaultdict(list)  # by the rank they wait for

        pending = []
        for rank, dump in timeline.dumps.items():
            self._current[rank], earlier = _unfinished_calls(dump)
            pending += earlier + [each for each in self._current[rank] if self._is_too_long(each)]
        followed = set()
        while pending:
            if id(call := pending.pop()) not in followed:
                followed.add(id(call))
                pending += self._follow(call)
        self.waits.roots = dict.fromkeys(filter(self._is_root, self._waiters), Reason.ABSENT)

    def _follow(self, call: Call) -> Iterator[Call]:
        """Record the ranks that the call waits for, and yield the calls in which they wait."""
        if not (culprits := self._culprits(call)):
            return
        if any(each is call for each in self._current[call.rank]):
            self.waits.blocking[culprits].append(call)
            self.waits.stands.setdefault(call.rank, call)
        else:
            self.waits.others[culprits].append(call)
        for culprit in culprits:
            self._waiters[culprit].append(call)
            if len(self._waiters[culprit]) == 1:
                yield from self._current.get(culprit, ())

    def _is_root(self, rank: int) -> bool:
        """Check whether the rank waits for no other rank, or died or stopped during its wait."""
        if rank not in self.waits.stands:
            return True
        own, waiters = self._current[rank], self._waiters[rank]
        if any(each.record["status"] != Status.OPEN for each in own):
            return False
        silence_ns = min(x.last_seen_ns for x in waiters) - max(x.last_seen_ns for x in own)
        is_lost = any(each.record["status"] == Status.PEER_LOST for each in waiters)
        return is_lost or silence_ns > _LONG_S * 1e9

    def _is_too_long(self, call: Call) -> bool:
        if call.record["status"] != Status.OPEN:
            has_exited = call.dump.exit_reason.endswith(("status 0", "exited"))
            exited_normally = has_exited and call.dump.exception is None
            # A short timeout in a process that then exited normally was only a poll.
            return not (call.collective_id is None and exited_normally and call.waited_s < _LONG_S)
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
        [Call(dump, record) for record in current[-MAX_CALLS:]],
        [Call(dump, record) for record in earlier[:MAX_CALLS]],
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
        elif reached[0]["status"] == Status.OPEN:
            has_given_up = waiter.record["status"] != Status.OPEN
            if Call(dump, reached[0]).waited_s < waiter.waited_s / 2 or (
                has_given_up and dump.exit_reason
            ):
                stopped.add(rank)
    return absent or stopped or (unknown if len(unknown) == 1 else set())
