"""The pool's shared memory, whose pages are allocated as the pool fills.

All tenants share one range of offsets. Without private tenants, that is one segment. With them,
each has a segment of that full size, and all others have one together. A value then takes whole
pages, and each page exists only in the segment of the tenant that has used it last.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

import numpy as np

from hixl.base import host
from hixl.base.arrays import Array
from hixl.base.segment import PAGE, Segment, round_up
from hixl.base.units import KiB, MiB, format_bytes
from hixl.errors import DeviceMemoryError
from kvpool.pool.index import Entry
from kvpool.pool.space import ALIGNMENT

_GROWTH_BYTES = 8 * MiB
_QUICK_BYTES = 256 * KiB  # allocating this much delays other clients by about 0.1 ms
_HOST_MARGIN_BYTES = 64 * MiB

_log = logging.getLogger("hixl")


class Memory:
    """One segment for all tenants. It needs no lock: allocating a page twice does no harm."""

    alignment = ALIGNMENT

    def __init__(self, capacity_bytes: int, private_tenants: Iterable[str] = ()) -> None:
        names = "", *private_tenants
        self._segments = {name: Segment.create(capacity_bytes, "pool") for name in names}
        self._views = {name: each.view(capacity_bytes) for name, each in self._segments.items()}
        self._nbytes = self._segments[""].nbytes
        self._committed_bytes, self._has_warned = 0, False

    def segment_name(self, tenant: str) -> str:
        return tenant if tenant in self._segments else ""

    def segment(self, tenant: str) -> Segment:
        return self._segments[self.segment_name(tenant)]

    def whole(self, tenant: str) -> Array:
        return self._views[self.segment_name(tenant)]

    def view(self, entry: Entry) -> Array:
        return self.whole(entry.tenant)[entry.offset : entry.offset + entry.nbytes]

    def is_quick(self, used_bytes: int, nbytes: int) -> bool:
        """Whether storing `nbytes` more is likely to need few new pages, or none."""
        return min(used_bytes + nbytes, self._nbytes) <= self._committed_bytes

    def grow_to(self, nbytes: int) -> None:
        """Call this before the store is locked, so that `commit_pages` has little left to do."""
        stop = min(nbytes, self._nbytes)
        while self._committed_bytes < stop and self.commit_pages(self._committed_bytes + 1):
            pass

    def commit_pages(self, stop: int) -> bool:
        """Allocate the pages below `stop`. If the host lacks memory, the pool stays smaller."""
        if stop <= (start := self._committed_bytes):
            return True
        stop = min(round_up(stop, _GROWTH_BYTES), self._nbytes)
        if not self._allocate("", start, stop - start):
            return False
        self._committed_bytes = max(self._committed_bytes, stop)
        return True

    def give_pages(self, tenant: str, drafts: Iterable[Entry]) -> bool:
        """Make new drafts usable in their tenant's segment. Returns False for lack of memory."""
        return True

    def _allocate(self, tenant: str, offset: int, nbytes: int) -> bool:
        with suppress(DeviceMemoryError):
            if nbytes + _HOST_MARGIN_BYTES <= host.available_bytes():
                self.segment(tenant).reserve(offset, nbytes)
                return True
        if not self._has_warned:
            self._has_warned, size = True, format_bytes(offset)
            _log.warning("hixl: the host is short of memory, so the pool stops growing at %s", size)
        return False


class PrivateMemory(Memory):
    """A segment for each private tenant. Only the thread that has a draft touches its pages."""

    alignment = PAGE

    def __init__(self, capacity_bytes: int, private_tenants: Iterable[str]) -> None:
        super().__init__(capacity_bytes, private_tenants)
        self._numbers = {name: number for number, name in enumerate(self._segments, 1)}
        self._by_number = dict(enumerate(self._segments.values(), 1))
        self._owners = np.zeros(self._nbytes // PAGE, np.uint16)  # 0 for a page that is nowhere

    def is_quick(self, used_bytes: int, nbytes: int) -> bool:
        return nbytes <= _QUICK_BYTES

    def commit_pages(self, stop: int) -> bool:
        return True

    def grow_to(self, nbytes: int) -> None:
        pass

    def give_pages(self, tenant: str, drafts: Iterable[Entry]) -> bool:
        number = self._numbers[self.segment_name(tenant)]
        for first, stop in _page_ranges(drafts):
            owners = self._owners[first:stop]
            bounds = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(owners)]
            for start, end in pairwise(bounds):
                if (owner := int(owners[start])) == number:
                    continue
                offset, nbytes = (first + start) * PAGE, (end - start) * PAGE
                if owner:
                    self._by_number[owner].release(offset, nbytes)
                    owners[start:end] = 0
                if not self._allocate(tenant, offset, nbytes):
                    return False
                owners[start:end] = number
        return True


def _page_ranges(entries: Iterable[Entry]) -> list[list[int]]:
    """Return the first page and the stop of each run of adjacent entries."""
    ranges: list[list[int]] = []
    for offset, nbytes in sorted((each.offset, each.nbytes) for each in entries if each.nbytes):
        first, stop = offset // PAGE, round_up(offset + nbytes, PAGE) // PAGE
        if ranges and ranges[-1][1] == first:
            ranges[-1][1] = stop
        else:
            ranges.append([first, stop])
    return ranges
