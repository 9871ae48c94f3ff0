"""The side of a hand-over that moves the bytes, as programs see it."""

from collections.abc import Generator, Iterable, Sequence
from typing import Any, Self

from hixl.base.work import Work
from kvpool.errors import LeaseLostError
from kvpool.handover.claim_state import ClaimState


class Claim:
    """The right to pull from, or push into, other processes' blocks. `Courier.claim` creates it.

    Their leases last while the claim does. Leaving a `with` block finishes the claim, or aborts it
    after an exception; dropping its last reference aborts it too. `await claim` is the same as
    `await claim.completion()`. `abort` is thread-safe. Make the other calls from one thread.

    Attributes:
        start: The index of the first token that the tickets cover.
        num_tokens: The index after the last token that they cover.
        nbytes: How many bytes `pull` or `push` has started to move.
    """

    def __init__(self, state: ClaimState) -> None:
        self._state = state
        self.start, self.num_tokens, self.nbytes = state.tokens.start, state.tokens.stop, 0

    def pull(
        self, blocks: Sequence[int], layers: Iterable[int] | None = None, *, start: int = 0
    ) -> None:
        """Start reading the leased tokens into this cache. It can be called once per layer.

        Args:
            blocks: The sequence's blocks in this cache, from its first token on. Use their
                contents only after `wait`, `finish` or a `completion` has succeeded.
            layers: The layers to read. By default all.
            start: The first token to read, if this cache has the earlier ones already.

        Raises:
            UsageError: The tickets are for a push, the claim is finished, or the blocks or layers
                do not fit the cache.
            LeaseLostError: A lease has expired, or either side has aborted the hand-over.
            PeerLostError: A holder has closed or died.
        """
        self._move(False, blocks, layers, start)

    def push(self, blocks: Sequence[int], layers: Iterable[int] | None = None) -> None:
        """Start writing tokens of this cache into the leased blocks. It can be called per layer.

        Args:
            blocks: The sequence's blocks in this cache, from its first token on. Do not change
                these layers until `wait`, `finish` or a `completion` has ended.
            layers: The layers to write. By default all.

        Raises:
            UsageError: The tickets are for a pull, the claim is finished, or the blocks or layers
                do not fit the cache.
            LeaseLostError: A lease has expired, or either side has aborted the hand-over.
            PeerLostError: A holder has closed or died.
        """
        self._move(True, blocks, layers, self.start)

    def completion(self) -> Work:
        """Get a handle for all pulls or pushes that have been started so far.

        Returns:
            A `Work` that ends as `wait` would. Cancelling it aborts the claim.
        """
        return self._state.completion()

    def done(self) -> bool:
        """Check whether all pulls or pushes that have been started have ended. Never blocks.

        Returns:
            True if they have succeeded or failed. `wait` or `finish` then shows which.
        """
        return self.completion().done()

    def wait(self, timeout_s: float | None = None) -> None:
        """Block until all that was started has moved, and is known to be the right bytes.

        Args:
            timeout_s: The longest time to wait, in seconds. The hand-over goes on after it. By
                default the wait ends only with the transfers or the lease.

        Raises:
            LeaseLostError: A lease has expired, or either side has aborted the hand-over.
            PeerLostError: A holder has closed or died.
            WaitTimeoutError: `timeout_s`, or the engine's timeout for a transfer, has passed.
        """
        if timeout_s is None:
            self._state.wait()
        else:
            self.completion().wait(timeout_s)

    def finish(self) -> None:
        """Call `wait`, and then notify the holders that this side is done. Idempotent.

        Raises:
            LeaseLostError: A lease has expired, or either side has aborted the hand-over.
            PeerLostError: A holder has closed or died.
        """
        self._state.finish()

    def abort(self, reason: str = "no reason given") -> None:
        """Stop the hand-over and notify the holders. After this, it writes nothing to this cache.

        Args:
            reason: Text for the `LeaseLostError` on both sides.
        """
        self._state.fail(LeaseLostError(f"the claim was aborted: {reason}"))

    def __await__(self) -> Generator[Any, None, Any]:
        return self.completion().__await__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *details: object) -> None:
        if kind is None:
            self.finish()
        else:
            self.abort(kind.__name__)

    def __del__(self) -> None:
        self._state.fail_soon(LeaseLostError("the claim was aborted: it was dropped unfinished"))

    def _move(
        self, pushes: bool, blocks: Sequence[int], layers: Iterable[int] | None, start: int
    ) -> None:
        try:
            self._state.move(pushes, blocks, layers, start)
        finally:
            self.nbytes = self._state.nbytes
