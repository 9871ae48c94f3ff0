"""Tracks the free ranges of a segment. It handles offsets only, and touches no memory."""

from bisect import bisect_left, insort


class Allocator:
    """A best-fit allocator. A *gap* is a free range, and adjacent gaps are always merged."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        # A sorted list is slow to change if it is long. So it has each size only once: there may
        # be millions of gaps, but n different sizes need at least n * n / 2 units of memory.
        self._sizes: list[int] = []
        self._starts_by_size: dict[int, dict[int, None]] = {}
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._add_gap(0, nbytes)

    @property
    def is_unused(self) -> bool:
        return self._stop_of.get(0) == self._nbytes

    def gap_start(self, stop: int) -> int:
        """Return the start of the gap that ends at `stop`, or `stop` if none does."""
        return self._start_of.get(stop, stop)

    def gap_stop(self, start: int) -> int:
        """Return the stop of the gap that begins at `start`, or `start` if none does."""
        return self._stop_of.get(start, start)

    def take(self, nbytes: int) -> int | None:
        """Allocate a range. Returns its offset, or None if no gap is large enough."""
        index = bisect_left(self._sizes, nbytes)
        if index == len(self._sizes):
            return None
        start, _ = self._starts_by_size[self._sizes[index]].popitem()
        stop = self._remove_gap(start)
        if start + nbytes < stop:
            self._add_gap(start + nbytes, stop)
        return start

    def give_back(self, offset: int, nbytes: int) -> tuple[int, int]:
        """Free a range. Returns the start and the stop of the gap that now contains it."""
        start, stop = self.gap_start(offset), offset + nbytes
        if start != offset:
            self._remove_gap(start)
        if stop in self._stop_of:
            stop = self._remove_gap(stop)
        self._add_gap(start, stop)
        return start, stop

    def _add_gap(self, start: int, stop: int) -> None:
        self._stop_of[start], self._start_of[stop] = stop, start
        if (starts := self._starts_by_size.get(nbytes := stop - start)) is None:
            self._starts_by_size[nbytes] = {start: None}
            insort(self._sizes, nbytes)
        else:
            starts[start] = None

    def _remove_gap(self, start: int) -> int:
        stop = self._stop_of.pop(start)
        del self._start_of[stop]
        starts = self._starts_by_size[nbytes := stop - start]
        starts.pop(start, None)
        if not starts:
            del self._starts_by_size[nbytes], self._sizes[bisect_left(self._sizes, nbytes)]
        return stop
