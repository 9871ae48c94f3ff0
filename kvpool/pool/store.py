"""The bookkeeping of the pool's memory: where each value is, and who has pinned it.

Every put and get uses a *hold* on a list of keys. The hold pins the values that exist. For the
other keys it can reserve *drafts*: memory for new values, which others see only after the commit.
Releasing the hold unpins the values, and frees the drafts that were not committed.

A *removal* takes time, and puts and gets go on meanwhile. From its beginning, it hides the values
that it matches. A hold that was being filled at any time during the removal commits none of them,
so a new put of such a value should wait for the removal.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap
from typing import NamedTuple, TypeVar

from hixl.base.segment import round_up
from hixl.memory.allocator import Allocator
from kvpool.pool.index import Entry, Index

ALIGNMENT = 64
_MAX_INTERNED = 4096

T = TypeVar("T")


class Removal(NamedTuple):
    """The values to remove: those with one of `keys`, those of one of `versions`, or all."""

    keys: frozenset[bytes] = frozenset()
    versions: frozenset[bytes] = frozenset()
    is_everything: bool = False

    def matches(self, key: bytes, version: bytes) -> bool:
        return key in self.keys or version in self.versions or self.is_everything


class Hold:
    """`entries` has each key's pinned value or draft, or None. `owner` names the client."""

    def __init__(self, owner: str, keys: Sequence[bytes], entries: list[Entry | None]) -> None:
        self.owner, self.keys, self.entries = owner, keys, entries
        self.drafts: dict[int, Entry] = {}  # by position
        self.removals: list[Removal] = []  # that ran while it was being filled

    @classmethod
    def of_misses(cls, owner: str, keys: Sequence[bytes]) -> "Hold":
        return cls(owner, keys, [None] * len(keys))

    def is_removed(self, entry: Entry) -> bool:
        return _matches_any(self.removals, entry)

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
    ) -> None:
        self.capacity_bytes = capacity_bytes // ALIGNMENT * ALIGNMENT
        self.used_bytes = self.num_evictions = 0
        self.index = Index(policy)
        self.removals: tuple[Removal, ...] = ()  # that have begun and not ended
        self._allocator = Allocator(self.capacity_bytes)
        self._commit_pages, self._on_changed = commit_pages, on_changed
        self._is_frozen = False
        self._holds: set[Hold] = set()
        self._filling: set[Hold] = set()
        self._interned: dict[object, object] = {}  # equal sizes and versions are stored once
        self._lock = threading.Lock()
        self._removal_ended = threading.Condition(self._lock)

    def hold(self, keys: Sequence[bytes], owner: str, is_use: bool) -> Hold:
        """Pin the values. A hold that is not a use is a put's, so filling begins at once."""
        with self._lock:
            entries = list(map(self.index.entries.get, keys))
            if self.removals:
                entries = [each if self.is_visible(each) else None for each in entries]
            hold, found = Hold(owner, keys, entries), list(filter(None, entries))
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

    def is_visible(self, entry: Entry | None) -> bool:
        return entry is not None and not _matches_any(self.removals, entry)

    def reserve(self, hold: Hold, wanted: Iterable[tuple[int, int, bytes]]) -> None:
        """Make drafts for (position, nbytes, version), in order, until one does not fit."""
        with self._lock:
            for position, nbytes, version in wanted:
                if (offset := self._make_room(nbytes)) is None:
                    return
                draft = Entry(
                    hold.keys[position], self._intern(nbytes), offset, self._intern(version)
                )
                self.index.pin([draft])
                hold.entries[position] = hold.drafts[position] = draft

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
        values = [(key, version) for key in keys]
        values += [(it.key, it.version) for it in filter(None, map(self.index.entries.get, keys))]
        return [each for each in self.removals if any(starmap(each.matches, values))]

    def wait_for(self, removals: list[Removal], timeout_s: float) -> None:
        with self._lock:
            self._removal_ended.wait_for(lambda: set(removals).isdisjoint(self.removals), timeout_s)

    def remove(self, keys: Iterable[bytes]) -> list[bytes]:
        """Returns the keys that were found. A pinned value is freed only when it is unpinned."""
        removed = []
        with self._lock:
            for entry in filter(None, map(self.index.entries.get, keys)):
                self.index.remove(entry)
                self._free([] if entry.pins else [entry])
                self._on_changed(entry.key)
                removed.append(entry.key)
        return removed

    def freeze(self) -> None:
        """Stop allocating, because disconnected clients may still be reading what they pinned."""
        with self._lock:
            self._is_frozen = True

    def holders(self, other_than: Hold | None = None) -> dict[str, int]:
        """Return how many bytes each owner has pinned or reserved, largest first."""
        held: Counter[str] = Counter()
        with self._lock:
            for hold in self._holds - {other_than}:
                held[hold.owner] += sum(entry.nbytes for entry in hold.entries if entry)
        return {owner: nbytes for owner, nbytes in held.most_common() if nbytes}

    def _begin_filling(self, hold: Hold) -> None:
        self._filling.add(hold)
        hold.removals += self.removals

    def _discard(self, hold: Hold, positions: list[int]) -> None:
        for position in positions:
            hold.entries[position] = None
            self._free(self.index.unpin([hold.drafts.pop(position)]))

    def _make_room(self, nbytes: int) -> int | None:
        taken = round_up(max(nbytes, 1), ALIGNMENT)
        if self._is_frozen or taken > self.capacity_bytes - self.index.pinned_bytes:
            return None  # evicting could not free enough
        while (offset := self._take(taken)) is None:
            if (victim := self.index.evict()) is None:
                return None
            self.num_evictions += 1
            self._free([victim])
            self._on_changed(victim.key)
        self.used_bytes += taken
        return offset

    def _take(self, nbytes: int) -> int | None:
        offset = self._allocator.take(nbytes)
        if offset is None or self._commit_pages(offset + nbytes):
            return offset
        self._allocator.give_back(offset, nbytes)
        return None

    def _free(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            taken = round_up(max(entry.nbytes, 1), ALIGNMENT)
            self._allocator.give_back(entry.offset, taken)
            self.used_bytes -= taken

    def _intern(self, value: T) -> T:
        if len(self._interned) > _MAX_INTERNED:
            self._interned.clear()
        return self._interned.setdefault(value, value)  # type: ignore[return-value]


def _matches_any(removals: Sequence[Removal], entry: Entry) -> bool:
    return any(each.matches(entry.key, entry.version) for each in removals)
