"""A tier's keys and their eviction order. It touches no data, so it can also replay a trace.

The native core keeps an order for each tenant: see `hixl/native/pool`. This file chooses the tenant
that gives up room, which is the one that is furthest above its share.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from hixl._native import PoolEntry, PoolIndex
from hixl.base.segment import round_up
from hixl.errors import UsageError

POLICIES = "adaptive", "lru"

Entry: TypeAlias = PoolEntry


class Limits(NamedTuple):
    """One tenant's part of a tier."""

    share_bytes: int = 0
    quota_bytes: int = 1 << 62


_NO_LIMITS = Limits()


class Index(PoolIndex):
    """One thread at a time may change it, and any thread may read `entries` meanwhile."""

    def __init__(self, policy: str, limits: Mapping[str, Limits] | None = None) -> None:
        if policy not in POLICIES:
            raise UsageError(f"policy is {policy!r}, but must be one of {', '.join(POLICIES)}")
        super().__init__(policy == "adaptive")
        self.limits = limits or {}
        self.used_bytes = 0
        self.used_by: dict[str, int] = {}  # the bytes of each tenant that has any

    def charge(self, tenant: str, nbytes: int) -> None:
        """Count space that a tenant has taken, or if `nbytes` is negative, has given back."""
        self.used_bytes += nbytes
        if used := self.used_by.get(tenant, 0) + nbytes:
            self.used_by[tenant] = used
        else:
            self.used_by.pop(tenant, None)

    def limits_of(self, tenant: str) -> Limits:
        return self.limits.get(tenant, _NO_LIMITS)

    def exceeds_quota(self, tenant: str, nbytes: int) -> bool:
        """Whether `nbytes` more would be too many for the tenant."""
        limits = self.limits.get(tenant)
        return limits is not None and self.used_by.get(tenant, 0) + nbytes > limits.quota_bytes

    def spare_bytes(self, tenant: str) -> int:
        """Return how much other tenants may evict of this one's: what exceeds its share."""
        return self.used_by.get(tenant, 0) - self.limits_of(tenant).share_bytes

    def victim_for(self, tenant: str, nbytes: int) -> Entry | None:
        """Return the entry to evict for `nbytes` of a tenant. None if none may be evicted."""
        is_alone = len(self.used_by) == (tenant in self.used_by)
        if is_alone or self.exceeds_quota(tenant, nbytes):
            return self.least_useful(tenant)
        excess = {name: self.spare_bytes(name) + nbytes * (name == tenant) for name in self.used_by}
        for name in sorted(excess, key=excess.__getitem__, reverse=True):
            victim = self.least_useful(name)
            if victim is not None and (name == tenant or victim.nbytes <= excess[name]):
                return victim
        return None


def taken_bytes(nbytes: int, alignment: int) -> int:
    """Return the memory that a value takes. Even an empty one has a place of its own."""
    return round_up(nbytes or 1, alignment)
