"""The courier: it creates a cache's leases and claims, and carries their messages."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from hixl import Engine, Region, RemoteRegion, rpc
from hixl.base.closable import Closable
from hixl.base.locks import new_lock, signal_safe
from hixl.base.settings import parse_seconds
from hixl.errors import UsageError
from hixl.trace.recorder import current_recorder, end_with
from hixl.trace.records import Kind
from hixl.transport.addresses import Address
from kvpool.errors import LeaseLostError
from kvpool.handover.claim import Claim
from kvpool.handover.claim_state import ClaimState
from kvpool.handover.lease import HeldLease, Lease
from kvpool.handover.messages import CODEC, Abandon, Attach, Finish, Ticket
from kvpool.paged.cache import PagedCache, memory_of
from kvpool.paged.spec import encode_spec


class Courier(Closable):
    """Moves KV between one cache and the caches of other processes. Thread-safe.

    One side calls `lend` or `expect`, and sends the lease's ticket to the other side by any means.
    The other side calls `claim`, and then pulls or pushes.

    Args:
        cache: This process's cache.
        lease_s: In seconds, how long a lease waits for a claim, and how long either side of a
            hand-over may stay silent (for instance, stopped) before the other gives it up.
        listen: The `HOST:PORT` of its `hixl.Engine`, for peers on other hosts. Control messages use
            another, free port of that host. By default it listens on loopback or the job's network.
        transport: As for `hixl.Engine`: "auto" or "zmq".

    Attributes:
        cache: The cache that it serves.

    Raises:
        UsageError: An argument is not valid, or it cannot listen at `listen`.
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
        self._numbers, self._lock = itertools.count(), new_lock()
        self._leases: dict[int, HeldLease] = {}
        self._claims: set[ClaimState] = set()
        self._opened: dict[bytes, RemoteRegion] = {}
        handlers: rpc.Handlers = {
            Attach: self._attach,
            Finish: self._finish,
            Abandon: self._abandon,
        }
        with ExitStack() as on_failure:
            engine = self._engine = on_failure.enter_context(
                Engine(listen=listen, transport=transport)
            )
            spans = memory_of(cache).spans
            self._readable = [engine.register(span, writable=False) for span in spans]
            self._endpoint = on_failure.enter_context(
                rpc.Endpoint("courier", handlers, self._on_disconnect)
            )
            ip = Address.resolve(engine.address).ip
            self._endpoint.listen_tcp(Address(ip, 0), needs_secret=False)
            on_failure.pop_all()

    def lend(self, blocks: Sequence[int], num_tokens: int, *, num_readers: int = 1) -> Lease:
        """Let other processes pull the first tokens of a sequence.

        Args:
            blocks: The sequence's blocks. The lease keeps its own reference to them.
            num_tokens: How many tokens to lend. Do not change them until the lease has ended.
            num_readers: How many claims will pull, such as the other side's tensor-parallel size.

        Returns:
            A lease that succeeds when all readers have finished.

        Raises:
            UsageError: The blocks are not allocated or hold too few tokens, `num_readers` is below
                1, or the courier is closed.
        """
        if not isinstance(num_readers, int) or num_readers < 1:
            raise UsageError(f"num_readers must be at least 1, not {num_readers!r}")
        return self._lease(blocks, 0, num_tokens, num_readers)

    def expect(self, blocks: Sequence[int], num_tokens: int, *, start: int = 0) -> Lease:
        """Let other processes push tokens into a sequence.

        Args:
            blocks: The sequence's blocks. The lease keeps its own reference to them.
            num_tokens: The index after the last token to receive.
            start: The first token to receive, if this cache has the earlier ones already.

        Returns:
            A lease that succeeds when every layer and head has arrived.

        Raises:
            UsageError: The blocks are not allocated, repeat or hold too few tokens, or the courier
                is closed.
        """
        return self._lease(blocks, start, num_tokens, 0)

    def claim(self, tickets: bytes | Sequence[bytes]) -> Claim:
        """Begin a hand-over with the holders of some leases. Never blocks.

        Args:
            tickets: A lease's `ticket`, or one from each tensor-parallel rank of the other side.

        Returns:
            A claim, which pulls if the leases are from `lend`, and pushes if from `expect`.

        Raises:
            UsageError: A ticket is damaged, or the courier is closed.
            MismatchError: The two caches are not compatible, the tickets differ in their tokens or
                direction, or they do not cover all of this cache's heads.
        """
        given = tickets if isinstance(tickets, list | tuple) and tickets else [tickets]
        decoded = [Ticket.decode(each) for each in given]  # type: ignore[arg-type]
        state = ClaimState(
            self.cache, self._engine, self._endpoint, decoded, self._open, self._claims.discard
        )
        claim = Claim(state)
        self._claims.add(state)
        state.attach()
        return claim

    @signal_safe
    def close(self) -> None:
        """Abort all leases and claims, and close the connections. Idempotent."""
        if not self._endpoint.is_closed:
            for claim in list(self._claims):
                claim.fail(LeaseLostError("the claim was aborted: its courier was closed"))
            for lease in list(self._leases.values()):
                lease.abort()
        self._endpoint.close()
        self._engine.close()

    def _lease(self, blocks: Sequence[int], start: int, stop: int, num_readers: int) -> Lease:
        cache, engine, number = self.cache, self._engine, next(self._numbers)
        memory = memory_of(cache)
        memory.check_tokens(blocks, start, stop)
        if not num_readers:
            memory.allocator.check_distinct(blocks)
        side = memory.side(blocks, stop)
        own: list[Region] = [
            engine.register(each) for each in ([bytes(1)] if num_readers else memory.spans)
        ]
        held = memory.hold(blocks)
        ticket = Ticket(
            self._endpoint.descriptor,
            number,
            self._lease_s,
            int(start),
            int(stop),
            encode_spec(cache.spec),
            tuple(region.descriptor for region in (self._readable if num_readers else own)),
            own[0].descriptor if num_readers else b"",
            tuple(side.planes.tolist()),
            tuple(side.spans.tolist()),
            tuple(side.blocks[: cache.spec.blocks_for(stop)].tolist()),
            side.token_stride,
            side.head_stride,
        )
        encoded, forget = CODEC.encode_with_checksum(ticket), partial(self._leases.pop, number)
        lease = HeldLease(encoded, cache, held, own, self._lease_s, num_readers, forget, self._lock)
        entry = current_recorder().begin(Kind.HANDOVER, "lend" if num_readers else "expect")
        entry.sequence, entry.amount = number, int(stop - start)
        end_with(entry, lease)
        self._leases[number] = lease
        lease.restart_timer()
        return lease

    def _open(self, descriptor: bytes, timeout_s: float) -> RemoteRegion:
        """A holder's cache is opened for reading once, however many hand-overs follow."""
        if (remote := self._opened.get(descriptor)) is None or not remote.peer.is_connected:
            remote = self._opened[descriptor] = self._engine.open(descriptor, timeout_s=timeout_s)
        return remote

    # The handlers. A message about a lease that has ended is late or repeated, and is ignored.

    def _attach(self, connection: rpc.Connection, message: Attach) -> None:
        if lease := self._leases.get(message.lease):
            lease.attach(message.claim, connection)

    def _finish(self, connection: rpc.Connection, message: Finish) -> None:
        if lease := self._leases.get(message.lease):
            lease.finish_claim(message)

    def _abandon(self, connection: rpc.Connection, message: Abandon) -> None:
        if lease := self._leases.get(message.lease):
            aborted = LeaseLostError(f"the other side aborted the hand-over: {message.reason}")
            lease.end_claim(message.claim, aborted)

    def _on_disconnect(self, connection: rpc.Connection) -> None:
        for lease in list(self._leases.values()):
            lease.on_disconnect(connection)
        for claim in list(self._claims):
            claim.on_disconnect(connection)
        for descriptor, remote in list(self._opened.items()):
            if not remote.peer.is_connected:
                self._opened.pop(descriptor, None)
