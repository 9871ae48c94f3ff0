"""The holder's side of a hand-over.

A lease has a reference of its own to its blocks. It gives that up only when its regions have been
closed: from then on, no push can land and no pull can succeed.
"""

import threading
import time
from collections.abc import Sequence

import numpy as np

from hixl import Peer, Region
from hixl.base.work import Work
from hixl.errors import HixlError, PeerLostError, WaitTimeoutError
from kvpool.errors import LeaseLostError
from kvpool.handover.messages import Abandoned, Finished
from kvpool.mail import is_lost
from kvpool.paged.cache import PagedCache

_FENCE_S = 0.002  # after this, a writer counts as stalled, and the courier tries again later


class Lease(Work):
    """Done once the other side has finished, or the hand-over has failed. Send it the `ticket`."""

    def __init__(
        self,
        cache: PagedCache,
        blocks: Sequence[int],
        regions: list[Region],
        ticket: bytes,
        lease_s: float,
        num_readers: int,
    ) -> None:
        """Takes over a reference to `blocks`. With no readers, it waits for a push."""
        super().__init__()
        self.ticket = ticket
        self._cache, self._blocks, self._regions = cache, list(blocks), regions
        self._lease_s, self._deadline = lease_s, time.monotonic() + lease_s
        self._num_readers = num_readers
        self._lines: dict[int, Peer] = {}  # of the claims that are under way
        self._ended: dict[int, HixlError | None] = {}
        self._written = np.zeros((cache.spec.num_layers, cache.spec.num_heads), bool)
        self._is_over = self._is_released = False
        self._lock = threading.RLock()

    def abort(self) -> None:
        """End it now. If a writer is stalled, the blocks are withheld until it stops or dies."""
        self._end(LeaseLostError("the lease was aborted by its holder"))

    def __del__(self) -> None:
        """Nobody need look at a lease: it frees its blocks either way."""

    def _renew(self, claim: int, line: Peer) -> None:
        with self._lock:
            if claim not in self._ended:
                self._lines[claim], self._deadline = line, time.monotonic() + self._lease_s

    def _hear(self, news: Finished | Abandoned) -> None:
        if isinstance(news, Abandoned):
            error = LeaseLostError(f"the other side aborted the hand-over: {news.reason}")
            return self._end_claim(news.claim, error)
        layers, heads = set(news.layers), set(news.heads)
        num_layers, num_heads = self._written.shape
        if not (layers.issubset(range(num_layers)) and heads.issubset(range(num_heads))):
            error = LeaseLostError("the other side names layers or heads that the cache lacks")
            return self._end_claim(news.claim, error)
        self._written[np.ix_(list(layers), list(heads))] = True
        return self._end_claim(news.claim, None)

    def _review(self) -> bool:
        """Returns whether it still needs looking after."""
        for claim, line in list(self._lines.items()):
            if is_lost(line):
                self._end_claim(claim, PeerLostError("the other side of the hand-over has died"))
        if time.monotonic() > self._deadline:
            self._end(
                LeaseLostError(f"the lease expired: nobody renewed it for {self._lease_s:g} s")
            )
        return not (self._is_over and self._release())

    def _end_claim(self, claim: int, error: HixlError | None) -> None:
        with self._lock:
            self._lines.pop(claim, None)
            self._ended.setdefault(claim, error)
            first_error = next(filter(None, self._ended.values()), None)
            if self._num_readers:
                is_over = len(self._ended) >= self._num_readers
            else:
                is_over = bool(first_error or self._written[:, self._cache.spec.heads].all())
        if is_over:
            self._end(first_error)

    def _end(self, error: HixlError | None) -> None:
        with self._lock:
            self._is_over = True
            if not self._release() and error is None:  # so a success would not be final
                error = LeaseLostError("another writer is stalled in the blocks")
            self._complete(None, error)

    def _release(self) -> bool:
        with self._lock:
            try:
                for region in self._regions:
                    region._shut()
                while self._regions:
                    self._regions[-1].close(_FENCE_S)
                    self._regions.pop()
            except WaitTimeoutError:
                return False
            if not self._is_released:
                self._is_released = True
                self._cache.release(self._blocks)
            return True
