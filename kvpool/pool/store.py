"""The bookkeeping of the pool's memory: where each value is, and who has pinned it.

Every put and get uses a *hold* on a list of keys. The hold pins the values that exist. For the
other keys it can reserve *drafts*: memory for new values, which others see only after the commit.
Releasing the hold unpins the values, and frees the drafts that were not committed.

A *removal* takes time, and puts and gets go on meanwhile. From its beginning, it hides the values
that it matches. A hold that was being filled at any time during the removal commits none of them,
so a new put of such a value should wait for the removal.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from hixl.base.locks import new_lock
from hixl.base.segment import round_up
from hixl.memory.allocator import Allocator
from kvpool.pool.index import Entry, Index, Limits
from kvpool.pool.messages import ABSENT, NO_ROOM, Describe
from kvpool.pool.pins import PinKind, Pins

ALIGNMENT = 64
_MAX_INTERNED = 4096
_KEY, _VERSION = attrgetter("key"), attrgetter("version")


class Removal(NamedTuple):
    """The values to remove: those with one of `keys`, those of one of `versions`, or all."""

    keys: frozenset[bytes] = frozenset()
    versions: frozenset[bytes] = frozenset()
    is_everything: bool = False

    def matches(self, key: bytes, version: bytes) -> bool:
        return key in self.keys or version in self.versions or self.is_everything

    def matches_any(self, entries: Sequence[Entry]) -> bool:
        return self.is_everything or not (
            self.keys.isdisjoint(map(_KEY, entries))
            and self.versions.isdisjoint(map(_VERSION, entries))
        )


class Hold:
    """`entries` has each key's pinned value or draft, or None. `owner` names the client."""

    def __init__(
        self, owner: str, keys: Sequence[bytes], entries: list[Entry | None], tenant: str = ""
    ) -> None:
        self.owner, self.keys, self.entries, self.tenant = owner, keys, entries, tenant
        self.drafts: dict[int, Entry] = {}  # by position
        self.removals: list[Removal] = []  # that ran while it was being filled
        self.lacks_room = False  # whether a draft has not fitted
        self.on_release: list[Callable[[], object]] = []  # they must not block
        self.descriptions: dict[bytes, Describe] = {}  # of a put's blocks, by key
        self.began = time.perf_counter()

    @classmethod
    def of_misses(cls, owner: str, keys: Sequence[bytes]) -> "Hold":
        return cls(owner, keys, [None] * len(keys))

    def is_removed(self, entry: Entry) -> bool:
        return any(each.matches(entry.key, entry.version) for each in self.removals)

    def offsets(self) -> list[int]:
        """Return each value's offset, or `ABSENT` or `NO_ROOM`."""
        missing = NO_ROOM if self.lacks_room else ABSENT
        return [entry.offset if entry else missing for entry in self.entries]

    def sizes(self) -> list[int]:
        return [entry.nbytes if entry else 0 for entry in self.entries]

    def missing(self) -> list[int]:
        return [position for position, entry in enumerate(self.entries) if entry is None]


