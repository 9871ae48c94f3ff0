"""Which ranges of a segment are free. This handles integers only."""

from bisect import bisect_left, insort


class Allocator:
    """Best fit over `nbytes`. A *gap* is a free range; two gaps never touch."""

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
        """The offset of a range of this size, if there is room."""
        index = bisect_left(self._by_size, (nbytes, 0))
        if index == len(self._by_size):
            return None
        _, start = self._by_size[index]
        stop = self._remove_gap(start)
        if start + nbytes < stop:
            self._add_gap(start + nbytes, stop)
        return start

    def give_back(self, offset: int, nbytes: int) -> tuple[int, int]:
        """Returns the start and stop of the gap that the range is now part of."""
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
