"""The pool's memory as bookkeeping: where each value lies, and who holds it in place.

Every use goes through a *hold* on a chain of keys. It pins the values that exist. For the others it
can reserve *drafts*, which nobody else sees until they are committed. Releasing it undoes the rest.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from hixl.base.segment import round_up
from hixl.memory.allocator import Allocator
from kvpool.pool.index import Entry, Index

ALIGNMENT = 64
_MAX_SHARED = 4096

T = TypeVar("T")


class Hold:
    def __init__(self, owner: str, keys: Sequence[bytes], places: list[Entry | None]) -> None:
        self.owner, self.keys, self.places = owner, keys, places
        self.drafts: dict[int, Entry] = {}  # by position

    def missing(self) -> list[int]:
        return [position for position, entry in enumerate(self.places) if entry is None]


class Store:
    """Safe from any thread. `back(stop)` provides the pages below an offset, or says it cannot."""

    def __init__(
        self,
        capacity_bytes: int,
        policy: str,
        back: Callable[[int], bool] = lambda _: True,
        on_changed: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        self.capacity_bytes = capacity_bytes // ALIGNMENT * ALIGNMENT
        self.used_bytes = self.num_evictions = 0
        self.index = Index(policy)
        self._allocator = Allocator(self.capacity_bytes)
        self._back, self._on_changed = back, on_changed
        self._is_frozen = False
        self._holds: set[Hold] = set()
        self._shared: dict[object, object] = {}  # sizes and versions repeat; each is stored once
        self._lock = threading.Lock()

    def hold(self, keys: Sequence[bytes], owner: str, is_use: bool) -> Hold:
        with self._lock:
            hold = Hold(owner, keys, list(map(self.index.entries.get, keys)))
            found = list(filter(None, hold.places))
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
                    hold.keys[position], self._share(nbytes), offset, self._share(version)
                )
                self.index.pin([draft])
                hold.places[position] = hold.drafts[position] = draft

    def discard(self, hold: Hold, positions: Iterable[int]) -> None:
        """Give up drafts that could not be filled."""
        with self._lock:
            for position in list(positions):
                hold.places[position] = None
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
                self._free(self.index.unpin(list(filter(None, hold.places))))

    def remove(self, keys: Iterable[bytes]) -> list[bytes]:
        """Returns those that were here. A pinned value stays where it is until it is released."""
        removed = []
        with self._lock:
            for entry in filter(None, map(self.index.entries.get, keys)):
                self.index.remove(entry)
                self._free([] if entry.pins else [entry])
                self._on_changed(entry.key)
                removed.append(entry.key)
        return removed

    def freeze(self) -> None:
        """Give out no more room: clients that are cut off may still be reading what they pinned."""
        with self._lock:
            self._is_frozen = True

    def keys(self, version: bytes | None = None) -> list[bytes]:
        with self._lock:
            entries = list(self.index.entries.values())
        return [entry.key for entry in entries if version in (None, entry.version)]

    def holders(self, other_than: Hold | None = None) -> dict[str, int]:
        """How many bytes each has pinned or reserved, most first."""
        held: Counter[str] = Counter()
        with self._lock:
            for hold in self._holds - {other_than}:
                held[hold.owner] += sum(entry.nbytes for entry in hold.places if entry)
        return {owner: nbytes for owner, nbytes in held.most_common() if nbytes}

    def _make_room(self, nbytes: int) -> int | None:
        taken = round_up(max(nbytes, 1), ALIGNMENT)
        if self._is_frozen or taken > self.capacity_bytes - self.index.pinned_bytes:
            return None  # without evicting everything to find that out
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
        if offset is None or self._back(offset + nbytes):
            return offset
        self._allocator.give_back(offset, nbytes)
        return None

    def _free(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            taken = round_up(max(entry.nbytes, 1), ALIGNMENT)
            self._allocator.give_back(entry.offset, taken)
            self.used_bytes -= taken

    def _share(self, value: T) -> T:
        if len(self._shared) > _MAX_SHARED:
            self._shared.clear()
        return self._shared.setdefault(value, value)  # type: ignore[return-value]
