"""A circle's records side by side, to be compared operation by operation or step by step."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from collectives.diagnosis.timeline import Circle, quartile
from hixl.base.arrays import Array

_AFTER_EXPERTS = ("combine", "dispatch backward")


class Grid:
    """A circle's operations: a row for each rank, and a column for each that most of them have."""

    def __init__(self, circle: Circle) -> None:
        self.circle, self.lanes = circle, [seat.lane for seat in circle.seats]
        sequences = [lane.operations["sequence"][indices] for lane, indices in circle.seats]
        distinct, counts = np.unique(np.concatenate(sequences), return_counts=True)
        columns = distinct[counts >= max(2, len(sequences) / 2)]
        self.indices = np.full((len(sequences), len(columns)), -1, np.int32)
        for row, (seat, own) in enumerate(zip(circle.seats, sequences, strict=True)):
            at = np.searchsorted(columns, own)
            is_kept = np.append(columns, -1)[at] == own
            self.indices[row, at[is_kept]] = seat.indices[is_kept]
        self._fullest = int(np.argmax((self.indices >= 0).sum(axis=1)))

    def gather(self, by_lane: Iterator[Array]) -> Array:
        """NaN where a rank lacks the operation."""
        rows = [values[indices] for values, indices in zip(by_lane, self.indices, strict=True)]
        return np.where(self.indices >= 0, rows, np.nan)

    def stretches(self, by_lane: Iterator[Array]) -> Array:
        """Sums from each column to the next. The first has none, so start-up counts for nothing."""
        return np.diff(self.gather(np.cumsum(values) for values in by_lane), axis=1)

    @cached_property
    def step_starts(self) -> Array:
        indices = self.indices[self._fullest, 1:]
        steps = np.maximum.accumulate(self.lanes[self._fullest].steps[indices] * (indices >= 0))
        return np.flatnonzero(np.diff(steps, prepend=-1))

    def by_step(self, stretches: Array) -> Array:
        return np.add.reduceat(stretches, self.step_starts, axis=-1)

    @cached_property
    def step_lengths_s(self) -> Array:
        ends_s = self.gather(lane.arrival_s + lane.duration_s for lane in self.lanes)
        return quartile(self.by_step(np.diff(ends_s, axis=1)))

    @cached_property
    def is_after_experts(self) -> Array:
        lane, indices = self.lanes[self._fullest], self.indices[self._fullest, 1:]
        names = [index for index, name in enumerate(lane.dump.names) if name in _AFTER_EXPERTS]
        return np.isin(lane.operations["name"][indices], names) & (indices >= 0)
