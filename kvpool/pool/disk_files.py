"""The files of the disk tier, in format 1: see `docs/pool-disk.md`. Each call may raise `OSError`.

A file is written under another name and then renamed, so a killed pool leaves it whole or absent.
Writes are not synced: a file that a power failure has damaged fails its checksum, and is a miss.
"""

import errno
import fcntl
import os
import re
import secrets
import struct
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32  # the same CRC-32 as zlib's, and many times as fast

from hixl._native import FileReader
from hixl.base.arrays import Array
from hixl.base.segment import round_up
from hixl.errors import UsageError
from kvpool.pool.index import Entry

FORMAT_VERSION = 1
MAX_READERS = 8  # of one request. A disk is faster with several reads in flight

_FORMAT = "hixl-pool-disk {}\n"
_CHECKSUM = struct.Struct("<I")
_FILE_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{16})")
_DRAFT_NAME = re.compile(r"draft-[0-9a-f]{16}")
_FILE_UNIT = 4096  # file sizes are rounded up to this, as most file systems do


class Files:
    """A folder with a file for each value, which is locked against other pools. Thread-safe."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.close = folder, _lock_folder(folder).close
        self._idle_readers: deque[FileReader] = deque(maxlen=MAX_READERS)

    def path(self, stored: Entry) -> str:
        """Not a `Path`, because that interns its parts, and Python 3.12 never frees those."""
        name = f"{stored.key.hex()}-{stored.version.hex()}"
        return f"{self._folder}/{name[:2]}/{name}"

    def scan(self, owner_of: Callable[[bytes], str]) -> list[Entry]:
        """Return the values in the folder, oldest first. Delete the drafts of an earlier pool."""
        found, versions = [], dict[str, bytes]()
        subfolders = [each for each in os.scandir(self._folder) if _is_subfolder(each)]
        for path in chain.from_iterable(map(os.scandir, subfolders)):
            if _DRAFT_NAME.fullmatch(path.name):
                os.unlink(path)
            elif (named := _FILE_NAME.fullmatch(path.name)) and path.is_file():
                status = path.stat()
                version = versions.setdefault(named[2], bytes.fromhex(named[2]))
                nbytes = max(0, status.st_size - _CHECKSUM.size)
                key = bytes.fromhex(named[1])
                stored = Entry(key, nbytes, 0, version, owner_of(key))
                found.append((status.st_mtime_ns, stored))
        return [stored for _, stored in sorted(found, key=lambda pair: pair[0])]

    @contextmanager
    def draft(self, stored: Entry, data: Array) -> Iterator[str]:
        """Write a value's file under another name. It is deleted unless the block renames it."""
        subfolder = os.path.dirname(self.path(stored))
        draft = f"{subfolder}/draft-{secrets.token_hex(8)}"
        try:
            with suppress(FileExistsError):
                os.mkdir(subfolder, 0o700)
            with open(draft, "wb") as file:
                file.writelines([_checksum(stored, data), data.data])
            yield draft
        finally:
            unlink_if_possible(draft)

    def read(self, stored: Entry, out: Array) -> bool:
        """Read a value into `out`. Returns False if its file is damaged."""
        try:
            reader = self._idle_readers.pop()
        except IndexError:
            reader = FileReader()
        checksum = bytearray(_CHECKSUM.size)
        is_whole = reader.read(os.fsencode(self.path(stored)), checksum, out)
        self._idle_readers.append(reader)
        return is_whole and checksum == _checksum(stored, out)


def footprint(nbytes: int) -> int:
    """Return the space that a value's file takes."""
    return round_up(nbytes + _CHECKSUM.size, _FILE_UNIT)


def unlink_if_possible(path: str) -> bool:
    """Returns whether the file is gone."""
    try:
        os.unlink(path)
    except OSError as error:
        return error.errno == errno.ENOENT
    return True


def sync_folder(folder: str) -> None:
    with suppress(FileNotFoundError):
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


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


def _checksum(stored: Entry, data: Array) -> bytes:
    """The checksum covers the key and version too, so a file with a wrong name is a miss."""
    return _CHECKSUM.pack(crc32(data.data, crc32(stored.key + stored.version)))
