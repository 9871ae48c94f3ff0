"""Dispatch and combine on checked arrays, each within one step of a group.

The ranks gather every token's seats, so each knows all routes and no later message needs a
header. `native/moe/routes.hpp` and `native/moe/shuffle.hpp` define the words, and move the rows.
"""

import time
from enum import IntFlag, auto
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from collectives.api.communicator import Communicator
from collectives.moe.agreement import Opening, Terms
from collectives.moe.placement import Placement
from collectives.moe.recycler import shared_recycler
from collectives.moe.stats import PhaseStats
from hixl import _native
from hixl.base.arrays import Array, DType, as_dtype, dtype_name
from hixl.base.phrases import name_ranks
from hixl.base.units import KiB, MiB
from hixl.errors import MismatchError
from hixl.streams.reductions import find_row_kernels

# Measured with `hixl bench moe`.
_LANE_BYTES = 512 * KiB
_STREAM_FROM_BYTES = 16 * MiB  # of the rows of a whole server
_LAP_BYTES = 2 * MiB  # the most that a rank takes in from other servers for its own tokens

_BYTE = np.dtype(np.uint8)


class Code(NamedTuple):
    dtype: str
    group: int | None  # values that share a scale; None is the whole token


CODES = {"int8": Code("int8", None), "fp8": Code("float8_e4m3fn", 128)}


class Gradient(IntFlag):
    """What a rank wants of a backward pass, in which all ranks must then take part."""

    OF_ROWS = auto()
    OF_WEIGHTS = auto()
    IMPOSSIBLE = auto()  # its rows are no tensor


class Batch(NamedTuple):
    """One dispatch's routing. A *table* has an entry for every slot of every rank's tokens."""

    routes: _native.Routes
    step: int
    num_tokens: tuple[int, ...]  # by rank
    num_slots: int
    table_sizes: tuple[int, ...]  # by rank


