"""Finds room in the pool's memory, and evicts values if none is free. It touches no bytes."""

from collections import Counter
from collections.abc import Callable, Iterable

from hixl.memory.allocator import Allocator
from kvpool.pool.index import Entry, Index, taken_bytes
from kvpool.pool.pins import Pins

ALIGNMENT = 64
_EVICTED_IN_ORDER = 2  # times a new value's size. After that, the victims are chosen by their place
_MAX_PLACES = 10_000  # that one search tries, which then takes about 10 ms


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
            offset = self._take_free(tenant, taken)
            if offset is None and (reused := self._replace(tenant, taken, num_left)):
                offsets += reused
            elif offset is not None or (offset := self._make_room(tenant, taken)) is not None:
                offsets.append(offset)
            else:
                break
        return offsets

    def free(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._allocator.give_back(entry.offset, taken := self._rounded(entry.nbytes))
            self._index.charge(entry.tenant, -taken)

    def _rounded(self, nbytes: int) -> int:
        return taken_bytes(nbytes, self._alignment)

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

    def _replace(self, tenant: str, nbytes: int, count: int) -> list[int]:
        """The usual case: all blocks have one size, and a new one takes an old one's place."""
        victim = self._index.victim_for(tenant, nbytes)
        if victim is None or victim.tenant != tenant:
            return []
        victims = self._index.evict_of_size(tenant, nbytes - self._alignment + 1, nbytes, count)
        self.evictions[tenant] += len(victims)
        self._on_evicted([each.key for each in victims])
        return [each.offset for each in victims]

    def _make_room(self, tenant: str, nbytes: int) -> int | None:
        """Evict for one value, and return its offset. If no place is possible, evict nothing."""
        while self._index.exceeds_quota(tenant, nbytes):
            if (victim := self._next_victim(tenant, nbytes)) is None:
                return None
            self._evict(victim)
        if (offset := self._take_free(tenant, nbytes)) is not None:
            return offset
        if self._find_adjacent(tenant, nbytes, with_weak_pins=True) is None:
            return None

        left_bytes = _EVICTED_IN_ORDER * nbytes
        while left_bytes > 0 and (victim := self._next_victim(tenant, nbytes)):
            self._evict(victim)
            if (offset := self._take_free(tenant, nbytes)) is not None:
                return offset
            left_bytes -= self._rounded(victim.nbytes)
        victims = self._find_adjacent(tenant, nbytes, with_weak_pins=False)
        for victim in victims or self._find_adjacent(tenant, nbytes, with_weak_pins=True) or ():
            self._evict(victim)
        return self._take_free(tenant, nbytes)

    def _next_victim(self, tenant: str, nbytes: int) -> Entry | None:
        index = self._index
        if victim := index.victim_for(tenant, nbytes):
            return victim
        takes_only_own = index.exceeds_quota(tenant, nbytes)
        for entry in self._pins.weakly_pinned():
            is_spare = not takes_only_own and entry.nbytes <= index.spare_bytes(entry.tenant)
            if entry.tenant == tenant or is_spare:
                return entry
        return None

    def _find_adjacent(self, tenant: str, nbytes: int, with_weak_pins: bool) -> list[Entry] | None:
        """Return values whose eviction frees a range of `nbytes`, near the next victim."""
        index, allocator = self._index, self._allocator
        victim = index.victim_for(tenant, nbytes)
        origin = position = victim.offset if victim else 0
        has_wrapped = False
        for _ in range(_MAX_PLACES):
            if (entry := index.first_from(position)) is None and not has_wrapped:
                entry, has_wrapped = index.first_from(0), True
            if entry is None or (has_wrapped and entry.offset > origin):
                break
            victims, lost_bytes = [], Counter[str]()
            start, position = allocator.gap_start(entry.offset), entry.offset
            while entry and entry.offset == position:  # drafts are in no index, and end a range
                lost_bytes[entry.tenant] += (size := self._rounded(entry.nbytes))
                is_spare = lost_bytes[entry.tenant] <= index.spare_bytes(entry.tenant)
                is_held = entry.pins > (self._pins.num_weak(entry) if with_weak_pins else 0)
                if is_held or not (is_spare or entry.tenant == tenant):
                    position += size
                    break
                victims.append(entry)
                if (position := allocator.gap_stop(position + size)) - start >= nbytes:
                    return victims
                entry = index.first_from(position)
        return None

    def _evict(self, victim: Entry) -> None:
        self._pins.drop_all(victim)
        self._index.evict(victim)
        self.free([victim])
        self.evictions[victim.tenant] += 1
        self._on_evicted([victim.key])
