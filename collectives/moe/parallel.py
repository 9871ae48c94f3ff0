"""Expert parallelism: the calls that users make, and the steps that they become."""

import copy
import threading
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from collectives.api.communicator import Communicator
from collectives.moe import checks
from collectives.moe.exchange import Exchange, Gradient, terms_of
from collectives.moe.placement import MAX_SEATS, Placement
from collectives.moe.routed import Routed
from collectives.moe.stats import ExpertStats
from hixl.base.arrays import is_tensor, like, needs_gradient, never_compiled
from hixl.base.work import Promise, Work, when_done
from hixl.errors import UsageError

# A step returns one of these, for the caller's thread: autograd orders its nodes by thread.
_Finish: TypeAlias = Callable[[], Any]
_Step: TypeAlias = Callable[[], _Finish]


class ExpertParallel:
    """Sends tokens to the ranks of their experts, and sums what comes back.

    `placement` lists each rank's experts, of which some may have several copies. By default rank
    0 has the first block of them, and so on, and every rank has the shared experts. Those take
    the ids from `num_experts` on, and get every active token.

    Making one is local. Its calls are collectives of `comm`, and what one rank does wrong in a
    call raises `MismatchError` on all, which can then go on.
    """

    def __init__(
        self,
        comm: Communicator,
        num_experts: int,
        *,
        placement: Iterable[Iterable[int]] | None = None,
        num_shared_experts: int = 0,
    ) -> None:
        if not isinstance(comm, Communicator):
            raise UsageError(f"comm must be a Communicator, not {type(comm).__name__}")
        self.num_experts = checks.as_count("num_experts", num_experts, 1, MAX_SEATS)
        shared = checks.as_count("num_shared_experts", num_shared_experts, 0, checks.MAX_SLOTS - 1)
        self._placement = Placement(comm.rank, comm.size, self.num_experts, shared, placement)
        self.placement = self._placement.by_rank
        self.local_experts = self.placement[comm.rank]
        self._comm, self._exchange = comm, Exchange(comm, self._placement)
        self._traced_rows = comm._group.journal.expert_rows(tuple(self.local_experts))
        self.reset_stats()

    def __repr__(self) -> str:
        held = f"{len(self.local_experts)} on rank {self._comm.rank}"
        return f"<collectives.ExpertParallel: {self.num_experts} experts, {held}>"

    def __deepcopy__(self, memo: object) -> "ExpertParallel":
        """The same placement on the same communicator, with statistics that start from zero."""
        return ExpertParallel(
            self._comm,
            self.num_experts,
            placement=self.placement,
            num_shared_experts=self._placement.num_shared,
        )

    @never_compiled
    def dispatch(
        self,
        tokens: Any,
        expert_ids: Any,
        *,
        mask: Any = None,
        alignment: int = 1,
        quantize: str | None = None,
    ) -> Routed:
        """Send `tokens[t]` to each of `expert_ids[t]` that is not -1.

        `mask` is False for tokens, or for slots, to leave out. Each expert's rows start at a
        multiple of `alignment`. `quantize` is "int8" or "fp8".
        """
        step = self._prepare_dispatch(tokens, expert_ids, mask, alignment, quantize)
        routed: Routed = self._comm._supervisor.step("dispatch", step)()
        return routed

    @never_compiled
    def combine(self, expert_output: Any, routed: Routed, weights: Any = None) -> Any:
        """For each token, the sum over its slots of weight times row, in float32 and slot order.

        `expert_output` has a row for each of `routed.tokens`. `weights` is `[tokens, top_k]`,
        with further columns for the shared experts unless theirs are 1.
        """
        return self._comm._supervisor.step(
            "combine", self._prepare_combine(expert_output, routed, weights)
        )()

    @property
    def nonblocking(self) -> "NonBlocking":
        return NonBlocking(self)

    def stats(self) -> ExpertStats:
        """A copy of the totals so far. Each call's backward pass counts as the other call."""
        num_ids = self.num_experts + self._placement.num_shared
        load = np.zeros(num_ids, np.int64)
        np.add.at(load, self._placement.expert_of_seat, self._seat_load)
        return ExpertStats(
            *copy.deepcopy((self._exchange.dispatches, self._exchange.combines)), load
        )

    def reset_stats(self) -> None:
        self._exchange.reset_stats()
        self._seat_load = np.zeros(len(self._placement.expert_of_seat), np.int64)

    def _prepare_dispatch(
        self, tokens: Any, expert_ids: Any, mask: Any, alignment: int, quantize: str | None
    ) -> _Step:
        placement, exchange = self._placement, self._exchange
        try:
            ids = checks.as_expert_ids(expert_ids, placement.num_shared)
            active = None if mask is None else checks.as_mask(mask, ids.shape)
            checks.require_in_range(ids, active, self.num_experts)
            values = checks.as_rows("tokens", tokens, ids.shape[1] + placement.num_shared)
            if len(values) != len(ids):
                raise UsageError(f"there are {len(values)} tokens, but expert_ids for {len(ids)}")
            quantize = checks.as_code(quantize)
            alignment = checks.as_count("alignment", alignment, 1, checks.MAX_ALIGNMENT)
            seats = placement.seat(ids, active)
        except UsageError as error:
            return partial(exchange.refuse, "dispatch", str(error))
        terms = (
            ("num_experts", self.num_experts),
            ("num_shared_experts", placement.num_shared),
            ("placement", placement.digest),
            *terms_of(values),
            ("top_k", ids.shape[1]),
            ("alignment", alignment),
            ("quantize", quantize),
        )
        wants, versions = _wish(tokens), _versions(tokens)

        def step() -> _Finish:
            batch, wanted = exchange.route(terms, seats, alignment, wants)
            rows, scales = exchange.dispatch(batch, values, quantize)
            counts = np.frombuffer(batch.routes.counts(), np.int64)
            self._seat_load += counts
            self._traced_rows += (own_counts := counts[placement.own_seats].copy())
            starts = np.frombuffer(batch.routes.first_rows(), np.int64)[placement.own_seats]

            routed = Routed(exchange, batch, values.dtype, quantize)
            routed.tokens = like(tokens, rows)
            routed.scales = like(tokens, scales) if quantize else None
            routed.tokens_per_expert = like(tokens, own_counts)
            routed.offsets = like(tokens, np.concatenate([starts, [len(rows)]]))

            def track() -> Any:
                _require_unchanged(versions, tokens)
                return _autograd().track_dispatch(exchange, routed, tokens)

            return track if wanted else lambda: routed

        return step

    def _prepare_combine(self, expert_output: Any, routed: Routed, weights: Any) -> _Step:
        try:
            if not isinstance(routed, Routed) or routed._exchange is not self._exchange:
                raise UsageError("routed must be what this ExpertParallel's dispatch returned")
            batch, num_shared = routed._batch, self._placement.num_shared
            rows = checks.as_rows("expert_output", expert_output, batch.num_slots)
            if len(rows) != (num_rows := batch.routes.num_rows):
                raise UsageError(f"expert_output has {len(rows)} rows, but {num_rows} were routed")
            num_tokens = batch.num_tokens[self._comm.rank]
            factors = checks.as_weights(weights, num_tokens, batch.num_slots, num_shared)
        except UsageError as error:
            return partial(self._exchange.refuse, "combine", str(error))
        wants = _wish(expert_output, routed._anchor, weights)
        versions = _versions(expert_output, weights)

        def step() -> _Finish:
            output, wanted = self._exchange.combine("combine", batch, rows, factors, wants)
            result = like(expert_output, output)

            def track() -> Any:
                _require_unchanged(versions, expert_output, weights)
                done = self._exchange, batch, factors, wanted, result
                return _autograd().track_combine(*done, expert_output, weights, routed._anchor)

            return track if wanted else lambda: result

        return step


