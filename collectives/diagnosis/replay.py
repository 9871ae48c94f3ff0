"""Replay a job's dependencies with other durations, to see how long it would have taken.

A rank alternates between own time and arriving at an operation. The operations that ranks make
together form a *meeting*. An operation ends a *transfer time* after the last arrival at its
meeting. Its *end* is the point in the rank's own time from which the rank needs the result: at once
for a blocking call, and later for a background one. A send does not wait for its receiver.
"""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from collectives.diagnosis.grid import Grid
from collectives.diagnosis.timeline import RankTrace, Timeline
from hixl import _native
from hixl.base.arrays import Array
from hixl.trace.records import Kind

_END = np.dtype([("operation", "i4"), ("next", "i4"), ("share", "f4")])  # as in `bind_replay.cpp`
_MIN_OPERATIONS = 4
_MIN_STEPS_TO_SKIP = 5
_MAX_START_UP_STEPS, _START_UP_RATIO = 10, 2  # the ratio is to the longest later step
_CLOCK_BLOCK = 256  # clocks drift, so their offset is estimated again after so many operations
_MAX_ERROR = 0.2  # of the replay of the recorded durations
_MAX_UNMATCHED = 0.5  # of the time that ranks are blocked


class Replay:
    """The operations of all ranks, without the start-up and what only some rings still hold.

    Each array has one entry for each of those operations, rank after rank.

    Attributes:
        traces: The ranks that have enough operations.
        windows: For each trace, which of its operations are replayed.
        bounds: For each trace, where its operations begin in the arrays. Then their length.
        rows: The index of the operation's rank in `traces`.
        own_s: The own time before the operation.
        blocked_s: How long the rank was blocked during the operation.
        transfer_s: The transfer time. Negative if the rank left before the last arrival.
        meetings: The index of one operation of the meeting, the same for all of them.
        spans_s: For each trace, how long its window really took.
        num_steps: For each trace, the number of steps in its window.
    """

    def __init__(self, timeline: Timeline) -> None:
        grids = [Grid(sync_group) for sync_group in timeline.sync_groups]
        self.windows = _windows(timeline, grids)
        self.traces = list(self.windows)
        lengths = [window.stop - window.start for window in self.windows.values()]
        self.bounds = np.cumsum([0, *lengths], dtype=np.int64)
        self.rows = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        self._row_of = {trace.rank: row for row, trace in enumerate(self.traces)}
        self.own_s = self.gather(lambda trace: trace.own_s, np.float32)
        self.blocked_s = self.gather(lambda trace: trace.blocked_s, np.float32)
        self.transfer_s = self.gather(lambda trace: trace.duration_s, np.float32)
        self.meetings = np.arange(len(self.rows), dtype=np.int32)
        self._is_awaited = np.ones(len(self.rows), bool)
        for grid in grids:
            self._add_meetings(grid)
        self.spans_s = np.array([_span_s(*each) for each in self.windows.items()])
        self.num_steps = np.array([_count_steps(*each) for each in self.windows.items()])

    def gather(self, values_of: Callable[[RankTrace], Array], dtype: type) -> Array:
        """Join an array of each trace, which has an entry for each of its operations."""
        parts = [values_of(trace)[window] for trace, window in self.windows.items()]
        return np.concatenate([np.empty(0, dtype), *parts], dtype=dtype)

    def is_of(self, ranks: Iterable[int]) -> Array:
        """Return whether each operation belongs to one of `ranks`."""
        is_chosen = np.zeros(len(self.traces), bool)
        is_chosen[[self._row_of[rank] for rank in ranks if rank in self._row_of]] = True
        return np.repeat(is_chosen, np.diff(self.bounds))

    def sum_by_rank(self, values: Array) -> Array:
        return np.add.reduceat(values, self.bounds[:-1], dtype=np.float64)

    def run(self, own_s: Array, transfer_s: Array) -> float:
        """Return how many seconds the job takes with these durations."""
        own_s, transfer_s = own_s.clip(0).astype(np.float32), transfer_s.astype(np.float32)
        return _native.replay(self.bounds, self.meetings, own_s, *self._ends, transfer_s)

    @cached_property
    def recorded_s(self) -> float:
        return self.run(self.own_s, self.transfer_s)

    @property
    def is_faithful(self) -> bool:
        """Whether the dependencies are known well enough, and reproduce the job's real duration."""
        if len(self.traces) < 2 or self.spans_s.min() <= 0:
            return False
        is_alone = np.bincount(self.meetings)[self.meetings] == 1
        has_peers = self.gather(lambda trace: trace.operations["kind"] <= Kind.RECV, bool)
        if self.blocked_s[is_alone & has_peers].sum() > _MAX_UNMATCHED * self.blocked_s.sum():
            return False
        least_s, most_s = self.spans_s.min(), self.spans_s.max()
        return bool((1 - _MAX_ERROR) * least_s <= self.recorded_s <= (1 + _MAX_ERROR) * most_s)

    def _add_meetings(self, grid: Grid) -> None:
        rows = [row for row, trace in enumerate(grid.traces) if trace in self.windows]
        if len(rows) < 2:
            return
        traces, indices = [grid.traces[row] for row in rows], grid.indices[rows]
        windows = np.array([(self.windows[x].start, self.windows[x].stop) for x in traces])
        indices = indices[:, (indices >= 0).all(axis=0)]
        if not indices.size:
            return
        pairs = list(zip(traces, indices, strict=True))
        arrivals_s = np.array([trace.arrival_s[at] for trace, at in pairs])
        durations_s = np.array([trace.duration_s[at] for trace, at in pairs])
        is_receiver = np.array([x.operations["kind"][at[0]] == Kind.RECV for x, at in pairs])
        is_message = is_receiver.tolist() in ([False, True], [True, False])
        ends_s, hosts = arrivals_s + durations_s, {trace.dump.process.host for trace in traces}
        if len(hosts) > 1 or not any(hosts):  # the clocks may differ
            if is_message:  # the fastest message took only its transit time
                receiver, at = pairs[is_receiver.argmax()]
                sent_s = ends_s[is_receiver] - _transit_s(receiver)[at]
                arrivals_s[~is_receiver] += _by_block(np.min, sent_s - arrivals_s[~is_receiver])
            else:  # ranks usually leave a collective together
                arrivals_s -= _by_block(np.median, ends_s - ends_s[0])
        transfer_s = arrivals_s + durations_s - arrivals_s.max(axis=0)

        is_kept = (windows[:, :1] <= indices) & (indices < windows[:, 1:])
        at = indices - windows[:, :1] + self.bounds[[self._row_of[x.rank] for x in traces], None]
        self.meetings[at[is_kept]] = np.broadcast_to((at * is_kept).max(axis=0), at.shape)[is_kept]
        self.transfer_s[at[is_kept]] = transfer_s[is_kept]
        if is_message:
            sends = at[~is_receiver][is_kept[~is_receiver]]
            self._is_awaited[sends], self.transfer_s[sends] = False, 0

    @cached_property
    def _ends(self) -> tuple[Array, Array]:
        """Return the bounds of each rank's ends, and the bytes of all ends."""
        parts = []
        for (trace, window), first in zip(self.windows.items(), self.bounds, strict=False):
            operations, own_s = trace.operations[window], trace.own_s[window]
            order = np.argsort(operations["end"], kind="stable")
            order = order[self._is_awaited[first + order]]
            following = np.searchsorted(operations["arrival"], operations["end"][order])
            following = np.maximum(following, order + 1)
            total_s = np.cumsum(own_s)
            done_s = (total_s + (trace.duration_s - trace.blocked_s)[window])[order]
            shares = (done_s - total_s[following - 1]) / np.append(own_s, 1)[following].clip(1e-9)
            parts.append(ends := np.empty(len(order), _END))
            ends["operation"], ends["next"] = first + order, first + following
            ends["share"] = shares.clip(0, 1)
        return np.cumsum([0, *map(len, parts)]), np.concatenate(parts).view(np.uint8)


