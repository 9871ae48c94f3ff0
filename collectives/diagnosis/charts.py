"""Compute the data for a diagnosis's charts. In a large job, one cell covers several ranks."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from collectives.diagnosis.timeline import RankTrace, Timeline
from collectives.diagnosis.wait_graph import WaitForGraph
from hixl.base.arrays import Array
from hixl.base.phrases import seconds

MAX_CELLS = 64  # along one side of a heat map
TRANSIT = "Time spent waiting for data that was already sent"
_WAITS, _LATENESS = "Who waited for whom", "Lateness over time"
_TIME_BINS = 60
_RAMP = (253, 244, 150), (246, 140, 20), (224, 70, 36)  # red, green and blue


class HeatMap(NamedTuple):
    title: str
    row_title: str
    column_title: str
    rows: list[str]
    columns: list[str]
    values: Array  # NaN where nothing is known
    # The colour scale reaches at least this many seconds, so that noise stays pale. It is None if
    # the unit of the values is unknown.
    floor: float | None = None

    def text(self, value: float) -> str:
        return f"{value:,.4g}" if self.floor is None else seconds(value)

    @property
    def most(self) -> float:
        """The value that gets the darkest colour."""
        return float(np.fmax.reduce(self.values, axis=None, initial=self.floor or 0))


class Pictures(NamedTuple):
    heat_maps: list[HeatMap]
    expert_rows: dict[tuple[int, int], int]  # by expert and rank
    wait_graphs: list[WaitForGraph]  # one for each input that shows a hang


class Charts:
    """Collects the chart data of a timeline during the analysis."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._per_cell, self._labels = _cells(timeline.size)
        self._waits_s, self._transit_s = np.zeros((2, len(self._labels), len(self._labels)))
        times_s = [
            trace.arrival_s[[0, -1]] for trace in timeline.traces.values() if len(trace.own_s)
        ]
        self._start_s, stop_s = np.median(times_s or [[0, 0]], axis=0)
        self._bin_s = max(stop_s - self._start_s, 1e-9) / _TIME_BINS
        self._late_s = np.full((len(self._labels), _TIME_BINS), np.nan)
        self._step_s = 0.0
        self._caused_s: dict[RankTrace, float] = {}  # the lateness that its own time explains

    def add_waits(self, ranks: Sequence[int], durations_s: Array, blocked_s: Array) -> None:
        """Each column is one operation. All its waits are attributed to the last rank to arrive."""
        cells, known = np.array(ranks) // self._per_cell, np.nan_to_num(durations_s, nan=np.inf)
        pairs = cells[:, None] * len(self._labels) + cells[known.argmin(axis=0)]
        waits_s = np.nan_to_num(np.minimum(durations_s - known.min(axis=0), blocked_s))
        totals_s = np.bincount(pairs.ravel(), waits_s.ravel(), self._waits_s.size)
        self._waits_s += totals_s.reshape(self._waits_s.shape)

    def add_transit(self, rank: int, peers: Array, transit_s: Array, is_outward: bool) -> None:
        target = self._transit_s.T if is_outward else self._transit_s
        target[rank // self._per_cell] += np.bincount(
            peers // self._per_cell, transit_s, len(target)
        )

    def add_lateness(
        self, traces: Sequence[RankTrace], indices: Array, late_s: Array, step_s: float
    ) -> None:
        """For each rank and step, `indices` has one of its operations and `late_s` the delay."""
        self._step_s = max(self._step_s, step_s)
        for trace, at, values in zip(traces, indices, late_s, strict=True):
            if not (is_known := ~np.isnan(values)).any():
                continue
            times_s, values = trace.arrival_s[at[is_known]], values[is_known]
            self._caused_s[trace] = max(self._caused_s.get(trace, 0), float(values.sum()))
            bins = np.clip((times_s - self._start_s) / self._bin_s, 0, _TIME_BINS - 1).astype(int)
            counts, sums = (np.bincount(bins, each, _TIME_BINS) for each in (None, values))
            # A step can be longer than a bin, so an empty bin repeats the previous bin.
            latest = np.maximum.accumulate(np.where(counts > 0, np.arange(_TIME_BINS), 0))
            row = self._late_s[trace.rank // self._per_cell]
            np.fmax(row, (sums / np.where(counts, counts, np.nan))[latest], out=row)

    def pictures(self) -> Pictures:
        labels, dumps = self._labels, self._timeline.dumps
        is_known = np.isin(np.arange(len(labels)), [rank // self._per_cell for rank in dumps])
        unknown = np.where(is_known, 0, np.nan)[:, None]
        shown = np.flatnonzero(is_known | self._timeline.has_all_ranks)
        names = [labels[cell] for cell in shown]
        floor_s = 0.1 * _TIME_BINS * self._bin_s * self._per_cell

        def square(titles: tuple[str, str, str], values: Array) -> HeatMap:
            return HeatMap(*titles, names, names, (values + unknown)[np.ix_(shown, shown)], floor_s)

        maps = [square((_WAITS, "rank", "waited for rank"), self._waits_s * self._own_shares())]
        if self._transit_s.any():
            maps.append(square((TRANSIT, "receiver", "sender"), self._transit_s))
        if (used := np.flatnonzero(~np.isnan(self._late_s).all(axis=0))).size:
            times = [seconds(self._start_s + index * self._bin_s) for index in used]
            titles = f"{_LATENESS}, in each step", "rank", "time"
            late_s = self._late_s[np.ix_(shown, used)]
            maps.append(HeatMap(*titles, names, times, late_s, self._step_s / 4))
        expert_rows: Counter[tuple[int, int]] = Counter()
        for rank, dump in dumps.items():
            for load in dump.expert_loads:
                for expert, rows in zip(load.experts, load.rows, strict=True):
                    expert_rows[expert, rank] += rows
        return Pictures(maps, dict(sorted(expert_rows.items())), [])

    def _own_shares(self) -> Array:
        """For each cell, return the share of its lateness that it caused, and did not pass on."""
        caused_s, late_s = np.zeros((2, len(self._labels)))
        for trace, own_s in self._caused_s.items():
            caused_s[trace.rank // self._per_cell] += own_s
            late_s[trace.rank // self._per_cell] += np.nansum(trace.lateness_s)
        return np.divide(caused_s, late_s, out=np.ones_like(late_s), where=late_s > 0).clip(0, 1)


def matrix_pictures(phase: str, matrices: list[Array]) -> list[HeatMap]:
    per_cell, labels = _cells(len(matrices[0]))
    starts = np.arange(0, len(matrices[0]), per_cell)
    what = f", in {phase}" if phase else ""
    total = np.where(np.isnan(matrices).all(axis=0), np.nan, np.nansum(matrices, axis=0))
    total = np.fmax.reduceat(np.fmax.reduceat(total, starts, axis=0), starts, axis=1)
    maps = [HeatMap(_WAITS + what, "rank", "waited for rank", labels, labels, total)]
    if len(matrices) > 1:
        rounds = np.arange(0, len(matrices), -(-len(matrices) // _TIME_BINS))
        awaited = np.fmax.reduceat(np.nansum(matrices, axis=1).T, starts, axis=0)
        awaited, numbers = np.fmax.reduceat(awaited, rounds, axis=1), [str(n + 1) for n in rounds]
        maps.append(HeatMap(_LATENESS + what, "rank", "round", labels, numbers, awaited))
    return maps


def shade(value: float, most: float) -> str:
    """Return a colour from pale yellow to dark red, or grey for an unknown value."""
    if np.isnan(value):
        return "#d0d7de"
    colour = (np.interp(value / (most or 1), (0, 0.5, 1), channel) for channel in _RAMP)
    return "#" + "".join(f"{round(channel):02x}" for channel in colour)


def _cells(size: int) -> tuple[int, list[str]]:
    per_cell = -(-size // MAX_CELLS)
    spans = [(start, min(start + per_cell, size) - 1) for start in range(0, size, per_cell)]
    return per_cell, [f"{first}-{last}" if last > first else str(first) for first, last in spans]