class Store:
    """Thread-safe. `commit_pages(stop)` allocates the pages below `stop`, or returns False."""

    def __init__(
        self,
        capacity_bytes: int,
        policy: str,
        commit_pages: Callable[[int], bool] = lambda _: True,
        on_changed: Callable[[bytes], None] = lambda _: None,
        *,
        alignment: int = ALIGNMENT,
        limits: Mapping[str, Limits] | None = None,
        with_disk: bool = False,
    ) -> None:
        self.capacity_bytes, self._alignment = capacity_bytes // alignment * alignment, alignment
        self.evictions: Counter[str] = Counter()  # by the tenant of the evicted value
        self.index = Index(policy, limits)
        self._pins = Pins(self.index, self.capacity_bytes, with_disk)
        self.removals: tuple[Removal, ...] = ()  # that have begun and not ended
        self._allocator = Allocator(self.capacity_bytes)
        self._commit_pages, self._on_changed = commit_pages, on_changed
        self._is_frozen = False
        self._holds: set[Hold] = set()
        self._filling: set[Hold] = set()
        self._interned: dict[Any, Any] = {}  # equal sizes and versions are stored once
        self._lock = new_lock()
        self._removal_ended = threading.Condition(self._lock)

    @property
    def used_bytes(self) -> int:
        return self.index.used_bytes

    def room_of(self, tenant: str) -> int:
        """Return the most bytes that a tenant's values can take."""
        quota_bytes = self.index.limits_of(tenant).quota_bytes // self._alignment * self._alignment
        return min(self.capacity_bytes, quota_bytes)

    def free_bytes(self, tenant: str) -> int:
        within_quota = self.room_of(tenant) - self.index.used_by.get(tenant, 0)
        return min(within_quota, self.capacity_bytes - self.used_bytes)

    def hold(self, keys: Sequence[bytes], owner: str, is_use: bool, tenant: str = "") -> Hold:
        """Pin the values. A hold that is not a use is a put's, so filling begins at once."""
        with self._lock:
            entries = self.find(self.index, keys)
            hold, found = Hold(owner, keys, entries, tenant), list(filter(None, entries))
            self.index.pin(found)
            if is_use:
                self.index.use(found)
            else:
                self._begin_filling(hold)
            self._holds.add(hold)
        return hold

    def begin_filling(self, hold: Hold) -> None:
        """Call this before reading a slower tier. Filling ends with the commit or the release."""
        with self._lock:
            self._begin_filling(hold)

    def find(self, index: Index, keys: Iterable[bytes]) -> list[Entry | None]:
        """Return each key's entry in any tier's index, unless a removal hides it. Takes no lock."""
        removals = self.removals  # first, because a removal ends after its entries have gone
        entries = index.entries.get_each(keys)
        if removals and (found := list(filter(None, entries))):
            for removal in (each for each in removals if each.matches_any(found)):
                entries = [
                    it and (None if removal.matches(it.key, it.version) else it) for it in entries
                ]
        return entries

    def reserve(self, hold: Hold, wanted: Iterable[tuple[int, int, bytes]]) -> None:
        """Make drafts for (position, nbytes, version), in order, until one does not fit."""
        keys, tenant, intern = hold.keys, hold.tenant, self._interned.setdefault
        with self._lock:
            self._pins.expire()
            if len(self._interned) > _MAX_INTERNED:
                self._interned.clear()
            for nbytes, group in groupby(wanted, itemgetter(1)):
                values, nbytes = list(group), intern(nbytes, nbytes)
                offsets = self._make_room(
                    tenant, round_up(nbytes or 1, self._alignment), len(values)
                )
                for (position, _, version), offset in zip(values, offsets, strict=False):
                    draft = Entry(
                        keys[position], nbytes, offset, intern(version, version), tenant, 1
                    )
                    hold.entries[position] = hold.drafts[position] = draft
                self.index.pinned_bytes += nbytes * len(offsets)  # a draft begins with one pin
                if len(offsets) < len(values):
                    hold.lacks_room = True
                    return

    def discard(self, hold: Hold, positions: Iterable[int]) -> None:
        """Free the drafts at `positions`, which could not be filled."""
        with self._lock:
            self._discard(hold, list(positions))

    def commit(self, hold: Hold) -> int:
        """Add the drafts that no removal has matched to the index, and return their number."""
        with self._lock:
            self._filling.discard(hold)
            if hold.removals:
                self._discard(hold, [at for at, it in hold.drafts.items() if hold.is_removed(it)])
                hold.removals.clear()
            drafts = [hold.drafts[position] for position in sorted(hold.drafts)]
            self.index.add(drafts)
            hold.drafts.clear()
        for draft in drafts:
            self._on_changed(draft.key)
        return len(drafts)

    def release(self, hold: Hold) -> None:
        with self._lock:
            if hold in self._holds:
                self._holds.remove(hold)
                self._filling.discard(hold)
                self._free(self.index.unpin(list(filter(None, hold.entries))))
        while hold.on_release:
            hold.on_release.pop()()

    def pin(self, kind: PinKind, keys: Sequence[bytes], seconds: float = 0) -> list[bool]:
        """Give the values a pin that needs no hold. Returns which keys have one now."""
        with self._lock:
            self._pins.expire()
            entries = self.find(self.index, keys)
            self._pins.add(kind, list(filter(None, entries)), seconds)
            return [each is not None and self._pins.has(kind, each) for each in entries]

    def unpin(self, kind: PinKind, keys: Sequence[bytes]) -> None:
        with self._lock:
            for entry in filter(None, self.index.entries.get_each(reversed(keys))):
                self._pins.drop(kind, entry)

    def has_pin(self, kind: PinKind, key: bytes) -> bool:
        entry = self.index.entries.get(key)
        return entry is not None and self._pins.has(kind, entry)

    def with_pin(self, kind: PinKind) -> list[Entry]:
        with self._lock:
            self._pins.expire()
            return self._pins.entries(kind)

    def open_holds(self) -> set[Hold]:
        with self._lock:
            return set(self._holds)

    def begin_removal(self, removal: Removal) -> None:
        with self._lock:
            self.removals += (removal,)
            for hold in self._filling:
                hold.removals.append(removal)

    def end_removal(self, removal: Removal) -> None:
        """Call this when no tier has the removal's values any more."""
        with self._lock:
            self.removals = tuple(each for each in self.removals if each is not removal)
            self._removal_ended.notify_all()

    def removals_against(self, keys: Sequence[bytes], version: bytes) -> list[Removal]:
        """Return the running removals that would undo a put of the keys."""
        stored = list(filter(None, self.index.entries.get_each(keys)))
        return [
            each
            for each in self.removals
            if version in each.versions
            or not each.keys.isdisjoint(keys)
            or each.matches_any(stored)
        ]

    def wait_for(self, removals: list[Removal], timeout_s: float) -> None:
        with self._lock:
            self._removal_ended.wait_for(lambda: set(removals).isdisjoint(self.removals), timeout_s)

    def remove(self, keys: Iterable[bytes]) -> list[bytes]:
        """Returns the keys that were found. A pinned value is freed only when it is unpinned."""
        removed = []
        with self._lock:
            for entry in filter(None, map(self.index.entries.get, keys)):
                if entry.pins:
                    self._pins.drop_all(entry)
                self.index.remove(entry)
                self._free([] if entry.pins else [entry])
                self._on_changed(entry.key)
                removed.append(entry.key)
        return removed

    def freeze(self) -> None:
        """Stop allocating, because disconnected clients may still be reading what they pinned."""
        with self._lock:
            self._is_frozen = True

    def holders(self, tenant: str | None = None, other_than: Hold | None = None) -> dict[str, int]:
        """Return the bytes that each owner holds, largest first, of one tenant or of all."""
        held: Counter[str] = Counter()
        with self._lock:
            self._pins.expire()
            for hold in (
                each for each in self._holds - {other_than} if tenant in (None, each.tenant)
            ):
                held[hold.owner] += sum(entry.nbytes for entry in hold.entries if entry)
        return {owner: nbytes for owner, nbytes in held.most_common() if nbytes}

    def _begin_filling(self, hold: Hold) -> None:
        self._filling.add(hold)
        hold.removals += self.removals

    def _discard(self, hold: Hold, positions: list[int]) -> None:
        for position in positions:
            hold.entries[position] = None
            self._free(self.index.unpin([hold.drafts.pop(position)]))

    def _make_room(self, tenant: str, taken: int, count: int) -> list[int]:
        """Return the offsets of up to `count` ranges of `taken` bytes each."""
        index, offsets = self.index, list[int]()
        if not self._pins.can_give_up:  # otherwise it would evict, and still not free enough
            count = min(count, (self.capacity_bytes - index.pinned_bytes) // taken)
        if self._is_frozen or not count:
            return []
        is_allowed = count > 1 and not index.exceeds_quota(tenant, count * taken)
        if is_allowed and (start := self._take(count * taken)) is not None:
            index.charge(tenant, count * taken)
            return list(range(start, start + count * taken, taken))
        while len(offsets) < count:
            if not index.exceeds_quota(tenant, taken) and (offset := self._take(taken)) is not None:
                index.charge(tenant, taken)
                offsets.append(offset)
            elif (victim := index.evict(tenant, taken)) is not None:
                self.evictions[victim.tenant] += 1
                self._on_changed(victim.key)
                if victim.tenant == tenant and 0 <= taken - victim.nbytes < self._alignment:
                    offsets.append(victim.offset)  # the usual case: all blocks have one size
                else:
                    self._free([victim])
            elif not self._pins.give_up_one():
                break
        return offsets

    def _take(self, nbytes: int) -> int | None:
        offset = self._allocator.take(nbytes)
        if offset is None or self._commit_pages(offset + nbytes):
            return offset
        self._allocator.give_back(offset, nbytes)
        return None

    def _free(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            taken = round_up(entry.nbytes or 1, self._alignment)
            self._allocator.give_back(entry.offset, taken)
            self.index.charge(entry.tenant, -taken)
