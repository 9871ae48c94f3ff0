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
from kvpool.pool.index import Entry
from kvpool.pool.store import Hold, Store

_GROWTH_BYTES = 8 * MiB
_HOST_MARGIN_BYTES = 64 * MiB
_REMOVAL_BATCH, _REMOVAL_PAUSE_S = 1024, 1e-4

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
        self._removed: dict[Hold, set[bytes]] = {}  # keys and versions removed during a promotion
        self._lock, self._counts_lock = threading.Lock(), threading.Lock()

    def has(self, key: bytes) -> bool:
        return key in self.store.index.entries or bool(self.disk and key in self.disk.index.entries)

    def count_leading(self, keys: Sequence[bytes]) -> int:
        count = sum(1 for _ in takewhile(self.store.index.entries.__contains__, keys))
        return count + sum(1 for _ in takewhile(self.has, keys[count:]))

    def keys(self, version: bytes | None = None) -> list[bytes]:
        return list({*self.store.keys(version), *(self.disk.keys(version) if self.disk else ())})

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

        `fill` reserves drafts for the missing keys, and discards those that it cannot fill. A value
        that is removed meanwhile is discarded too.
        """
        if not hold.missing():
            return
        with self._lock:
            removed = self._removed[hold] = set()
        try:
            fill(hold)
            with self._lock:
                drafts = hold.drafts.items()
                self.store.discard(
                    hold, [at for at, it in drafts if {it.key, it.version} & removed]
                )
                self.count(**{counter: len(hold.drafts)})
                self.store.commit(hold)
        finally:
            with self._lock:
                del self._removed[hold]

    def commit(self, hold: Hold) -> None:
        """Publish a put's drafts. With a disk, first write all the put's values to it."""
        if self.disk is not None:
            for position, entry in reversed(list(enumerate(hold.entries))):
                if entry and (position in hold.drafts or entry.key not in self.disk.index.entries):
                    self.disk.write(entry, self.view(entry))
            self.disk.touch(hold.keys)
        self.count(put_bytes=sum(draft.nbytes for draft in hold.drafts.values()))
        self.store.commit(hold)

    def remove(self, keys: Sequence[bytes], version: bytes) -> set[bytes]:
        """Remove the keys, or if `version` is not empty, all values of that version."""
        with self._lock:
            for removed in self._removed.values():
                removed.update(keys, [version])
            keys = self.keys(version) if version else keys
            found = set(self.disk.remove(keys) if self.disk else ())
            for start in range(0, len(keys), _REMOVAL_BATCH):
                if start:
                    time.sleep(_REMOVAL_PAUSE_S)  # so that other clients get the store's lock
                found.update(self.store.remove(keys[start : start + _REMOVAL_BATCH]))
            return found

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
        self.store.reserve(
            hold, [(at, entry.nbytes, entry.version) for at, entry in stored.items()]
        )
        drafts = hold.drafts.items()
        self.store.discard(
            hold, [at for at, to in drafts if not self.disk.read(stored[at], self.view(to))]
        )

    def _notify_changed(self, key: bytes) -> None:
        self.on_changed(key)

    def _commit_pages(self, stop: int) -> bool:
        """Allocate pages as the pool fills. If the host lacks memory, the pool stays smaller."""
        if stop <= self._committed_bytes:
            return True
        nbytes = min(round_up(stop, _GROWTH_BYTES), self.segment.nbytes) - self._committed_bytes
        with suppress(DeviceMemoryError):
            if nbytes + _HOST_MARGIN_BYTES <= host.available_bytes():
                self.segment.reserve(self._committed_bytes, nbytes)
                self._committed_bytes += nbytes
                return True
        if not self._has_warned:
            self._has_warned = True
            size = format_bytes(self._committed_bytes)
            _log.warning("hixl: the host is short of memory, so the pool stops growing at %s", size)
        return False
