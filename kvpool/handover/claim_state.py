"""The side of a hand-over that moves the bytes: its transfers, and its messages to the holders."""

import secrets
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from hixl import Engine, RemoteRegion, Transfer, rpc
from hixl._native import CHECK_INTERVAL_S
from hixl.base.work import Deferred, Promise, Work, join
from hixl.errors import (
    AbortedError,
    HixlError,
    MismatchError,
    PeerLostError,
    StaleHandleError,
    UsageError,
    copy_error,
)
from hixl.trace.recorder import current_recorder
from hixl.trace.records import Kind, Status
from kvpool.errors import LeaseLostError
from kvpool.handover.messages import Abandon, Attach, Finish, Ticket
from kvpool.paged.cache import PagedCache, memory_of
from kvpool.paged.reshard import Side, plan, shared_heads
from kvpool.paged.spec import CacheSpec, check_compatible, num_replicas

_MAX_REASON_LENGTH = 999
_ASK_TIMEOUT_S = 0.5


class _Holder(NamedTuple):
    ticket: Ticket
    side: Side
    heads: range  # the heads that this claim moves from or to this holder
    connection: rpc.Connection


class ClaimState:
    """What a `Claim` does. Its courier keeps it until it ends, and it then calls `on_end`."""

    def __init__(
        self,
        cache: PagedCache,
        engine: Engine,
        endpoint: rpc.Endpoint,
        tickets: Sequence[Ticket],
        open_cached: Callable[[bytes, float], RemoteRegion],
        on_end: Callable[["ClaimState"], None],
    ) -> None:
        self._cache, self._engine = cache, engine
        self._open_cached, self._on_end = open_cached, on_end
        self._is_push = not tickets[0].guard
        if len({(ticket.start, ticket.stop, not ticket.guard) for ticket in tickets}) > 1:
            raise MismatchError("the tickets differ in their tokens, or in their direction")
        self.tokens, self.nbytes = range(tickets[0].start, tickets[0].stop), 0
        sides = [ticket.side() for ticket in tickets]
        heads = _divide_heads(cache.spec, [side.spec for side in sides], self._is_push)
        connections = [endpoint.connect(ticket.holder, "the holder") for ticket in tickets]
        self._holders = list(map(_Holder, tickets, sides, heads, connections))
        self._id = secrets.randbits(63)
        self._opened: dict[bytes, RemoteRegion] = {}
        self._transfers: list[Transfer] = []
        self._retained: list[int] = []
        self._layers: set[int] = set()
        self._completion: Work | None = None
        self._entry = current_recorder().begin(Kind.HANDOVER, "push" if self._is_push else "pull")
        self._entry.amount = len(self.tokens)
        self._is_over = self._has_notified = False
        self._failure: HixlError | None = None
        self._lock, self._reactor = threading.RLock(), rpc.current_reactor()

    def attach(self) -> None:
        for ticket, _, _, connection in self._holders:
            connection.limit_silence(ticket.lease_s)
            connection.notify(Attach(ticket.lease, self._id))

    def completion(self) -> Work:
        self._completion = completion = self._completion or _Completion(self)
        return completion

    def wait(self) -> None:
        """A pull reads each holder's guard last. If that succeeds, no block was reused."""
        try:
            for transfer in list(self._transfers):
                transfer.wait()
            for holder in () if self._is_push or self._is_over else self._holders:
                guard, timeout_s = self._open(holder, holder.ticket.guard), holder.ticket.lease_s
                self._engine.read(bytearray(1), 0, guard, 0, 1, timeout_s=timeout_s).wait()
        except HixlError as error:
            self.fail(error)
        self._raise_failure()

    def finish(self) -> None:
        self.wait()
        replies = self._end(None)
        self._raise_failure()  # another thread may have failed the claim meanwhile
        for reply, holder in zip(replies, self._holders, strict=False):
            join(reply, holder.ticket.lease_s)  # this process may be about to exit

    def fail(self, error: HixlError) -> None:
        if not self._is_over and not isinstance(error, LeaseLostError | AbortedError):
            if self._is_holder_gone(must_ask=isinstance(error, StaleHandleError)):
                error = PeerLostError("the holder of the lease has closed or died")
            elif isinstance(error, StaleHandleError):
                error = LeaseLostError("the lease has expired, or its holder has aborted it")
        self._end(error.with_traceback(None))

    def fail_soon(self, error: HixlError) -> None:
        """For the garbage collector and the reactor, which must not wait for transfers to stop."""

        def start_thread() -> None:
            if Promise().run_in_thread(partial(self.fail, error), "hixl-claim").error():
                self._reactor.call_later(CHECK_INTERVAL_S, start_thread)

        if not self._has_notified:
            self._reactor.call_soon(start_thread)

    def on_disconnect(self, connection: rpc.Connection) -> None:
        """A dead holder fails the transfers by itself. A silent one would leave them waiting."""
        is_mine = any(holder.connection is connection for holder in self._holders)
        if is_mine and isinstance(connection.failure, rpc.SilenceError):
            self.fail_soon(LeaseLostError(f"the lease expired: {connection.failure}"))

    def move(
        self, pushes: bool, blocks: Sequence[int], layers: Iterable[int] | None, start: int
    ) -> None:
        cache, memory, engine = self._cache, memory_of(self._cache), self._engine
        if pushes != self._is_push:
            raise UsageError("a ticket from lend() is pulled, and one from expect() is pushed")
        if not isinstance(layers, Iterable | None):
            raise UsageError(f"layers must be a list; for one layer, pass [{layers!r}]")
        if not pushes:
            memory.allocator.check_distinct(blocks)
        chosen = list(range(cache.spec.num_layers) if layers is None else layers)
        if not all(
            isinstance(n, int | np.integer) and 0 <= n < cache.spec.num_layers for n in chosen
        ):
            raise UsageError(f"the cache has {cache.spec.num_layers} layers, not all of {chosen}")
        memory.check_tokens(blocks, start, self.tokens.stop)
        here, tokens = memory.side(blocks, self.tokens.stop), range(start, self.tokens.stop)
        with self._lock:
            self._check_open()
            self._retained += memory.hold(blocks)
            self._completion = None
            self._layers.update(map(int, chosen))
        try:
            for holder in self._holders:
                for move in plan(here, holder.side, tokens, holder.heads, chosen):
                    local = memory.spans[move.here_span]
                    remote = self._open(holder, holder.ticket.regions[move.there_span])
                    with self._lock:
                        self._check_open()
                        begin = engine.write if pushes else engine.read
                        self._transfers.append(
                            begin(local, move.here, remote, move.there, move.nbytes)
                        )
                    self.nbytes += len(move.here) * int(move.nbytes.sum())
        except HixlError as error:
            self.fail(error)
            self._check_open()

    def _open(self, holder: _Holder, descriptor: bytes) -> RemoteRegion:
        timeout_s = holder.ticket.lease_s
        if not self._is_push and descriptor != holder.ticket.guard:
            return self._open_cached(descriptor, timeout_s)
        if descriptor not in self._opened:
            self._opened[descriptor] = self._engine.open(descriptor, timeout_s=timeout_s)
        return self._opened[descriptor]

    def _is_holder_gone(self, must_ask: bool) -> bool:
        """A region is stale also if its holder has just died, which a request finds out."""
        for ticket, _, _, connection in self._holders if must_ask else ():
            join(connection.request(Attach(ticket.lease, self._id), None), _ASK_TIMEOUT_S)
        failures = [holder.connection.failure for holder in self._holders]
        return any(each and not isinstance(each, rpc.SilenceError) for each in failures)

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise copy_error(self._failure)

    def _check_open(self) -> None:
        self._raise_failure()
        if self._is_over:
            raise UsageError("the claim has been finished")

    def _end(self, failure: HixlError | None) -> list[Work]:
        """Stop the transfers, release the blocks and notify the holders. Returns their replies.

        Only the first outcome counts. A later call completes one that Ctrl-C has interrupted.
        """
        replies = []
        with self._lock:
            if not self._is_over:
                self._is_over, self._failure = True, failure
            if not self._has_notified:
                for transfer in self._transfers:
                    # A push may be on its way, but the holder closes the region before reuse.
                    with suppress(HixlError):
                        transfer.cancel(0 if self._is_push else None)
                self._entry.nbytes = self.nbytes
                self._entry.end(Status.after(self._failure))
                self._opened.clear()
                retained, self._retained = self._retained, []
                self._cache.release(retained)
                self._completion = None
                replies = self._notify_holders()
                self._has_notified = True
        self._on_end(self)
        return replies

    def _notify_holders(self) -> list[Work]:
        if self._failure is None:
            layers = tuple(self._layers)
            return [
                connection.request(Finish(ticket.lease, self._id, tuple(heads), layers), None)
                for ticket, _, heads, connection in self._holders
            ]
        reason = str(self._failure)[:_MAX_REASON_LENGTH].encode(errors="replace").decode()
        for ticket, _, _, connection in self._holders:
            connection.notify(Abandon(ticket.lease, self._id, reason))
        return []