class NonBlocking:
    """The same calls, in the background. They take their turns among the group's collectives."""

    def __init__(self, moe: ExpertParallel) -> None:
        self._moe = moe

    @never_compiled
    def dispatch(
        self,
        tokens: Any,
        expert_ids: Any,
        *,
        mask: Any = None,
        alignment: int = 1,
        quantize: str | None = None,
    ) -> Work:
        step = self._moe._prepare_dispatch(tokens, expert_ids, mask, alignment, quantize)
        return self._start("dispatch", step)

    @never_compiled
    def combine(self, expert_output: Any, routed: Routed, weights: Any = None) -> Work:
        step = self._moe._prepare_combine(expert_output, routed, weights)
        return self._start("combine", step)

    def _start(self, operation: str, step: _Step) -> Work:
        supervisor = self._moe._comm._supervisor
        return _Finishing(supervisor.backlog.add(partial(supervisor.step, operation, step)))


class _Finishing(Promise):
    """A step's handle. Whoever waits first finishes it."""

    __slots__ = ("_finishing",)

    def __init__(self, step: Work) -> None:
        super().__init__(step._context)
        self._finishing = threading.Lock()
        when_done(step, partial(self.run, lambda: cache(step.wait())))

    @never_compiled
    def wait(self, timeout_s: float | None = None) -> Any:
        finish = super().wait(timeout_s)
        with self._finishing:
            return finish()


def _wish(rows: Any, anchor: Any = None, weights: Any = None) -> int:
    """As a plain integer, which is quicker to combine than a flag."""
    wish = 0 if is_tensor(rows) else int(Gradient.IMPOSSIBLE)
    if needs_gradient(rows) or needs_gradient(anchor):
        wish |= int(Gradient.OF_ROWS)
    if needs_gradient(weights):
        wish |= int(Gradient.OF_WEIGHTS)
    return wish


def _versions(*inputs: Any) -> list[int]:
    """PyTorch counts the changes that are made to a tensor in place."""
    return [each._version for each in inputs if is_tensor(each) and not each.is_inference()]


def _require_unchanged(versions: list[int], *inputs: Any) -> None:
    if _versions(*inputs) != versions:
        raise UsageError("an input was changed in place before wait(), which spoils the gradient")


def _autograd() -> Any:
    from collectives.moe import autograd  # loads PyTorch, as the caller has

    return autograd
