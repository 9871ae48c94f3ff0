"""Replicas: a pool asks other pools to fetch its values, and to store them as a put would.

Each pool notes where else its replicated values are. `repair.py` replaces the copies that are lost.
"""

import ipaddress
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from operator import not_
from typing import NamedTuple

from hixl import rpc
from hixl.base.work import Promise, Work
from hixl.errors import HixlError, UsageError
from kvpool.keys import digest
from kvpool.pool import messages
from kvpool.pool.connection_holds import split_keys
from kvpool.pool.directory import address_of
from kvpool.pool.federation import READ_TIMEOUT_S, Federation
from kvpool.pool.pins import PinKind
from kvpool.pool.tiers import Tiers

MAX_REPLICAS = 16


def check_replicas(replicas: int) -> int:
    if not isinstance(replicas, int) or not 1 <= replicas <= MAX_REPLICAS:
        raise UsageError(f"replicas must be an integer from 1 to {MAX_REPLICAS}, not {replicas!r}")
    return replicas


class Placement(NamedTuple):
    """How many pools should have a value, and the ids of the other pools that are known to."""

    tenant: str
    replicas: int
    others: frozenset[str] = frozenset()

    @property
    def is_complete(self) -> bool:
        return 1 + len(self.others) >= self.replicas


class Replication:
    def __init__(self, tiers: Tiers, federation: Federation) -> None:
        self.placements: dict[bytes, Placement] = {}  # it may still have keys that have gone
        self.holders: set[str] = set()  # the ids in `placements`
        self.has_incomplete = False  # whether a placement may be incomplete
        self._tiers, self._federation = tiers, federation
        self.handlers: rpc.Handlers = {
            messages.Replicate: self._on_replicate,
            messages.UnpinReplicas: lambda _, it: tiers.store.unpin(
                PinKind.HARD, split_keys(it.keys)
            ),
        }

    def copy(self, keys: list[bytes], placement: Placement, is_pinned: bool) -> list[bytes]:
        """Complete the placement of this pool's values. Returns the keys for which it worked."""
        if not keys or placement.is_complete:
            self._note(keys, placement)
            for pool_id in placement.others if keys and len(placement.others) > 1 else ():
                self._send(address_of(pool_id), keys, placement, is_pinned)  # it learns of the rest
            return keys
        complete, pools = [], [self._federation.address, *map(address_of, placement.others)]
        for address in self._peers(keys[0]):
            if all(_are_separate(address, each) for each in pools):
                pool_id, stored, keys = self._send(address, keys, placement, is_pinned)
                extended = placement._replace(others=placement.others | {pool_id})
                complete += self.copy(stored, extended, is_pinned)
                if not keys:
                    return complete
        self._note(keys, placement)
        self.has_incomplete = True
        return complete

    def hand_over(self, keys: list[bytes], tenant: str) -> list[bytes]:
        """Have any other pool store and pin the values. Returns the keys that none has taken."""
        for address in self._peers(keys[0]):
            if not (keys := self._send(address, keys, Placement(tenant, 1), True)[2]):
                break
        return keys

    def unpin(self, keys: Sequence[bytes]) -> None:
        """Drop the pins of the values' other copies, in the pools that can be reached."""
        by_address = defaultdict(list)
        for key in keys:
            for pool_id in it.others if (it := self.placements.get(key)) else ():
                by_address[address_of(pool_id)].append(key)
        for address, its_keys in by_address.items():
            self._federation.ask_each([address], messages.UnpinReplicas(b"".join(its_keys)))

    def _note(self, keys: list[bytes], placement: Placement) -> None:
        if keys and placement.replicas > 1:
            self.placements.update(dict.fromkeys(keys, placement))
            self.holders |= placement.others

    def _peers(self, first_key: bytes) -> Iterator[str]:
        """The key decides the order, so that the load spreads. Pools that are new come last."""
        federation, tried = self._federation, set[str]()
        for is_refreshed in (False, True):
            if is_refreshed:
                federation.removals.refresh_peers()
            peers = set(federation.removals.peers) - tried
            for address in sorted(
                peers, key=lambda it: digest(first_key + it.encode(), b"replica")
            ):
                tried.add(address)
                if not federation.is_skipped(address):
                    yield address

    def _send(
        self, address: str, keys: list[bytes], placement: Placement, is_pinned: bool
    ) -> tuple[str, list[bytes], list[bytes]]:
        """Returns the pool's id, the keys that it has stored, and the other keys."""
        federation, (tenant, replicas, others) = self._federation, placement
        request = messages.Replicate(
            federation.pool_id, b"".join(keys), tenant, is_pinned, replicas, list(others)
        )
        try:
            sent = federation.connect(address).request(request, None)
            reply = federation.wait(address, sent, 2 * READ_TIMEOUT_S)
        except HixlError as error:
            federation.skip(address, error)
            return "", [], keys
        refused = compress(keys, map(not_, reply.stored))
        return reply.pool_id, list(compress(keys, reply.stored)), list(refused)

    def _on_replicate(self, peer: rpc.Connection, request: messages.Replicate) -> Work:
        """Not `rpc.Blocking`: two pools that replicate to each other would wait for each other."""
        tiers, federation = self._tiers, self._federation
        keys, tenant = split_keys(request.keys), tiers.tenants.admit(request.tenant)
        others = frozenset([request.source_id, *request.others]) - {federation.pool_id}
        placement = Placement(tenant, check_replicas(request.replicas), others)

        def store() -> messages.Replicated:
            if tiers.is_draining or not federation.removals.wait_for_lease():
                return messages.Replicated(federation.pool_id, [False] * len(keys))
            left = keys  # with a disk, they need not fit into memory together
            while left and len(later := self._store(left, peer.name, tenant, request)) < len(left):
                left = later if tiers.disk else []
            stored = tiers.store.pin(PinKind.HARD, keys) if request.is_pinned else tiers.has(keys)
            self._note(list(compress(keys, stored)), placement)
            federation.announce()
            return messages.Replicated(federation.pool_id, stored)

        return Promise().run_in_thread(store, "hixl-handler")

    def _store(
        self, keys: list[bytes], owner: str, tenant: str, request: messages.Replicate
    ) -> list[bytes]:
        """Store as many values as the memory holds at once. Returns the keys of the others."""
        tiers = self._tiers
        hold, to_fill = tiers.hold_for_put(keys, owner, tenant)
        try:
            if to_fill:
                self._federation.fetch(request.source_id, hold, to_fill)
            tiers.commit(hold)
            if request.is_pinned:
                tiers.add_pins(hold, PinKind.HARD)
            return [keys[at] for at in to_fill if hold.entries[at] is None]
        finally:
            tiers.store.release(hold)


def _are_separate(address: str, other: str) -> bool:
    """Whether two pools are on different hosts. On loopback, each pool stands for a host."""
    host, other_host = (each.rpartition(":")[0].strip("[]") for each in (address, other))
    return address != other and (host != other_host or ipaddress.ip_address(host).is_loopback)
