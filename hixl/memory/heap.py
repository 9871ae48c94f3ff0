"""The memory behind a `Device`: a budget of bytes, allocated from shared-memory segments."""

import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from hixl.base import host
from hixl.base.locks import is_mine, new_lock, refuse_reentry
from hixl.base.segment import PAGE, Segment, round_up
from hixl.base.units import MiB, format_bytes
from hixl.errors import DeviceMemoryError, UsageError
from hixl.memory.allocator import Allocator
from hixl.memory.buffer import Block
from hixl.memory.exporter import Exporter, Grant

_ALIGNMENT = 64
_MIN_SEGMENT_BYTES = 64 * MiB
_SEGMENTS_PER_CAPACITY = 128  # keeps a full device far below 1,024 file descriptors
_HOST_CHECK_BYTES = 16 * MiB  # the host's free memory is checked once per this many bytes

_Result = TypeVar("_Result")


class Heap:
    """Thread-safe. A block is freed when the garbage collector drops it."""

    def __init__(self, device_id: int, capacity_bytes: int, exporter: Exporter) -> None:
        self.exporter = exporter
        self.used_bytes = 0
        self.gauge: Any = [0]  # element 0 mirrors `used_bytes`, for other processes to read
        self._device_id, self._capacity_bytes = device_id, capacity_bytes
        self._pid, self._lock = os.getpid(), new_lock()
        self._allocators: dict[Segment, Allocator] = {}
        self._dropped: deque[tuple[Segment, int, int]] = deque()
        self._peak_bytes = self._num_buffers = self._unchecked_bytes = 0

    def usage(self) -> tuple[int, int, int]:
        """The bytes in use, their peak, and the number of blocks."""
        return self._locked(lambda: (self.used_bytes, self._peak_bytes, self._num_buffers))

    def allocate(self, nbytes: int) -> Block:
        if os.getpid() != self._pid:
            raise UsageError(
                "this device belongs to the parent process; call current_device() again"
            )
        taken = round_up(max(nbytes, 1), _ALIGNMENT)
        segment, offset = self._locked(lambda: self._take(nbytes, taken))
        block = Block(segment.mapping, offset, nbytes, writable=True, segment=segment)
        weakref.finalize(block, self._drop, segment, offset, taken).atexit = False
        return block

    def _take(self, nbytes: int, taken: int) -> tuple[Segment, int]:
        self._check_room(nbytes, taken)
        segment, offset = self._find_range(taken)
        try:
            segment.reserve(offset, taken)
        except BaseException:
            self._return_range(segment, offset, taken)
            raise
        self.gauge[0] = self.used_bytes = self.used_bytes + taken
        self._peak_bytes = max(self._peak_bytes, self.used_bytes)
        self._num_buffers += 1
        return segment, offset

    def _check_room(self, nbytes: int, taken: int) -> None:
        free = self._capacity_bytes - self.used_bytes
        where = f"of its {format_bytes(self._capacity_bytes)} (HIXL_DEVICE_MEMORY sets that)"
        if taken <= free:
            # Beyond the host's limit, the kernel does not fail the call: it kills a process.
            if self._unchecked_bytes + taken < _HOST_CHECK_BYTES:
                self._unchecked_bytes += taken
                return
            free, where = max(0, host.available_bytes() - _HOST_CHECK_BYTES), "on the host"
            if taken <= free:
                self._unchecked_bytes = 0
                return
        raise DeviceMemoryError(
            f"device {self._device_id} is out of memory: {nbytes} bytes ({format_bytes(nbytes)}) "
            f"requested, {free} bytes ({format_bytes(free)}) free {where}",
            nbytes,
            free,
        )

    def _find_range(self, nbytes: int) -> tuple[Segment, int]:
        for segment, allocator in self._allocators.items():
            if (offset := allocator.take(nbytes)) is not None:
                return segment, offset
        for segment in [each for each, ranges in self._allocators.items() if ranges.is_unused]:
            self.exporter.revoke(
                segment.id
            )  # it is too small, or the loop above would have used it
            del self._allocators[segment]

        usual = max(_MIN_SEGMENT_BYTES, self._capacity_bytes // _SEGMENTS_PER_CAPACITY)
        try:
            segment = Segment.create(max(nbytes, usual), f"device{self._device_id}")
        except OSError as error:
            message = f"device {self._device_id} cannot map {nbytes} more bytes: {error.strerror}"
            raise DeviceMemoryError(message, nbytes) from None
        segment.mapping.lend_as(segment.id)
        self.exporter.grant(Grant(segment, writable=False), token=segment.id)
        self._allocators[segment] = Allocator(segment.nbytes)
        return self._find_range(nbytes)

    def _return_range(self, segment: Segment, offset: int, nbytes: int) -> None:
        start, stop = self._allocators[segment].give_back(offset, nbytes)
        start, stop = max(start, offset - PAGE), min(stop, offset + nbytes + PAGE)
        segment.release(start, stop - start)

    def _drop(self, segment: Segment, offset: int, nbytes: int) -> None:
        """The garbage collector may call this on any thread, even one that holds the lock."""
        if os.getpid() == self._pid:  # a forked child must not release its parent's pages
            self._dropped.append((segment, offset, nbytes))
            self._collect_unless_locked()

    def _locked(self, action: Callable[[], _Result]) -> _Result:
        refuse_reentry(self._lock, "a device")
        try:
            with self._lock:
                self._collect()
                return action()
        finally:
            self._collect_unless_locked()

    def _collect_unless_locked(self) -> None:
        while self._dropped and not is_mine(self._lock):
            try:
                if not self._lock.acquire(blocking=False):
                    return
                self._collect()
            finally:
                try:  # noqa: SIM105  (Ctrl-C may interrupt any Python call)
                    self._lock.release()
                except RuntimeError:  # it was not acquired
                    pass

    def _collect(self) -> None:
        while self._dropped:
            segment, offset, nbytes = self._dropped.popleft()
            self._return_range(segment, offset, nbytes)
            self.gauge[0] = self.used_bytes = self.used_bytes - nbytes
            self._num_buffers -= 1
