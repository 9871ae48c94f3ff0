"""`ExpertParallel`: dispatch and combine for a mixture-of-experts layer."""

import copy
import threading
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import numpy as np

from collectives.api.communicator import Communicator, runtime_of
from collectives.moe import checks
from collectives.moe.layer import Layer, Step
from collectives.moe.placement import MAX_PHYSICAL_EXPERTS, Placement
from collectives.moe.routed import Routed
from collectives.moe.stats import ExpertStats
from hixl.base.arrays import never_compiled
from hixl.base.work import Promise, Work, WorkContext
from hixl.errors import UsageError


class ExpertParallel:
    """Sends tokens to the ranks that hold their experts, and sums the experts' outputs.

    Creating one does not communicate. `dispatch` and `combine` are collectives of `comm`. If one
    rank passes them an invalid argument, all ranks raise `MismatchError`, and can then continue.

    Args:
        comm: The ranks that hold the experts.
        num_experts: The number of routed experts on all ranks together, at most 2**20.
        placement: One list of expert ids for each rank. Every expert must appear, and an expert
            that appears several times has replicas. By default, the routed experts are divided
            into even blocks in rank order, and every rank has all shared experts.
        num_shared_experts: The number of experts that get every token that is not masked. Their
            ids start at `num_experts`.

    Attributes:
        num_experts: The number of routed experts.
        placement: A tuple of expert ids for each rank.
        local_experts: The ids of this rank's experts, in the order of their rows in a `Routed`.

    Raises:
        UsageError: An argument is invalid.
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
        self.num_experts = checks.as_count("num_experts", num_experts, 1, MAX_PHYSICAL_EXPERTS)
        shared = checks.as_count("num_shared_experts", num_shared_experts, 0, checks.MAX_SLOTS - 1)
        layout = Placement(comm.rank, comm.size, self.num_experts, shared, placement)
        self.placement, self.local_experts = layout.by_rank, layout.by_rank[comm.rank]
        self._comm, self._layer = comm, Layer(runtime_of(comm), layout)

    def __repr__(self) -> str:
        held = f"{len(self.local_experts)} on rank {self._comm.rank}"
        return f"<collectives.ExpertParallel: {self.num_experts} experts, {held}>"

    def __deepcopy__(self, memo: object) -> "ExpertParallel":
        """Keep the placement and share the communicator. The copy's statistics start from zero."""
        return ExpertParallel(
            self._comm,
            self.num_experts,
            placement=self.placement,
            num_shared_experts=self._layer.placement.num_shared,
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
        """Send each token to the ranks of its experts. Every rank calls it, even with no tokens.

        Args:
            tokens: Shape `(num_tokens, hidden)`, in float32, float16 or bfloat16. Only
                `num_tokens` may differ between ranks. With a tensor, the call is differentiable.
            expert_ids: Integers of shape `(num_tokens, top_k)`. Each entry is a *slot*, which holds
                an id from 0 to `num_experts - 1`, or -1 if it is unused.
            mask: Booleans of shape `(num_tokens,)` or `(num_tokens, top_k)`. False leaves out that
                token or slot, whatever its id.
            alignment: Each expert's rows start at a multiple of this number, at most 4096. The
                padding rows are zeros.
            quantize: "int8" (one scale per token), "fp8" (one scale per 128 values), or None.

        Returns:
            The rows for this rank's experts, and the routing that `combine` needs.

        Raises:
            MismatchError: An argument is invalid on some rank, or the ranks' calls differ.
            PeerLostError: A rank has died or left.
            WaitTimeoutError: The call made no progress for the communicator's `timeout_s`.
            AbortedError: The communicator has been aborted or closed.
        """
        step = self._layer.prepare_dispatch(tokens, expert_ids, mask, alignment, quantize)
        routed: Routed = self._layer.supervisor.step("dispatch", step)()
        return routed

    @never_compiled
    def combine(self, expert_output: Any, routed: Routed, weights: Any = None) -> Any:
        """Send the experts' outputs back to the tokens' ranks, and sum them with weights.

        The sum is taken in float32 and in slot order, and is rounded once.

        Args:
            expert_output: One row for each row of `routed.tokens`, in float32, float16 or bfloat16.
                Its width and dtype may differ from those of the tokens, but not between ranks.
            routed: What this object's `dispatch` returned. All ranks must pass the same batch.
            weights: Shape `(num_tokens, top_k)`, or `(num_tokens, top_k + num_shared_experts)` to
                weight the shared experts too. A weight that is not given is 1.

        Returns:
            One row for each token that this rank dispatched, with the width and dtype of
            `expert_output`. It is a tensor if `expert_output` is.

        Raises:
            MismatchError: An argument is invalid on some rank, or the ranks' calls differ.
            PeerLostError: A rank has died or left.
            WaitTimeoutError: The call made no progress for the communicator's `timeout_s`.
            AbortedError: The communicator has been aborted or closed.
        """
        step = self._layer.prepare_combine(expert_output, routed, weights)
        return self._layer.supervisor.step("combine", step)()

    @property
    def nonblocking(self) -> "NonBlocking":
        """`dispatch` and `combine` in a form that returns a `Work` at once."""
        return NonBlocking(self._layer)

    def stats(self) -> ExpertStats:
        """Get this rank's statistics since `reset_stats`. This does not communicate.

        The backward pass of `combine` counts as a dispatch, and that of `dispatch` as a combine.

        Returns:
            A copy of the totals so far.
        """
        placement, exchange = self._layer.placement, self._layer.exchange
        load = np.zeros(self.num_experts + placement.num_shared, np.int64)
        np.add.at(load, placement.expert_of_physical, self._layer.physical_load)
        return ExpertStats(*copy.deepcopy((exchange.dispatch_stats, exchange.combine_stats)), load)

    def reset_stats(self) -> None:
        """Set this rank's statistics to zero."""
        self._layer.reset_stats()


class NonBlocking:
    """The calls of an `ExpertParallel`, run in the background in order with other collectives.

    Do not change the arguments until `wait` has returned. If a gradient is needed, the result
    enters the autograd graph at the first `wait`, so all ranks must wait in the same order. That
    `wait` raises `UsageError` if an input tensor has been changed in place.
    """

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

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
        """Start `ExpertParallel.dispatch`, which describes the arguments and errors in full.

        Args:
            tokens: Shape `(num_tokens, hidden)`.
            expert_ids: Integers of shape `(num_tokens, top_k)`, with -1 for an unused slot.
            mask: False for the tokens or slots to leave out.
            alignment: Each expert's rows start at a multiple of this number.
            quantize: "int8", "fp8" or None.

        Returns:
            A handle whose `wait` returns the `Routed`, or raises the call's error.

        Raises:
            UsageError: The communicator is closed.
        """
        step = self._layer.prepare_dispatch(tokens, expert_ids, mask, alignment, quantize)
        return self._start("dispatch", step)

    @never_compiled
    def combine(self, expert_output: Any, routed: Routed, weights: Any = None) -> Work:
        """Start `ExpertParallel.combine`, which describes the arguments and errors in full.

        Args:
            expert_output: One row for each row of `routed.tokens`.
            routed: What `dispatch` returned.
            weights: Shape `(num_tokens, top_k)`, optionally with columns for the shared experts.

        Returns:
            A handle whose `wait` returns the weighted sums, or raises the call's error.

        Raises:
            UsageError: The communicator is closed.
        """
        return self._start("combine", self._layer.prepare_combine(expert_output, routed, weights))

    def _start(self, operation: str, step: Step) -> Work:
        supervisor = self._layer.supervisor
        return supervisor.backlog.add(partial(supervisor.step, operation, step), _StepWork)


class _StepWork(Promise):
    """The handle of a `Step`. The first thread that waits calls the step's `Finish` function."""

    __slots__ = ("_finish_lock",)

    def __init__(self, context: WorkContext | None) -> None:
        super().__init__(context)
        self._finish_lock = threading.Lock()

    def succeed(self, result: Any = None) -> None:
        super().succeed(cache(result))

    @never_compiled
    def wait(self, timeout_s: float | None = None) -> Any:
        finish = super().wait(timeout_s)
        with self._finish_lock:
            return finish()
