"""Which rank holds which experts.

A *physical expert* is one replica of an expert on one rank. Physical experts are numbered rank by
rank. The ids of the shared experts follow those of the routed experts.
"""

import hashlib
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from collectives.api.arguments import as_integer
from hixl.base.arrays import Array
from hixl.errors import UsageError

MAX_PHYSICAL_EXPERTS = 1 << 20


class Placement:
    def __init__(self, rank: int, size: int, num_routed: int, num_shared: int, given: Any) -> None:
        """`given` lists each rank's experts. If it is None, each rank gets an even block."""
        self._rank, self.num_routed, self.num_shared = rank, num_routed, num_shared
        num_experts = num_routed + num_shared
        self._shared = np.arange(num_routed, num_experts)
        if given is None:
            blocks = np.array_split(np.arange(num_routed), size)
            given = [[*block, *self._shared] for block in blocks]
        self.by_rank = _checked(given, size, num_experts)
        self.digest = hashlib.blake2b(str(self.by_rank).encode(), digest_size=4).hexdigest()

        bounds = [0, *accumulate(map(len, self.by_rank))]
        self.own_physical = slice(bounds[rank], bounds[rank + 1])
        self.rank_of_physical = [r for r, experts in enumerate(self.by_rank) for _ in experts]
        self.expert_of_physical = np.array([e for experts in self.by_rank for e in experts])

        # The replicas of expert e are `physical[first[e] : first[e] + copies[e]]`. The last entry
        # of each array maps id -1 to physical expert -1.
        by_expert = np.argsort(self.expert_of_physical, stable=True)
        self._physical = np.append(by_expert, -1).astype(np.int32)
        self._copies = np.append(np.bincount(self.expert_of_physical), 1)
        self._first = np.cumsum(self._copies) - self._copies
        for physical in range(bounds[rank], bounds[rank + 1]):
            # A rank uses its own replica of a shared expert, so that no token has to leave for it.
            if (expert := self.expert_of_physical[physical]) >= num_routed:
                self._physical[self._first[expert]], self._copies[expert] = physical, 1
        # A faster lookup, for when no expert has several replicas.
        self._physical_of_expert: Array | None = (
            self._physical[self._first] if self._copies.max() == 1 else None
        )

    def to_physical(self, expert_ids: Array, mask: Array | None) -> Array:
        """The physical expert for each slot of each token. Adds one slot per shared expert."""
        ids = expert_ids.astype(np.intp, copy=False)
        if self.num_shared:
            ids = np.hstack([ids, np.broadcast_to(self._shared, (len(ids), self.num_shared))])
        if mask is not None:
            shared = mask.any(axis=1, keepdims=True).repeat(self.num_shared, axis=1)
            ids = np.where(np.hstack([mask, shared]), ids, -1)
        if self._physical_of_expert is not None:
            return self._physical_of_expert[ids]
        # An expert's tokens go to its replicas round-robin. Each rank starts at another replica.
        replicas = _times_seen_before(ids.ravel()).reshape(ids.shape) + self._rank
        physical: Array = self._physical[self._first[ids] + replicas % self._copies[ids]]
        return physical


def _times_seen_before(values: Array) -> Array:
    order = np.argsort(values, stable=True)
    ordered, times = values[order], np.empty_like(order)
    times[order] = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    return times


def _checked(given: Any, size: int, num_experts: int) -> tuple[tuple[int, ...], ...]:
    rows = list(given) if isinstance(given, Iterable) else []
    if len(rows) != size or not all(_is_list(row) for row in rows):
        raise UsageError(f"placement must have a list of experts for each of the {size} ranks")
    if sum(map(len, rows)) > MAX_PHYSICAL_EXPERTS:
        raise UsageError(f"placement has more than {MAX_PHYSICAL_EXPERTS} physical experts")
    by_rank = tuple(tuple(as_integer("an expert's id", e) for e in row) for row in rows)
    placed, expected = {e for row in by_rank for e in row}, set(range(num_experts))
    if unknown := placed - expected:
        ids = f"the ids are 0 to {num_experts - 1}"
        raise UsageError(f"placement has expert {min(unknown)}, but {ids}")
    if missing := expected - placed:
        others = f", nor for {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UsageError(f"placement has no rank for expert {min(missing)}{others}")
    return by_rank


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) == 1
