"""Serves a pool's clients: who they are, and which handler gets each request.

A handler runs on the RPC reactor's thread. Whatever touches the disk, the network, all keys or
many new pages is returned as `rpc.Blocking`, so that it delays no other client.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import psutil

from hixl import rpc
from hixl.errors import UsageError, WaitTimeoutError
from kvpool.pool import messages
from kvpool.pool.caller import Caller
from kvpool.pool.connection_holds import Holds, split_keys
from kvpool.pool.counters import Counters
from kvpool.pool.directory import TTL_S
from kvpool.pool.events import Events
from kvpool.pool.federation import Federation
from kvpool.pool.hold import Hold
from kvpool.pool.messages import ABSENT, pack
from kvpool.pool.reads import Reads
from kvpool.pool.stats import read_stats
from kvpool.pool.tiers import Tiers
from kvpool.pool.writes import Writes

_Handler = Callable[[Caller, Any], Any]

_CLOSE_WAIT_S, _CLOSE_AGAIN_S = 0.001, 0.1  # of a lost client's region


class Service:
    def __init__(
        self,
        tiers: Tiers,
        federation: Federation | None,
        events: Events | None,
        default_replicas: int,
    ) -> None:
        self._callers: dict[rpc.Connection, Caller] = {}
        self.counters = Counters()
        self.refused: set[type] = set()  # requests that find and store nothing, as the pool drains
        self._tiers, self._federation, self._has_events = tiers, federation, events is not None
        self._holds = Holds(tiers.store)
        reads = Reads(tiers, federation, self._holds, self.counters)
        writes = Writes(tiers, federation, self._holds, self.counters, events, default_replicas)
        self.replication = writes.replication
        self._handlers: dict[type, _Handler] = {
            messages.Lookup: partial(self._if_serving, reads.lookup),
            messages.LeasePrefix: partial(self._if_serving, reads.lease),
            messages.Contains: partial(self._if_serving, reads.contains),
            messages.Touch: partial(self._if_serving, reads.touch),
            messages.Pin: partial(self._if_serving, reads.pin),
            messages.Reserve: partial(self._if_serving, writes.reserve),
            messages.Describe: writes.describe,
            messages.Commit: writes.commit,
            messages.Release: lambda caller, it: self._holds.release(caller.connection, it.hold),
            messages.SetPins: writes.set_pins,
            messages.Remove: writes.remove,
            messages.Invalidate: writes.invalidate,
            messages.GetStats: lambda caller, _: self.stats(caller.visible_tenant),
            messages.GetFreeBytes: lambda caller, _: tiers.store.space.free_bytes(caller.tenant),
            messages.Join: self._join,
            messages.ListMembers: self._list_members,
        }

    def local_handlers(self, only_tenant: str | None) -> rpc.Handlers:
        """Return the handlers of a Unix socket: the pool's own, or one tenant's."""
        return self._with_callers({messages.MapMemory: self._map_memory}, only_tenant)

    def network_handlers(self) -> rpc.Handlers:
        assert self.replication is not None
        for_clients = self._with_callers({messages.OpenMemory: self._open_memory}, None)
        return {**for_clients, **self.replication.handlers}

    def stats(self, only_tenant: str | None) -> dict[str, Any]:
        tenants = [each.tenant for each in list(self._callers.values()) if each.has_memory]
        return read_stats(self._tiers, self.counters, tenants, only_tenant)

    def on_disconnect(self, connection: rpc.Connection) -> None:
        if (caller := self._callers.pop(connection, None)) is not None:
            self._release_all(caller)

    def _with_callers(self, more: dict[type, _Handler], only_tenant: str | None) -> rpc.Handlers:
        def handle(handler: _Handler, connection: rpc.Connection, request: Any) -> Any:
            if (caller := self._callers.get(connection)) is None:
                tenant, is_confined = only_tenant or "", only_tenant is not None
                caller = Caller(
                    connection, connection.name, tenant, is_confined, self._tiers.tenants
                )
                self._callers[connection] = caller
            return handler(caller, request)

        return {kind: partial(handle, each) for kind, each in (self._handlers | more).items()}

    def _release_all(self, caller: Caller) -> None:
        """A client on the network may not know that it is lost, so first its access must end."""
        try:
            if caller.region is not None:
                caller.region.close(_CLOSE_WAIT_S)
        except WaitTimeoutError:
            rpc.current_reactor().call_later(_CLOSE_AGAIN_S, partial(self._release_all, caller))
        else:
            self._holds.release_all(caller.connection)

    # A client's first request.

    def _map_memory(self, caller: Caller, request: messages.MapMemory) -> messages.MappedMemory:
        info = self._admit(caller, request.tenant)
        if pid := caller.connection.pid:  # 0 in another PID namespace
            with suppress(psutil.Error):
                command = " ".join(map(os.path.basename, psutil.Process(pid).cmdline()[:2]))
                caller.name += f" ({command.encode(errors='replace').decode():.60})"
        segment = self._tiers.memory.segment(caller.tenant)
        with ExitStack() as on_failure:
            writable = segment.reopen(True)
            on_failure.callback(os.close, writable)
            readable = segment.reopen(False)
            on_failure.pop_all()
        return messages.MappedMemory([writable, readable], info)

    def _open_memory(self, caller: Caller, request: messages.OpenMemory) -> messages.OpenedMemory:
        assert self._federation is not None
        info = self._admit(caller, request.tenant)
        caller.connection.limit_silence(TTL_S)
        caller.region = self._federation.engine.register(self._tiers.memory.whole(caller.tenant))
        return messages.OpenedMemory(caller.region.descriptor, info)

    def _admit(self, caller: Caller, tenant: str) -> messages.PoolInfo:
        if caller.has_memory:
            raise UsageError("a client can ask for the memory only once")
        if not caller.is_confined:
            caller.tenant = self._tiers.tenants.admit(tenant)
        elif tenant not in ("", caller.tenant):
            raise UsageError(f"this address is only for tenant {caller.tenant!r}, not {tenant!r}")
        caller.has_memory, store, disk = True, self._tiers.store, self._tiers.disk
        disk_bytes = disk.room_of(caller.tenant) if disk else 0
        room_bytes = store.space.room_of(caller.tenant)
        return messages.PoolInfo(caller.tenant, room_bytes, disk_bytes, self._has_events)

    # Mooncake's segments.

    def _join(self, caller: Caller, request: messages.Join) -> None:
        if caller.is_confined:
            raise UsageError("a client of a tenant's own address cannot add a segment")
        caller.member = request.member

    def _list_members(self, caller: Caller, _: messages.ListMembers) -> list[messages.Member]:
        others = () if caller.is_confined else self._callers.values()
        return [each.member for each in others if each.member is not None]

    # When nothing may be served.

    def _if_serving(self, handler: _Handler, caller: Caller, request: Any) -> Any:
        """Without a lease from the directory, the pool may have values that have been removed."""
        removals = self._federation.removals if self._federation else None
        if type(request) in self.refused:
            return self._find_nothing(caller, request)
        if removals is None or removals.has_lease:
            return handler(caller, request)
        if removals.is_failing:
            return self._find_nothing(caller, request)

        def handle_after_renewal() -> Any:
            reply = (handler if removals.wait_for_lease() else self._find_nothing)(caller, request)
            return reply.action() if isinstance(reply, rpc.Blocking) else reply

        return rpc.Blocking(handle_after_renewal)

    def _find_nothing(self, caller: Caller, request: Any) -> Any:
        keys, count = split_keys(request.keys), self.counters.count
        match request:
            case messages.Reserve():
                self._holds.add(caller.connection, request.hold, Hold.of_misses(caller.name, keys))
                return pack([ABSENT] * len(keys))
            case messages.Pin():
                count(caller.tenant, misses=len(keys) * request.is_get)
                return pack([[ABSENT] * len(keys), [0] * len(keys)])
        count(caller.tenant, lookups=len(keys), lookup_misses=len(keys))
        is_prefix = isinstance(request, messages.Lookup | messages.LeasePrefix)
        return 0 if is_prefix else [False] * len(keys)
