"""The handlers of puts, pins and removals."""

from contextlib import nullcontext
from itertools import compress

from hixl import rpc
from hixl.base.units import format_bytes
from hixl.errors import UsageError
from kvpool.errors import PoolFullError
from kvpool.pool import messages
from kvpool.pool.caller import Caller
from kvpool.pool.connection_holds import Holds
from kvpool.pool.counters import Counters, slowest_tier
from kvpool.pool.events import Events
from kvpool.pool.federation import Federation
from kvpool.pool.hold import Hold
from kvpool.pool.messages import ABSENT, PRESENT, LoggedRemoval, pack, unpack
from kvpool.pool.pins import PinKind
from kvpool.pool.removal_log import combined
from kvpool.pool.replication import Placement, Replication, check_replicas
from kvpool.pool.tiers import Removed, Tiers

_REMOVAL_WAIT_S = 30.0  # after this, a put goes ahead, and the removal takes its values too


class Writes:
    def __init__(
        self,
        tiers: Tiers,
        federation: Federation | None,
        holds: Holds,
        counters: Counters,
        events: Events | None,
        default_replicas: int,
    ) -> None:
        self._tiers, self._store, self._federation = tiers, tiers.store, federation
        self._holds, self._counters, self._events = holds, counters, events
        self._default_replicas = default_replicas
        self.replication = Replication(tiers, federation) if federation else None

    def reserve(self, caller: Caller, request: messages.Reserve) -> bytes | rpc.Blocking:
        store, keys, version = (
            self._store,
            caller.keys(request.keys),
            caller.version(request.version),
        )
        if len(request.sizes) != 8 * len(keys):
            raise UsageError("the sizes do not match the keys")
        sizes, room_bytes = unpack(request.sizes).tolist(), store.space.room_of(caller.tenant)
        for nbytes in (min(sizes, default=0), max(sizes, default=0)):
            if not 0 <= nbytes <= room_bytes:
                limit = "pool" if room_bytes == store.space.capacity_bytes else "quota"
                raise UsageError(f"a value of {nbytes} bytes cannot fit a {limit} of {room_bytes}")
        removals = store.removals_against(keys, version) if store.removals else []

        def make_drafts() -> bytes:
            if removals:
                store.wait_for(removals, _REMOVAL_WAIT_S)
            hold, to_fill = self._tiers.hold_for_put(keys, caller.name, caller.tenant)
            self._holds.add(caller.connection, request.hold, hold)
            self._tiers.reserve(hold, [(at, sizes[at], version) for at in to_fill])
            if to_fill and not hold.drafts:
                self._check_holders(caller, request.hold, sizes[to_fill[0]])
            offsets, drafts = [PRESENT] * len(keys), hold.drafts
            for at in to_fill:
                offsets[at] = drafts[at].offset if at in drafts else ABSENT
            return pack(offsets)

        is_quick = not removals and self._tiers.memory.is_quick(store.space.used_bytes, sum(sizes))
        return make_drafts() if is_quick else rpc.Blocking(make_drafts)

    def describe(self, caller: Caller, message: messages.Describe) -> None:
        hold = self._holds.get(caller.connection, message.hold)
        if not 0 <= message.position < len(hold.keys) or len(message.token_ids) % 4:
            raise UsageError("a block's description does not match its put")
        hold.descriptions[hold.keys[message.position]] = message

    def commit(self, caller: Caller, request: messages.Commit) -> list[bool] | rpc.Blocking:
        hold, federation = self._holds.get(caller.connection, request.hold), self._federation
        replicas = check_replicas(request.replicas or self._default_replicas)
        if replicas > 1 and federation is None:
            raise UsageError(f"{replicas} replicas need other pools, but this one does not listen")

        def commit() -> list[bool]:
            nbytes = sum(draft.nbytes for draft in hold.drafts.values())
            with self._events.describing(hold) if self._events else nullcontext():
                self._tiers.commit(hold)
            stored = self._pin_and_replicate(hold, request, replicas)
            self._holds.release(caller.connection, request.hold)
            if federation is not None and request.waits_for_directory:
                federation.announce()
            tier = slowest_tier(self._tiers.disk is not None, replicas - 1)
            self._counters.record(caller.tenant, "put", tier, hold.began, put_bytes=nbytes)
            return stored

        waits = federation is not None and (request.waits_for_directory or replicas > 1)
        return rpc.Blocking(commit) if waits or self._tiers.disk else commit()

    def set_pins(self, caller: Caller, request: messages.SetPins) -> list[bool] | rpc.Blocking:
        keys = caller.keys(request.keys)
        if request.is_pinned:
            return self._store.pin(PinKind.HARD, keys)
        were_pinned = [self._store.has_pin(PinKind.HARD, key) for key in keys]
        self._store.unpin(PinKind.HARD, keys)
        if (replication := self.replication) is None:
            return were_pinned

        def unpin_replicas() -> list[bool]:
            replication.unpin(keys)
            return were_pinned

        return rpc.Blocking(unpin_replicas)

    def remove(self, caller: Caller, request: messages.Remove) -> rpc.Blocking:
        keys = caller.keys(request.keys)

        def remove() -> list[bool]:
            removed = self._remove_everywhere(b"".join(keys), b"").keys
            return [key in removed for key in keys]

        return rpc.Blocking(remove)

    def invalidate(self, caller: Caller, request: messages.Invalidate) -> rpc.Blocking:
        version = caller.version(request.version)
        return rpc.Blocking(lambda: self._remove_everywhere(b"", version).num_values)

    def _check_holders(self, caller: Caller, number: int, nbytes: int) -> None:
        """Nothing has fitted. If that is because of others' holds, the client may try again."""
        hold = self._holds.get(caller.connection, number)
        if holders := list(self._store.holders(caller.visible_tenant, hold).items()):
            self._holds.release(caller.connection, number)
            listed = ", ".join(f"{who} holds {format_bytes(n)}" for who, n in holders[:8])
            room = format_bytes(self._store.space.room_of(caller.tenant))
            raise PoolFullError(f"no room for {nbytes} bytes in the pool's {room}: {listed}")

    def _pin_and_replicate(self, hold: Hold, request: messages.Commit, replicas: int) -> list[bool]:
        stored = [entry is not None for entry in hold.entries]
        if request.pin is not None:
            stored = self._tiers.add_pins(hold, request.pin, request.pin_s)
        elif not all(stored):
            stored = list(map(max, stored, self._tiers.on_disk(hold.keys)))
        if replicas == 1 or self.replication is None:
            return stored
        keys, is_pinned = list(compress(hold.keys, stored)), request.pin is PinKind.HARD
        copied = set(self.replication.copy(keys, Placement(hold.tenant, replicas), is_pinned))
        return [key in copied for key in hold.keys]

    def _remove_everywhere(self, keys: bytes, version: bytes) -> Removed:
        if self._federation is not None:
            return self._federation.removals.remove(keys, version)
        return self._tiers.remove(combined([LoggedRemoval("", 0, keys, version)]))
