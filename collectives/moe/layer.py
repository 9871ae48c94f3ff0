"""The internals of `ExpertParallel`: turns the arguments of a call into a step of the group."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from collectives.moe import checks
from collectives.moe.exchange import Exchange, Gradient, signature_of
from collectives.moe.placement import Placement
from collectives.moe.routed import Routed, Routing, routing_of
from collectives.runtime.runtime import Runtime
from hixl.base.arrays import is_tensor, like, needs_gradient
from hixl.errors import UsageError

# A step returns a function that gives the call's result. That function adds the result to the
# autograd graph, so it must run on the program's thread: autograd numbers its nodes per thread.
Finish: TypeAlias = Callable[[], Any]
Step: TypeAlias = Callable[[], Finish]


class Layer:
    """Checks arguments at once. If they are invalid, the step raises on every rank."""

    def __init__(self, runtime: Runtime, placement: Placement) -> None:
        self.placement, self.supervisor = placement, runtime.supervisor
        self.exchange, self._rank = Exchange(runtime, placement), runtime.group.rank
        self._traced_rows = runtime.group.trace.expert_rows(placement.by_rank[self._rank])
        self.reset_stats()

    def reset_stats(self) -> None:
        self.exchange.reset_stats()
        self.physical_load = np.zeros(len(self.placement.expert_of_physical), np.int64)

    def prepare_dispatch(
        self, tokens: Any, expert_ids: Any, mask: Any, alignment: int, quantize: str | None
    ) -> Step:
        placement, exchange = self.placement, self.exchange
        try:
            ids = checks.as_expert_ids(expert_ids, placement.num_shared)
            active = None if mask is None else checks.as_mask(mask, ids.shape)
            checks.require_in_range(ids, active, placement.num_routed)
            values = checks.as_rows("tokens", tokens, ids.shape[1] + placement.num_shared)
            if len(values) != len(ids):
                raise UsageError(f"there are {len(values)} tokens, but expert_ids for {len(ids)}")
            quantize = checks.as_code(quantize)
            alignment = checks.as_count("alignment", alignment, 1, checks.MAX_ALIGNMENT)
            physical_ids = placement.to_physical(ids, active)
        except UsageError as error:
            return partial(exchange.reject, "dispatch", str(error))
        signature = (
            ("num_experts", placement.num_routed),
            ("num_shared_experts", placement.num_shared),
            ("placement", placement.digest),
            *signature_of(values),
            ("top_k", ids.shape[1]),
            ("alignment", alignment),
            ("quantize", quantize),
        )
        own_gradients, versions = _needed_gradients(tokens), _versions(tokens)

        def step() -> Finish:
            batch, gradients = exchange.route(signature, physical_ids, alignment, own_gradients)
            rows, scales = exchange.dispatch(batch, values, quantize)
            counts = np.frombuffer(batch.routes.counts(), np.int64)
            self.physical_load += counts
            self._traced_rows += (own_counts := counts[placement.own_physical].copy())
            starts = np.frombuffer(batch.routes.first_rows(), np.int64)[placement.own_physical]

            routed = Routed(Routing(exchange, batch, values.dtype, quantize))
            routed.tokens = like(tokens, rows)
            routed.scales = like(tokens, scales) if quantize else None
            routed.tokens_per_expert = like(tokens, own_counts)
            routed.offsets = like(tokens, np.concatenate([starts, [len(rows)]]))

            def track() -> Any:
                _require_unchanged(versions, tokens)
                return _autograd().track_dispatch(routed, tokens)

            return track if gradients else lambda: routed

        return step

    def prepare_combine(self, expert_output: Any, routed: Routed, weights: Any) -> Step:
        exchange = self.exchange
        try:
            routing = routing_of(routed) if isinstance(routed, Routed) else None
            if routing is None or routing.exchange is not exchange:
                raise UsageError("routed must be what this ExpertParallel's dispatch returned")
            batch, num_shared = routing.batch, self.placement.num_shared
            rows = checks.as_rows("expert_output", expert_output, batch.num_slots)
            if len(rows) != (num_rows := batch.routes.num_rows):
                raise UsageError(f"expert_output has {len(rows)} rows, but {num_rows} were routed")
            num_tokens = batch.num_tokens[self._rank]
            factors = checks.as_weights(weights, num_tokens, batch.num_slots, num_shared)
        except UsageError as error:
            return partial(exchange.reject, "combine", str(error))
        own_gradients = _needed_gradients(expert_output, routing.anchor, weights)
        versions = _versions(expert_output, weights)

        def step() -> Finish:
            output, gradients = exchange.combine("combine", batch, rows, factors, own_gradients)
            result = like(expert_output, output)

            def track() -> Any:
                _require_unchanged(versions, expert_output, weights)
                forward = exchange, batch, factors, gradients, result
                return _autograd().track_combine(*forward, expert_output, weights, routing.anchor)

            return track if gradients else lambda: result

        return step


def _needed_gradients(rows: Any, anchor: Any = None, weights: Any = None) -> int:
    """The `Gradient` flags as a plain integer, which is faster to combine than an `IntFlag`."""
    flags = 0 if is_tensor(rows) else int(Gradient.IMPOSSIBLE)
    if needs_gradient(rows) or needs_gradient(anchor):
        flags |= int(Gradient.OF_ROWS)
    if needs_gradient(weights):
        flags |= int(Gradient.OF_WEIGHTS)
    return flags


def _versions(*inputs: Any) -> list[int]:
    """PyTorch's counters of in-place changes, for which it has no public name."""
    return [x._version for x in inputs if is_tensor(x) and not x.is_inference()]  # noqa: SLF001


def _require_unchanged(versions: list[int], *inputs: Any) -> None:
    if _versions(*inputs) != versions:
        raise UsageError("an input was changed in place before wait(), so its gradient is wrong")


def _autograd() -> Any:
    from collectives.moe import autograd  # imports PyTorch, which the caller has imported already

    return autograd
