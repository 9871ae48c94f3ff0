"""Finds room in the pool's memory, and evicts values if none is free. It touches no bytes."""

from collections import Counter
from collections.abc import Callable, Iterable

from hixl.base.segment import round_up
from hixl.memory.allocator import Allocator
from kvpool.pool.index import Entry, Index
from kvpool.pool.pins import Pins

ALIGNMENT = 64


class Space:
    """The store's lock protects it.

    `commit_pages(stop)` allocates the pages below `stop`, or returns False.
    """

    def __init__(
        self,
        index: Index,
        pins: Pins,
        capacity_bytes: int,
        alignment: int,
        commit_pages: Callable[[int], bool],
        on_evicted: Callable[[list[bytes]], None],
    ) -> None:
        self.capacity_bytes, self.is_frozen = capacity_bytes, False
        self.evictions: Counter[str] = Counter()  # by the tenant of the evicted value
        self._index, self._pins, self._alignment = index, pins, alignment
        self._allocator = Allocator(capacity_bytes)
        self._commit_pages, self._on_evicted = commit_pages, on_evicted

    @property
    def used_bytes(self) -> int:
        return self._index.used_bytes

    def room_of(self, tenant: str) -> int:
        """Return the most bytes that a tenant's values can take."""
        quota_bytes = self._index.limits_of(tenant).quota_bytes // self._alignment * self._alignment
        return min(self.capacity_bytes, quota_bytes)

    def free_bytes(self, tenant: str) -> int:
        within_quota = self.room_of(tenant) - self._index.used_by.get(tenant, 0)
        return min(within_quota, self.capacity_bytes - self.used_bytes)

    def take(self, tenant: str, nbytes: int, count: int) -> list[int]:
        """Return the offsets for up to `count` values of `nbytes` each."""
        index, offsets, taken = self._index, list[int](), self._rounded(nbytes)
        if not self._pins.can_give_up:  # otherwise it would evict, and still not free enough
            count = min(count, (self.capacity_bytes - index.pinned_bytes) // taken)
        if self.is_frozen or not count:
            return []
        if count > 1 and (start := self._take_free(tenant, count * taken)) is not None:
            return list(range(start, start + count * taken, taken))
        while (num_left := count - len(offsets)) > 0:
            if (offset := self._take_free(tenant, taken)) is not None:
                offsets.append(offset)
            elif (victim := index.evict_for(tenant, taken)) is not None:
                victims = [victim]
                if victim.tenant == tenant and self._rounded(victim.nbytes) == taken:
                    # The usual case: all blocks have one size, and a new one takes an old's place.
                    smallest = taken - self._alignment + 1
                    victims += index.evict_of_size(tenant, smallest, taken, num_left - 1)
                    offsets += [each.offset for each in victims]
                else:
                    self.free(victims)
                self.evictions[victim.tenant] += len(victims)
                self._on_evicted([each.key for each in victims])
            elif not self._pins.give_up_one():
                break
        return offsets

    def free(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._allocator.give_back(entry.offset, taken := self._rounded(entry.nbytes))
            self._index.charge(entry.tenant, -taken)

    def _rounded(self, nbytes: int) -> int:
        return round_up(nbytes or 1, self._alignment)

    def _take_free(self, tenant: str, nbytes: int) -> int | None:
        if self._index.exceeds_quota(tenant, nbytes):
            return None
        if (offset := self._allocator.take(nbytes)) is None:
            return None
        if not self._commit_pages(offset + nbytes):
            self._allocator.give_back(offset, nbytes)
            return None
        self._index.charge(tenant, nbytes)
        return offset
