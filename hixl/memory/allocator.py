"""Tracks the free ranges of a segment. It handles offsets only, and touches no memory."""

from bisect import bisect_left, insort


class Allocator:
    """A best-fit allocator. A *gap* is a free range, and adjacent gaps are always merged."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._by_size: list[tuple[int, int]] = []  # (nbytes, start), sorted
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._add_gap(0, nbytes)

    @property
    def is_unused(self) -> bool:
        return self._stop_of.get(0) == self._nbytes

    def take(self, nbytes: int) -> int | None:
        """Allocate a range. Returns its offset, or None if no gap is large enough."""
        index = bisect_left(self._by_size, (nbytes, 0))
        if index == len(self._by_size):
            return None
        _, start = self._by_size[index]
        stop = self._remove_gap(start)
        if start + nbytes < stop:
            self._add_gap(start + nbytes, stop)
        return start

    def give_back(self, offset: int, nbytes: int) -> tuple[int, int]:
        """Free a range. Returns the start and the stop of the gap that now contains it."""
        start, stop = self._start_of.get(offset, offset), offset + nbytes
        if start != offset:
            self._remove_gap(start)
        if stop in self._stop_of:
            stop = self._remove_gap(stop)
        self._add_gap(start, stop)
        return start, stop

    def _add_gap(self, start: int, stop: int) -> None:
        self._stop_of[start], self._start_of[stop] = stop, start
        insort(self._by_size, (stop - start, start))

    def _remove_gap(self, start: int) -> int:
        stop = self._stop_of.pop(start)
        del self._start_of[stop]
        del self._by_size[bisect_left(self._by_size, (stop - start, start))]
        return stop
