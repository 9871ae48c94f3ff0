"""A worker's side of a hand-over: it lends offered blocks, or pulls them, through couriers.

An offer cannot hold the leases' tickets, because vLLM replies to a request before its scheduler
hears from the workers. So each decode worker asks the prefill workers of its stage for them.
"""

import logging
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

from hixl import rpc
from hixl.base.clock import running_s
from hixl.base.work import Promise, Work
from hixl.errors import HixlError, MismatchError
from hixl.transport.addresses import Address
from kvpool.errors import LeaseLostError
from kvpool.handover.claim import Claim
from kvpool.handover.courier import Courier
from kvpool.handover.lease import Lease
from kvpool.paged.cache import PagedCache
from kvpool.vllm.background import result_of
from kvpool.vllm.options import Options
from kvpool.vllm.plan import Offer, Pull

_log = logging.getLogger("hixl")


class Lend(rpc.Request[dict[int, bytes]]):
    """Asks for the ticket of each group. The first such request creates the leases."""

    offer: str
    num_readers: int


class Decline(rpc.Message):
    offer: str


@dataclass
class _Offered:
    tables: list[list[int]]
    expires_at: float  # unless it has leases, which expire by themselves
    leases: dict[int, Lease] = field(default_factory=dict)

    def is_over(self) -> bool:
        if self.leases:
            return all(lease.done() for lease in self.leases.values())
        return running_s() >= self.expires_at


class Exchange:
    """`caches` are by group, and leave out the groups that have no layer in this worker."""

    def __init__(
        self, caches: dict[int, PagedCache], options: Options, stage: int, tp_size: int
    ) -> None:
        self._lease_s, self._stage, self._tp_size = options.lease_s, stage, tp_size
        self._offered: dict[str, _Offered] = {}
        self._lock = threading.Lock()  # so that no lease begins on an offer that has ended
        self._claims: dict[str, tuple[Offer, Work]] = {}  # by request
        address = Address.resolve(f"[{options.listen}]:0")
        listen = None if address.is_loopback else str(address)  # loopback then needs no secret
        with ExitStack() as stack:
            self._couriers = {
                group: stack.enter_context(Courier(cache, lease_s=self._lease_s, listen=listen))
                for group, cache in caches.items()
            }
            handlers: rpc.Handlers = {Lend: self._lend, Decline: self._on_decline}
            self._endpoint = stack.enter_context(rpc.Endpoint("vllm", handlers))
            self._endpoint.listen_tcp(address, needs_secret=False)
            self.close = stack.pop_all().close
        self.descriptor = self._endpoint.descriptor

    # On the prefill side.

    def offer(self, offer_id: str, tables: list[list[int]]) -> None:
        with self._lock:
            self._offered[offer_id] = _Offered(tables, running_s() + self._lease_s)

    def withdraw(self, offer_id: str) -> None:
        with self._lock:
            if offered := self._offered.get(offer_id):
                offered.expires_at = 0
                for lease in offered.leases.values():
                    lease.abort()

    def has_offers(self) -> bool:
        return bool(self._offered)

    def take_released(self) -> list[str]:
        """Return the offers whose blocks no decode worker can read any more."""
        with self._lock:
            released = [key for key, offered in self._offered.items() if offered.is_over()]
            for offer_id in released:
                del self._offered[offer_id]
        return released

    def _lend(self, _: rpc.Connection, request: Lend) -> dict[int, bytes]:
        with self._lock:
            if (offered := self._offered.get(request.offer)) is None or offered.is_over():
                raise LeaseLostError("the offer has expired, or has been used or declined")
            for group, courier in self._couriers.items():
                if group not in offered.leases:
                    blocks = offered.tables[group]
                    num_rows = len(blocks) * courier.cache.spec.block_size
                    lease = courier.lend(blocks, num_rows, num_readers=request.num_readers)
                    offered.leases[group] = lease
            return {group: lease.ticket for group, lease in offered.leases.items()}

    def _on_decline(self, _: rpc.Connection, message: Decline) -> None:
        self.withdraw(message.offer)

    # On the decode side. Each call returns at once.

    def claim(self, request_id: str, offer: Offer) -> None:
        claiming = Promise().run_in_thread(partial(self._claim, offer), "hixl-vllm")
        self._claims[request_id] = offer, claiming

    def pull(self, request_id: str, pulls: list[Pull]) -> Work:
        """The result is the set of blocks that now hold their KV: all, or none."""
        pull = partial(self._pull, *self._claims.pop(request_id), pulls)
        return Promise().run_in_thread(pull, "hixl-vllm")

    def decline(self, request_id: str) -> None:
        Promise().run_in_thread(partial(self._decline, *self._claims.pop(request_id)), "hixl-vllm")

    def _claim(self, offer: Offer) -> dict[int, Claim]:
        if self._stage >= len(offer.holders):
            raise MismatchError("the prefill instance has fewer pipeline stages")
        request = Lend(offer.id, self._tp_size)
        holders = map(self._connect, offer.holders[self._stage])
        replies = [holder.call(request, self._lease_s) for holder in holders]
        return {
            group: courier.claim([tickets.get(group, b"") for tickets in replies])
            for group, courier in self._couriers.items()
        }

    def _pull(self, offer: Offer, claiming: Work, pulls: list[Pull]) -> set[int]:
        try:
            claims: dict[int, Claim] = claiming.wait()
            for group, claim in claims.items():
                blocks, num_present = pulls[group]
                claim.pull(blocks, start=num_present * self._couriers[group].cache.spec.block_size)
            for claim in claims.values():
                claim.finish()
        except HixlError as error:
            _log.warning("hixl: a hand-over failed: %s", error)
            self._decline(offer, claiming)
            return set()
        return {block for pull in pulls for block in pull.blocks}

    def _decline(self, offer: Offer, claiming: Work) -> None:
        for claim in (result_of(claiming) or {}).values():
            claim.abort("the decode instance has declined the offer")
        for descriptor in (each for stage in offer.holders for each in stage):
            with suppress(HixlError):
                self._connect(descriptor).notify(Decline(offer.id))

    def _connect(self, descriptor: bytes) -> rpc.Connection:
        return self._endpoint.connect(descriptor, "the prefill worker")
