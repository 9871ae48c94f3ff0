"""Dispatch and combine on checked arrays. Each runs inside one step of the group.

The ranks first gather the physical expert ids of all tokens. So every rank knows all routes, and no
later message needs a header. The rows then move in *chunks*, each of which covers the same range of
tokens on every rank. In a chunk, the rows for one rank on another server form one *packet*.
`native/moe/routes.hpp` computes the routes, and `native/moe/shuffle.hpp` moves the rows.
"""

import time
from enum import IntFlag, auto
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from collectives.api.operations import Operations
from collectives.moe.handshake import Handshake, Signature
from collectives.moe.placement import Placement
from collectives.moe.recycler import shared_recycler
from collectives.moe.stats import PhaseStats, zero_stats
from collectives.runtime.runtime import Runtime
from hixl import _native
from hixl.base.arrays import Array, DType, as_dtype, dtype_name
from hixl.base.clock import running_s
from hixl.base.phrases import name_ranks
from hixl.base.units import KiB, MiB
from hixl.errors import MismatchError
from hixl.streams.reductions import find_row_kernels

# Measured with `hixl bench moe`.
_LANE_BYTES = 512 * KiB
_BYPASS_CACHE_FROM_BYTES = 16 * MiB  # of a whole server's rows; larger writes bypass the CPU cache
_CHUNK_BYTES = 2 * MiB  # the most that a rank receives from other servers for its tokens in a chunk

_BYTE = np.dtype(np.uint8)


class Code(NamedTuple):
    """A quantization format."""

    dtype: str
    group: int | None  # how many values share a scale; None means the whole token


CODES = {"int8": Code("int8", None), "fp8": Code("float8_e4m3fn", 128)}


class Gradient(IntFlag):
    """The gradients that a rank needs. If any rank needs one, all must run the backward pass."""

    OF_ROWS = auto()
    OF_WEIGHTS = auto()
    IMPOSSIBLE = auto()  # the rank's rows are not a tensor


class Batch(NamedTuple):
    """The routes of one dispatch. A *table* has one entry for each slot of each rank's tokens."""

    routes: _native.Routes
    step: int
    num_tokens: tuple[int, ...]  # by rank
    num_slots: int
    table_sizes: tuple[int, ...]  # by rank


