"""The removals of all hosts that one pool has applied.

A removal is identified by its *origin*, the id of the pool whose client asked for it, and by its
number among those of that origin. A pool applies the removals of an origin in order. So its
*counts*, the last number for each origin, say exactly which ones it has applied.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from hixl.base.units import MiB
from kvpool.keys import split
from kvpool.pool.hold import Removal
from kvpool.pool.messages import Counts, LoggedRemoval

MAX_BYTES = 16 * MiB
_OVERHEAD_BYTES = 256  # of one removal, in memory or in a message


class RemovalLog:
    """It keeps the latest removals, for pools that have missed them. Not thread-safe.

    `counts` is replaced and never changed, so any thread may read it.
    """

    def __init__(self) -> None:
        self.counts: Counts = {}
        self._kept: OrderedDict[tuple[str, int], LoggedRemoval] = OrderedDict()
        self._nbytes = 0

    def select_new(self, removals: Iterable[LoggedRemoval]) -> list[LoggedRemoval]:
        """Return the removals that continue the log without a gap."""
        counts, selected = dict(self.counts), []
        for each in removals:
            if each.number == counts.get(each.origin, 0) + 1:
                counts[each.origin] = each.number
                selected.append(each)
        return selected

    def extend(self, removals: list[LoggedRemoval]) -> None:
        for each in removals:
            self._kept[each.origin, each.number] = each
            self._nbytes += len(each.keys) + _OVERHEAD_BYTES
        while self._nbytes > MAX_BYTES:
            self._nbytes -= len(self._kept.popitem(last=False)[1].keys) + _OVERHEAD_BYTES
        self.skip_to({each.origin: each.number for each in removals})

    def skip_to(self, counts: Counts) -> None:
        """Count these removals as applied."""
        self.counts = merged(self.counts, counts)

    def all(self) -> list[LoggedRemoval]:
        return list(self._kept.values())

    def since(self, counts: Counts) -> list[LoggedRemoval]:
        """Return the removals that a pool with `counts` can apply next, as far as they are kept."""
        found: list[LoggedRemoval] = []
        for origin, last in self.counts.items():
            ids = ((origin, number) for number in range(counts.get(origin, 0) + 1, last + 1))
            found += map(self._kept.__getitem__, takewhile(self._kept.__contains__, ids))
        return found

    def missed_by(self, counts: Counts) -> Removal:
        """Return which values of a pool with `counts` may have been removed."""
        kept = self.since(counts)
        reached = merged(counts, {each.origin: each.number for each in kept})
        return Removal(is_everything=True) if ahead(self.counts, reached) else combined(kept)


def ahead(counts: Counts, other: Counts) -> list[str]:
    """Return the origins of which `counts` has more removals than `other`."""
    return [origin for origin, count in counts.items() if count > other.get(origin, 0)]


def merged(first: Counts, second: Counts) -> Counts:
    return {**first, **{origin: second[origin] for origin in ahead(second, first)}}


def combined(removals: list[LoggedRemoval]) -> Removal:
    keys = split(b"".join(each.keys for each in removals))
    return Removal(frozenset(keys), frozenset(each.version for each in removals if each.version))
