"""`Waits`: one wait-for graph over all groups and point-to-point pairs, and searches in it."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import TypeAlias

from collectives.diagnosis.calls import Call

# The calls that wait for each set of ranks. The ranks in one collective share their set.
Edges: TypeAlias = dict[frozenset[int], list[Call]]


class Reason(Enum):
    """Why a rank is a root of the graph."""

    ABSENT = auto()  # it did not make the call that others wait for, or stopped inside it
    UNKNOWN = auto()  # others wait for it, and there is no data about it
    BEHIND = auto()  # it has not finished calls that the other members have finished
    NOT_STARTED = auto()  # its device has not started a call that the other members have started


@dataclass
class Waits:
    """Which ranks of a hung job wait for which.

    Attributes:
        stands: For each blocked rank, the call that blocks it.
        blocking: The waits of the calls that block their ranks.
        others: The waits of calls that failed earlier, or that were enqueued ahead.
        roots: The ranks that others wait for, and that are not themselves waiting.
        stalled: Calls that block their ranks, though no rank is known to be missing from them.
        unknown: The awaited ranks about which there is no data.
    """

    stands: dict[int, Call] = field(default_factory=dict)
    blocking: Edges = field(default_factory=lambda: defaultdict(list))
    others: Edges = field(default_factory=lambda: defaultdict(list))
    roots: dict[int, Reason] = field(default_factory=dict)
    stalled: list[Call] = field(default_factory=list)
    unknown: frozenset[int] = frozenset()

    def waiters(self, rank: int) -> list[Call]:
        """Return the calls that wait directly for the rank. Blocking calls are preferred."""
        for edges, index in zip((self.blocking, self.others), self._indexes, strict=True):
            if calls := [call for awaited in index.get(rank, ()) for call in edges[awaited]]:
                return calls
        return []

    def victims(self, roots: Collection[int]) -> list[Edges]:
        """Return the calls that wait for the roots, then those that wait for these, and so on.

        Each victim has one call, with the awaited ranks that lead to a root.
        """
        layers: list[Edges] = []
        reached, latest = set(roots), set(roots)
        while layer := self._layer(0, latest, reached) or self._layer(1, set(reached), reached):
            layers.append(layer)
            latest = {call.rank for calls in layer.values() for call in calls}
        return layers

    def deadlocks(self, excluded: Collection[int]) -> Iterator[set[int]]:
        """Yield each set of ranks that all wait for each other, and for no other rank."""
        undecided = self._awaits.keys() - set(excluded)
        while undecided:
            rank = min(undecided)
            # Move downstream until every rank that is reached leads back.
            while beyond := (ahead := self._ahead(rank)) - (behind := self._behind(rank)):
                if not (beyond := beyond & undecided):
                    break
                undecided -= behind
                rank = max(beyond)
            else:
                if rank in ahead:
                    yield ahead
            undecided -= behind

    def cycle(self, rank: int) -> tuple[int, ...]:
        """Return a shortest cycle through a deadlocked rank. Each rank waits for the next."""
        before: dict[int, int] = {}
        for waiter, awaited in self._search(rank):
            for each in sorted(awaited):
                before.setdefault(each, waiter)
            if rank in before:
                break
        path = [before[rank]]
        while path[-1] != rank:
            path.append(before[path[-1]])
        return tuple(reversed(path))

    @cached_property
    def _indexes(self) -> list[dict[int, list[frozenset[int]]]]:
        """For `blocking` and for `others`, the sets that each rank is in."""
        indexes: list[dict[int, list[frozenset[int]]]] = [defaultdict(list), defaultdict(list)]
        for index, edges in zip(indexes, (self.blocking, self.others), strict=True):
            for awaited in edges:
                for rank in awaited:
                    index[rank].append(awaited)
        return indexes

    @cached_property
    def _awaits(self) -> dict[int, list[frozenset[int]]]:
        awaits = defaultdict(list)
        for awaited, calls in self.blocking.items():
            for call in calls:
                awaits[call.rank].append(awaited)
        return awaits

    def _layer(self, which: int, targets: set[int], reached: set[int]) -> Edges:
        edges, index = (self.blocking, self.others)[which], self._indexes[which]
        layer: Edges = defaultdict(list)
        for awaited in dict.fromkeys(x for rank in sorted(targets) for x in index.get(rank, ())):
            relevant = awaited & targets
            for call in edges[awaited]:
                if call.rank not in reached:
                    reached.add(call.rank)
                    layer[relevant].append(call)
        return layer

    def _search(self, rank: int) -> Iterator[tuple[int, frozenset[int]]]:
        """Follow the blocking waits breadth first. Yield each awaited set once, with a waiter."""
        queue, queued, seen = [rank], {rank}, set()
        for waiter in queue:
            for awaited in self._awaits.get(waiter, ()):
                if awaited not in seen:
                    seen.add(awaited)
                    yield waiter, awaited
                    queue += sorted(awaited - queued)
                    queued |= awaited

    def _ahead(self, rank: int) -> set[int]:
        """Return the ranks that this rank waits for, directly or through others."""
        return set[int]().union(*(awaited for _, awaited in self._search(rank)))

    def _behind(self, rank: int) -> set[int]:
        """Return this rank, and the ranks that wait for it, directly or through others."""
        queue, found, seen = [rank], {rank}, set()
        for target in queue:
            for awaited in self._indexes[0].get(target, ()):
                if awaited not in seen:
                    seen.add(awaited)
                    queue += (fresh := {call.rank for call in self.blocking[awaited]} - found)
                    found |= fresh
        return found
