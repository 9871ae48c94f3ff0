"""Collect the data for a diagnosis's charts, which the terminal and the HTML report both draw."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from collectives.diagnosis.findings import Finding, blamed_ranks
from collectives.diagnosis.timeline import RankTrace, Timeline
from collectives.diagnosis.wait_graph import WaitForGraph
from hixl.base.arrays import Array
from hixl.base.phrases import seconds

MAX_CELLS = 64  # in a larger job, a row of a heat map stands for several ranks
_MAX_SPLITS = 16  # further rows, which separate the blamed ranks from the others
_TIME_BINS = 60
_WAITS, _TRANSIT, _LATENESS = "Who waited for whom", "Time in transit", "Lateness over time"
_OF_LINKS = ("slow_link", "slow_receiver", "slow_path")


class HeatMap(NamedTuple):
    title: str
    explanation: str
    row_title: str
    column_title: str
    rows: list[str]
    columns: list[str]
    values: Array  # NaN where nothing is known. A cell of several ranks shows the worst of them
    is_blamed: Array  # for each cell, whether a finding is about it
    # Without a finding, the colour scale reaches at least this many seconds, so that noise stays
    # pale. It is None if the unit of the values is unknown.
    floor: float | None = None

    def text(self, value: float) -> str:
        return f"{value:,.4g}" if self.floor is None else seconds(value)

    @property
    def is_of_pairs(self) -> bool:
        """Whether the columns are ranks. If not, they are times."""
        return self.title.startswith((_WAITS, _TRANSIT))

    @property
    def shows_a_finding(self) -> bool:
        """Whether the blamed cells stand out. Over time a row's sum counts, not a single pause."""
        values, is_blamed = self.values, self.is_blamed
        if not self.is_of_pairs:
            values, is_blamed = np.nansum(values, axis=1), is_blamed[:, 0]
        return 0 < _largest(values[is_blamed]) >= _largest(values)

    @property
    def most(self) -> float:
        """The value that gets the darkest colour."""
        return _largest(self.values[self.is_blamed]) or max(_largest(self.values), self.floor or 0)


@dataclass
class Pictures:
    heat_maps: list[HeatMap] = field(default_factory=list)
    expert_rows: Counter[tuple[int, int]] = field(default_factory=Counter)  # by expert and rank
    wait_graphs: list[WaitForGraph] = field(default_factory=list)  # one for each input with a hang

    def add_expert_rows(self, timeline: Timeline) -> None:
        for rank, dump in timeline.dumps.items():
            for load in dump.expert_loads:
                for expert, rows in zip(load.experts, load.rows, strict=True):
                    self.expert_rows[expert, rank] += rows


