"""The pool's handlers for the requests of other pools. `replication.py` has one more."""

from functools import cache

import numpy as np

from hixl import Engine, rpc
from kvpool.keys import VERSION_BYTES
from kvpool.pool import messages
from kvpool.pool.connection_holds import Holds, check_ttl, split_keys
from kvpool.pool.directory import TTL_S, LocalDirectory
from kvpool.pool.hold import Hold
from kvpool.pool.messages import PinnedForPeer, pack
from kvpool.pool.removal_sync import RemovalSync
from kvpool.pool.tiers import Tiers


class PeerService:
    """Without a lease from the directory (see `removal_sync.py`), every key misses."""

    def __init__(
        self, tiers: Tiers, engine: Engine, directory: LocalDirectory, removals: RemovalSync
    ) -> None:
        self._tiers, self._directory, self._removals = tiers, directory, removals
        self._holds = Holds(tiers.store)
        self._region = cache(lambda name: engine.register(tiers.memory.whole(name), writable=False))
        self._pool_ids: dict[rpc.Connection, str] = {}  # of the directory's users
        self.handlers: rpc.Handlers = {
            messages.Update: self._update,
            messages.Locate: self._locate,
            messages.CheckIn: lambda _, request: directory.check_in(request),
            messages.HasForPeer: lambda _, request: self._has(split_keys(request.keys)),
            messages.PinForPeer: self._pin,
            messages.LeaseForPeer: self._lease,
            messages.Unpin: lambda peer, request: self._holds.release(peer, request.hold),
            messages.GetRemovals: removals.on_get_removals,
            messages.CatchUp: removals.on_catch_up,
        }

    def on_disconnect(self, peer: rpc.Connection) -> None:
        self._holds.release_all(peer)
        if pool_id := self._pool_ids.pop(peer, None):
            self._directory.remove(pool_id)

    def _update(self, peer: rpc.Connection, update: messages.Update) -> bool:
        peer.limit_silence(TTL_S)
        self._pool_ids[peer] = update.pool_id
        return self._directory.update(update)

    def _locate(self, peer: rpc.Connection, request: messages.Locate) -> dict[str, bytes]:
        found = self._directory.locate(split_keys(request.keys))
        return {pool_id: np.packbits(has_key).tobytes() for pool_id, has_key in found.items()}

    def _has(self, keys: list[bytes]) -> list[bool]:
        return self._tiers.has(keys) if self._removals.has_lease else [False] * len(keys)

    def _pin(
        self, peer: rpc.Connection, request: messages.PinForPeer
    ) -> PinnedForPeer | rpc.Blocking:
        peer.limit_silence(TTL_S)
        tiers, counts, has_lease = self._tiers, self._removals.counts, self._removals.has_lease
        keys, tenant = split_keys(request.keys), tiers.tenants.admit(request.tenant)
        region = self._region(tiers.memory.segment_name(tenant))
        hold = tiers.pin(keys, peer.name, tenant) if has_lease else Hold.of_misses(peer.name, keys)
        self._holds.add(peer, request.hold, hold)

        def describe() -> PinnedForPeer:
            if has_lease:
                tiers.load_from_disk(hold)
            versions = (entry.version if entry else bytes(VERSION_BYTES) for entry in hold.entries)
            return PinnedForPeer(
                region.descriptor,
                pack(hold.offsets()),
                pack(hold.sizes()),
                b"".join(versions),
                counts,
            )

        return rpc.Blocking(describe) if tiers.disk and hold.missing() else describe()

    def _lease(self, peer: rpc.Connection, request: messages.LeaseForPeer) -> rpc.Blocking:
        peer.limit_silence(TTL_S)
        keys, tenant = split_keys(request.keys), self._tiers.tenants.admit(request.tenant)
        ttl_s = check_ttl(request.ttl_s)

        def lease() -> list[bool]:
            wanted = keys if self._removals.has_lease and not self._tiers.is_draining else []
            hold, leased = self._tiers.lease(wanted, peer.name, tenant)
            self._holds.add(peer, request.hold, hold)
            self._holds.release_later(peer, request.hold, ttl_s)
            return [key in leased for key in keys]

        return rpc.Blocking(lease)
