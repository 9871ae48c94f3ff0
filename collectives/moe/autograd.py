"""Gradients for PyTorch. Dispatch is the backward pass of combine, and combine that of dispatch.

The results have been computed already, and these functions only add them to the autograd graph.
A backward pass is a collective, so it must run on every rank, even if the rank's experts got no
rows or its own inputs need no gradient. Two empty tensors make sure of that:

- The *trigger* is an input of each function, and always requires a gradient. Each function also
  saves it, so that activation checkpointing recomputes the call on all ranks, whatever else they
  saved.
- The *anchor* is an output of dispatch and an input of combine, which connects the two.
"""

from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from collectives.moe.exchange import Batch, Exchange, Gradient
from collectives.moe.routed import Routed, routing_of
from hixl.base.arrays import Array, as_array, to_tensor

_ROWS_AT_ONCE = 256  # limits the memory for converting rows to float32


def track_dispatch(routed: Routed, tokens: Any) -> Routed:
    routing, is_quantized = routing_of(routed), routed.scales is not None
    rows = tokens.new_zeros(()).expand(routed.tokens.shape) if is_quantized else routed.tokens
    with torch.enable_grad():
        state = routing.exchange, routing.batch, rows
        rows, routing.anchor = _Dispatch.apply(state, _trigger(), tokens)
    if is_quantized:
        routing.straight_through = rows
    else:
        routed.tokens = rows
    return routed


def track_combine(
    exchange: Exchange, batch: Batch, factors: Array, gradients: int, output: Any, *inputs: Any
) -> Any:
    with torch.enable_grad():
        return _Combine.apply((exchange, batch, factors, gradients, output), _trigger(), *inputs)


def _trigger() -> Any:
    return torch.empty(0, requires_grad=True)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], trigger: Any, tokens: Any) -> Any:
        ctx.exchange, ctx.batch, rows = state
        ctx.save_for_backward(trigger)
        return rows, torch.empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Any, _: Any) -> Any:
        name, exchange, batch = "dispatch backward", ctx.exchange, ctx.batch
        _ = ctx.saved_tensors
        ones = np.ones((batch.num_tokens[exchange.rank], batch.num_slots), np.float32)
        sums, _ = exchange.supervisor.step(
            name, exchange.combine, name, batch, as_array(gradient), ones
        )
        return None, None, to_tensor(sums)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: tuple[Any, ...], trigger: Any, rows: Any, weights: Any, anchor: Any
    ) -> Any:
        ctx.exchange, ctx.batch, ctx.factors, ctx.gradients, output = state
        ctx.num_given = weights.shape[1] if torch.is_tensor(weights) else None
        ctx.save_for_backward(trigger, rows if ctx.gradients & Gradient.OF_WEIGHTS else None)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Any) -> Any:
        name, exchange, batch = "combine backward", ctx.exchange, ctx.batch
        _, rows = ctx.saved_tensors

        def step() -> tuple[Any, Any]:
            exchange.reuse_routes(name, batch, values := as_array(gradient))
            spread = to_tensor(exchange.dispatch(batch, values)[0])
            origins = np.frombuffer(batch.routes.origins(), np.int64)
            is_real, of_rows, of_weights = origins >= 0, None, None
            if ctx.gradients & Gradient.OF_WEIGHTS:
                table = np.zeros(sum(batch.table_sizes), np.float32)
                table[origins[is_real]] = _dot_rows(spread, rows)[is_real]
                mine = exchange.sum_tables(table, batch)
                of_weights = ctx.num_given and to_tensor(mine[:, : ctx.num_given])
            if ctx.gradients & Gradient.OF_ROWS:
                table = exchange.gather_table(ctx.factors, batch.table_sizes)
                of_rows = spread.mul_(to_tensor(np.where(is_real, table[origins], 0)[:, None]))
            return of_rows, of_weights

        of_rows, of_weights = exchange.supervisor.step(name, step)
        return None, None, of_rows, of_weights, torch.empty(0) if ctx.needs_input_grad[4] else None


def _dot_rows(left: Any, right: Any) -> Array:
    pairs = zip(left.split(_ROWS_AT_ONCE), right.split(_ROWS_AT_ONCE), strict=True)
    return as_array(torch.cat([torch.linalg.vecdot(a.float(), b.float()) for a, b in pairs]))
