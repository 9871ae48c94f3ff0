"""The disk tier: a bounded folder with a file for each value. `docs/pool.md` gives the format.

A file is written under another name and then renamed, so a killed pool leaves it whole or absent.
Nothing is synced. A file that a power failure has damaged fails its checksum, and counts as a miss.
"""

import fcntl
import logging
import os
import re
import secrets
import struct
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from hixl.base.arrays import Array
from hixl.base.segment import round_up
from hixl.errors import UsageError
from kvpool.pool.index import Entry, Index

FORMAT_VERSION = 1

_FORMAT = "hixl-pool-disk {}\n"
_CHECKSUM = struct.Struct("<I")
_FILE_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{16})")
_DRAFT_NAME = re.compile(r"draft-[0-9a-f]{16}")
_FILE_UNIT = 4096  # file sizes are rounded up to this, as most file systems do
_WARN_EVERY_S = 60.0

_log = logging.getLogger("hixl")


class Disk:
    """Thread-safe. Files are read and written outside the lock."""

    def __init__(self, folder: Path, capacity_bytes: int, on_changed: Callable[[bytes], None]):
        self.capacity_bytes, self.used_bytes, self.num_failures = capacity_bytes, 0, 0
        self.index = Index("lru")
        self._folder, self._on_changed = folder, on_changed
        self._touched: deque[Sequence[bytes]] = deque()
        self._lock, self._warned_at = threading.Lock(), -_WARN_EVERY_S
        try:
            self._lock_file = _lock_folder(folder)
            self._reopen()
        except OSError as error:
            raise UsageError(f"cannot keep the pool in {folder}: {error.strerror}") from None

    def write(self, entry: Entry, data: Array) -> None:
        """Write a value's file. A failure is only logged, because the value is still in memory."""
        stored = Entry(entry.key, entry.nbytes, 0, entry.version)
        with self._lock:
            if not self._make_room(_footprint(stored)):
                return
        path = self._path(stored)
        draft = f"{os.path.dirname(path)}/draft-{secrets.token_hex(8)}"
        try:
            with suppress(FileExistsError):
                os.mkdir(os.path.dirname(path), 0o700)
            with open(draft, "wb") as file:
                file.writelines([_checksum(stored, data), data.data])
            with self._lock:
                if old := self.index.entries.get(stored.key):
                    self._delete(old)
                os.replace(draft, path)
                self._add(stored)
        except OSError as error:
            with suppress(OSError):
                os.unlink(draft)
            with self._lock:
                self.used_bytes -= _footprint(stored)
            self._warn(f"cannot write to {self._folder}: {error.strerror}")

    def read(self, stored: Entry, out: Array) -> bool:
        """Read a value into `out`. Returns False if its file is missing or damaged."""
        try:
            with open(self._path(stored), "rb") as file:
                checksum, count = file.read(_CHECKSUM.size), file.readinto(out.data)
            if count == stored.nbytes and checksum == _checksum(stored, out):
                return True
            problem = "is damaged"
        except OSError as error:
            problem = f"cannot be read ({error.strerror})"
        with self._lock:
            if self.index.entries.get(stored.key) is not stored:
                return False  # evicted meanwhile
            self._delete(stored)
        self._warn(f"{self._path(stored)} {problem}, and counts as a miss")
        return False

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark the values as recently used. Never blocks: if the lock is taken, it is deferred."""
        self._touched.append(keys)
        if self._lock.acquire(blocking=False):
            try:
                self._apply_touches()
            finally:
                self._lock.release()

    def remove(self, keys: Iterable[bytes]) -> list[bytes]:
        removed = []
        with self._lock:
            for stored in filter(None, map(self.index.entries.get, keys)):
                self._delete(stored)
                removed.append(stored.key)
        return removed

    def keys(self, version: bytes | None = None) -> list[bytes]:
        with self._lock:
            entries = list(self.index.entries.values())
        return [entry.key for entry in entries if version in (None, entry.version)]

    def close(self) -> None:
        self._lock_file.close()

    def _reopen(self) -> None:
        found, versions = [], dict[str, bytes]()
        for path in self._folder.glob("[0-9a-f][0-9a-f]/*"):
            if _DRAFT_NAME.fullmatch(path.name):
                path.unlink()
            elif (named := _FILE_NAME.fullmatch(path.name)) and path.is_file():
                status = path.stat()
                version = versions.setdefault(named[2], bytes.fromhex(named[2]))
                nbytes = max(0, status.st_size - _CHECKSUM.size)
                found.append(
                    (status.st_mtime_ns, Entry(bytes.fromhex(named[1]), nbytes, 0, version))
                )
        for _, stored in sorted(found, key=lambda pair: pair[0]):
            if old := self.index.entries.get(stored.key):
                self._delete(old)
            self.used_bytes += _footprint(stored)
            self._add(stored)
        self._make_room(0)

    def _apply_touches(self) -> None:
        while self._touched:
            found = list(filter(None, map(self.index.entries.get, self._touched.popleft())))
            self.index.pin(found)
            self.index.unpin(found)

    def _make_room(self, nbytes: int) -> bool:
        self._apply_touches()
        if nbytes > self.capacity_bytes:
            return False
        while self.used_bytes + nbytes > self.capacity_bytes:
            if (victim := self.index.evict()) is None:
                return False
            self._unlink(victim)
        self.used_bytes += nbytes
        return True

    def _add(self, stored: Entry) -> None:
        self.index.pin([stored])
        self.index.add([stored])
        self.index.unpin([stored])

    def _delete(self, stored: Entry) -> None:
        self.index.remove(stored)
        self._unlink(stored)

    def _unlink(self, stored: Entry) -> None:
        self.used_bytes -= _footprint(stored)
        with suppress(OSError):
            os.unlink(self._path(stored))
        self._on_changed(stored.key)

    def _path(self, stored: Entry) -> str:
        """Not a `Path`, because that interns its parts, and Python 3.12 never frees those."""
        name = f"{stored.key.hex()}-{stored.version.hex()}"
        return f"{self._folder}/{name[:2]}/{name}"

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


def _checksum(stored: Entry, data: Array) -> bytes:
    """The checksum covers the key and version too, so a file with a wrong name is a miss."""
    return _CHECKSUM.pack(zlib.crc32(data.data, zlib.crc32(stored.key + stored.version)))


def _footprint(stored: Entry) -> int:
    return round_up(stored.nbytes + _CHECKSUM.size, _FILE_UNIT)
