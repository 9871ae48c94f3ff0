"""The disk tier: which values a bounded folder has, and which it evicts.

Deletions are synced before a removal returns, so that a removed value cannot come back.
"""

import errno
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path

from hixl.base.arrays import Array
from hixl.errors import HixlError, UsageError
from kvpool.pool.disk_files import Files, footprint, sync_folder, unlink_if_possible
from kvpool.pool.index import Entry, Index
from kvpool.pool.tenants import Tenants

_WARN_EVERY_S = 60.0
_MAX_TRIES = 8  # of one write, with an eviction after each
_FULL = errno.ENOSPC, errno.EDQUOT

_log = logging.getLogger("hixl")


class Disk:
    """Thread-safe. Files are read and written outside the lock."""

    def __init__(
        self,
        folder: Path,
        capacity_bytes: int,
        on_changed: Callable[[list[bytes]], None],
        tenants: Tenants | None = None,
    ) -> None:
        self.capacity_bytes, self.num_failures = capacity_bytes, 0
        self._tenants = tenants or Tenants({}, capacity_bytes)
        self.index = Index("lru", self._tenants.limits(capacity_bytes))
        self.folder, self._on_changed = folder, on_changed
        self._undeleted: set[str] = set()  # files that have left the index, but not the folder
        self._unsynced: set[str] = set()  # subfolders with deletions
        self._is_eviction_useless = False  # until a write succeeds
        self._sync_lock = threading.Lock()
        self._deferred: deque[Callable[[], object]] = deque()  # changes that wait for the lock
        self._lock, self._warned_at = threading.Lock(), -_WARN_EVERY_S
        try:
            self._files = Files(folder)
            self._reopen()
        except OSError as error:
            raise UsageError(f"cannot keep the pool in {folder}: {error.strerror}") from None

    @property
    def used_bytes(self) -> int:
        return self.index.used_bytes

    def room_of(self, tenant: str) -> int:
        """Return the most bytes that a tenant's files can take."""
        return min(self.capacity_bytes, self.index.limits_of(tenant).quota_bytes)

    def write(self, entry: Entry, data: Array, is_removed: Callable[[Entry], bool]) -> bool:
        """Write a value's file, unless it is removed meanwhile or is larger than the tier.

        Returns False after a failure. That is only logged, because the value is still in memory.
        """
        stored = Entry(entry.key, entry.nbytes, 0, entry.version, entry.tenant)
        if footprint(stored.nbytes) > self.room_of(stored.tenant):
            return True
        for num_tries in count(1):
            with self._lock:
                has_room = self._make_room(stored.tenant, footprint(stored.nbytes))
            if not has_room:
                self._warn("a value cannot be written, because no other may be evicted for it")
                break
            try:
                self._write_file(stored, data, is_removed)
                return True
            except OSError as error:
                with self._lock:
                    self._give_back(stored)
                    if error.errno in _FULL and self._evict_from_full_disk(stored, num_tries):
                        continue
                self._warn(f"cannot write to {self.folder}: {error.strerror}")
                break
        return False

    def read(self, stored: Entry, out: Array) -> bool:
        """Read a value into `out`, or return False. Only a damaged file is deleted."""
        try:
            if self._files.read(stored, out):
                return True
            problem, is_lost = "is damaged", True
        except OSError as error:
            problem, is_lost = f"cannot be read ({error.strerror})", error.errno == errno.ENOENT
        with self._lock:
            if self.index.entries.get(stored.key) is not stored:
                return False  # evicted meanwhile
            if is_lost:
                self._delete(stored)
        self._warn(f"{self._files.path(stored)} {problem}, and counts as a miss")
        return False

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark the values as recently used. Never blocks."""
        self._soon(lambda: self.index.unpin(self._pin(keys)))

    def pin(self, keys: Sequence[bytes]) -> list[Entry]:
        """Keep the values that the disk has from being evicted, and return their entries."""
        with self._lock:
            return self._pin(keys)

    def unpin(self, pinned: list[Entry]) -> None:
        """Never blocks."""
        self._soon(partial(self.index.unpin, pinned))

    def remove(self, keys: Iterable[bytes]) -> list[bytes]:
        removed = []
        with self._lock:
            for stored in filter(None, map(self.index.entries.get, keys)):
                self._delete(stored)
                removed.append(stored.key)
        return removed

    def sync_deletions(self) -> None:
        """Make all deletions so far last through a restart and a power failure, or raise."""
        try:
            with self._lock:
                for path in list(self._undeleted):
                    with suppress(FileNotFoundError):
                        os.unlink(path)
                    self._undeleted.remove(path)
            with self._sync_lock:
                for subfolder in list(self._unsynced):
                    self._unsynced.remove(subfolder)  # first, as another deletion may follow
                    with ExitStack() as on_failure:
                        on_failure.callback(self._unsynced.add, subfolder)
                        sync_folder(subfolder)
                        on_failure.pop_all()
        except OSError as error:
            problem = f"cannot delete from {self.folder}: {error.strerror}"
            raise HixlError(f"{problem}; a pool that opens it later may serve the values") from None

    def close(self) -> None:
        self._files.close()

    def _reopen(self) -> None:
        for stored in self._files.scan(self._tenants.owner_of):
            if old := self.index.entries.get(stored.key):
                self._delete(old)
            self.index.charge(stored.tenant, footprint(stored.nbytes))
            self._add(stored)
        self._make_room("", 0)

    def _write_file(self, stored: Entry, data: Array, is_removed: Callable[[Entry], bool]) -> None:
        with self._files.draft(stored, data) as draft, self._lock:
            if is_removed(stored):  # a removal that begins later finds the file in the index
                self._give_back(stored)
                return
            old = self.index.entries.get(stored.key)
            if old and (old.version, old.nbytes) != (stored.version, stored.nbytes):
                self._delete(old)
            os.replace(draft, path := self._files.path(stored))
            self._undeleted.discard(path)
            if stored.key in self.index.entries:  # the old entry stays, as it may be leased
                self._give_back(stored)
            else:
                self._add(stored)
            self._is_eviction_useless = False

    def _evict_from_full_disk(self, stored: Entry, num_tries: int) -> bool:
        """The file system is full before the tier is. Returns False if evicting cannot help."""
        nbytes = footprint(stored.nbytes)
        if num_tries > _MAX_TRIES:  # a snapshot or a backup's hard links may keep deleted files
            self._is_eviction_useless = True
        if self._is_eviction_useless:
            return False
        with suppress(OSError):
            status = os.statvfs(self.folder)
            if nbytes > self.used_bytes + status.f_bavail * status.f_frsize:
                return False
        used_bytes = self.used_bytes
        while self.used_bytes > used_bytes - nbytes and self._evict_one(stored.tenant, nbytes):
            pass
        return self.used_bytes < used_bytes

    def _soon(self, change: Callable[[], object]) -> None:
        """Make a change now if the lock is free, and otherwise before the next eviction."""
        self._deferred.append(change)
        if self._lock.acquire(blocking=False):
            try:
                self._apply_deferred()
            finally:
                self._lock.release()

    def _apply_deferred(self) -> None:
        while self._deferred:
            self._deferred.popleft()()

    def _pin(self, keys: Sequence[bytes]) -> list[Entry]:
        self.index.pin(found := list(filter(None, self.index.entries.get_each(keys))))
        return found

    def _make_room(self, tenant: str, nbytes: int) -> bool:
        self._apply_deferred()
        index = self.index
        while self.used_bytes + nbytes > self.capacity_bytes or index.exceeds_quota(tenant, nbytes):
            if not self._evict_one(tenant, nbytes):
                return False
        index.charge(tenant, nbytes)
        return True

    def _evict_one(self, tenant: str, nbytes: int) -> bool:
        if (victim := self.index.victim_for(tenant, nbytes)) is not None:
            self.index.evict(victim)
            self._unlink(victim)
        return victim is not None

    def _give_back(self, stored: Entry) -> None:
        self.index.charge(stored.tenant, -footprint(stored.nbytes))

    def _add(self, stored: Entry) -> None:
        self.index.pin([stored])
        self.index.add([stored])
        self.index.unpin([stored])

    def _delete(self, stored: Entry) -> None:
        self.index.remove(stored)
        self._unlink(stored)

    def _unlink(self, stored: Entry) -> None:
        self._give_back(stored)
        if not unlink_if_possible(path := self._files.path(stored)):
            self._undeleted.add(path)
        self._unsynced.add(path.rpartition("/")[0])
        self._on_changed([stored.key])

    def _warn(self, message: str) -> None:
        self.num_failures += 1
        if time.monotonic() > self._warned_at + _WARN_EVERY_S:
            self._warned_at = time.monotonic()
            _log.warning("hixl: the pool's disk tier: %s", message)