class _Completion(Deferred):
    def __init__(self, claim: ClaimState) -> None:
        super().__init__(claim.wait)
        self._fail_claim = claim.fail

    def cancel(self) -> bool:
        if self._done:
            return False
        self._fail_claim(cancelled := AbortedError("the claim was cancelled"))
        self.fail(cancelled)
        return isinstance(self.error(), AbortedError)

    def __del__(self) -> None:
        """Logs no failure, since the claim raises it too."""


def _divide_heads(mine: CacheSpec, holders: list[CacheSpec], pushes: bool) -> list[range]:
    """Return the heads to move for each holder. Of several ranks with a head, one moves it."""
    for holder in holders:
        check_compatible(mine, holder)
    shared = [shared_heads(mine, holder) for holder in holders]
    if pushes:
        is_mine = [(mine.tp_rank - each.tp_rank) % num_replicas(mine) == 0 for each in holders]
        divided = [
            heads if chosen else range(0) for heads, chosen in zip(shared, is_mine, strict=True)
        ]
    else:
        divided = [range(0)] * len(holders)
        for heads in set(shared) - {range(0)}:
            alike = [index for index, each in enumerate(shared) if each == heads]
            divided[alike[mine.tp_rank % len(alike)]] = heads
    if missing := sorted(set(mine.heads).difference(*shared)):
        theirs = "".join(f"\n  there: {holder}" for holder in holders)
        raise MismatchError(f"no ticket is for heads {missing}:\n  here:  {mine}{theirs}")
    return divided