class Exchange:
    def __init__(self, comm: Communicator, placement: Placement) -> None:
        self.comm, self._core, self._journal = comm, comm._core, comm._group.journal
        self._supervisor = comm._supervisor
        self._recycler = shared_recycler(on_device=False)
        self.device_recycler = shared_recycler(on_device=True)
        self._opening = Opening(comm._in_step, self._journal)
        rank, topology = comm.rank, comm._links.topology
        self._server = server = topology.server_of[rank]
        self._afar = [peer for peer in topology.ranks if peer not in server]
        self._proxies = [topology.proxy(each, rank) for each in topology.servers if each != server]
        self._clients = [peer for peer in self._afar if topology.proxy(server, peer) == rank]
        index = {peer: index for index, peer in enumerate(server)}
        self._seating = _native.ExpertMap(
            rank,
            placement.rank_of_seat,
            [topology.server_of[peer][0] for peer in topology.ranks],
            [index.get(peer, -1) for peer in topology.ranks],
            [topology.proxy(server, peer) for peer in topology.ranks],
        )

    def reset_stats(self) -> None:
        self.dispatches, self.combines = (PhaseStats._zeros(self.comm.size) for _ in range(2))

    def refuse(self, operation: str, why: str) -> Any:
        """Take part only so far as to make every rank raise."""
        self._agree(operation, why, self.dispatches)

    def route(self, terms: Terms, seats: Array, alignment: int, wants: int) -> tuple[Batch, int]:
        """Open a dispatch. Also gives all the gradients that any rank `wants`."""
        num_tokens, wishes, *_ = self._agree("dispatch", terms, self.dispatches, len(seats), wants)
        wanted, num_slots = _all_wanted("dispatch", wishes), seats.shape[1]
        sizes = tuple(n * num_slots for n in num_tokens)
        starts = [0, *accumulate(sizes[:-1])]
        table = self.gather_table(seats, sizes)
        routes = _native.Routes(self._seating, table, starts, num_tokens, num_slots, alignment)
        return Batch(routes, self.comm._group.steps.begun, num_tokens, num_slots, sizes), wanted

    def reopen(self, operation: str, batch: Batch, tokens: Array) -> None:
        """Open another dispatch along a batch's routes."""
        self._agree(operation, _terms_in(batch, tokens), self.dispatches)

    def gather_table(self, entries: Array, sizes: tuple[int, ...]) -> Array:
        issue = self._supervisor.run_in_step
        table: Array = _native.all_gather_v(self._core, entries.ravel(), sizes, None, issue)
        return table

    def sum_tables(self, table: Array, batch: Batch) -> Array:
        """Of all ranks' tables, the entries for this rank's tokens."""
        mine: Array = self.comm._in_step.reduce_scatter_v(table, batch.table_sizes)
        return mine.reshape(-1, batch.num_slots)

    def dispatch(
        self, batch: Batch, tokens: Array, quantize: str | None = None
    ) -> tuple[Array, Array]:
        """The rows for this rank's seats, and their scales, of which there may be none a row."""
        routes, hidden, stats = batch.routes, tokens.shape[1], self.dispatches
        dtype, group = _encoding(tokens.dtype, hidden, quantize)
        rows = self._recycler.empty((routes.num_rows, hidden), dtype)
        scales = np.empty((routes.num_rows, -(-hidden // group) if quantize else 0), np.float32)
        streams = self._is_large(rows)
        phase = _native.Dispatch(
            *(routes, find_row_kernels(tokens.dtype), hidden, quantize or "", group),
            *(np.ascontiguousarray(self._journal.inspect(tokens)), rows, scales, streams),
        )
        wire_bytes = hidden * dtype.itemsize + scales.shape[1] * scales.itemsize
        self._count(stats, routes, np.frombuffer(routes.tokens_from(), np.int64), wire_bytes)
        self._run(phase, batch, self._proxies, self._clients, wire_bytes, streams, stats)
        return rows, scales

    def combine(
        self, operation: str, batch: Batch, rows: Array, weights: Array, wants: int = 0
    ) -> tuple[Array, int]:
        """The sums, and all the gradients that any rank `wants`."""
        rows, stats = np.ascontiguousarray(self._journal.inspect(rows)), self.combines
        routes, hidden, address = batch.routes, rows.shape[1], rows.ctypes.data
        # Empty rows are not lent: a batch with no tokens has no lap to return the loan in.
        loan = _native.locate(address, rows.nbytes) if rows.size else (0, 0)
        terms = _terms_in(batch, rows)
        segments, offsets, wishes = self._agree(operation, terms, stats, *loan, wants)
        wanted = _all_wanted(operation, wishes)

        def find(index: int, peer: int) -> int:
            if peer == self.comm.rank:
                return address
            return self._borrow(index, segments[peer]) + offsets[peer]

        lent = [find(*each) if segments[each[1]] else 0 for each in enumerate(self._server)]
        output = self._recycler.empty((len(weights), hidden), rows.dtype)
        kernels = find_row_kernels(rows.dtype)
        phase = _native.Combine(routes, kernels, hidden, rows, weights, output, lent)
        token_bytes = batch.num_slots * hidden * rows.itemsize
        self._count(
            stats, routes, np.frombuffer(routes.rows_from(), np.int64), hidden * rows.itemsize
        )
        self._run(phase, batch, self._afar, self._afar, token_bytes, self._is_large(rows), stats)
        return output, wanted

    def _borrow(self, index: int, segment_id: int) -> int:
        """If the peer cannot lend it, this ends with the group's account of what became of it."""
        since = time.monotonic()
        while not (address := self._core.borrow(index, segment_id)):
            time.sleep(_native.CHECK_INTERVAL_S)
            self._journal.still_waiting(self._server[index])
            self.comm._group.check(self._server[index], time.monotonic() - since)
        return address

    def _agree(
        self, operation: str, terms: Terms, stats: PhaseStats, *facts: int
    ) -> list[tuple[int, ...]]:
        agreement = self._opening.agree(operation, terms, facts)
        stats.waited_s += agreement.waited_s
        return agreement.facts

    def _count(self, stats: PhaseStats, routes: _native.Routes, rows: Array, nbytes: int) -> None:
        """Each peer is about to give this rank so many `rows`, of `nbytes` each."""
        stats.tokens += rows
        counts, entry = rows.tolist(), self._journal.steps.entry
        entry.nbytes, entry.amount = sum(counts) * nbytes, routes.num_rows
        self._journal.expect((peer, count * nbytes) for peer, count in enumerate(counts))

    def _is_large(self, rows: Array) -> bool:
        return rows.nbytes * len(self._server) >= _STREAM_FROM_BYTES

    def _run(
        self,
        phase: _native.Dispatch | _native.Combine,
        batch: Batch,
        receivers: list[int],
        senders: list[int],
        token_bytes: int,
        is_large: bool,
        stats: PhaseStats,
    ) -> None:
        """`token_bytes` is the most that one token can add to a parcel."""
        longest, wait_times = max(batch.num_tokens), self._journal.steps.wait_times
        before_s = wait_times.waited_s()
        # Between cores that share no cache, a detour through memory takes half the time. Between
        # those that do it takes a fifth more, and for a pair of ranks it never pays.
        streams_lanes = is_large and len(self._server) > 2
        if not self._afar:
            phase.run(self._core, 0, longest, _LANE_BYTES, streams_lanes, {})
        else:
            lap = max(1, min(longest, _LAP_BYTES // token_bytes))
            rooms = self._recycler.empty((len(receivers), lap * token_bytes), _BYTE)
            for start in range(0, longest, lap):
                stop = start + lap
                outgoing = [
                    (to, room[: phase.pack(start, stop, to, room)])
                    for to, room in zip(receivers, rooms, strict=True)
                ]
                parcels = _native.exchange(self._core, outgoing, senders)
                phase.run(self._core, start, stop, _LANE_BYTES, streams_lanes, parcels)
                stats.zmq_bytes[senders] += np.array([len(parcels[s]) for s in senders], np.int64)
        self._supervisor.act_out_slow_links()
        stats.waited_s += np.subtract(wait_times.waited_s(), before_s)
        stats.calls += 1


def _all_wanted(operation: str, wishes: tuple[int, ...]) -> int:
    wanted: int = reduce(or_, wishes)
    if wanted == Gradient.IMPOSSIBLE:
        return 0
    if wanted > Gradient.IMPOSSIBLE:
        who = name_ranks(rank for rank, wish in enumerate(wishes) if wish & Gradient.IMPOSSIBLE)
        raise MismatchError(f"{operation} needs a gradient, but the rows of {who} are no tensor")
    return wanted


def terms_of(rows: Array) -> tuple[tuple[str, object], ...]:
    return ("hidden size", rows.shape[1]), ("dtype", dtype_name(rows.dtype))


def _terms_in(batch: Batch, rows: Array) -> Terms:
    return ("step of the dispatch", batch.step), *terms_of(rows)


def _encoding(dtype: DType, hidden: int, quantize: str | None) -> tuple[DType, int]:
    if quantize is None:
        return dtype, hidden
    code = CODES[quantize]
    return as_dtype(code.dtype), code.group or hidden
