"""The typical durations of a replay's operations.

Operations have the same *type* if they are the same call at the same place in the step, on ranks of
the same pipeline stage. A *series* is one rank's operations of one type.
"""

import numpy as np

from collectives.diagnosis.replay import Replay
from collectives.diagnosis.steps import combine
from collectives.diagnosis.timeline import RankTrace
from hixl.base.arrays import Array


class Classes:
    """A division of the operations into classes. `numbers` has each one's class, counted from 0."""

    def __init__(self, numbers: Array) -> None:
        self._numbers, self._counts = numbers, np.bincount(numbers)

    @property
    def size(self) -> Array:
        """For each operation, how many operations its class has."""
        return self._counts[self._numbers]

    def mean(self, values: Array) -> Array:
        """For each operation, return the mean of `values` over its class."""
        return (np.bincount(self._numbers, values) / self._counts).astype(np.float32)[self._numbers]

    def change(self, values: Array) -> Array:
        """For each operation, return how much `values` differs from the previous of its class."""
        order, changes = np.argsort(self._numbers, kind="stable"), np.empty_like(values)
        changes[order] = np.abs(np.diff(values[order], prepend=0))
        return changes

    def median(self, values: Array) -> Array:
        """Like `mean`, but the lower median. Negative values count as 0."""
        # Floats that are not negative sort like their bits, so one sort orders all classes.
        bits = np.abs(values.clip(0), dtype=np.float32).view(np.uint32)
        ordered = np.sort(self._numbers.astype(np.int64) << 32 | bits)
        middles = ordered[np.cumsum(self._counts) - self._counts // 2 - 1]
        return middles.astype(np.uint32).view(np.float32)[self._numbers]


class Typical:
    """The types and series of a replay, and the durations that follow from them."""

    def __init__(self, replay: Replay, stages: list[tuple[int, ...]]) -> None:
        self._replay = replay
        stage_of = {rank: stage for stage, ranks in enumerate(stages) for rank in ranks}
        keys, series, num_series = [], [], 0
        for trace, window in replay.windows.items():
            distinct, numbers = np.unique(_places(trace)[window], return_inverse=True)
            keys.append(combine(distinct, np.array(stage_of.get(trace.rank, 0))))
            series.append(numbers + num_series)
            num_series += len(distinct)
        numbers = np.concatenate(series)
        self.series = Classes(numbers)
        self.types = Classes(np.unique(np.concatenate(keys), return_inverse=True)[1][numbers])

    def even(self, own_s: Array) -> Array:
        """Spread the same total of own time evenly over the steps, ranks and stages."""
        return self.balanced(self.types.mean(own_s))

    def balanced(self, own_s: Array) -> Array:
        """Scale each rank's own times, so that all ranks are equally busy."""
        busy = self.busy(own_s)
        return own_s * (busy.mean() / busy.clip(1e-12)).astype(np.float32)[self._replay.rows]

    def healthy(self, own_s: Array, is_faulty: Array) -> Array:
        """Return what each own time is on the ranks that are not faulty.

        If only faulty ranks have a type, scale it until they are as busy as the others.
        """
        busy, is_healthy = self.busy(own_s), ~is_faulty[self._replay.bounds[:-1]]
        usual = np.median(busy[is_healthy]) if is_healthy.any() else busy.min()
        scales = np.minimum(1, usual / busy.clip(1e-12)).astype(np.float32)
        scaled_s = self.series.mean(own_s) * scales[self._replay.rows]
        share = self.types.mean(~is_faulty)
        return np.divide(self.types.mean(own_s * ~is_faulty), share, out=scaled_s, where=share > 0)

    def busy(self, own_s: Array) -> Array:
        """Return the share of its time that each rank spends outside communication."""
        return self._replay.sum_by_rank(own_s) / self._replay.spans_s


def _places(trace: RankTrace) -> Array:
    """Hash each operation's signature with how often the same call came before it in its step."""
    keys = combine(trace.signatures, trace.steps)
    order = np.argsort(keys, kind="stable")
    positions, repeats = np.arange(len(keys)), np.empty(len(keys), np.int64)
    is_first = np.append(True, keys[order][1:] != keys[order][:-1])
    repeats[order] = positions - np.maximum.accumulate(positions * is_first)
    return combine(trace.signatures, repeats)
