"""The pool's handlers for the requests of this host's clients.

A handler runs on the RPC reactor's thread. Whatever touches the disk, the network, all keys or
many new pages is returned as `rpc.Blocking`, so that it delays no other client.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import psutil

from hixl import rpc
from hixl.base.arrays import Array
from hixl.base.units import format_bytes
from hixl.errors import UsageError
from kvpool.errors import PoolFullError
from kvpool.keys import VERSION_BYTES
from kvpool.pool import messages
from kvpool.pool.federation import Federation
from kvpool.pool.holds import Holds, split_keys
from kvpool.pool.messages import ABSENT, PRESENT, pack, unpack
from kvpool.pool.removal_sync import RemovalSync
from kvpool.pool.store import Hold, Removal
from kvpool.pool.tiers import GROWTH_BYTES, Tiers

_REMOVAL_WAIT_S = 30.0  # after this, a put goes ahead, and the removal takes its values too


class Service:
    def __init__(
        self, tiers: Tiers, federation: Federation | None, stats: Callable[[], dict[str, Any]]
    ) -> None:
        self.clients: dict[rpc.Connection, str] = {}  # with the name that `stats` shows
        self._tiers, self._federation = tiers, federation
        self._holds = Holds(tiers.store)
        self.handlers: dict[type, rpc.Handler] = {
            messages.MapMemory: self._map_memory,
            messages.Lookup: self._lookup,
            messages.Contains: self._contains,
            messages.Pin: self._pin,
            messages.Reserve: self._reserve,
            messages.Commit: self._commit,
            messages.Release: self._release,
            messages.Remove: self._remove,
            messages.Invalidate: self._invalidate,
            messages.GetStats: lambda client, request: stats(),
        }
        if federation is not None:
            without_lease: rpc.Handlers = {
                messages.Lookup: lambda client, request: 0,
                messages.Contains: lambda client, request: [False] * len(split_keys(request.keys)),
                messages.Pin: self._miss_all,
                messages.Reserve: self._reserve_nothing,
            }
            for kind, otherwise in without_lease.items():
                self.handlers[kind] = partial(
                    _handle_with_lease, federation.removals, self.handlers[kind], otherwise
                )

    def on_disconnect(self, client: rpc.Connection) -> None:
        self.clients.pop(client, None)
        self._holds.release_all(client)

    def _map_memory(self, client: rpc.Connection, request: messages.MapMemory) -> rpc.WithFds:
        self.clients[client] = client.name
        with suppress(psutil.Error):
            command = " ".join(map(os.path.basename, psutil.Process(client.pid).cmdline()[:2]))
            self.clients[client] += f" ({command.encode(errors='replace').decode():.60})"
        with ExitStack() as on_failure:
            writable = self._tiers.segment.reopen(True)
            on_failure.callback(os.close, writable)
            readable = self._tiers.segment.reopen(False)
            on_failure.pop_all()
        return rpc.WithFds([writable, readable])

    def _lookup(self, client: rpc.Connection, request: messages.Lookup) -> int | rpc.Blocking:
        keys = split_keys(request.keys)
        count = self._tiers.count_leading(keys)
        if self._federation is None or count == len(keys):
            return count
        return rpc.Blocking(lambda: count + [*self._on_any_host(keys[count:]), False].index(False))

    def _contains(
        self, client: rpc.Connection, request: messages.Contains
    ) -> list[bool] | rpc.Blocking:
        keys = split_keys(request.keys)
        here = list(map(self._tiers.has, keys))
        if self._federation is None or all(here):
            return here
        return rpc.Blocking(partial(self._on_any_host, keys))

    def _pin(self, client: rpc.Connection, request: messages.Pin) -> bytes | rpc.Blocking:
        keys, owner = split_keys(request.keys), self.clients.get(client, client.name)
        hold = self._holds.add(client, request.hold, self._tiers.pin(keys, owner))
        if (self._tiers.disk or self._federation) and None in hold.entries:
            return rpc.Blocking(partial(self._fetch_missing, hold))
        return self._describe_pins(hold)

    def _miss_all(self, client: rpc.Connection, request: messages.Pin) -> bytes:
        return self._describe_pins(Hold.of_misses(client.name, split_keys(request.keys)))

    def _reserve_nothing(self, client: rpc.Connection, request: messages.Reserve) -> bytes:
        self._holds.add(client, request.hold, Hold.of_misses(client.name, []))
        return pack([ABSENT] * len(split_keys(request.keys)))

    def _reserve(self, client: rpc.Connection, request: messages.Reserve) -> bytes | rpc.Blocking:
        store, keys = self._tiers.store, split_keys(request.keys)
        if len(request.sizes) != 8 * len(keys) or len(request.version) != VERSION_BYTES:
            raise UsageError("the sizes or the version do not match the keys")
        sizes = unpack(request.sizes).tolist()
        for nbytes in (min(sizes, default=0), max(sizes, default=0)):
            if not 0 <= nbytes <= store.capacity_bytes:
                raise UsageError(
                    f"a value of {nbytes} bytes cannot fit a pool of {store.capacity_bytes}"
                )
        removals = store.removals_against(keys, request.version) if store.removals else []
        if not removals and self._tiers.growth_for(sum(sizes)) <= GROWTH_BYTES:
            return self._make_drafts(client, request, keys, sizes, store.reserve)

        def reserve_slowly() -> bytes:
            store.wait_for(removals, _REMOVAL_WAIT_S)
            return self._make_drafts(client, request, keys, sizes, self._tiers.reserve)

        return rpc.Blocking(reserve_slowly)

    def _make_drafts(
        self,
        client: rpc.Connection,
        request: messages.Reserve,
        keys: list[bytes],
        sizes: list[int],
        reserve: Callable[[Hold, list[tuple[int, int, bytes]]], None],
    ) -> bytes:
        store, owner = self._tiers.store, self.clients.get(client, client.name)
        hold = self._holds.add(client, request.hold, store.hold(keys, owner, is_use=False))
        offsets = [PRESENT if entry else ABSENT for entry in hold.entries]
        missing = hold.missing()
        reserve(hold, [(at, sizes[at], request.version) for at in missing])
        if missing and not hold.drafts and (holders := list(store.holders(hold).items())):
            self._holds.release(client, request.hold)
            listed = ", ".join(f"{who} holds {format_bytes(n)}" for who, n in holders[:8])
            room = f"{sizes[missing[0]]} bytes in the pool's {format_bytes(store.capacity_bytes)}"
            raise PoolFullError(f"no room for {room}: {listed}")
        for position, draft in hold.drafts.items():
            offsets[position] = draft.offset
        return pack(offsets)

    def _commit(self, client: rpc.Connection, request: messages.Commit) -> rpc.Blocking | None:
        hold = self._holds.get(client, request.hold)

        def commit() -> None:
            self._tiers.commit(hold)
            self._holds.release(client, request.hold)

        if self._tiers.disk is not None:
            return rpc.Blocking(commit)
        commit()
        return None

    def _release(self, client: rpc.Connection, message: messages.Release) -> None:
        self._holds.release(client, message.hold)

    def _remove(self, client: rpc.Connection, request: messages.Remove) -> rpc.Blocking:
        keys = split_keys(request.keys)

        def remove() -> list[bool]:
            removed = self._remove_everywhere(request.keys, b"")
            return [key in removed for key in keys]

        return rpc.Blocking(remove)

    def _invalidate(self, client: rpc.Connection, request: messages.Invalidate) -> rpc.Blocking:
        if len(request.version) != VERSION_BYTES:
            raise UsageError(f"a version has {VERSION_BYTES} bytes")
        return rpc.Blocking(lambda: len(self._remove_everywhere(b"", request.version)))

    def _on_any_host(self, keys: list[bytes]) -> list[bool]:
        assert self._federation is not None
        here: Array = np.fromiter(map(self._tiers.has, keys), bool)
        found: list[bool] = np.any([here, *self._federation.locate(keys).values()], 0).tolist()
        return found

    def _fetch_missing(self, hold: Hold) -> bytes:
        self._tiers.load_from_disk(hold)
        if self._federation is not None:
            self._tiers.promote(hold, "remote_hits", self._federation.fill)
        return self._describe_pins(hold)

    def _describe_pins(self, hold: Hold) -> bytes:
        sizes = [entry.nbytes if entry else 0 for entry in hold.entries]
        num_misses = hold.entries.count(None)
        self._tiers.count(hits=len(sizes) - num_misses, misses=num_misses, got_bytes=sum(sizes))
        return pack([[entry.offset if entry else ABSENT for entry in hold.entries], sizes])

    def _remove_everywhere(self, keys: bytes, version: bytes) -> set[bytes]:
        if self._federation is not None:
            return self._federation.removals.remove(keys, version)
        versions = frozenset([version] if version else [])
        return self._tiers.remove(Removal(frozenset(split_keys(keys)), versions))


def _handle_with_lease(
    removals: RemovalSync,
    handler: rpc.Handler,
    otherwise: rpc.Handler,
    client: rpc.Connection,
    request: Any,
) -> Any:
    """Without a lease, the pool may have values that another host has removed."""
    if removals.has_lease:
        return handler(client, request)
    if removals.is_failing:
        return otherwise(client, request)

    def handle_after_renewal() -> Any:
        reply = (handler if removals.wait_for_lease() else otherwise)(client, request)
        return reply.action() if isinstance(reply, rpc.Blocking) else reply

    return rpc.Blocking(handle_after_renewal)
