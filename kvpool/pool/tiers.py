"""One host's storage tiers: shared memory, and optionally a disk."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from hixl.base import host
from hixl.base.arrays import Array
from hixl.base.segment import Segment, round_up
from hixl.base.units import MiB, format_bytes
from hixl.errors import DeviceMemoryError
from kvpool.pool.disk import Disk
from kvpool.pool.index import Entry, Index
from kvpool.pool.store import Hold, Removal, Store

GROWTH_BYTES = 8 * MiB
_HOST_MARGIN_BYTES = 64 * MiB
_REMOVAL_BATCH, _REMOVAL_PAUSE_S = 256, 5e-5
_REWRITES_PER_PUT = 64

_log = logging.getLogger("hixl")


class Tiers:
    def __init__(self, capacity_bytes: int, policy: str, folder: Path | None, disk_bytes: int):
        self.on_changed: Callable[[bytes], None] = lambda _: None
        self.segment = Segment.create(capacity_bytes, "pool")
        self.memory = self.segment.view(capacity_bytes)
        self.store = Store(capacity_bytes, policy, self._commit_pages, self._notify_changed)
        self.disk = None if folder is None else Disk(folder, disk_bytes, self._notify_changed)
        self._committed_bytes, self._has_warned = 0, False
        self._counts: Counter[str] = Counter()
        self._counts_lock = threading.Lock()
        self._tiers: list[Disk | Store] = [self.disk, self.store] if self.disk else [self.store]
        self._unwritten: set[bytes] = set()  # in memory, but writing them to the disk has failed

    @property
    def is_empty(self) -> bool:
        return not any(tier.index.entries for tier in self._tiers)

    def has(self, key: bytes) -> bool:
        entry = self.store.index.entries.get(key)
        if entry is None and self.disk is not None:
            entry = self.disk.index.entries.get(key)
        return self.store.is_visible(entry) if self.store.removals else entry is not None

    def count_leading(self, keys: Sequence[bytes]) -> int:
        in_memory = takewhile(self.store.index.entries.__contains__, keys)
        count = 0 if self.store.removals else sum(1 for _ in in_memory)
        return count + sum(1 for _ in takewhile(self.has, keys[count:]))

    def keys(self) -> list[bytes]:
        """A key that is both in memory and on disk is listed twice."""
        return [key for tier in self._tiers for key in list(tier.index.entries)]

    def pin(self, keys: Sequence[bytes], owner: str) -> Hold:
        """Pin the values that are in memory. It does not wait for the disk."""
        if self.disk is not None:
            self.disk.touch(keys)
        return self.store.hold(keys, owner, is_use=True)

    def load_from_disk(self, hold: Hold) -> None:
        if self.disk is not None:
            self.promote(hold, "disk_hits", self._read_from_disk)

    def promote(self, hold: Hold, counter: str, fill: Callable[[Hold], None]) -> None:
        """Bring the hold's missing values into memory from a slower tier.

        `fill` reserves drafts for the missing keys, and discards those that it cannot fill.
        """
        if hold.missing():
            self.store.begin_filling(hold)
            fill(hold)
            self.count(**{counter: self.store.commit(hold)})

    def growth_for(self, nbytes: int) -> int:
        """Return about how many bytes of new pages it takes to store `nbytes` more."""
        return min(self.store.used_bytes + nbytes, self.segment.nbytes) - self._committed_bytes

    def reserve(self, hold: Hold, wanted: Sequence[tuple[int, int, bytes]]) -> None:
        """Like `Store.reserve`, but new pages are allocated before the store is locked."""
        needed = sum(nbytes for _, nbytes, _ in wanted)
        while self.growth_for(needed) > 0 and self._commit_pages(self._committed_bytes + 1):
            pass
        self.store.reserve(hold, wanted)

    def commit(self, hold: Hold) -> None:
        """Publish a put's drafts. With a disk, first write all the put's values to it."""
        is_written = self.disk is not None and self._write_to_disk(hold)
        self.count(put_bytes=sum(draft.nbytes for draft in hold.drafts.values()))
        self.store.commit(hold)
        if is_written and self._unwritten:
            self._rewrite(_REWRITES_PER_PUT)

    def remove(self, removal: Removal) -> set[bytes]:
        """Returns the keys that were found. Raises `HixlError` if a file could not be deleted."""
        self.store.begin_removal(removal)
        return self.finish_removal(removal)

    def finish_removal(self, removal: Removal) -> set[bytes]:
        """The part of `remove` that takes time. The values are hidden already."""
        found: set[bytes] = set()
        try:
            for tier in self._tiers:
                keys = _matching_keys(tier.index, removal)
                for start in range(0, len(keys), _REMOVAL_BATCH):
                    if start:
                        time.sleep(_REMOVAL_PAUSE_S)  # so that other clients get the tier's lock
                    found.update(tier.remove(keys[start : start + _REMOVAL_BATCH]))
        finally:
            self.store.end_removal(removal)
        if self.disk is not None:
            self.disk.sync_deletions()
        return found

    def close(self) -> None:
        if self.disk is not None:
            self._rewrite(len(self._unwritten))
            self.disk.close()

    def view(self, entry: Entry) -> Array:
        return self.memory[entry.offset : entry.offset + entry.nbytes]

    def count(self, **amounts: int) -> None:
        with self._counts_lock:
            self._counts.update(amounts)

    def counts(self) -> Counter[str]:
        with self._counts_lock:
            return self._counts.copy()

    def _read_from_disk(self, hold: Hold) -> None:
        assert self.disk is not None
        entries = self.disk.index.entries
        stored = {at: entry for at in hold.missing() if (entry := entries.get(hold.keys[at]))}
        self.reserve(hold, [(at, entry.nbytes, entry.version) for at, entry in stored.items()])
        drafts = hold.drafts.items()
        self.store.discard(
            hold, [at for at, to in drafts if not self.disk.read(stored[at], self.view(to))]
        )

    def _write_to_disk(self, hold: Hold) -> bool:
        """Returns whether all the hold's values are on the disk now."""
        assert self.disk is not None
        failed = [
            entry.key
            for position, entry in reversed(list(enumerate(hold.entries)))
            if entry
            and (position in hold.drafts or entry.key not in self.disk.index.entries)
            and not self.disk.write(entry, self.view(entry), hold.is_removed)
        ]
        self.disk.touch(hold.keys)
        if failed and len(self._unwritten) > 2 * len(self.store.index.entries):
            self._unwritten = self._unwritten.intersection(self.store.index.entries)
        self._unwritten.update(failed)
        return not failed

    def _rewrite(self, count: int) -> None:
        """Try again to write up to `count` values, since a shortage may have passed."""
        with suppress(KeyError):  # none is left
            for _ in range(count):
                hold = self.store.hold([self._unwritten.pop()], "the disk", is_use=False)
                try:
                    if not self._write_to_disk(hold):
                        return
                finally:
                    self.store.release(hold)

    def _notify_changed(self, key: bytes) -> None:
        self.on_changed(key)

    def _commit_pages(self, stop: int) -> bool:
        """Allocate pages as the pool fills. If the host lacks memory, the pool stays smaller.

        It needs no lock, because allocating a page twice does no harm.
        """
        if stop <= (start := self._committed_bytes):
            return True
        stop = min(round_up(stop, GROWTH_BYTES), self.segment.nbytes)
        with suppress(DeviceMemoryError):
            if stop - start + _HOST_MARGIN_BYTES <= host.available_bytes():
                self.segment.reserve(start, stop - start)
                self._committed_bytes = max(self._committed_bytes, stop)
                return True
        if not self._has_warned:
            self._has_warned = True
            size = format_bytes(self._committed_bytes)
            _log.warning("hixl: the host is short of memory, so the pool stops growing at %s", size)
        return False


def _matching_keys(index: Index, removal: Removal) -> list[bytes]:
    if not removal.versions and not removal.is_everything:
        return list(removal.keys)
    entries = list(index.entries.values())
    return [entry.key for entry in entries if removal.matches(entry.key, entry.version)]