class Charts:
    """Collects the values of a timeline's heat maps during the analysis."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._waits, self._transit = _PairTotals(), _PairTotals()
        traces = [trace for trace in timeline.traces.values() if len(trace.own_s)]
        stop_s = np.median([trace.arrival_s[-1] for trace in traces] or [0])
        # Each rank counts time from its own start. Ranks start apart, but they end together.
        self._shifts_s = {
            x.rank: 0 if x.dump.is_cut_short else stop_s - x.arrival_s[-1] for x in traces
        }
        self._start_s = np.median([x.arrival_s[0] + self._shifts_s[x.rank] for x in traces] or [0])
        self._bin_s = max(stop_s - self._start_s, 1e-9) / _TIME_BINS
        self._late_s: dict[int, Array] = {}  # by rank, for each bin
        self._caused_s: dict[int, float] = {}  # by rank, in total
        self._step_s = 0.0

    def add_waits(self, ranks: Sequence[int], durations_s: Array, blocked_s: Array) -> None:
        """Each column is one operation. All its waits are attributed to the last rank to arrive."""
        members, known = np.array(ranks), np.nan_to_num(durations_s, nan=np.inf)
        waits_s = np.nan_to_num(np.minimum(durations_s - known.min(axis=0), blocked_s))
        self._waits.add(members[:, None], members[known.argmin(axis=0)], waits_s)

    def add_transit(self, rank: int, peers: Array, transit_s: Array, is_outward: bool) -> None:
        receivers, senders = (peers, rank) if is_outward else (rank, peers)
        self._transit.add(receivers, senders, transit_s)

    def add_lateness(
        self, traces: Sequence[RankTrace], indices: Array, late_s: Array, step_s: float
    ) -> None:
        """For each rank and step, `indices` has one of its operations and `late_s` the delay."""
        self._step_s = max(self._step_s, step_s)
        for trace, at, values in zip(traces, indices, late_s, strict=True):
            if not (is_known := ~np.isnan(values)).any():
                continue
            rank, values = trace.rank, values[is_known]
            times_s = trace.arrival_s[at[is_known]] + self._shifts_s[rank]
            bins = np.clip((times_s - self._start_s) / self._bin_s, 0, _TIME_BINS - 1).astype(int)
            counts, sums = (np.bincount(bins, each, _TIME_BINS) for each in (None, values))
            # A step can be longer than a bin, so an empty bin repeats the previous bin.
            latest = np.maximum.accumulate(np.where(counts > 0, np.arange(_TIME_BINS), 0))
            row = (sums / np.where(counts, counts, np.nan))[latest]
            self._late_s[rank] = np.fmax(self._late_s.get(rank, row), row)
            self._caused_s[rank] = max(self._caused_s.get(rank, 0), float(values.sum()))

    def heat_maps(self, findings: Sequence[Finding]) -> list[HeatMap]:
        """Make the maps, and mark the cells that `findings`, which are delays, are about."""
        known = list(self._timeline.dumps)
        receivers, senders, transit_s = self._transit.totals()
        ranks = {*known, *blamed_ranks(findings), *np.union1d(receivers, senders).tolist()}
        cells = _Cells(sorted(ranks), findings)
        unknown = np.where(cells.mask(known), 0, np.nan)[:, None]
        floor_s = 0.1 * _TIME_BINS * self._bin_s
        maps = []
        waiters, awaited, waits_s = self._waits.totals()
        if len(waits_s):
            values = cells.square(waiters, awaited, waits_s * self._own_share(awaited)) + unknown
            explanation = "Total time, without the waits for a rank that was only waiting itself."
            titles = _WAITS, explanation, "rank", "waited for rank", cells.labels, cells.labels
            maps.append(HeatMap(*titles, values, cells.late_columns, floor_s))
        if self._late_s:
            maps.append(self._lateness(cells))
        if len(transit_s):
            values = cells.square(receivers, senders, transit_s) + unknown
            explanation = "Total time spent waiting for data that was already sent."
            titles = _TRANSIT, explanation, "receiver", "sender", cells.labels, cells.labels
            transit = HeatMap(*titles, values, cells.slow_pairs, floor_s)
            is_fault = transit.shows_a_finding and (
                any(each.kind in _OF_LINKS for each in findings)
                or not any(each.shows_a_finding for each in maps)  # a rank that sends slowly
            )
            maps += [transit] * is_fault
        return maps

    def _own_share(self, ranks: Array) -> Array:
        """Return the share of each rank's lateness that it caused, and did not just pass on."""
        shares = np.ones(self._timeline.size)
        for rank, caused_s in self._caused_s.items():
            late_s = float(np.nansum(self._timeline.traces[rank].lateness_s))
            shares[rank] = min(1, caused_s / late_s) if late_s > 0 else 0
        return shares[ranks]

    def _lateness(self, cells: "_Cells") -> HeatMap:
        values = np.full((len(cells.labels), _TIME_BINS), np.nan)
        # A row shows its worst rank. The pauses of many ranks together would look like a fault.
        for rank, late_s in sorted(self._late_s.items(), key=lambda each: np.nansum(each[1])):
            values[cells.index(rank)] = late_s
        used = np.flatnonzero(~np.isnan(values).all(axis=0))
        times = [seconds(self._start_s + index * self._bin_s) for index in used]
        explanation = "The delay that each rank caused in a step, by taking longer than its peers."
        is_blamed = np.repeat(cells.is_late[:, None], len(used), axis=1)
        titles = _LATENESS, explanation, "rank", "time", cells.labels, times
        return HeatMap(*titles, values[:, used], is_blamed, self._step_s / 4)