class Exchange:
    def __init__(self, runtime: Runtime, placement: Placement) -> None:
        self._group, self._core, self.supervisor = runtime.group, runtime.core, runtime.supervisor
        self.rank, self._trace = runtime.group.rank, runtime.group.trace
        self._recycler = shared_recycler(on_device=False)
        self.device_recycler = shared_recycler(on_device=True)
        rank, topology = self.rank, runtime.links.topology
        self._in_step: Operations[Any]
        self._in_step = Operations(rank, topology.size, self._core, self.supervisor.run_in_step)
        self._handshake = Handshake(self._in_step, self._trace)
        self._server = server = topology.server_of[rank]
        self._remote_ranks = [peer for peer in topology.ranks if peer not in server]
        # Dispatch sends to one proxy on each other server. This rank is the proxy of its clients.
        self._proxies = [topology.proxy(each, rank) for each in topology.servers if each != server]
        self._clients = [
            peer for peer in self._remote_ranks if topology.proxy(server, peer) == rank
        ]
        index = {peer: index for index, peer in enumerate(server)}
        self._expert_map = _native.ExpertMap(
            rank,
            placement.rank_of_physical,
            [topology.server_of[peer][0] for peer in topology.ranks],
            [index.get(peer, -1) for peer in topology.ranks],
            [topology.proxy(server, peer) for peer in topology.ranks],
        )

    def reset_stats(self) -> None:
        self.dispatch_stats = zero_stats(self._group.size)
        self.combine_stats = zero_stats(self._group.size)

    def reject(self, operation: str, error: str) -> Any:
        """Report this rank's invalid argument in the handshake, which raises on every rank."""
        self._run_handshake(operation, error, self.dispatch_stats)

    def route(
        self, signature: Signature, physical_ids: Array, alignment: int, own_gradients: int
    ) -> tuple[Batch, int]:
        """Start a dispatch. Returns its routes, and the `Gradient` flags of all ranks combined."""
        num_tokens, flags, *_ = self._run_handshake(
            "dispatch", signature, self.dispatch_stats, len(physical_ids), own_gradients
        )
        gradients = _merge_gradients("dispatch", flags)
        num_slots = physical_ids.shape[1]
        sizes = tuple(n * num_slots for n in num_tokens)
        starts = [0, *accumulate(sizes[:-1])]
        table = self.gather_table(physical_ids, sizes)
        routes = _native.Routes(self._expert_map, table, starts, num_tokens, num_slots, alignment)
        return Batch(routes, self._group.steps.begun, num_tokens, num_slots, sizes), gradients

    def reuse_routes(self, operation: str, batch: Batch, tokens: Array) -> None:
        """Start another dispatch along the routes of `batch`."""
        self._run_handshake(operation, _batch_signature(batch, tokens), self.dispatch_stats)

    def gather_table(self, entries: Array, sizes: tuple[int, ...]) -> Array:
        issue = self.supervisor.run_in_step
        table: Array = _native.all_gather_v(self._core, entries.ravel(), sizes, None, None, issue)
        return table

    def sum_tables(self, table: Array, batch: Batch) -> Array:
        """Sum the tables of all ranks, and return the entries for this rank's tokens."""
        mine: Array = self._in_step.reduce_scatter_v(table, batch.table_sizes)
        return mine.reshape(-1, batch.num_slots)

    def dispatch(
        self, batch: Batch, tokens: Array, quantize: str | None = None
    ) -> tuple[Array, Array]:
        """Returns the rows for this rank's experts, and their scales (empty if unquantized)."""
        routes, hidden, stats = batch.routes, tokens.shape[1], self.dispatch_stats
        dtype, group = _encoding(tokens.dtype, hidden, quantize)
        rows = self._recycler.empty((routes.num_rows, hidden), dtype)
        scales = np.empty((routes.num_rows, -(-hidden // group) if quantize else 0), np.float32)
        is_large = self._is_large(rows)
        phase = _native.Dispatch(
            *(routes, find_row_kernels(tokens.dtype), hidden, quantize or "", group),
            *(np.ascontiguousarray(self._trace.inspect(tokens)), rows, scales, is_large),
        )
        wire_bytes = hidden * dtype.itemsize + scales.shape[1] * scales.itemsize
        self._count(stats, routes, np.frombuffer(routes.tokens_from(), np.int64), wire_bytes)
        self._run(phase, batch, self._proxies, self._clients, wire_bytes, is_large, stats)
        return rows, scales

    def combine(
        self, operation: str, batch: Batch, rows: Array, weights: Array, own_gradients: int = 0
    ) -> tuple[Array, int]:
        """Returns the weighted sums, and the `Gradient` flags of all ranks combined."""
        rows, stats = np.ascontiguousarray(self._trace.inspect(rows)), self.combine_stats
        routes, hidden, address = batch.routes, rows.shape[1], rows.ctypes.data
        # An empty array is not lent. A batch without tokens has no chunk, so this rank could free
        # the array before a peer has mapped it.
        location = _native.locate(address, rows.nbytes) if rows.size else (0, 0)
        signature = _batch_signature(batch, rows)
        segments, offsets, flags = self._run_handshake(
            operation, signature, stats, *location, own_gradients
        )
        gradients = _merge_gradients(operation, flags)

        def find(index: int, peer: int) -> int:
            if peer == self.rank:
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
        remote = self._remote_ranks
        self._run(phase, batch, remote, remote, token_bytes, self._is_large(rows), stats)
        return output, gradients

    def _borrow(self, index: int, segment_id: int) -> int:
        """Map a local peer's segment. Retries until the group reports a timeout or a lost peer."""
        since = running_s()
        while not (address := self._core.borrow(index, segment_id)):
            time.sleep(_native.CHECK_INTERVAL_S)
            self._trace.still_waiting(self._server[index])
            self._group.check(self._server[index], running_s() - since)
        return address

    def _run_handshake(
        self, operation: str, signature: Signature, stats: PhaseStats, *values: int
    ) -> list[tuple[int, ...]]:
        result = self._handshake.run(operation, signature, values)
        stats.waited_s += result.waited_s
        return result.values

    def _count(self, stats: PhaseStats, routes: _native.Routes, rows: Array, nbytes: int) -> None:
        """Record that `rows[peer]` rows of `nbytes` each are about to come from each peer."""
        stats.tokens += rows
        counts, entry = rows.tolist(), self._trace.steps.entry
        entry.nbytes, entry.amount = sum(counts) * nbytes, routes.num_rows
        self._trace.count_shared_bytes((peer, count * nbytes) for peer, count in enumerate(counts))

    def _is_large(self, rows: Array) -> bool:
        return rows.nbytes * len(self._server) >= _BYPASS_CACHE_FROM_BYTES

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
        """`token_bytes` is the most that one token can add to a packet."""
        longest, wait_times = max(batch.num_tokens), self._trace.steps.wait_times
        before_s = wait_times.waited_s()
        # Bypassing the cache halves the time between cores that share no cache. Between cores that
        # share one it adds a fifth, and with only two ranks it never helps.
        lanes_bypass_cache = is_large and len(self._server) > 2
        if not self._remote_ranks:
            phase.run(self._core, 0, longest, _LANE_BYTES, lanes_bypass_cache, {})
        else:
            chunk_tokens = max(1, min(longest, _CHUNK_BYTES // token_bytes))
            buffers = self._recycler.empty((len(receivers), chunk_tokens * token_bytes), _BYTE)
            for start in range(0, longest, chunk_tokens):
                stop = start + chunk_tokens
                outgoing = [
                    (to, buffer[: phase.pack(start, stop, to, buffer)])
                    for to, buffer in zip(receivers, buffers, strict=True)
                ]
                packets = _native.exchange(self._core, outgoing, senders)
                phase.run(self._core, start, stop, _LANE_BYTES, lanes_bypass_cache, packets)
                stats.zmq_bytes[senders] += np.array([len(packets[s]) for s in senders], np.int64)
        self.supervisor.simulate_slow_links()
        stats.waited_s += np.subtract(wait_times.waited_s(), before_s)
        stats.calls += 1


def _merge_gradients(operation: str, flags: tuple[int, ...]) -> int:
    """`flags` holds the `Gradient` flags of each rank."""
    gradients: int = reduce(or_, flags)
    if gradients == Gradient.IMPOSSIBLE:
        return 0
    if gradients > Gradient.IMPOSSIBLE:
        who = name_ranks(rank for rank, each in enumerate(flags) if each & Gradient.IMPOSSIBLE)
        raise MismatchError(f"{operation} needs a gradient, but the rows of {who} are not a tensor")
    return gradients


def signature_of(rows: Array) -> tuple[tuple[str, object], ...]:
    return ("hidden size", rows.shape[1]), ("dtype", dtype_name(rows.dtype))


def _batch_signature(batch: Batch, rows: Array) -> Signature:
    return ("step of the dispatch", batch.step), *signature_of(rows)


def _encoding(dtype: DType, hidden: int, quantize: str | None) -> tuple[DType, int]:
    if quantize is None:
        return dtype, hidden
    code = CODES[quantize]
    return as_dtype(code.dtype), code.group or hidden
