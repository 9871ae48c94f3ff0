"""Eviction policies. A policy gives each block a *kind*, and a score by its kind and age.

The index evicts the block with the lowest score.
"""

from array import array

import numpy as np
from xxhash import xxh3_64_intdigest

_NUM_KINDS = 9
_HORIZON = 256  # in epochs. Older blocks are evicted first
_EPOCHS_PER_FILL = 8
_MIN_EPOCH_USES = 64
_DECAY = 0.998  # the share of the statistics that is kept from one epoch to the next
_PRIOR_HITS = 10  # with this many hits, a kind's own hit rate weighs as much as the overall rate
_GHOSTS_PER_BLOCK = 8

_AGES = np.arange(_HORIZON)


class Lru:
    """Least recently used. All blocks have one kind, so the oldest in the queue is evicted."""

    num_kinds = 1

    def on_added(self, key: bytes, next_kind: int | None) -> tuple[int, int]:
        """Return a new block's kind and epoch. `next_kind` is that of its chain's next block."""
        return 0, 0

    def on_hit(self, kind: int, epoch: int) -> tuple[int, int]:
        return 0, 0

    def on_evicted(self, key: bytes, kind: int, epoch: int, num_held: int) -> None:
        pass

    def on_removed(self, kind: int, epoch: int) -> None:
        pass

    def advance(self, num_uses: int, num_held: int) -> None:
        pass

    def score(self, kind: int, epoch: int) -> float:
        return 0


class Adaptive(Lru):
    """Measures how often blocks of each kind and age are used again, and keeps the likeliest.

    Kind 0 is the last block of a chain, used once. Kind n is any other block that has been used n
    times. Time is counted in uses: an *epoch* has as many uses as an eighth of the stored blocks.
    An evicted block leaves a *ghost* of 8 bytes in a hash table. If the block is added again, the
    ghost counts that as a hit and restores its kind. If all kinds have the same hit rates, only the
    age matters, as in LRU.
    """

    num_kinds = _NUM_KINDS

    def __init__(self) -> None:
        self._epoch = self._uses = 0
        self._waiting = _zeros()  # blocks and ghosts, by the epoch of their last use and by kind
        self._new_hits = _zeros()  # in this epoch, by age and kind
        self._hits, self._chances = np.zeros((2, _HORIZON, _NUM_KINDS))
        self._scores: list[list[float]] = [[-age] * _NUM_KINDS for age in range(_HORIZON)]
        self._ghosts = array("Q", [0])
        # Ages within about 25% of each other share their statistics.
        log_ages = np.log1p(_AGES)
        smoothing = np.exp(-(((log_ages[:, None] - log_ages) / 0.25) ** 2) / 2)
        # BLAS would give one large product to its threads, which then spin and take a core.
        # Subnormal weights would make it many times slower.
        self._smoothing = np.where(smoothing > 1e-100, smoothing, 0).reshape(8, -1, _HORIZON)

    def on_added(self, key: bytes, next_kind: int | None) -> tuple[int, int]:
        # A block's kind is never below that of the next block, which depends on it.
        kind = 0 if next_kind is None else max(1, next_kind)
        slot, tag = self._hash(key)
        if (ghost := self._ghosts[slot]) and ghost >> 40 == tag:
            self._ghosts[slot] = 0
            kind = max(kind, self._count_hit(*_kind_and_epoch(ghost)))
        return self._enter(kind)

    def on_hit(self, kind: int, epoch: int) -> tuple[int, int]:
        return self._enter(self._count_hit(kind, epoch))

    def on_evicted(self, key: bytes, kind: int, epoch: int, num_held: int) -> None:
        if 2 * len(self._ghosts) < _GHOSTS_PER_BLOCK * num_held:
            self._ghosts = array("Q", bytes(8 * max(_GHOSTS_PER_BLOCK * num_held, 1 << 16)))
        slot, tag = self._hash(key)
        if displaced := self._ghosts[slot]:
            self.on_removed(*_kind_and_epoch(displaced))
        self._ghosts[slot] = tag << 40 | epoch << 4 | kind

    def on_removed(self, kind: int, epoch: int) -> None:
        if self._epoch - epoch < _HORIZON:
            self._waiting[epoch % _HORIZON][kind] -= 1

    def advance(self, num_uses: int, num_held: int) -> None:
        self._uses += num_uses
        if self._uses >= max(num_held // _EPOCHS_PER_FILL, _MIN_EPOCH_USES):
            self._update_scores()
            self._epoch, self._uses = self._epoch + 1, 0
            self._waiting[self._epoch % _HORIZON], self._new_hits = [0] * _NUM_KINDS, _zeros()

    def score(self, kind: int, epoch: int) -> float:
        age = self._epoch - epoch
        return self._scores[age][kind] if age < _HORIZON else -age

    def _hash(self, key: bytes) -> tuple[int, int]:
        """Return a ghost's slot and a 24-bit tag. A caller's key need not be a good hash."""
        mixed = xxh3_64_intdigest(key)
        return mixed % len(self._ghosts), mixed >> 40

    def _count_hit(self, kind: int, epoch: int) -> int:
        if (age := self._epoch - epoch) < _HORIZON:
            self._waiting[epoch % _HORIZON][kind] -= 1
            self._new_hits[age][kind] += 1
        return min(max(kind, 1) + 1, _NUM_KINDS - 1)

    def _enter(self, kind: int) -> tuple[int, int]:
        self._waiting[self._epoch % _HORIZON][kind] += 1
        return kind, self._epoch

    def _update_scores(self) -> None:
        new_hits = np.array(self._new_hits)
        waiting = np.array(self._waiting)[(self._epoch - _AGES) % _HORIZON]
        self._hits = self._hits * _DECAY + new_hits
        self._chances = self._chances * _DECAY + waiting + new_hits
        hits, chances = (np.vstack(self._smoothing @ it) for it in (self._hits, self._chances))
        common = (hits.sum(axis=1) / (chances.sum(axis=1) + 1e-9) + 1e-12)[:, None]
        rates = (hits + _PRIOR_HITS) / (chances + _PRIOR_HITS / common)
        # The score is the best hit rate at this age or a later one, of this kind or a lower one.
        rates = np.maximum.accumulate(np.maximum.accumulate(rates[::-1])[::-1], axis=1)
        self._scores = (rates - _AGES[:, None] * 1e-12).tolist()


def _zeros() -> list[list[int]]:
    return [[0] * _NUM_KINDS for _ in range(_HORIZON)]


def _kind_and_epoch(ghost: int) -> tuple[int, int]:
    """From its highest bit, a ghost has 24 bits of tag, 36 of epoch and 4 of kind."""
    return ghost % 2**4, (ghost >> 4) % 2**36


POLICIES: dict[str, type[Lru]] = {"adaptive": Adaptive, "lru": Lru}