def matrix_heat_maps(
    phase: str, matrices: list[Array], findings: Sequence[Finding]
) -> list[HeatMap]:
    cells = _Cells(range(len(matrices[0])), [x for x in findings if (x.operation or "") == phase])
    starts, labels, what = cells.starts, cells.labels, f", in {phase}" if phase else ""
    total = np.where(np.isnan(matrices).all(axis=0), np.nan, np.nansum(matrices, axis=0))
    total = np.fmax.reduceat(np.fmax.reduceat(total, starts, axis=0), starts, axis=1)
    titles = _WAITS + what, "Total time, in the file's unit.", "rank", "waited for rank"
    maps = [HeatMap(*titles, labels, labels, total, cells.slow_pairs)]
    if len(matrices) > 1:
        rounds = np.arange(0, len(matrices), -(-len(matrices) // _TIME_BINS))
        awaited = np.fmax.reduceat(np.nansum(matrices, axis=1).T, starts, axis=0)
        awaited, numbers = np.fmax.reduceat(awaited, rounds, axis=1), [str(n + 1) for n in rounds]
        titles = _LATENESS + what, "How long all ranks together waited for each.", "rank", "round"
        is_blamed = np.repeat(cells.is_late[:, None], len(rounds), axis=1)
        maps.append(HeatMap(*titles, labels, numbers, awaited, is_blamed))
    return maps


class _PairTotals:
    """Sums of values by pair of ranks. Most pairs of a large job have none, and take no memory."""

    def __init__(self) -> None:
        self._parts: list[tuple[Array, Array]] = [(np.zeros(0, np.int64), np.zeros(0))]

    def add(self, rows: Array | int, columns: Array | int, values: Array) -> None:
        keys = np.broadcast_to((np.asarray(rows, np.int64) << 32) + columns, values.shape)
        self._parts.append(_sum_by_key(keys.ravel(), values.ravel()))

    def totals(self) -> tuple[Array, Array, Array]:
        keys, sums = _sum_by_key(*map(np.concatenate, zip(*self._parts, strict=True)))
        return keys >> 32, keys & 0xFFFF_FFFF, sums


class _Cells:
    """The ranks of each row or column of a heat map, and which of them the findings blame."""

    def __init__(self, ranks: Sequence[int], findings: Sequence[Finding]) -> None:
        every, size = np.array(ranks), len(ranks)
        per_cell = 1 if size <= MAX_CELLS else -(-2 * size // MAX_CELLS)
        is_blamed = np.isin(every, blamed_ranks(findings))
        splits = 1 + np.flatnonzero(np.diff(is_blamed))[:_MAX_SPLITS]
        firsts = np.union1d(np.arange(0, size, per_cell), splits)
        self.starts = every[firsts]
        spans = zip(self.starts, every[np.append(firsts[1:], size) - 1], strict=True)
        self.labels = [f"{first}-{last}" if last > first else str(first) for first, last in spans]

        late = blamed_ranks([each for each in findings if each.kind not in _OF_LINKS])
        self.is_late = self.mask(late)
        self.late_columns = np.tile(self.is_late, (len(self.starts), 1))
        self.slow_pairs = self.late_columns.copy()  # by receiver and sender
        for each in findings:
            if each.kind == "slow_link":
                self.slow_pairs[self.index(each.dst), self.index(each.src)] = True
            elif each.kind in _OF_LINKS:
                self.slow_pairs[self.index(each.rank)] = True

    def index(self, ranks: object) -> Array:
        return np.searchsorted(self.starts, np.asarray(ranks), "right") - 1

    def mask(self, ranks: Sequence[int]) -> Array:
        return np.isin(np.arange(len(self.starts)), self.index(ranks))

    def square(self, rows: Array, columns: Array, values: Array) -> Array:
        square = np.zeros((len(self.starts), len(self.starts)))
        np.maximum.at(square, (self.index(rows), self.index(columns)), values)
        return square


def _sum_by_key(keys: Array, values: Array) -> tuple[Array, Array]:
    distinct, at = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(at, values, len(distinct))


def _largest(values: Array) -> float:
    return float(np.fmax.reduce(values, axis=None, initial=0))
