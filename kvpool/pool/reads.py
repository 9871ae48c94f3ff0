"""The handlers of lookups, leases and gets."""

import time
from collections.abc import Callable
from itertools import compress
from operator import not_
from typing import Any

import numpy as np

from hixl import rpc
from kvpool.pool import messages
from kvpool.pool.caller import Caller
from kvpool.pool.connection_holds import Holds, check_ttl
from kvpool.pool.counters import Counters, slowest_tier
from kvpool.pool.federation import Federation
from kvpool.pool.messages import pack
from kvpool.pool.pins import PinKind
from kvpool.pool.tiers import Tiers


class Reads:
    def __init__(
        self, tiers: Tiers, federation: Federation | None, holds: Holds, counters: Counters
    ) -> None:
        self._tiers, self._federation = tiers, federation
        self._holds, self._counters = holds, counters

    def lookup(self, caller: Caller, request: messages.Lookup) -> Any:
        began, keys = time.perf_counter(), caller.keys(request.keys)

        def reply(found: list[bool]) -> int:
            count = _count_leading(found)
            self._count_lookup(caller, began, keys[:count], len(keys))
            return count

        return self._search(keys, reply)

    def contains(self, caller: Caller, request: messages.Contains) -> Any:
        began, keys = time.perf_counter(), caller.keys(request.keys)

        def reply(found: list[bool]) -> list[bool]:
            if request.read_pin_s:
                self._tiers.store.pin(PinKind.READ, keys, check_ttl(request.read_pin_s))
            self._count_lookup(caller, began, list(compress(keys, found)), len(keys))
            return found

        return self._search(keys, reply)

    def touch(self, caller: Caller, request: messages.Touch) -> list[bool]:
        keys = caller.keys(request.keys)
        if self._tiers.disk is not None:
            self._tiers.disk.touch(keys)
        return self._tiers.has(keys)

    def lease(self, caller: Caller, request: messages.LeasePrefix) -> int | rpc.Blocking:
        began, keys = time.perf_counter(), caller.keys(request.keys)
        tiers, federation, ttl_s = self._tiers, self._federation, check_ttl(request.ttl_s)

        def lease() -> int:
            wanted = keys[: _count_leading(self._on_any_host(keys, tiers.has(keys)))]
            hold, leased = tiers.lease(wanted, caller.name, caller.tenant)
            self._holds.add(caller.connection, request.hold, hold)
            if federation and (elsewhere := [key for key in wanted if key not in leased]):
                leased |= federation.lease(hold, elsewhere, ttl_s)
            self._holds.release_later(caller.connection, request.hold, ttl_s)
            count = _count_leading([key in leased for key in wanted])
            self._count_lookup(caller, began, keys[:count], len(keys))
            return count

        return rpc.Blocking(lease) if tiers.disk or federation else lease()

    def pin(self, caller: Caller, request: messages.Pin) -> bytes | rpc.Blocking:
        began, keys = time.perf_counter(), caller.keys(request.keys)
        tiers, federation = self._tiers, self._federation
        hold = tiers.pin(keys, caller.name, caller.tenant)
        self._holds.add(caller.connection, request.hold, hold)

        def reply(num_from_disk: int = 0, num_remote: int = 0) -> bytes:
            sizes, num_missing = hold.sizes(), hold.entries.count(None)
            if request.read_pin_s and not tiers.is_draining:
                tiers.store.pin(PinKind.READ, keys, check_ttl(request.read_pin_s))
            amounts = {
                "hits": len(keys) - num_missing,
                "misses": 0 if hold.lacks_room and request.may_retry else num_missing,
                "disk_hits": num_from_disk,
                "remote_hits": num_remote,
                "got_bytes": sum(sizes),
            }
            operation, amounts = ("get", amounts) if request.is_get else ("prefetch", {})
            tier = slowest_tier(num_from_disk, num_remote)
            self._counters.record(caller.tenant, operation, tier, began, **amounts)
            return pack([hold.offsets(), sizes])

        def fetch() -> bytes:
            num_from_disk = tiers.load_from_disk(hold)
            return reply(num_from_disk, tiers.promote(hold, federation.fill) if federation else 0)

        is_slow = (tiers.disk or federation) and None in hold.entries
        return rpc.Blocking(fetch) if is_slow else reply()

    def _search(self, keys: list[bytes], reply: Callable[[list[bool]], Any]) -> Any:
        """Pass to `reply` which keys any tier has. Other hosts are asked on a thread."""
        here = self._tiers.has(keys)
        if self._federation is None or all(here):
            return reply(here)
        return rpc.Blocking(lambda: reply(self._on_any_host(keys, here)))

    def _on_any_host(self, keys: list[bytes], here: list[bool]) -> list[bool]:
        if self._federation is None or all(here):
            return here
        rows = [np.array(here), *self._federation.locate(keys).values()]
        found: list[bool] = np.any(rows, 0).tolist()
        return found

    def _count_lookup(self, caller: Caller, began: float, hits: list[bytes], asked: int) -> None:
        tiers, num_on_disk, num_remote = self._tiers, 0, 0
        if tiers.disk or self._federation:
            slower = list(compress(hits, map(not_, tiers.in_memory(hits))))
            num_on_disk = sum(tiers.on_disk(slower))
            num_remote = len(slower) - num_on_disk if self._federation else 0
        self._counters.record(
            caller.tenant,
            "lookup",
            slowest_tier(num_on_disk, num_remote),
            began,
            lookups=asked,
            lookup_misses=asked - len(hits),
            lookup_disk_hits=num_on_disk,
            lookup_remote_hits=num_remote,
        )


def _count_leading(found: list[bool]) -> int:
    return len(found) if all(found) else found.index(False)
