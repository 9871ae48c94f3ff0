"""The memory of a version: a `Draft` while it is written, and then this host's `Copy`."""

import fcntl
import os
from functools import cached_property

import numpy as np

from hixl._native import HUGE_PAGE
from hixl.base import host
from hixl.base.arrays import Array
from hixl.base.locks import new_lock
from hixl.base.segment import Segment, round_up
from hixl.base.units import MiB, format_bytes
from hixl.errors import DeviceMemoryError
from hixl.weights.manifest import CHUNK_BYTES, Manifest

_STEP_BYTES = 32 * MiB


class Draft:
    """Memory to write a version into. It does not count against any device's capacity.

    Args:
        heading: The encoded manifest.
        num_chunks: The size of the version.
        chunks: Those that this host will write. No others use memory yet.
    """

    def __init__(self, heading: bytes, num_chunks: int, chunks: range) -> None:
        self._form = start, _, _ = len(heading), num_chunks, chunks
        check_room(len(chunks))
        flags = start + num_chunks * CHUNK_BYTES
        self.segment = Segment.create(flags + 2 * num_chunks, "weights")
        own = range(start + chunks.start * CHUNK_BYTES, start + chunks.stop * CHUNK_BYTES)
        for part in filter(None, [range(start), own, range(flags, self.segment.nbytes)]):
            for step in range(part.start // _STEP_BYTES * _STEP_BYTES, part.stop, _STEP_BYTES):
                first, stop = max(step, part.start), min(step + _STEP_BYTES, part.stop)
                # Through a new mapping, so that other ranks' shards do not count as this one's.
                Segment(self.segment.reopen(writable=True), 0).reserve(first, stop - first)
        self.reset(heading)

    def fits(self, heading: bytes, num_chunks: int, chunks: range) -> bool:
        return self._form == (len(heading), num_chunks, chunks)

    def reset(self, heading: bytes) -> None:
        """Prepare the memory for another version that `fits`."""
        start, num_chunks, chunks = self._form
        flags = np.zeros(2 * num_chunks, np.uint8)
        flags[chunks.start : chunks.stop] = 1
        memory = self.segment.view(start + num_chunks * CHUNK_BYTES + flags.size)
        memory[:start] = np.frombuffer(heading, np.uint8)
        memory[memory.size - flags.size :] = flags

    def share(self) -> "Copy":
        """Once a reader may have the copy, the contents must not change until `is_unused`."""
        fd = self.segment.reopen(writable=False)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH)
        except OSError:
            os.close(fd)
            raise
        return Copy(fd)

    def is_unused(self) -> bool:
        """Whether no process has a shared descriptor or a mapping of it. This stays True."""
        try:
            fcntl.flock(self.segment.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self.segment.fd, fcntl.LOCK_UN)
        return True


class Drafts:
    """The memory that one reader has made for its pulls, kept for reuse. Thread-safe."""

    def __init__(self) -> None:
        self._drafts: set[Draft] = set()
        self._lock = new_lock()

    def add(self, draft: Draft) -> None:
        """Call this after its `share`, since it counts as unused until then."""
        with self._lock:
            self._drafts.add(draft)

    def take_spare(self, heading: bytes, num_chunks: int) -> Draft | None:
        """Drop all that no process uses. If one fits, return it, prepared for the new version."""
        with self._lock:
            unused = {draft for draft in self._drafts if draft.is_unused()}
            self._drafts -= unused
        if spare := next((x for x in unused if x.fits(heading, num_chunks, range(0))), None):
            spare.reset(heading)
        return spare


class Copy:
    """A version as this host has it. It owns `fd`, and keeps the memory from being reused.

    Any process of the host may add the chunks that are missing. A chunk has two flags: *present*,
    and *claimed* by a process that is fetching it. A claim only saves work. Two processes may write
    the same chunk, because each writes only bytes that it has checked.
    """

    def __init__(self, fd: int) -> None:
        self._segment = Segment(fd, 0, writable=False)
        self.fd = fd
        self.manifest, self.start = Manifest.read(fd)
        self._present_at = self.start + self.manifest.num_chunks * CHUNK_BYTES
        self._claimed_at = self._present_at + self.manifest.num_chunks
        self._memory = self._segment.view(min(self._present_at, self._segment.nbytes))

    @property
    def chunks(self) -> range:
        return range(self.manifest.num_chunks)

    def heading(self) -> bytes:
        return self._memory[: self.start].tobytes()

    def tensors(self) -> Array:
        return self._memory[self.start :]

    def chunk(self, index: int) -> Array:
        return self._memory[self.start + index * CHUNK_BYTES :][:CHUNK_BYTES]

    def missing(self, chunks: range) -> Array:
        """Return the numbers of those chunks that are not present."""
        return self._unset(self._present_at, chunks)

    def has(self, chunks: range) -> bool:
        is_within = chunks.stop <= len(self.chunks)
        return is_within and 0 not in os.pread(
            self.fd, len(chunks), self._present_at + chunks.start
        )

    def claim(self, chunks: range) -> Array:
        """Claim the chunks, and return those that were neither present nor claimed."""
        free = np.intersect1d(self.missing(chunks), self._unset(self._claimed_at, chunks))
        os.pwrite(self._writable.fd, b"\1" * len(chunks), self._claimed_at + chunks.start)
        return free

    def reserve(self, chunks: range, within: range) -> None:
        """Allocate memory for the chunks. It takes whole huge pages where those lie `within`."""
        start, stop, least, most = (
            self.start + index * CHUNK_BYTES
            for index in (chunks.start, chunks.stop, within.start, within.stop)
        )
        start, stop = max(start - start % HUGE_PAGE, least), min(round_up(stop, HUGE_PAGE), most)
        self._writable.reserve(start, stop - start)
        self._writable.mapping.populate(start, stop - start)

    def write(self, index: int, data: Array) -> None:
        self._writable_memory[self.start + index * CHUNK_BYTES :][:CHUNK_BYTES] = data

    def mark_present(self, chunks: range) -> None:
        os.pwrite(self._writable.fd, b"\1" * len(chunks), self._present_at + chunks.start)

    def _unset(self, flags_at: int, chunks: range) -> Array:
        flags = np.frombuffer(os.pread(self.fd, len(chunks), flags_at + chunks.start), np.uint8)
        return chunks.start + np.flatnonzero(flags == 0)

    @cached_property
    def _writable(self) -> Segment:
        return Segment(os.open(f"/proc/self/fd/{self.fd}", os.O_RDWR | os.O_CLOEXEC), 0)

    @cached_property
    def _writable_memory(self) -> Array:
        return self._writable.view(self._present_at)


def check_room(num_chunks: int) -> None:
    if (nbytes := num_chunks * CHUNK_BYTES) and nbytes > (free := host.available_bytes()):
        message = f"the weights need {format_bytes(nbytes)}; the host has {format_bytes(free)}"
        raise DeviceMemoryError(message, nbytes, free)
