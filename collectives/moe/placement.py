"""Which rank holds which experts.

A *seat* is one copy of an expert on one rank. Seats are numbered rank by rank. Shared experts
take the ids after the routed ones.
"""

import hashlib
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from collectives.api.arguments import as_integer
from hixl.base.arrays import Array
from hixl.errors import UsageError

MAX_SEATS = 1 << 20


class Placement:
    def __init__(self, rank: int, size: int, num_routed: int, num_shared: int, given: Any) -> None:
        """`given` lists each rank's experts. Without it they are dealt out in even blocks."""
        self._rank, self.num_shared = rank, num_shared
        num_experts = num_routed + num_shared
        self._shared = np.arange(num_routed, num_experts)
        if given is None:
            blocks = np.array_split(np.arange(num_routed), size)
            given = [[*block, *self._shared] for block in blocks]
        self.by_rank = _checked(given, size, num_experts)
        self.digest = hashlib.blake2b(str(self.by_rank).encode(), digest_size=4).hexdigest()

        bounds = [0, *accumulate(map(len, self.by_rank))]
        self.own_seats = slice(bounds[rank], bounds[rank + 1])
        self.rank_of_seat = [r for r, experts in enumerate(self.by_rank) for _ in experts]
        self.expert_of_seat = np.array([e for experts in self.by_rank for e in experts])

        # Expert e has the `copies[e]` seats from `seats[first[e]]` on. Id -1 finds seat -1.
        self._seats = np.append(np.argsort(self.expert_of_seat, stable=True), -1).astype(np.int32)
        self._copies = np.append(np.bincount(self.expert_of_seat), 1)
        self._first = np.cumsum(self._copies) - self._copies
        for seat in range(bounds[rank], bounds[rank + 1]):
            if (expert := self.expert_of_seat[seat]) >= num_routed:  # so no token need leave for it
                self._seats[self._first[expert]], self._copies[expert] = seat, 1
        self._only_seat: Array | None = (
            self._seats[self._first] if self._copies.max() == 1 else None
        )

    def seat(self, expert_ids: Array, mask: Array | None) -> Array:
        """The seat for each slot of this rank's tokens, with a slot added per shared expert."""
        ids = expert_ids.astype(np.intp, copy=False)
        if self.num_shared:
            ids = np.hstack([ids, np.broadcast_to(self._shared, (len(ids), self.num_shared))])
        if mask is not None:
            shared = mask.any(axis=1, keepdims=True).repeat(self.num_shared, axis=1)
            ids = np.where(np.hstack([mask, shared]), ids, -1)
        if self._only_seat is not None:
            return self._only_seat[ids]
        # An expert's tokens take its copies in turn, and each rank begins with another.
        turns = _times_seen_before(ids.ravel()).reshape(ids.shape) + self._rank
        seats: Array = self._seats[self._first[ids] + turns % self._copies[ids]]
        return seats


def _times_seen_before(values: Array) -> Array:
    order = np.argsort(values, stable=True)
    ordered, times = values[order], np.empty_like(order)
    times[order] = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    return times


def _checked(given: Any, size: int, num_experts: int) -> tuple[tuple[int, ...], ...]:
    rows = list(given) if isinstance(given, Iterable) else []
    if len(rows) != size or not all(_is_list(row) for row in rows):
        raise UsageError(f"placement must have a list of experts for each of the {size} ranks")
    if sum(map(len, rows)) > MAX_SEATS:
        raise UsageError(f"placement has more than {MAX_SEATS} copies of experts")
    by_rank = tuple(tuple(as_integer("an expert's id", e) for e in row) for row in rows)
    placed, wanted = {e for row in by_rank for e in row}, set(range(num_experts))
    if strange := placed - wanted:
        ids = f"the ids are 0 to {num_experts - 1}"
        raise UsageError(f"placement has expert {min(strange)}, but {ids}")
    if missing := wanted - placed:
        others = f", nor for {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UsageError(f"placement has no rank for expert {min(missing)}{others}")
    return by_rank


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) == 1
