"""The bookkeeping of the pool's memory: where each value is, and who has pinned it.

Every put and get uses a *hold* on a list of keys. The hold pins the values that exist. For the
other keys it can reserve *drafts*: memory for new values, which others see only after the commit.
Releasing the hold unpins the values, and frees the drafts that were not committed.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from hixl.base.segment import round_up
from hixl.memory.allocator import Allocator
from kvpool.pool.index import Entry, Index

ALIGNMENT = 64
_MAX_INTERNED = 4096

T = TypeVar("T")


class Hold:
    """`entries` has each key's pinned value or draft, or None. `owner` names the client."""

    def __init__(self, owner: str, keys: Sequence[bytes], entries: list[Entry | None]) -> None:
        self.owner, self.keys, self.entries = owner, keys, entries
        self.drafts: dict[int, Entry] = {}  # by position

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
        self._allocator = Allocator(self.capacity_bytes)
        self._commit_pages, self._on_changed = commit_pages, on_changed
        self._is_frozen = False
        self._holds: set[Hold] = set()
        self._interned: dict[object, object] = {}  # equal sizes and versions are stored once
        self._lock = threading.Lock()

    def hold(self, keys: Sequence[bytes], owner: str, is_use: bool) -> Hold:
        with self._lock:
            hold = Hold(owner, keys, list(map(self.index.entries.get, keys)))
            found = list(filter(None, hold.entries))
            self.index.pin(found)
            if is_use:
                self.index.use(found)
            self._holds.add(hold)
        return hold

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
            for position in list(positions):
                hold.entries[position] = None
                self._free(self.index.unpin([hold.drafts.pop(position)]))

    def commit(self, hold: Hold) -> None:
        with self._lock:
            drafts = [hold.drafts[position] for position in sorted(hold.drafts)]
            self.index.add(drafts)
            hold.drafts.clear()
        for draft in drafts:
            self._on_changed(draft.key)

    def release(self, hold: Hold) -> None:
        with self._lock:
            if hold in self._holds:
                self._holds.remove(hold)
                self._free(self.index.unpin(list(filter(None, hold.entries))))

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

    def keys(self, version: bytes | None = None) -> list[bytes]:
        with self._lock:
            entries = list(self.index.entries.values())
        return [entry.key for entry in entries if version in (None, entry.version)]

    def holders(self, other_than: Hold | None = None) -> dict[str, int]:
        """Return how many bytes each owner has pinned or reserved, largest first."""
        held: Counter[str] = Counter()
        with self._lock:
            for hold in self._holds - {other_than}:
                held[hold.owner] += sum(entry.nbytes for entry in hold.entries if entry)
        return {owner: nbytes for owner, nbytes in held.most_common() if nbytes}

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
