"""The bookkeeping of the pool's memory: where each value is, and who has pinned it.

`hold.py` explains holds, drafts and removals.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from hixl.base.locks import new_lock
from kvpool.pool.hold import Hold, Removal
from kvpool.pool.index import Entry, Index, Limits
from kvpool.pool.pins import PinKind, Pins
from kvpool.pool.space import ALIGNMENT, Space

_MAX_INTERNED = 4096


class Store:
    """Thread-safe. `on_changed` gets the keys that have been added, evicted or removed."""

    def __init__(
        self,
        capacity_bytes: int,
        policy: str,
        commit_pages: Callable[[int], bool] = lambda _: True,
        on_changed: Callable[[list[bytes]], None] = lambda _: None,
        *,
        alignment: int = ALIGNMENT,
        limits: Mapping[str, Limits] | None = None,
        with_disk: bool = False,
    ) -> None:
        capacity_bytes -= capacity_bytes % alignment
        self.index, self._on_changed = Index(policy, limits), on_changed
        self._pins = Pins(self.index, capacity_bytes, alignment, with_disk)
        self.space = Space(
            self.index, self._pins, capacity_bytes, alignment, commit_pages, on_changed
        )
        self.removals: tuple[Removal, ...] = ()  # that have begun and not ended
        self._holds: set[Hold] = set()
        self._filling: set[Hold] = set()
        self._interned: dict[bytes, bytes] = {}  # equal versions are stored once
        self._lock = new_lock()
        self._removal_ended = threading.Condition(self._lock)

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
            for (nbytes, version), group in groupby(wanted, itemgetter(1, 2)):
                values, version = list(group), intern(version, version)
                offsets = self.space.take(tenant, nbytes, len(values))
                for (at, _, _), offset in zip(values, offsets, strict=False):
                    draft = Entry(keys[at], nbytes, offset, version, tenant, 1)
                    hold.entries[at] = hold.drafts[at] = draft
                self.index.pinned_bytes += nbytes * len(offsets)  # a draft begins with one pin
                if len(offsets) < len(values):
                    hold.lacks_room = any(any(each.entries) for each in self._holds)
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
        self._on_changed([draft.key for draft in drafts])
        return len(drafts)

    def release(self, hold: Hold) -> None:
        with self._lock:
            if hold in self._holds:
                self._holds.remove(hold)
                self._filling.discard(hold)
                self.space.free(self.index.unpin(list(filter(None, hold.entries))))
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
                self.space.free([] if entry.pins else [entry])
                removed.append(entry.key)
        self._on_changed(removed)
        return removed

    def freeze(self) -> None:
        """Stop allocating, because disconnected clients may still be reading what they pinned."""
        with self._lock:
            self.space.is_frozen = True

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
            self.space.free(self.index.unpin([hold.drafts.pop(position)]))
