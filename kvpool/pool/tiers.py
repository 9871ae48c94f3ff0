"""One host's storage tiers: shared memory, and optionally a disk."""

import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hixl.base.work import Promise, join
from kvpool.keys import KEY_BYTES
from kvpool.pool.disk import Disk
from kvpool.pool.disk_files import MAX_READERS
from kvpool.pool.hold import Hold, Removal
from kvpool.pool.index import Index
from kvpool.pool.memory import Memory, PrivateMemory
from kvpool.pool.pins import PinKind
from kvpool.pool.store import Store
from kvpool.pool.tenants import Tenants

_SCAN_BATCH, _REMOVAL_BATCH, _REMOVAL_PAUSE_S = 256, 64, 5e-5
_REWRITES_PER_PUT = 64
_BYTES_PER_READER = 1 << 20


class Removed(NamedTuple):
    num_values: int
    keys: set[bytes]  # those of the removal's own keys that were found


class Tiers:
    def __init__(
        self,
        capacity_bytes: int,
        policy: str,
        folder: Path | None,
        disk_bytes: int,
        tenants: Tenants,
    ) -> None:
        self.on_changed: list[Callable[[list[bytes]], None]] = []  # told of gained or lost keys
        self.tenants, self.policy = tenants, policy
        self.is_draining = False  # other pools then get no leases, and can store no replicas
        self.memory = (PrivateMemory if tenants.private else Memory)(
            capacity_bytes, tenants.private
        )
        self.store = Store(
            capacity_bytes,
            policy,
            self.memory.commit_pages,
            self._notify_changed,
            alignment=self.memory.alignment,
            limits=tenants.limits(capacity_bytes),
            with_disk=folder is not None,
        )
        self.disk = Disk(folder, disk_bytes, self._notify_changed, tenants) if folder else None
        self._tiers: list[Disk | Store] = [self.disk, self.store] if self.disk else [self.store]
        self._unwritten: set[bytes] = set()  # in memory, but writing them to the disk has failed

    @property
    def num_entries(self) -> int:
        """A value that is both in memory and on disk counts twice."""
        return sum(len(tier.index.entries) for tier in self._tiers)

    def in_memory(self, keys: Sequence[bytes]) -> list[bool]:
        return self._has(self.store.index, keys)

    def on_disk(self, keys: Sequence[bytes]) -> list[bool]:
        return self._has(self.disk.index, keys) if self.disk else [False] * len(keys)

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        found = self.in_memory(keys)
        if self.disk is None or all(found):
            return found
        return list(map(max, found, self.on_disk(keys)))

    def keys(self) -> list[bytes]:
        """A key that is both in memory and on disk is listed twice."""
        return [key for tier in self._tiers for key in tier.index.entries]

    def keys_of(self, version: bytes) -> set[bytes]:
        removal = Removal(versions=frozenset([version]))
        return {
            key for it in self._tiers for keys in _matching_keys(it.index, removal) for key in keys
        }

    def pin(self, keys: Sequence[bytes], owner: str, tenant: str) -> Hold:
        """Pin the values that are in memory. It does not wait for the disk."""
        if self.disk is not None:
            self.disk.touch(keys)
        return self.store.hold(keys, owner, True, tenant)

    def hold_for_put(
        self, keys: Sequence[bytes], owner: str, tenant: str
    ) -> tuple[Hold, list[int]]:
        """Also returns the positions of the new keys. A key that any tier has keeps its value."""
        hold = self.store.hold(keys, owner, False, tenant)
        if self.disk is None:
            return hold, hold.missing()
        self.disk.touch(keys)
        on_disk = self.on_disk(keys)
        return hold, [at for at in hold.missing() if not on_disk[at]]

    def add_pins(self, put: Hold, kind: PinKind, seconds: float = 0) -> list[bool]:
        """Like `Store.pin` for the keys of a committed put, also those that are only on disk."""
        hold = self.store.hold(put.keys, put.owner, False, put.tenant)
        try:
            self.load_from_disk(hold)
            return self.store.pin(kind, put.keys, seconds)
        finally:
            self.store.release(hold)

    def lease(self, keys: Sequence[bytes], owner: str, tenant: str) -> tuple[Hold, set[bytes]]:
        """Keep values from being evicted. Returns the hold, and the keys that it covers.

        A value on the disk is pinned only there, so that a lease may be larger than the memory.
        """
        keys = [key for key, is_here in zip(keys, self.has(keys), strict=True) if is_here]
        on_disk = self.disk.pin(keys) if self.disk else []
        leased = {entry.key for entry in on_disk}
        hold = self.store.hold([key for key in keys if key not in leased], owner, False, tenant)
        self.store.commit(hold)  # it will get no drafts
        if self.disk is not None:
            hold.on_release.append(partial(self.disk.unpin, on_disk))
        return hold, leased.union(entry.key for entry in hold.entries if entry)

    def load_from_disk(self, hold: Hold) -> int:
        return 0 if self.disk is None else self.promote(hold, self._read_from_disk)

    def promote(self, hold: Hold, fill: Callable[[Hold], None]) -> int:
        """Bring the hold's missing values into memory from a slower tier. Returns their number.

        `fill` reserves drafts for the missing keys, and discards those that it cannot fill.
        """
        if not hold.missing():
            return 0
        self.store.begin_filling(hold)
        fill(hold)
        return self.store.commit(hold)

    def reserve(self, hold: Hold, wanted: Sequence[tuple[int, int, bytes]]) -> None:
        """Like `Store.reserve`, but new pages are allocated while the store is not locked."""
        self.memory.grow_to(self.store.space.used_bytes + sum(map(itemgetter(1), wanted)))
        self.store.reserve(hold, wanted)
        positions = filter(hold.drafts.__contains__, map(itemgetter(0), wanted))
        if not self.memory.give_pages(hold.tenant, map(hold.drafts.__getitem__, positions)):
            self.store.discard(hold, [at for at, _, _ in wanted if at in hold.drafts])

    def commit(self, hold: Hold) -> None:
        """Publish a put's drafts. With a disk, first write all the put's values to it."""
        is_written = self.disk is not None and self._write_to_disk(hold)
        self.store.commit(hold)
        if is_written and self._unwritten:
            self._rewrite(_REWRITES_PER_PUT)

    def remove(self, removal: Removal) -> Removed:
        """Raises `HixlError` if a file could not be deleted."""
        self.store.begin_removal(removal)
        return self.finish_removal(removal)

    def finish_removal(self, removal: Removal) -> Removed:
        """The part of `remove` that takes time. The values are hidden already."""
        count, named, in_memory = 0, set[bytes](), self.store.index.entries
        try:
            for tier in self._tiers:
                for keys in _matching_keys(tier.index, removal):
                    found = tier.remove(keys)
                    count += sum(key not in in_memory for key in found)  # memory comes last
                    named.update(removal.keys.intersection(found))
        finally:
            self.store.end_removal(removal)
        if self.disk is not None:
            self.disk.sync_deletions()
        return Removed(count, named)

    def close(self) -> None:
        if self.disk is not None:
            self._rewrite(len(self._unwritten))
            self.disk.close()

    def _has(self, index: Index, keys: Sequence[bytes]) -> list[bool]:
        if self.store.removals:
            return list(map(bool, self.store.find(index, keys)))
        return index.entries.has_each(keys)

    def _read_from_disk(self, hold: Hold) -> None:
        disk = self.disk
        assert disk is not None
        entries = disk.index.entries
        stored = {at: entry for at in hold.missing() if (entry := entries.get(hold.keys[at]))}
        self.reserve(hold, [(at, entry.nbytes, entry.version) for at, entry in stored.items()])
        unread, filled = iter(list(hold.drafts.items())), set[int]()

        def read() -> None:
            filled.update(at for at, to in unread if disk.read(stored[at], self.memory.view(to)))

        nbytes = sum(draft.nbytes for draft in hold.drafts.values())
        num_readers = min(MAX_READERS, len(hold.drafts), nbytes // _BYTES_PER_READER)
        helpers = [Promise().run_in_thread(read, "hixl-disk") for _ in range(num_readers - 1)]
        try:
            read()
        finally:
            for helper in helpers:
                join(helper)
            self.store.discard(hold, hold.drafts.keys() - filled)

    def _write_to_disk(self, hold: Hold) -> bool:
        """Returns whether all the hold's values are on the disk now."""
        assert self.disk is not None
        failed = [
            entry.key
            for position, entry in reversed(list(enumerate(hold.entries)))
            if entry
            and (position in hold.drafts or entry.key not in self.disk.index.entries)
            and not self.disk.write(entry, self.memory.view(entry), hold.is_removed)
        ]
        self.disk.touch(hold.keys)
        if failed and len(self._unwritten) > 2 * len(self.store.index.entries):
            self._unwritten = {
                it for it in self._unwritten.copy() if it in self.store.index.entries
            }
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

    def _notify_changed(self, keys: list[bytes]) -> None:
        for observer in self.on_changed:
            observer(keys)


def _matching_keys(index: Index, removal: Removal) -> Iterator[list[bytes]]:
    """Yield small batches, and pause between them, so that other clients get the GIL and locks."""
    is_scan = bool(removal.versions) or removal.is_everything
    candidates = iter(index.entries if is_scan else removal.keys)
    joined, offsets = bytearray(), array("q")
    while keys := list(islice(candidates, _SCAN_BATCH)):
        for entry in filter(None, index.entries.get_each(keys)):
            if removal.matches(entry.key, entry.version):
                joined += entry.key
                offsets.append(entry.offset)
        if len(keys) == _SCAN_BATCH:
            time.sleep(_REMOVAL_PAUSE_S)
    # In the order of the memory, each freed range joins the one before, which is much faster.
    matching = np.frombuffer(joined, f"V{KEY_BYTES}")[np.argsort(offsets)]
    for start in range(0, len(matching), _REMOVAL_BATCH):
        if start:
            time.sleep(_REMOVAL_PAUSE_S)
        yield matching[start : start + _REMOVAL_BATCH].tolist()
