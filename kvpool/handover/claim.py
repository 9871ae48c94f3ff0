"""The moving side of a hand-over."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from hixl import RemoteRegion, Transfer
from hixl.base.work import Work, join
from hixl.errors import (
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
from kvpool.handover.messages import Abandoned, Finished, Renew, Ticket
from kvpool.mail import Mailroom, is_lost
from kvpool.paged.cache import PagedCache
from kvpool.paged.reshard import Side, plan, shared_heads
from kvpool.paged.spec import CacheSpec, check_compatible

_RENEWALS_PER_LEASE = 4


class _Share:
    """One holder's part in a claim."""

    def __init__(self, ticket: Ticket, side: Side, heads: range, mail: Mailroom) -> None:
        self.ticket, self.side, self.heads = ticket, side, heads
        self.line = mail.line(ticket.holder)
        self.renewed_at = -np.inf
        self.renewal: Work | None = None


class Claim:
    """The right to pull from, or push into, other processes' blocks. It renews their leases.

    Leaving a `with` block finishes it, or after an exception, aborts it. `abort` is safe from any
    thread; leave the other calls to one.
    """

    def __init__(
        self,
        cache: PagedCache,
        mail: Mailroom,
        tickets: Sequence[Ticket],
        open_lasting: Callable[[bytes, float], RemoteRegion],
        on_dropped: Callable[["Claim"], None],
    ) -> None:
        self._is_over, self._on_dropped = True, on_dropped  # until it has been made
        self._cache, self._mail, self._open_lasting = cache, mail, open_lasting
        self._is_push = not tickets[0].seal
        if len({(ticket.start, ticket.stop, not ticket.seal) for ticket in tickets}) > 1:
            raise MismatchError("the tickets differ in their tokens, or in their direction")
        self.start, self.num_tokens = tickets[0].start, tickets[0].stop
        self.nbytes = 0  # that it has set out to move
        sides = [ticket.side() for ticket in tickets]
        heads = _divide_heads(cache.spec, [side.spec for side in sides], self._is_push)
        self._shares = [_Share(*each, mail) for each in zip(tickets, sides, heads, strict=True)]
        self._id = secrets.randbits(63)
        self._opened: dict[bytes, RemoteRegion] = {}
        self._transfers: list[Transfer] = []
        self._retained: list[int] = []
        self._layers: set[int] = set()
        self._entry = current_recorder().begin(Kind.HANDOVER, "push" if self._is_push else "pull")
        self._entry.amount = self.num_tokens - self.start
        self._is_over = False
        self._failure: HixlError | None = None
        self._lock = threading.RLock()

    def pull(
        self, blocks: Sequence[int], layers: Iterable[int] | None = None, *, start: int = 0
    ) -> None:
        """Start reading the tokens from `start` on into `blocks`. Use them only after `wait`."""
        self._move(False, blocks, layers, start)

    def push(self, blocks: Sequence[int], layers: Iterable[int] | None = None) -> None:
        """Start writing some layers from `blocks`, and leave those as they are until `wait`."""
        self._move(True, blocks, layers, self.start)

    def wait(self) -> None:
        """Return once all that was started has moved, and is known to be the right bytes."""
        try:
            for transfer in list(self._transfers):
                transfer.wait()
            if not self._is_push:
                for share in self._shares:
                    seal = self._open(share, share.ticket.seal)
                    self._mail.engine.read(
                        bytearray(1), 0, seal, 0, 1, timeout_s=share.ticket.lease_s
                    ).wait()
        except HixlError as error:
            self._fail(error)
        if self._failure is not None:
            raise copy_error(self._failure)

    def finish(self) -> None:
        """`wait`, then tell the holders that this side is done. Twice is harmless."""
        if self._is_over and self._failure is None:
            return
        self.wait()
        layers = tuple(self._layers)
        if self._end(None):
            sent = [
                self._mail.send(
                    share.line, Finished(share.ticket.lease, self._id, tuple(share.heads), layers)
                )
                for share in self._shares
            ]
            for message, share in zip(sent, self._shares, strict=True):
                join(message, share.ticket.lease_s)  # this process may be about to exit

    def abort(self, reason: str = "no reason given") -> None:
        """Give up, and tell the holders. Once this returns, nothing more lands in this cache."""
        self._fail(LeaseLostError(f"the claim was aborted: {reason}"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *details: object) -> None:
        if kind is None:
            self.finish()
        else:
            self.abort(kind.__name__)

    def __del__(self) -> None:
        """The garbage collector may be on any thread, so the courier's does the aborting."""
        if not self._is_over:
            self._on_dropped(self)

    def _move(
        self, pushes: bool, blocks: Sequence[int], layers: Iterable[int] | None, start: int
    ) -> None:
        cache, engine = self._cache, self._mail.engine
        if pushes != self._is_push:
            raise UsageError("a ticket from lend() is pulled, and one from expect() is pushed")
        if not isinstance(layers, Iterable | None):
            raise UsageError(f"layers is a list; for one layer, pass [{layers!r}]")
        if not pushes:
            cache._allocator.check_distinct(blocks)
        chosen = list(range(cache.spec.num_layers) if layers is None else layers)
        if not all(
            isinstance(n, int | np.integer) and 0 <= n < cache.spec.num_layers for n in chosen
        ):
            raise UsageError(f"the cache has {cache.spec.num_layers} layers, not all of {chosen}")
        cache._covering(blocks, start, self.num_tokens)
        here, tokens = cache._side(blocks, self.num_tokens), range(start, self.num_tokens)
        with self._lock:
            self._check_open()
            cache.retain(blocks)
            self._retained.extend(blocks)
            self._layers.update(map(int, chosen))
        try:
            for share in self._shares:
                for move in plan(here, share.side, tokens, share.heads, chosen):
                    local = cache._spans[move.here_span]
                    remote = self._open(share, share.ticket.regions[move.there_span])
                    with self._lock:
                        self._check_open()
                        begin = engine.write if pushes else engine.read
                        self._transfers.append(
                            begin(local, move.here, remote, move.there, move.nbytes)
                        )
                    self.nbytes += len(move.here) * int(move.nbytes.sum())
        except HixlError as error:
            self._fail(error)
            self._check_open()

    def _open(self, share: _Share, descriptor: bytes) -> RemoteRegion:
        timeout_s = share.ticket.lease_s
        if not self._is_push and descriptor != share.ticket.seal:
            return self._open_lasting(descriptor, timeout_s)
        if descriptor not in self._opened:
            self._opened[descriptor] = self._mail.engine.open(descriptor, timeout_s=timeout_s)
        return self._opened[descriptor]

    def _check_open(self) -> None:
        if self._failure is not None:
            raise copy_error(self._failure)
        if self._is_over:
            raise UsageError("the claim has been finished")

    def _review(self) -> bool:
        """Renews what is due. Returns whether it still needs looking after."""
        if self._is_over:
            return False
        for share in self._shares:
            lease_s, age_s = share.ticket.lease_s, time.monotonic() - share.renewed_at
            if share.renewal is not None and not share.renewal.done():
                if age_s > lease_s:
                    self._fail(LeaseLostError(f"the holder has been silent for {lease_s:g} s"))
            elif age_s > lease_s / _RENEWALS_PER_LEASE:
                share.renewed_at = time.monotonic()
                share.renewal = self._mail.send(share.line, Renew(share.ticket.lease, self._id))
        return not self._is_over

    def _fail(self, error: HixlError) -> None:
        is_holder_lost = any(is_lost(share.line) for share in self._shares)
        if is_holder_lost and not isinstance(error, LeaseLostError):
            error = PeerLostError("the holder of the lease has closed or died")
        elif isinstance(error, StaleHandleError):
            error = LeaseLostError("the lease has expired, or its holder has aborted it")
        if self._end(error.with_traceback(None)):
            for share in self._shares:
                self._mail.send(
                    share.line, Abandoned(share.ticket.lease, self._id, str(error)[:999])
                )

    def _end(self, failure: HixlError | None) -> bool:
        """Returns whether this call was the one."""
        with self._lock:
            if self._is_over:
                return False
            self._is_over, self._failure = True, failure
            for transfer in self._transfers:
                # A push may be beyond recall, but its holder closes the region before any reuse.
                with suppress(HixlError):
                    transfer.cancel(0 if self._is_push else None)
            self._entry.nbytes = self.nbytes
            self._entry.end(Status.after(failure))
            self._opened.clear()
            self._cache.release(self._retained)
        return True


def _divide_heads(mine: CacheSpec, holders: list[CacheSpec], pushes: bool) -> list[range]:
    """For each holder, the heads to move. Of several ranks with one head, one does the work."""
    for holder in holders:
        check_compatible(mine, holder)
    shared = [shared_heads(mine, holder) for holder in holders]
    if pushes:
        is_mine = [(mine.tp_rank - each.tp_rank) % mine._num_replicas == 0 for each in holders]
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
