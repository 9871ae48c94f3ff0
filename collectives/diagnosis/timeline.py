"""A job's dumps, arranged for comparing its ranks.

A rank's *own time* is all that it does not spend blocked, in a call or in a wait for one, and its
*lane* is its finished operations in order. Only lengths of time are compared between ranks, so no
clocks need agree.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from hixl.base.arrays import Array
from hixl.base.phrases import name_ranks
from hixl.trace.dumps import Dump
from hixl.trace.records import Group, Kind, Status

GroupKey: TypeAlias = tuple[str, int, int]

_MIN_STEPS = 8
_MAX_ANCHORS_TRIED = 32


class Lane:
    def __init__(self, dump: Dump) -> None:
        self.dump, self.rank = dump, dump.process.rank
        every = dump.operations
        is_timed = (every["status"] == Status.SUCCEEDED) & (every["end"] >= every["arrival"])
        chosen = np.flatnonzero(is_timed & (every["kind"] < Kind.WAIT))
        self.origins = chosen[np.argsort(every["arrival"][chosen], kind="stable")]
        self.operations = operations = every[self.origins]

        zero_ns = dump.process.started_ns or int(operations["arrival"][:1].sum())
        self.arrival_s = (operations["arrival"] - float(zero_ns)) * 1e-9
        self.duration_s = (operations["end"] - operations["arrival"]) * 1e-9
        blocks = every[is_timed & (every["kind"] <= Kind.WAIT) & (every["is_background"] == 0)]
        before, after = (_blocked_until(blocks, operations[x]) for x in ("arrival", "end"))
        self.blocked_s = (after - before) * 1e-9  # during each; work may hide one in the background
        own_ns = operations["arrival"] - before
        self.own_s = np.diff(own_ns, prepend=own_ns[:1]) * 1e-9  # since the one before
        self.queued_s = self.own_s * operations["queued"] / 255  # for a core of a crowded host
        self.load_s = np.zeros(len(operations))  # the part of it that extra tokens explain
        self.awaited_s = np.zeros(len(operations))  # how long the others waited for it in each
        self.is_crowded = any(group.is_crowded for group in dump.groups)

    @property
    def work_s(self) -> Array:
        return self.own_s - self.queued_s

    @cached_property
    def is_marked(self) -> bool:
        return int(np.count_nonzero(np.diff(self.operations["step"]))) >= _MIN_STEPS

    @cached_property
    def steps(self) -> Array:
        """A number for each operation's step, which rises by one. They need not be marked."""
        if self.is_marked:
            is_last = np.diff(self.operations["step"], append=-1) != 0
        else:
            is_last = self._anchors()
        return np.cumsum(is_last) - is_last

    def name(self, index: int) -> str:
        return self.dump.names[self.operations["name"][index]]

    def _anchors(self) -> Array:
        """The rarest operation that recurs at even intervals ends a step; or else, each does."""
        operations = self.operations
        looks = operations["nbytes"] * (operations["amount"] == 0)
        for part in ("name", "group", "peer"):
            looks = looks * 1_000_003 + operations[part]
        distinct, counts = np.unique(looks, return_counts=True)
        recurring = np.flatnonzero(counts >= _MIN_STEPS)
        for index in recurring[np.argsort(counts[recurring], kind="stable")][:_MAX_ANCHORS_TRIED]:
            gaps = np.diff(np.flatnonzero(is_anchor := looks == distinct[index]))
            usual = np.sort(gaps)[len(gaps) // 2]
            if np.mean(gaps == usual) >= 0.8 and usual * len(gaps) >= len(looks) / 2:
                return is_anchor
        return np.ones(len(looks), bool)


class Seat(NamedTuple):
    lane: Lane
    indices: Array  # in the lane


class Circle(NamedTuple):
    """Ranks that wait for each other: a group, or the two ends of a stream of messages."""

    name: str
    seats: list[Seat]
    is_messages: bool


@dataclass
class Timeline:
    source: str  # what kind of files, in words
    dumps: dict[int, Dump]  # by rank
    shows_stalls: bool = True  # a profiler's window opens and closes anywhere
    has_ends: bool = True  # or the reader has had to infer them
    is_too_short: bool = False  # to tell whether a rank is slow
    helpers: list[Dump] = field(default_factory=list)  # of the ranks' other processes
    notes: list[str] = field(default_factory=list)

    @cached_property
    def size(self) -> int:
        return max(max(rank + 1, dump.process.world_size) for rank, dump in self.dumps.items())

    @cached_property
    def lanes(self) -> dict[int, Lane]:
        return {rank: Lane(dump) for rank, dump in sorted(self.dumps.items())}

    def circles(self) -> Iterator[Circle]:
        seats: dict[tuple[GroupKey, tuple[int, ...] | None], list[Seat]] = defaultdict(list)
        for rank, lane in self.lanes.items():
            operations, groups = lane.operations, lane.dump.groups
            shared = np.flatnonzero((operations["group"] >= 0) & (operations["sequence"] >= 0))
            group, kind, peer = (operations[x][shared] for x in ("group", "kind", "peer"))
            peer = np.where(kind == Kind.COLLECTIVE, -1, peer)
            for part in runs((group.astype(np.int64) << 32) + ((peer + 1) << 8) + kind):
                first = part[0]
                ends = _ends(kind[first], rank, int(peer[first]))
                seats[key_of(groups[group[first]]), ends].append(Seat(lane, shared[part]))
        for ((name, *_), ends), members in seats.items():
            if len(members) > 1:
                yield Circle(name, members, ends is not None)


def _ends(kind: int, rank: int, peer: int) -> tuple[int, ...] | None:
    """Of a message. Some profilers name neither, but number their pair's messages alike."""
    if kind == Kind.COLLECTIVE:
        return None
    return () if peer < 0 else (rank, peer) if kind == Kind.SEND else (peer, rank)


def _blocked_until(blocks: Array, times: Array) -> Array:
    """How much of the time before each the `blocks` cover, in nanoseconds. They may overlap."""
    blocks = blocks[np.argsort(blocks["arrival"], kind="stable")]
    ends = np.append(0, np.maximum.accumulate(blocks["end"]))
    totals = np.append(0, np.cumsum(ends[1:] - np.maximum(blocks["arrival"], ends[:-1])))
    begun = np.searchsorted(blocks["arrival"], times, "right")
    return totals[begun] - np.maximum(0, ends[begun] - times)


def describe(group: Group) -> str:
    """The names of a job's groups need not differ."""
    words = f"group {group.name[:100]!r}"
    if group.members and "/" in group.name:
        words += f" ({name_ranks(group.members)[:100]})"
    return words


def key_of(group: Group) -> GroupKey:
    """The same on all members."""
    return group.name, hash(group.members), group.serial


def runs(keys: Array) -> list[Array]:
    """The indices that share each key, in their order."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def quartile(values: Array) -> Array:
    """Of each column's known values, the one a quarter of the way up: a healthy rank's."""
    known = np.count_nonzero(~np.isnan(values), axis=0)
    at = np.maximum(known - 1, 0) // 4
    return np.take_along_axis(np.sort(values, axis=0), at[None], axis=0)[0]
