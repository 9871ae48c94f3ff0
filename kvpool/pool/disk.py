"""The disk tier: a bounded folder with a file for each value. `docs/pool-disk.md` has more.

A file is written under another name and then renamed, so a killed pool leaves it whole or absent.
Writes are not synced: a file that a power failure has damaged fails its checksum, and is a miss.
Deletions are synced before a removal returns, so that a removed value cannot come back.
"""

import errno
import fcntl
import logging
import os
import re
import secrets
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32  # the same CRC-32 as zlib's, and many times as fast

from hixl.base.arrays import Array
from hixl.base.segment import round_up
from hixl.errors import HixlError, UsageError
from kvpool.pool.index import Entry, Index
from kvpool.pool.tenants import Tenants

FORMAT_VERSION = 1

_FORMAT = "hixl-pool-disk {}\n"
_CHECKSUM = struct.Struct("<I")
_FILE_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{16})")
_DRAFT_NAME = re.compile(r"draft-[0-9a-f]{16}")
_FILE_UNIT = 4096  # file sizes are rounded up to this, as most file systems do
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
        on_changed: Callable[[bytes], None],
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
            self._lock_file = _lock_folder(folder)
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
        for num_tries in count(1):
            with self._lock:
                if not self._make_room(stored.tenant, footprint(stored.nbytes)):
                    return True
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
            checksum = bytearray(_CHECKSUM.size)
            nbytes = _read_file(self._path(stored), checksum, out)
            if nbytes == stored.nbytes and checksum == _checksum(stored, out):
                return True
            problem, is_lost = "is damaged", True
        except OSError as error:
            problem, is_lost = f"cannot be read ({error.strerror})", error.errno == errno.ENOENT
        with self._lock:
            if self.index.entries.get(stored.key) is not stored:
                return False  # evicted meanwhile
            if is_lost:
                self._delete(stored)
        self._warn(f"{self._path(stored)} {problem}, and counts as a miss")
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
                        _sync(subfolder)
                        on_failure.pop_all()
        except OSError as error:
            problem = f"cannot delete from {self.folder}: {error.strerror}"
            raise HixlError(f"{problem}; a pool that opens it later may serve the values") from None

    def close(self) -> None:
        self._lock_file.close()

    def _reopen(self) -> None:
        found, versions = [], dict[str, bytes]()
        subfolders = [each for each in os.scandir(self.folder) if _is_subfolder(each)]
        for path in chain.from_iterable(map(os.scandir, subfolders)):
            if _DRAFT_NAME.fullmatch(path.name):
                os.unlink(path)
            elif (named := _FILE_NAME.fullmatch(path.name)) and path.is_file():
                status = path.stat()
                version = versions.setdefault(named[2], bytes.fromhex(named[2]))
                nbytes = max(0, status.st_size - _CHECKSUM.size)
                key = bytes.fromhex(named[1])
                stored = Entry(key, nbytes, 0, version, self._tenants.owner_of(key))
                found.append((status.st_mtime_ns, stored))
        for _, stored in sorted(found, key=lambda pair: pair[0]):
            if old := self.index.entries.get(stored.key):
                self._delete(old)
            self.index.charge(stored.tenant, footprint(stored.nbytes))
            self._add(stored)
        self._make_room("", 0)

    def _write_file(self, stored: Entry, data: Array, is_removed: Callable[[Entry], bool]) -> None:
        path = self._path(stored)
        draft = f"{os.path.dirname(path)}/draft-{secrets.token_hex(8)}"
        with ExitStack() as unless_renamed:
            unless_renamed.callback(_unlink_if_possible, draft)
            with suppress(FileExistsError):
                os.mkdir(os.path.dirname(path), 0o700)
            with open(draft, "wb") as file:
                file.writelines([_checksum(stored, data), data.data])
            with self._lock:  # a removal that begins after the check finds the file in the index
                if is_removed(stored):
                    self._give_back(stored)
                    return
                old = self.index.entries.get(stored.key)
                if old and (old.version, old.nbytes) != (stored.version, stored.nbytes):
                    self._delete(old)
                os.replace(draft, path)
                self._undeleted.discard(path)
                if stored.key in self.index.entries:  # the old entry stays, as it may be leased
                    self._give_back(stored)
                else:
                    self._add(stored)
                self._is_eviction_useless = False
            unless_renamed.pop_all()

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
        while self.used_bytes > used_bytes - nbytes:
            if (victim := self.index.evict(stored.tenant, nbytes)) is None:
                break
            self._unlink(victim)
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
        if nbytes > self.room_of(tenant):
            return False
        index = self.index
        while self.used_bytes + nbytes > self.capacity_bytes or index.exceeds_quota(tenant, nbytes):
            if (victim := index.evict(tenant, nbytes)) is None:
                return False
            self._unlink(victim)
        index.charge(tenant, nbytes)
        return True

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
        if not _unlink_if_possible(path := self._path(stored)):
            self._undeleted.add(path)
        self._unsynced.add(path.rpartition("/")[0])
        self._on_changed(stored.key)

    def _path(self, stored: Entry) -> str:
        """Not a `Path`, because that interns its parts, and Python 3.12 never frees those."""
        name = f"{stored.key.hex()}-{stored.version.hex()}"
        return f"{self.folder}/{name[:2]}/{name}"

    def _warn(self, message: str) -> None:
        self.num_failures += 1
        if time.monotonic() > self._warned_at + _WARN_EVERY_S:
            self._warned_at = time.monotonic()
            _log.warning("hixl: the pool's disk tier: %s", message)


def _lock_folder(folder: Path) -> BinaryIO:
    """Check the folder's format, or initialize an empty folder. Lock it against other pools."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    marker = folder / "format"
    if not marker.exists() and any(each.name != "lost+found" for each in folder.iterdir()):
        raise UsageError(f"{folder} is not empty, and is not a pool's folder")
    with ExitStack() as on_failure:
        file = on_failure.enter_context(marker.open("a+b", buffering=0))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another pool is using {folder}") from None
        found, expected = os.pread(file.fileno(), 100, 0), _FORMAT.format(FORMAT_VERSION).encode()
        if not found:
            file.write(expected)
        elif found.split() != expected.split():
            raise UsageError(f"{marker} says {found!r}, but this release reads only {expected!r}")
        on_failure.pop_all()
    return file


def _is_subfolder(path: os.DirEntry[str]) -> bool:
    return bool(re.fullmatch("[0-9a-f]{2}", path.name)) and path.is_dir()


def _unlink_if_possible(path: str) -> bool:
    """Returns whether the file is gone."""
    try:
        os.unlink(path)
    except OSError as error:
        return error.errno == errno.ENOENT
    return True


def _read_file(path: str, header: bytearray, out: Array) -> int:
    """Returns how many bytes `out` got. Both are read in one call, so the disk gets one request."""
    fd = os.open(path, os.O_RDONLY)
    try:
        done = max(os.readv(fd, [header, out.data]) - len(header), 0)
        while done < len(out) and (more := os.readv(fd, [out[done:].data])):  # 2 GiB in each call
            done += more
        return done
    finally:
        os.close(fd)


def _sync(folder: str) -> None:
    with suppress(FileNotFoundError):
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def _checksum(stored: Entry, data: Array) -> bytes:
    """The checksum covers the key and version too, so a file with a wrong name is a miss."""
    return _CHECKSUM.pack(crc32(data.data, crc32(stored.key + stored.version)))


def footprint(nbytes: int) -> int:
    """Return the space that a value's file takes."""
    return round_up(nbytes + _CHECKSUM.size, _FILE_UNIT)
