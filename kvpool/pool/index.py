"""The stored keys and their eviction order. It touches no data, so it can also replay a trace.

Keys come in *chains*: the blocks of one prompt, first to last. A block is useless without the
blocks before it, so a chain is always queued from its end, and its first block is evicted last.

Each tenant has its own order. Room is taken from the tenant that is furthest above its share.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from hixl.errors import UsageError
from kvpool.pool.policy import POLICIES
from kvpool.pool.table import Table


class Limits(NamedTuple):
    """One tenant's part of a tier."""

    share_bytes: int = 0
    quota_bytes: int = 1 << 62


_NO_LIMITS = Limits()


class Entry(msgspec.Struct, eq=False, gc=False):
    """One stored value. There may be millions, so each is itself the node of a linked list.

    The garbage collector does not see entries: visiting them all would stop the pool for 0.1 s.
    """

    key: bytes
    nbytes: int = 1
    offset: int = 0
    version: bytes = b""
    tenant: str = ""
    pins: int = 0
    is_indexed: bool = False
    kind: int = 0  # the policy sets `kind` and `epoch`
    epoch: int = 0
    older: Any = None  # both are entries while this is in a queue
    newer: Any = None

    def __repr__(self) -> str:
        return f"<entry {self.key.hex()}>"

    def unlink(self) -> None:
        if (older := self.older) is not None:
            older.newer, self.newer.older = self.newer, older
            self.older = self.newer = None


class Index:
    """Each kind of entry (see `policy.py`) has a queue, oldest first. Pinned ones are in none."""

    def __init__(self, policy: str, limits: Mapping[str, Limits] | None = None) -> None:
        if policy not in POLICIES:
            raise UsageError(f"policy is {policy!r}, but must be one of {', '.join(POLICIES)}")
        self.entries: Table[Entry] = Table()
        self.limits = limits or {}
        self.pinned_bytes = self.used_bytes = 0
        self.used_by: dict[str, int] = {}  # the bytes of each tenant that has any
        self._policy = POLICIES[policy]()
        kinds = range(self._policy.num_kinds)
        self._queues: dict[str, list[Entry]] = defaultdict(lambda: [_new_queue() for _ in kinds])
        weakref.finalize(self, _unlink_all, self._queues).atexit = False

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

    def pin(self, chain: Sequence[Entry]) -> None:
        """Protect entries from eviction. They need not have been added yet."""
        nbytes = 0
        for entry in chain:
            if not entry.pins:
                entry.unlink()
                nbytes += entry.nbytes
            entry.pins += 1
        self.pinned_bytes += nbytes

    def unpin(self, chain: Sequence[Entry]) -> list[Entry]:
        """Returns the entries that are now neither pinned nor in the index, and can be freed."""
        unused, nbytes, queues = [], 0, self._queues
        for entry in reversed(chain):
            entry.pins -= 1
            if not entry.pins:
                nbytes += entry.nbytes
                if entry.is_indexed:
                    entry.newer = end = queues[entry.tenant][entry.kind]
                    entry.older = end.older
                    end.older.newer = end.older = entry
                else:
                    unused.append(entry)
        self.pinned_bytes -= nbytes
        return unused

    def use(self, pinned: Sequence[Entry]) -> None:
        """Count a hit on each entry."""
        for entry in pinned:
            entry.kind, entry.epoch = self._policy.on_hit(entry.kind, entry.epoch)
        self._policy.advance(len(pinned), len(self.entries))

    def add(self, pinned: Sequence[Entry]) -> None:
        """Add the entries whose keys are not in the index yet."""
        kind = None
        for entry in reversed(pinned):
            if self.entries.add(entry.key, entry):
                entry.is_indexed = True
                entry.kind, entry.epoch = kind, _ = self._policy.on_added(entry.key, kind)
        self._policy.advance(len(pinned), len(self.entries))

    def remove(self, entry: Entry) -> None:
        self._drop(entry)
        self._policy.on_removed(entry.kind, entry.epoch)

    def evict(self, tenant: str = "", nbytes: int = 0) -> Entry | None:
        """Remove an entry to make room for `nbytes` of a tenant. None if none may be evicted."""
        is_alone = len(self.used_by) == (tenant in self.used_by)
        if is_alone or self.exceeds_quota(tenant, nbytes):
            victim = self._least_useful(tenant)
        else:
            victim = self._least_deserved(tenant, nbytes)
        if victim is not None:
            self._drop(victim)
            self._policy.on_evicted(victim.key, victim.kind, victim.epoch, len(self.entries))
        return victim

    def _least_useful(self, tenant: str) -> Entry | None:
        score, victim, lowest = self._policy.score, None, math.inf
        for end in self._queues[tenant]:
            if (oldest := end.newer) is not end and (
                its := score(oldest.kind, oldest.epoch)
            ) < lowest:
                victim, lowest = oldest, its
        return victim

    def _least_deserved(self, tenant: str, nbytes: int) -> Entry | None:
        excess = {
            name: used - self.limits_of(name).share_bytes + (nbytes if name == tenant else 0)
            for name, used in self.used_by.items()
        }
        for name in sorted(excess, key=excess.__getitem__, reverse=True):
            victim = self._least_useful(name)
            if victim is not None and (name == tenant or victim.nbytes <= excess[name]):
                return victim
        return None

    def _drop(self, entry: Entry) -> None:
        del self.entries[entry.key]
        entry.is_indexed = False
        entry.unlink()


def _new_queue() -> Entry:
    """Return the end of an empty queue, which is a ring."""
    end = Entry(b"")
    end.older = end.newer = end
    return end


def _unlink_all(queues: dict[str, list[Entry]]) -> None:
    for entry in (end for ends in queues.values() for end in ends):
        while entry.newer is not None:
            entry.older, entry.newer, entry = None, None, entry.newer
