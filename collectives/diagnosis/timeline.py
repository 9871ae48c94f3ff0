"""A job's dumps, arranged so that its ranks can be compared.

A rank's *own time* is the time that it is not blocked in a call, or in a wait for a background
operation. Only durations are compared between ranks, so their clocks do not need to agree.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median_low
from typing import NamedTuple, TypeAlias

import numpy as np

from collectives.diagnosis.progress import Progress
from collectives.diagnosis.steps import (
    MIN_STEPS,
    count_equal_parts,
    join_equal_parts,
    messages_by_peer,
    pattern_ends,
    signatures_of,
)
from hixl.base.arrays import Array
from hixl.base.phrases import name_ranks, plain
from hixl.trace.dumps import Dump
from hixl.trace.records import Group, Kind, Status

GroupKey: TypeAlias = tuple[str, int, int]

_NORMAL_QUEUEING = 1.5  # times the waits for a core of the median rank of the host
_HARMLESS_QUEUEING = 0.1  # of the rest of a rank's own time
_NUM_VOTERS = 9  # ranks that decide how many equal calls make a step


class RankTrace:
    """The successful operations of one rank, in the order in which they began.

    Each array has one entry for each operation.

    Attributes:
        dump_indices: The operation's index in `dump.operations`.
        arrival_s: When the rank entered the operation, in seconds after the job started.
        blocked_s: How long the rank was blocked during the operation. For a background operation,
            this can be less than `duration_s`.
        own_s: The own time since the previous operation.
        queued_s: The part of `own_s` that the rank spent waiting for a CPU core.
        load_s: The part of `own_s` that extra MoE tokens explain. Set by `find_late_ranks`.
        lateness_s: How long the other ranks waited for this rank. Set by `find_late_ranks`.
        is_crowded: The host has more ranks than cores.
        normal_queueing: The share of `queued_s` that is no fault of this rank. Set by `Timeline`.
        parts_per_step: How often the pattern of calls repeats in a step. Set by `Timeline`.
    """

    def __init__(self, dump: Dump) -> None:
        self.dump, self.rank = dump, dump.process.rank
        every = dump.operations
        is_timed = (every["status"] == Status.SUCCEEDED) & (every["end"] >= every["arrival"])
        chosen = np.flatnonzero(is_timed & (every["kind"] < Kind.WAIT))
        self.dump_indices = chosen[np.argsort(every["arrival"][chosen], kind="stable")]
        self.operations = operations = every.take(self.dump_indices)  # faster than indexing

        zero_ns = dump.process.started_ns or int(operations["arrival"][:1].sum())
        self.arrival_s = (operations["arrival"] - float(zero_ns)) * 1e-9
        self.duration_s = (operations["end"] - operations["arrival"]) * 1e-9
        blocks = every.compress(
            is_timed & (every["kind"] <= Kind.WAIT) & (every["is_background"] == 0)
        )
        blocks = blocks.take(np.argsort(blocks["arrival"], kind="stable"))
        before, after = (blocked_until(blocks, operations[x]) for x in ("arrival", "end"))
        self.blocked_s = (after - before) * 1e-9
        own_ns = operations["arrival"] - before
        self.own_s = np.diff(own_ns, prepend=own_ns[:1]) * 1e-9
        self.queued_s = np.diff(_queued_until(blocks, own_ns), prepend=0) * 1e-9
        self.load_s = np.zeros(len(operations))
        self.lateness_s = np.zeros(len(operations))
        self.is_crowded = any(group.is_crowded for group in dump.groups)
        self.normal_queueing, self.parts_per_step = 1.0, 1

    @property
    def work_s(self) -> Array:
        """The own time, without the waits for a core that are normal on this host."""
        return self.own_s - self.queued_s * self.normal_queueing

    @cached_property
    def is_message(self) -> Array:
        return (self.operations["kind"] == Kind.SEND) | (self.operations["kind"] == Kind.RECV)

    @cached_property
    def signatures(self) -> Array:
        return signatures_of(self.operations, self.dump.names, self.rank)

    @cached_property
    def pattern_ends(self) -> Array | None:
        sizes = self.operations["nbytes"] * (self.operations["amount"] == 0)
        return pattern_ends(self.signatures, sizes)

    @cached_property
    def num_marks(self) -> int:
        steps = self.operations["step"]
        return len(np.unique(steps[steps >= 0]))

    @property
    def has_step_marks(self) -> bool:
        return self.num_marks > 1

    @cached_property
    def num_steps(self) -> int:
        """0 if there are no marks, and the calls do not repeat."""
        if self.has_step_marks:
            return self.num_marks
        return 0 if self.pattern_ends is None else int(self._inferred_ends.sum())

    @cached_property
    def steps(self) -> Array:
        """The step of each operation, numbered from 0. If none are known, each is a step."""
        if not self.has_step_marks:
            return _number(self._inferred_ends)
        return _number(np.diff(self.operations["step"], append=-1) != 0)

    @cached_property
    def rounds(self) -> Array:
        """The steps or, if there are too few to tell a fault from noise, parts of them."""
        return self.steps if self.num_steps >= MIN_STEPS else _number(self._inferred_ends)

    def name(self, index: int) -> str:
        return self.dump.names[self.operations["name"][index]]

    @property
    def _inferred_ends(self) -> Array:
        if self.pattern_ends is None:
            return np.ones(len(self.operations), bool)
        return join_equal_parts(self.pattern_ends, self.own_s, self.parts_per_step)


class Participant(NamedTuple):
    trace: RankTrace
    indices: Array  # into `trace.operations`


class SyncGroup(NamedTuple):
    """Ranks that wait for each other: a group, or a sender and its receiver."""

    name: str
    participants: list[Participant]
    is_point_to_point: bool


@dataclass
class Timeline:
    """The dumps of one job.

    Attributes:
        source: The kind of files, as shown to the user.
        dumps: The dump of each rank.
        can_show_hangs: False for profiler output, which can start and stop in any operation.
        has_end_times: False if the reader had to infer when operations ended.
        has_all_ranks: False if the source records only some ranks on purpose.
        is_from_logs: Only the ranks that logged a timeout or an error have a dump.
        is_too_short: There are too few steps to decide whether a rank is slow.
        other_processes: The dumps of the ranks' other processes, such as children.
        notes: What is missing or was ignored.
        progress: For each rank, if the job's library enqueues operations ahead, as NCCL does.
    """

    source: str
    dumps: dict[int, Dump]
    can_show_hangs: bool = True
    has_end_times: bool = True
    has_all_ranks: bool = True
    is_from_logs: bool = False
    is_too_short: bool = False
    other_processes: list[Dump] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    progress: dict[int, Progress] = field(default_factory=dict)

    @cached_property
    def size(self) -> int:
        return max(max(rank + 1, dump.process.world_size) for rank, dump in self.dumps.items())

    @cached_property
    def traces(self) -> dict[int, RankTrace]:
        traces = {rank: RankTrace(dump) for rank, dump in sorted(self.dumps.items())}
        _agree_on_steps(traces)
        _compare_queueing(traces)
        return traces

    @property
    def num_steps(self) -> int:
        """The number of steps that a typical rank recorded, or 0 if it is unknown."""
        return sorted(trace.num_steps for trace in self.traces.values())[len(self.traces) // 2]

    @cached_property
    def sync_groups(self) -> list[SyncGroup]:
        participants: dict[tuple[GroupKey, tuple[int, ...] | None], list[Participant]] = (
            defaultdict(list)
        )
        for rank, trace in self.traces.items():
            operations, groups = trace.operations, trace.dump.groups
            shared = np.flatnonzero((operations["group"] >= 0) & (operations["sequence"] >= 0))
            group, kind, peer = (operations[x][shared] for x in ("group", "kind", "peer"))
            peer = np.where(kind == Kind.COLLECTIVE, -1, peer)
            for part in indices_by_key((group.astype(np.int64) << 32) + ((peer + 1) << 8) + kind):
                first = part[0]
                ends = _sender_and_receiver(kind[first], rank, int(peer[first]))
                participants[group_key(groups[group[first]]), ends].append(
                    Participant(trace, shared[part])
                )
        return [
            SyncGroup(name, members, ends is not None)
            for ((name, *_), ends), members in participants.items()
            if len(members) > 1
        ]


def _agree_on_steps(traces: dict[int, RankTrace]) -> None:
    """Set `parts_per_step` where a rank's pattern of calls is shorter than the job's step."""
    unmarked = {
        rank: (trace, trace.pattern_ends)
        for rank, trace in traces.items()
        if not trace.has_step_marks and trace.pattern_ends is not None
    }
    # A rank's periodic delay looks like the start of a step too, so most ranks must agree.
    voters = list(unmarked.values())[:: 1 + len(unmarked) // _NUM_VOTERS]
    votes = Counter(_rhythm(*each) for each in voters)
    parts = next((parts for (parts, _), number in votes.items() if number > len(voters) / 2), 1)
    # A pipeline's last stage repeats itself for each micro-batch. Its neighbour shows the step.
    messages = {
        rank: messages_by_peer(trace.operations["peer"], trace.is_message, ends)
        for rank, (trace, ends) in unmarked.items()
    }
    for rank, (trace, _) in unmarked.items():
        ratios = (messages.get(peer, {}).get(rank, 0) // n for peer, n in messages[rank].items())
        trace.parts_per_step = parts * max([1, *ratios])


def _rhythm(trace: RankTrace, is_end: Array) -> tuple[int, int]:
    """Return how many patterns make a step, and which sequence numbers end one, as a remainder."""
    if (parts := count_equal_parts(is_end, trace.own_s - trace.queued_s)) == 1:
        return 1, 0
    sequences = trace.operations["sequence"][join_equal_parts(is_end, trace.own_s, parts)]
    return parts, int(sequences[-2]) % max(1, int(np.median(np.diff(sequences))))


def _compare_queueing(traces: dict[int, RankTrace]) -> None:
    """Set `normal_queueing`. A busy host delays all its ranks, but a busy core only one."""
    hosts: dict[str, dict[RankTrace, float]] = defaultdict(dict)
    for trace in traces.values():
        if not trace.is_crowded:
            queued_s = float(trace.queued_s.sum())
            ratio = queued_s / max(float(trace.own_s.sum()) - queued_s, 1e-9)
            hosts[trace.dump.process.host][trace] = ratio
    for ratios in hosts.values():
        usual = median_low(ratios.values()) if len(ratios) > 1 else 0
        normal = max(_NORMAL_QUEUEING * usual, _HARMLESS_QUEUEING)
        for trace, ratio in ratios.items():
            trace.normal_queueing = normal / ratio if ratio > normal else 1


def _number(is_last: Array) -> Array:
    return np.cumsum(is_last) - is_last


def _sender_and_receiver(kind: int, rank: int, peer: int) -> tuple[int, ...] | None:
    """Return None for a collective, and an empty tuple if the peer is not recorded.

    Profilers that record no peer give a message the same sequence number on both ranks.
    """
    if kind == Kind.COLLECTIVE:
        return None
    return () if peer < 0 else (rank, peer) if kind == Kind.SEND else (peer, rank)


def blocked_until(blocks: Array, times: Array) -> Array:
    """For each time, return how many nanoseconds before it the sorted `blocks` cover."""
    ends = np.append(0, np.maximum.accumulate(blocks["end"]))
    totals = np.append(0, np.cumsum(ends[1:] - np.maximum(blocks["arrival"], ends[:-1])))
    begun = np.searchsorted(blocks["arrival"], times, "right")
    return totals[begun] - np.maximum(0, ends[begun] - times)


def _queued_until(blocks: Array, own_ns: Array) -> Array:
    """For each point in own time, return how many nanoseconds of it were waits for a core.

    Only a blocking call records that, as a share of the time since the previous one.
    """
    if not len(own_ns) or not blocks["queued"].any():
        return np.zeros(len(own_ns))
    at_ns = blocks["arrival"] - blocked_until(blocks, blocks["arrival"]) - own_ns[0]
    totals = np.cumsum(np.diff(at_ns, prepend=at_ns[0]) * (blocks["queued"] / 255))
    queued = np.interp(own_ns - own_ns[0], at_ns, totals)
    return queued - queued[0]


def describe_group(group: Group) -> str:
    """Name a group. Groups from `split` can share a name, so their ranks are listed too."""
    text = f"group {group.name[:100]!r}"
    if group.members and "/" in group.name:
        text += f" ({name_ranks(group.members)[:100]})"
    return text


def describe_operations(dump: Dump, operations: Array) -> tuple[str, str]:
    """Name some records' operations and groups, as in "all_reduce" and " of group 'world'"."""
    names = sorted(plain(dump.names[index]) for index in np.unique(operations["name"]))
    groups = [dump.groups[index] for index in np.unique(operations["group"]) if index >= 0]
    where = " and ".join(map(describe_group, groups[:3])) + " and others" * (len(groups) > 3)
    return " and ".join(names[:3]) + " and others" * (len(names) > 3), where and f" of {where}"


def describe_path(path: str) -> str:
    names = {"shm": "shared memory", "zmq": "ZeroMQ", "mapped": "mapped memory"}
    return names.get(path, path)


def group_key(group: Group) -> GroupKey:
    """Return a key that identifies the group, and is the same on all its members."""
    return group.name, hash(group.members), group.serial


def indices_by_key(keys: Array) -> list[Array]:
    """For each distinct key, in sorted order, return the indices at which it occurs."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def lower_quartile(values: Array) -> Array:
    """Return each column's lower quartile, ignoring NaN. It represents a healthy rank."""
    known = np.count_nonzero(~np.isnan(values), axis=0)
    at = np.maximum(known - 1, 0) // 4
    return np.take_along_axis(np.sort(values, axis=0), at[None], axis=0)[0]
