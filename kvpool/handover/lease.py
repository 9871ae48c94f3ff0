"""The holder's side of a hand-over.

A lease has its own reference to its blocks. It releases that only after its regions have been
closed: from then on, no push can write to the blocks and no pull of them can succeed.
"""

from _thread import RLock
from collections.abc import Callable, Sequence

import numpy as np

from hixl import Region, rpc
from hixl._native import CHECK_INTERVAL_S
from hixl.base.clock import running_s
from hixl.base.locks import signal_safe
from hixl.base.work import Work
from hixl.engine.region import stop_access
from hixl.errors import AbortedError, HixlError, PeerLostError, WaitTimeoutError
from kvpool.errors import LeaseLostError
from kvpool.handover.messages import Finish
from kvpool.paged.cache import PagedCache

_CLOSE_TIMEOUT_S = 0.002  # after this, a writer counts as stalled, and closing is tried again later


class Lease(Work):
    """Blocks that another process may pull from or push into. `Courier` creates it.

    It is a `Work` that succeeds when the other side has finished. `wait` raises `LeaseLostError` if
    the lease expired or either side aborted it, and `PeerLostError` if the other side died. It
    releases its blocks in every case, so it need not be waited for.

    Attributes:
        ticket: The bytes that the other side passes to `Courier.claim`.
    """

    def __init__(self, ticket: bytes) -> None:
        super().__init__()
        self.ticket = ticket

    def abort(self) -> None:
        """End the lease now, so that `wait` raises `LeaseLostError`. Idempotent.

        If a process is stalled in a write, the blocks are released only when it stops or dies.
        """
        self._end(LeaseLostError("the lease was aborted by its holder"))

    def cancel(self) -> bool:
        """Like `abort`, but `wait` raises `AbortedError`.

        Returns:
            True if this ended the lease, False if it had already ended.
        """
        self._end(cancelled := AbortedError("the lease was cancelled"))
        return self.error() is cancelled

    def __del__(self) -> None:
        """Logs no failure, since nobody needs to wait for a lease."""

    def _end(self, error: HixlError | None) -> None:
        raise NotImplementedError


class HeldLease(Lease):
    """A lease as its courier sees it. It takes over a reference to `blocks`.

    With no readers, it waits for a push. It expires after `lease_s` with no claim attached.
    All leases of a courier share one `lock`.
    """

    def __init__(
        self,
        ticket: bytes,
        cache: PagedCache,
        blocks: Sequence[int],
        regions: list[Region],
        lease_s: float,
        num_readers: int,
        on_released: Callable[[], object],
        lock: RLock,
    ) -> None:
        super().__init__(ticket)
        self._cache, self._blocks, self._regions = cache, list(blocks), regions
        self._lease_s, self._num_readers, self._on_released = lease_s, num_readers, on_released
        self._attached: dict[int, rpc.Connection] = {}  # by claim
        self._ended: dict[int, HixlError | None] = {}  # by claim
        self._written = np.zeros((cache.spec.num_layers, cache.spec.num_heads), bool)
        self._is_released = False
        self._lock, self._reactor = lock, rpc.current_reactor()
        self._expires_at, self._timer = 0.0, rpc.Timer(None)

    def restart_timer(self) -> None:
        """Let it expire `lease_s` from now, unless a claim is attached then."""
        with self._lock:
            self._timer.cancel()
            if not self._done:
                self._expires_at = running_s() + self._lease_s
                self._timer = self._reactor.call_later(self._lease_s, self._expire_if_due)

    def attach(self, claim: int, connection: rpc.Connection) -> None:
        """Keep the lease for as long as the claim's connection lasts."""
        if claim not in self._ended:
            self._attached[claim] = connection
            connection.limit_silence(self._lease_s)

    def finish_claim(self, finish: Finish) -> None:
        """Note which layers and heads the claim has moved, and end it."""
        layers, heads, error = set(finish.layers), set(finish.heads), None
        num_layers, num_heads = self._written.shape
        if layers.issubset(range(num_layers)) and heads.issubset(range(num_heads)):
            self._written[np.ix_(list(layers), list(heads))] = True
        else:
            error = LeaseLostError("the other side names layers or heads that the cache lacks")
        self.end_claim(finish.claim, error)

    def end_claim(self, claim: int, error: HixlError | None) -> None:
        """End the lease if it was the last reader, or completes or fails a push."""
        self._attached.pop(claim, None)
        self._ended.setdefault(claim, error)
        first_error = next(filter(None, self._ended.values()), None)
        if self._num_readers:
            is_over = len(self._ended) >= self._num_readers
        else:
            is_over = bool(first_error or self._written[:, self._cache.spec.heads].all())
        if is_over:
            self._end(first_error)
        self.restart_timer()

    def on_disconnect(self, connection: rpc.Connection) -> None:
        """End the claims that were attached through `connection`."""
        for claim in [claim for claim, its in self._attached.items() if its is connection]:
            if not isinstance(connection.failure, rpc.SilenceError):
                self.end_claim(claim, PeerLostError("the other side of the hand-over has died"))
                continue
            silent = f"the lease expired: the other side was silent for {self._lease_s:g} s"
            self.end_claim(claim, LeaseLostError(silent))
            if not self._attached:
                self._end(LeaseLostError(silent))

    def _expire_if_due(self) -> None:
        if not self._attached and running_s() >= self._expires_at:
            self._end(LeaseLostError(f"the lease expired: it had no claim for {self._lease_s:g} s"))

    def _end(self, error: HixlError | None) -> None:
        for region in list(self._regions):  # at once, even if a signal handler must leave the rest
            stop_access(region)
        self._release_and_complete(error)

    @signal_safe
    def _release_and_complete(self, error: HixlError | None) -> None:
        with self._lock:
            if not self._done:
                self._timer.cancel()
                if not self._release() and error is None:
                    error = LeaseLostError("another writer is stalled in the blocks")
                self._complete(None, error)

    def _release(self) -> bool:
        """Returns False, and tries again later, while a writer is still in the blocks."""
        with self._lock:
            try:
                while self._regions:
                    self._regions[-1].close(_CLOSE_TIMEOUT_S)
                    self._regions.pop()
            except WaitTimeoutError:
                self._reactor.call_later(CHECK_INTERVAL_S, self._release)
                return False
            if not self._is_released:
                self._is_released = True
                self._cache.release(self._blocks)
                self._on_released()
            return True
