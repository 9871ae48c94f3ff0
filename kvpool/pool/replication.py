"""Replicas: a pool asks other pools to fetch its values, and to store them as a put would."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

from hixl import rpc
from hixl.base.work import Promise, Work
from hixl.errors import HixlError, UsageError
from kvpool.keys import digest
from kvpool.pool import messages
from kvpool.pool.connection_holds import split_keys
from kvpool.pool.directory import TIMEOUT_S
from kvpool.pool.federation import READ_TIMEOUT_S, Federation
from kvpool.pool.pins import PinKind
from kvpool.pool.tiers import Tiers

MAX_REPLICAS = 16


def check_replicas(replicas: int) -> int:
    if not isinstance(replicas, int) or not 1 <= replicas <= MAX_REPLICAS:
        raise UsageError(f"replicas must be an integer from 1 to {MAX_REPLICAS}, not {replicas!r}")
    return replicas


class Replication:
    def __init__(self, tiers: Tiers, federation: Federation) -> None:
        self._tiers, self._federation = tiers, federation

    def copy(self, keys: Sequence[bytes], tenant: str, count: int, is_pinned: bool) -> set[bytes]:
        """Store this pool's values in `count` other pools. Returns the keys for which it worked."""
        copies, asked = Counter[bytes](), set[str]()
        while wanted := [key for key in dict.fromkeys(keys) if copies[key] < count]:
            if (address := self._next_peer(keys[0], asked)) is None:
                break
            asked.add(address)
            source_id = self._federation.pool_id
            request = messages.Replicate(source_id, b"".join(wanted), tenant, is_pinned)
            try:
                peer = self._federation.connect(address)
                peer.call(messages.HasForPeer(b""), TIMEOUT_S)  # a stopped pool costs only this
                copies.update(compress(wanted, peer.call(request, 2 * READ_TIMEOUT_S)))
            except HixlError as error:
                self._federation.skip(address, error)
        return {key for key in keys if copies[key] >= count}

    def on_replicate(self, peer: rpc.Connection, request: messages.Replicate) -> Work:
        """Not `rpc.Blocking`: two pools that replicate to each other would wait for each other."""
        tiers, federation = self._tiers, self._federation
        keys, tenant = split_keys(request.keys), tiers.tenants.admit(request.tenant)

        def store() -> list[bool]:
            if tiers.is_draining or not federation.removals.wait_for_lease():
                return [False] * len(keys)
            hold = tiers.store.hold(keys, peer.name, False, tenant)
            try:
                if missing := hold.missing():
                    federation.fetch(request.source_id, hold, missing)
                tiers.commit(hold)
                pin = request.is_pinned
                stored = tiers.store.pin(PinKind.HARD, keys) if pin else tiers.in_memory(keys)
            finally:
                tiers.store.release(hold)
            federation.announce()
            return stored

        return Promise().run_in_thread(store, "hixl-handler")

    def _next_peer(self, first_key: bytes, asked: set[str]) -> str | None:
        """Prefer a host that has no copy. Otherwise the key decides, so that the load spreads."""
        federation = self._federation
        if asked.issuperset(federation.removals.peers):
            federation.removals.refresh_peers()
        hosts = {_host_of(each) for each in (federation.address, *asked)}
        return min(
            (
                it
                for it in federation.removals.peers
                if not (it in asked or federation.is_skipped(it))
            ),
            key=lambda it: (_host_of(it) in hosts, digest(first_key + it.encode(), b"replica")),
            default=None,
        )


def _host_of(address: str) -> str:
    return address.rpartition(":")[0]
