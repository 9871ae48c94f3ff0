"""`Segment`: a sealed memfd, mapped whole. It has no path, and is freed with its last user."""

import fcntl
import mmap
import os
import secrets
import weakref

from hixl import _native
from hixl.base.arrays import Array, memory_at
from hixl.errors import DeviceMemoryError

PAGE = mmap.PAGESIZE


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


class Segment:
    """A range uses physical memory only between its `reserve` and its `release`."""

    def __init__(self, fd: int, segment_id: int, writable: bool = True) -> None:
        """Map `fd`, and take ownership of it."""
        weakref.finalize(self, os.close, fd).atexit = False
        self.fd = fd
        self.id, self._writable = segment_id, writable
        self.nbytes = os.fstat(fd).st_size
        self.mapping = _native.Mapping(fd, self.nbytes, writable)

    @classmethod
    def create(cls, nbytes: int, label: str) -> "Segment":
        fd = os.memfd_create(f"hixl-{label}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(fd, round_up(nbytes, PAGE))
            # No process can shrink the file, so an access to a mapping cannot cause SIGBUS.
            seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
        except OSError:
            os.close(fd)
            raise
        return cls(fd, secrets.randbits(64) | 1)

    def view(self, nbytes: int) -> Array:
        """View the first `nbytes`. The segment stays mapped while the view exists."""
        return memory_at(self.mapping.address, nbytes, writable=self._writable, owner=self.mapping)

    def reserve(self, offset: int, nbytes: int) -> None:
        """Allocate the pages now. At the first access, a shortage would cause SIGBUS instead."""
        try:
            self._prefer_huge_pages(offset, nbytes)
            os.posix_fallocate(self.fd, offset, nbytes)
        except OSError as error:
            message = f"the host refused {nbytes} bytes of shared memory: {error.strerror}"
            raise DeviceMemoryError(message, nbytes) from None

    def release(self, offset: int, nbytes: int) -> None:
        """Free every page that lies wholly in the range, even if other processes map it."""
        if pages := _whole_pages(offset, nbytes, PAGE):
            self.mapping.discard(pages.start, pages.stop - pages.start)

    def reopen(self, writable: bool) -> int:
        """A file descriptor for another process. A read-only one cannot be mapped writable."""
        if writable:
            return os.dup(self.fd)
        return os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY | os.O_CLOEXEC)

    def _prefer_huge_pages(self, offset: int, nbytes: int) -> None:
        """Huge pages are faster to allocate and to map, and cause fewer TLB misses."""
        if pages := _whole_pages(offset, nbytes, _native.HUGE_PAGE):
            for page in pages:
                os.posix_fallocate(self.fd, page, 1)
            self.mapping.collapse(pages.start, pages.stop - pages.start)


def _whole_pages(offset: int, nbytes: int, page_bytes: int) -> range:
    stop = (offset + nbytes) // page_bytes * page_bytes
    return range(round_up(offset, page_bytes), stop, page_bytes)
