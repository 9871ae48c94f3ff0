"""Align the records of the ranks of one group, to compare them by operation or by step."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from collectives.diagnosis.timeline import SyncGroup, lower_quartile
from hixl.base.arrays import Array

_AFTER_EXPERTS = ("combine", "dispatch backward")


class Grid:
    """A row for each rank, and a column for each operation that at least half of them recorded.

    `indices` holds each operation's index in its `RankTrace`, or -1 if the rank has no record.
    """

    def __init__(self, sync_group: SyncGroup) -> None:
        self.sync_group, self.traces = (
            sync_group,
            [participant.trace for participant in sync_group.participants],
        )
        sequences = [
            trace.operations["sequence"][indices] for trace, indices in sync_group.participants
        ]
        distinct, counts = np.unique(np.concatenate(sequences), return_counts=True)
        columns = distinct[counts >= max(2, len(sequences) / 2)]
        self.indices = np.full((len(sequences), len(columns)), -1, np.int32)
        for row, (participant, own) in enumerate(
            zip(sync_group.participants, sequences, strict=True)
        ):
            at = np.searchsorted(columns, own)
            is_kept = np.append(columns, -1)[at] == own
            self.indices[row, at[is_kept]] = participant.indices[is_kept]
        self._fullest = int(np.argmax((self.indices >= 0).sum(axis=1)))

    def gather(self, by_rank: Iterator[Array]) -> Array:
        """Arrange each rank's per-operation values in the grid. A missing record gives NaN."""
        rows = [values[indices] for values, indices in zip(by_rank, self.indices, strict=True)]
        return np.where(self.indices >= 0, rows, np.nan)

    def sums_between_columns(self, by_rank: Iterator[Array]) -> Array:
        """Sum each rank's values from one column to the next, over the operations of all groups.

        The result has one column less, so the start-up before the first column is not counted.
        """
        return np.diff(self.gather(np.cumsum(values) for values in by_rank), axis=1)

    @cached_property
    def step_starts(self) -> Array:
        indices = self.indices[self._fullest, 1:]
        steps = np.maximum.accumulate(self.traces[self._fullest].rounds[indices] * (indices >= 0))
        return np.flatnonzero(np.diff(steps, prepend=-1))

    def by_step(self, values: Array) -> Array:
        return np.add.reduceat(values, self.step_starts, axis=-1)

    @cached_property
    def step_lengths_s(self) -> Array:
        ends_s = self.gather(trace.arrival_s + trace.duration_s for trace in self.traces)
        return lower_quartile(self.by_step(np.diff(ends_s, axis=1)))

    @cached_property
    def is_after_experts(self) -> Array:
        """For each column but the first, whether the MoE experts run just before it."""
        trace, indices = self.traces[self._fullest], self.indices[self._fullest, 1:]
        names = [index for index, name in enumerate(trace.dump.names) if name in _AFTER_EXPERTS]
        return np.isin(trace.operations["name"][indices], names) & (indices >= 0)
