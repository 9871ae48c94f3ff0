"""A cache's agent in hand-overs: it makes leases and claims, and keeps their time."""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from hixl import Engine, Region, RemoteRegion
from hixl.base.closable import Closable
from hixl.base.settings import parse_seconds
from hixl.errors import UsageError
from hixl.trace.recorder import current_recorder, end_with
from hixl.trace.records import Kind
from kvpool.handover.claim import Claim
from kvpool.handover.lease import Lease
from kvpool.handover.messages import CODEC, Abandoned, Finished, Renew, Ticket
from kvpool.mail import Mailroom, is_lost
from kvpool.paged.cache import PagedCache


class Courier(Closable):
    """Moves KV between `cache` and other processes' caches. Safe from any thread.

    A lease that nobody has renewed for `lease_s` ends. `listen` and `transport` are its engine's.
    """

    def __init__(
        self,
        cache: PagedCache,
        *,
        lease_s: float = 10.0,
        listen: str | None = None,
        transport: str | None = None,
    ) -> None:
        if not isinstance(cache, PagedCache):
            raise UsageError(f"a courier serves a PagedCache, not {type(cache).__name__}")
        self.cache, self._lease_s = cache, parse_seconds(lease_s)
        self._engine = Engine(listen=listen, transport=transport)
        self._readable = [self._engine.register(span, writable=False) for span in cache._spans]
        self._numbers = itertools.count()
        self._leases: dict[int, Lease] = {}
        self._claims: weakref.WeakSet[Claim] = weakref.WeakSet()
        self._dropped: deque[Claim] = deque()
        self._lasting: dict[bytes, RemoteRegion] = {}
        self._lock = threading.Lock()
        self._mail = Mailroom(self._engine, CODEC, self._hear, self._review)
        self._mail.start()

    def lend(self, blocks: Sequence[int], num_tokens: int, *, num_readers: int = 1) -> Lease:
        """Let `num_readers` claims pull the first tokens of a sequence. Do not change those."""
        if not isinstance(num_readers, int) or num_readers < 1:
            raise UsageError(f"num_readers must be at least 1, not {num_readers!r}")
        return self._lease(blocks, 0, num_tokens, num_readers)

    def expect(self, blocks: Sequence[int], num_tokens: int, *, start: int = 0) -> Lease:
        """Let claims push the tokens from `start` on. It is done when every layer has come."""
        return self._lease(blocks, start, num_tokens, 0)

    def claim(self, tickets: bytes | Sequence[bytes]) -> Claim:
        """Take the ticket of each tensor-parallel rank on the other side. It never blocks.

        Caches that cannot be reconciled are refused here, with `MismatchError`.
        """
        given = tickets if isinstance(tickets, list | tuple) and tickets else [tickets]
        decoded = [Ticket.decode(each) for each in given]  # type: ignore[arg-type]
        claim = Claim(self.cache, self._mail, decoded, self._open_lasting, self._dropped.append)
        claim._review()
        with self._lock:
            self._claims.add(claim)
        return claim

    def close(self) -> None:
        """Abort all that is under way. Twice is harmless."""
        with self._lock:
            leases, claims = list(self._leases.values()), list(self._claims)
        for claim in claims:
            claim.abort("its courier was closed")
        for lease in leases:
            lease.abort()
        self._mail.close()
        self._review()

    def _lease(self, blocks: Sequence[int], start: int, stop: int, num_readers: int) -> Lease:
        cache, engine, number = self.cache, self._engine, next(self._numbers)
        cache._covering(blocks, start, stop)
        if not num_readers:
            cache._allocator.check_distinct(blocks)
        side = cache._side(blocks, stop)
        engine._check_open()
        cache.retain(blocks)
        own: list[Region] = [
            engine.register(each) for each in ([bytes(1)] if num_readers else cache._spans)
        ]
        ticket = Ticket(
            engine.descriptor,
            number,
            self._lease_s,
            int(start),
            int(stop),
            cache.spec._encode(),
            tuple(region.descriptor for region in (self._readable if num_readers else own)),
            own[0].descriptor if num_readers else b"",
            tuple(side.planes.tolist()),
            tuple(side.spans.tolist()),
            tuple(side.blocks[: cache.spec.blocks_for(stop)].tolist()),
            side.token_stride,
            side.head_stride,
        )
        lease = Lease(
            cache, blocks, own, CODEC.encode_with_checksum(ticket), self._lease_s, num_readers
        )
        entry = current_recorder().begin(Kind.HANDOVER, "lend" if num_readers else "expect")
        entry.sequence, entry.amount = number, int(stop - start)
        end_with(entry, lease)
        with self._lock:
            self._leases[number] = lease
        return lease

    def _open_lasting(self, descriptor: bytes, timeout_s: float) -> RemoteRegion:
        """A holder's cache is opened for reading once, however many hand-overs follow."""
        if (remote := self._lasting.get(descriptor)) is None or is_lost(remote.peer):
            remote = self._lasting[descriptor] = self._engine.open(descriptor, timeout_s=timeout_s)
        return remote

    def _hear(self, message: Any, sender: bytes) -> None:
        """News of a lease that has ended is late or repeated, and means nothing."""
        match message:
            case Renew(number, claim) if lease := self._leases.get(number):
                lease._renew(claim, self._mail.line(sender))
            case Finished() | Abandoned() if lease := self._leases.get(message.lease):
                lease._hear(message)

    def _review(self) -> None:
        while self._dropped:
            self._dropped.popleft().abort("it was dropped unfinished")
        with self._lock:
            leases, claims = list(self._leases.items()), list(self._claims)
        over = [number for number, lease in leases if not lease._review()]
        ended = [claim for claim in claims if not claim._review()]
        with self._lock:
            for number in over:
                self._leases.pop(number, None)
            self._claims.difference_update(ended)
        for descriptor, remote in list(self._lasting.items()):
            if is_lost(remote.peer):
                self._lasting.pop(descriptor, None)