def _windows(timeline: Timeline, grids: list[Grid]) -> dict[RankTrace, slice]:
    starts, stops = {}, {}
    for trace in timeline.traces.values():
        starts[trace], stops[trace] = _steady_part(trace)
    for grid in grids:
        is_complete = (grid.indices >= 0).all(axis=0)
        if is_complete.sum() < _MIN_OPERATIONS:
            continue
        complete = grid.indices[:, is_complete]
        for (trace, indices), shared in zip(grid.sync_group.participants, complete, strict=True):
            before, after = indices[indices < shared.min()], indices[indices > shared.max()]
            starts[trace] = max(starts[trace], int(before.max(initial=0)) + 1)
            stops[trace] = int(after.min(initial=stops[trace]))
    return {
        trace: slice(start, stops[trace])
        for trace, start in starts.items()
        if stops[trace] - start >= _MIN_OPERATIONS
    }


def _steady_part(trace: RankTrace) -> tuple[int, int]:
    """Leave out the first and the last step, which may be partial, and long steps at the start."""
    firsts = np.flatnonzero(np.diff(trace.steps)) + 1
    if trace.num_steps < _MIN_STEPS_TO_SKIP or len(firsts) < 2:
        return 1, len(trace.steps)
    lengths_s = np.diff((trace.arrival_s + trace.duration_s)[firsts - 1])
    early_s, later_s = np.split(lengths_s, [min(_MAX_START_UP_STEPS, len(lengths_s) // 3)])
    start_up = np.flatnonzero(early_s > _START_UP_RATIO * later_s.max())
    return int(firsts[start_up.max(initial=-1) + 1]), int(firsts[-1])


def _span_s(trace: RankTrace, window: slice) -> float:
    ends_s = trace.arrival_s + trace.duration_s
    first = window.start
    began_s = max(trace.arrival_s[first - 1], ends_s[first - 1] * (trace.blocked_s[first - 1] > 0))
    return float(ends_s[window].max() - min(began_s, trace.arrival_s[first]))


def _count_steps(trace: RankTrace, window: slice) -> float:
    """A step that is cut off at either end of the window counts in part."""
    lengths = np.bincount(trace.steps[window] - trace.steps[window.start])
    return float(np.minimum(1, lengths / np.median(lengths)).sum())


def _transit_s(trace: RankTrace) -> Array:
    waits, size = trace.dump.waits, len(trace.dump.operations)
    return np.bincount(waits["operation"], waits["transit_s"], size)[trace.dump_indices]


def _by_block(reduce: Callable[..., Array], values: Array) -> Array:
    """Replace each value by a statistic of the block of columns that it is in."""
    blocks = np.array_split(values, -(-values.shape[1] // _CLOCK_BLOCK), axis=1)
    return np.hstack([np.broadcast_to(reduce(x, axis=1, keepdims=True), x.shape) for x in blocks])
