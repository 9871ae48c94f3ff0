"""Runs torch_npu's dispatch and combine on hixl's MoE layer, with arrays in place of tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from collectives.api.communicator import Communicator, runtime_of
from collectives.moe.layer import Layer
from collectives.moe.placement import Placement
from collectives.moe.routed import Routed, Routing, routing_of
from collectives.moe.stats import PhaseStats
from collectives.npu.torch_npu.operators.groups import communicator_named
from collectives.npu.torch_npu.operators.library import require
from collectives.npu.torch_npu.operators.moe_layout import Layout
from hixl.base.arrays import Array

MAX_KEPT_DISPATCHES = 256


class Received(NamedTuple):
    routed: Routed
    number: int  # identifies the dispatch to `combine`
    row_ends: Array  # running totals of the rows, by local expert and then by source rank


class _Kept(NamedTuple):
    routing: Routing
    slots: Array


class Experts:
    """The experts of one placement. It keeps the routes of its latest dispatches for combine."""

    def __init__(self, comm: Communicator, by_rank: tuple[range, ...]) -> None:
        placement = Placement(comm.rank, comm.size, sum(map(len, by_rank)), 0, by_rank)
        self._layer = Layer(runtime_of(comm), placement)
        self._kept: dict[int, _Kept] = {}
        self._count = 0

    @contextmanager
    def checking(self, operation: str) -> Iterator[None]:
        """If a check in the block fails, all ranks raise its error in place of the operation."""
        try:
            yield
        except RuntimeError as error:
            reject = partial(self._layer.exchange.reject, operation, str(error))
            self._layer.supervisor.step(operation, reject)

    def dispatch(
        self,
        layout: Layout,
        tokens: Array,
        slots: Array,
        quantize: bool,
        waited_us: Array | None,
    ) -> Received:
        """`tokens` has one row for each token, or one for each of its slots."""
        ids = slots if len(tokens) == len(slots) else slots.reshape(-1, 1)
        step = self._layer.prepare_dispatch(tokens, ids, None, 1, "int8" if quantize else None)
        with _adding_waits(self._layer.exchange.dispatch_stats, waited_us):
            routed: Routed = self._layer.supervisor.step("dispatch", step)()
        routing = routing_of(routed)
        _check_batch_sizes(layout, [size // slots.shape[1] for size in routing.batch.table_sizes])

        self._count += 1
        self._kept[self._count] = _Kept(routing, slots)
        self._kept.pop(self._count - MAX_KEPT_DISPATCHES, None)

        origins = np.frombuffer(routing.batch.routes.origins(), np.int64)
        sources = np.searchsorted(np.cumsum(routing.batch.table_sizes), origins, side="right")
        counts = np.zeros((len(routed.tokens_per_expert), layout.ep_world_size), np.int64)
        np.add.at(counts, (np.repeat(range(len(counts)), routed.tokens_per_expert), sources), 1)
        return Received(routed, self._count, counts.cumsum())

    def routing(self, number: int, slots: Array) -> Routing:
        """Find the routes of a dispatch, which must have had the same slots."""
        require(
            number in self._kept,
            f"its third argument is not from one of the last {MAX_KEPT_DISPATCHES} dispatches",
        )
        kept = self._kept[number]
        require(np.array_equal(kept.slots, slots), "expert_ids or the mask differ from dispatch's")
        return kept.routing

    def combine(
        self, routing: Routing, rows: Array, weights: Array, waited_us: Array | None
    ) -> Array:
        """Returns partial sums, of shape (tokens, parts, hidden)."""
        batch, layer = routing.batch, self._layer
        by_row = weights.reshape(-1, batch.num_slots)
        step = layer.prepare_combine(rows[: batch.routes.num_rows], Routed(routing), by_row)
        with _adding_waits(layer.exchange.combine_stats, waited_us):
            sums: Array = layer.supervisor.step("combine", step)()
        return sums.reshape(len(weights), weights.shape[1] // batch.num_slots, rows.shape[1])


_experts: WeakKeyDictionary[Communicator, dict[tuple[range, ...], Experts]] = WeakKeyDictionary()


def experts_of(layout: Layout) -> Experts:
    comm = communicator_named(layout.group_ep, layout.ep_world_size)
    require(layout.ep_rank_id == comm.rank, f"ep_rank_id is {layout.ep_rank_id}, not {comm.rank}")
    known, by_rank = _experts.setdefault(comm, {}), tuple(layout.experts_by_rank())
    if by_rank not in known:
        known[by_rank] = Experts(comm, by_rank)
    return known[by_rank]


def _check_batch_sizes(layout: Layout, num_tokens: list[int]) -> None:
    needed = max(num_tokens) * len(num_tokens)
    if layout.global_bs < needed and (layout.global_bs or len(set(num_tokens)) > 1):
        raise RuntimeError(
            f"the ranks have {num_tokens} tokens, so global_bs must be {needed}, "
            f"not {layout.global_bs}"
        )


@contextmanager
def _adding_waits(stats: PhaseStats, waited_us: Array | None) -> Iterator[None]:
    before_s = stats.waited_s.copy()
    yield
    if waited_us is not None:
        waited_us += np.rint((stats.waited_s - before_s) * 1e6).astype(np.int64)
