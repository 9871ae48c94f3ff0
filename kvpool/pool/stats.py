"""The result of `Pool.stats`."""

from collections import Counter
from typing import Any

from kvpool.pool.counters import COUNTERS, Counters
from kvpool.pool.tiers import Tiers

_MAX_HOLDERS_SHOWN = 100


def read_stats(
    tiers: Tiers, counters: Counters, connected: list[str], only_tenant: str | None
) -> dict[str, Any]:
    """`connected` has each client's tenant. With `only_tenant`, no other is named or counted."""
    store, disk, counts = tiers.store, tiers.disk, counters.by_tenant()
    holders = list(store.holders(only_tenant).items())[:_MAX_HOLDERS_SHOWN]
    names = {*counts, *tiers.tenants.private} if only_tenant is None else {only_tenant}
    totals = sum((counts[name] for name in names), Counter[str]())
    tenants = {
        name: {
            "used_bytes": store.index.used_by.get(name, 0),
            "disk_used_bytes": disk.index.used_by.get(name, 0) if disk else 0,
            "share_bytes": store.index.limits_of(name).share_bytes,
            "quota_bytes": store.space.room_of(name),
            **{each: counts[name][each] for each in COUNTERS},
            "evictions": store.space.evictions[name],
        }
        for name in sorted(names)
    }
    return {
        "policy": tiers.policy,
        "capacity_bytes": store.space.capacity_bytes,
        "used_bytes": store.space.used_bytes,
        "pinned_bytes": store.index.pinned_bytes,
        "num_values": len(store.index.entries),
        **{each: totals[each] for each in COUNTERS},
        "evictions": store.space.evictions.copy().total()
        if only_tenant is None
        else store.space.evictions[only_tenant],
        "disk_capacity_bytes": disk.capacity_bytes if disk else 0,
        "disk_used_bytes": disk.used_bytes if disk else 0,
        "disk_values": len(disk.index.entries) if disk else 0,
        "disk_failures": disk.num_failures if disk else 0,
        "num_clients": sum(only_tenant in (None, each) for each in connected),
        "holders": dict(holders),
        "tenants": tenants,
    }
