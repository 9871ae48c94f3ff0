"""Eviction policies. A policy gives each block a *kind*, and says what it is worth at its age."""

from array import array

import numpy as np

_NUM_KINDS = 9
_HORIZON = 256  # epochs; older blocks are worth nothing
_EPOCHS_PER_FILL = 8
_MIN_EPOCH_USES = 64
_MEMORY = 0.998  # of what has been learnt, from one epoch to the next
_PRIOR_HITS = 10  # that a kind needs before its own rate counts as much as the common one
_GHOSTS_PER_BLOCK = 8

_AGES = np.arange(_HORIZON)


class Lru:
    """One kind, so the block that has gone unused longest goes first."""

    num_kinds = 1

    def on_added(self, key: bytes, next_kind: int | None) -> tuple[int, int]:
        """`next_kind` is that of the next block in its chain. Returns its kind and its epoch."""
        return 0, 0

    def on_hit(self, kind: int, epoch: int) -> tuple[int, int]:
        return 0, 0

    def on_evicted(self, key: bytes, kind: int, epoch: int, num_held: int) -> None:
        pass

    def on_removed(self, kind: int, epoch: int) -> None:
        pass

    def advance(self, num_uses: int, num_held: int) -> None:
        pass

    def worth(self, kind: int, epoch: int) -> float:
        return 0


class Adaptive(Lru):
    """Learns how often blocks of each kind and age are used again, and keeps the likeliest.

    Kind 0 is the last block of a chain, seen once; kind n is any other that has been used n times.
    Time is counted in uses, and an *epoch* is an eighth of a fill. An evicted block leaves a
    *ghost* of 8 bytes in a hash table, so that its return is seen, and its count goes on. Where the
    kinds turn out alike, age alone decides, and this is LRU.
    """

    num_kinds = _NUM_KINDS

    def __init__(self) -> None:
        self._epoch = self._uses = 0
        self._waiting = _zeros()  # blocks and ghosts, by the epoch of their last use and by kind
        self._new_hits = _zeros()  # in this epoch, by age and kind
        self._hits, self._chances = np.zeros((2, _HORIZON, _NUM_KINDS))
        self._worth: list[list[float]] = [[-age] * _NUM_KINDS for age in range(_HORIZON)]
        self._ghosts = array("Q", [0])
        # Ages within about a quarter of each other pool their evidence.
        log_ages = np.log1p(_AGES)
        self._blur = np.exp(-(((log_ages[:, None] - log_ages) / 0.25) ** 2) / 2)

    def on_added(self, key: bytes, next_kind: int | None) -> tuple[int, int]:
        kind = 0 if next_kind is None else max(1, next_kind)  # never below what depends on it
        slot, mark = self._place(key)
        if (ghost := self._ghosts[slot]) and ghost >> 40 == mark:
            self._ghosts[slot] = 0
            kind = max(kind, self._note_hit(*_kind_and_epoch(ghost)))
        return self._enter(kind)

    def on_hit(self, kind: int, epoch: int) -> tuple[int, int]:
        return self._enter(self._note_hit(kind, epoch))

    def on_evicted(self, key: bytes, kind: int, epoch: int, num_held: int) -> None:
        if 2 * len(self._ghosts) < _GHOSTS_PER_BLOCK * num_held:
            self._ghosts = array("Q", bytes(8 * max(_GHOSTS_PER_BLOCK * num_held, 1 << 16)))
        slot, mark = self._place(key)
        if displaced := self._ghosts[slot]:
            self.on_removed(*_kind_and_epoch(displaced))
        self._ghosts[slot] = mark << 40 | epoch << 4 | kind

    def on_removed(self, kind: int, epoch: int) -> None:
        if self._epoch - epoch < _HORIZON:
            self._waiting[epoch % _HORIZON][kind] -= 1

    def advance(self, num_uses: int, num_held: int) -> None:
        self._uses += num_uses
        if self._uses >= max(num_held // _EPOCHS_PER_FILL, _MIN_EPOCH_USES):
            self._learn()
            self._epoch, self._uses = self._epoch + 1, 0
            self._waiting[self._epoch % _HORIZON], self._new_hits = [0] * _NUM_KINDS, _zeros()

    def worth(self, kind: int, epoch: int) -> float:
        age = self._epoch - epoch
        return self._worth[age][kind] if age < _HORIZON else -age

    def _place(self, key: bytes) -> tuple[int, int]:
        """A slot, and 24 bits to know the key by. A caller's 16 bytes need not be well mixed."""
        mixed = int.from_bytes(key) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % (2**127 - 1)
        return mixed % len(self._ghosts), mixed >> 103

    def _note_hit(self, kind: int, epoch: int) -> int:
        if (age := self._epoch - epoch) < _HORIZON:
            self._waiting[epoch % _HORIZON][kind] -= 1
            self._new_hits[age][kind] += 1
        return min(max(kind, 1) + 1, _NUM_KINDS - 1)

    def _enter(self, kind: int) -> tuple[int, int]:
        self._waiting[self._epoch % _HORIZON][kind] += 1
        return kind, self._epoch

    def _learn(self) -> None:
        new_hits = np.array(self._new_hits)
        waiting = np.array(self._waiting)[(self._epoch - _AGES) % _HORIZON]
        self._hits = self._hits * _MEMORY + new_hits
        self._chances = self._chances * _MEMORY + waiting + new_hits
        hits, chances = self._blur @ self._hits, self._blur @ self._chances
        common = (hits.sum(axis=1) / (chances.sum(axis=1) + 1e-9) + 1e-12)[:, None]
        rates = (hits + _PRIOR_HITS) / (chances + _PRIOR_HITS / common)
        # A block is worth the best rate that is still ahead of it, and no less than a lower kind.
        rates = np.maximum.accumulate(np.maximum.accumulate(rates[::-1])[::-1], axis=1)
        self._worth = (rates - _AGES[:, None] * 1e-12).tolist()


def _zeros() -> list[list[int]]:
    return [[0] * _NUM_KINDS for _ in range(_HORIZON)]


def _kind_and_epoch(ghost: int) -> tuple[int, int]:
    """From the top, a ghost has 24 bits of its key, 36 of its epoch and 4 of its kind."""
    return ghost % 2**4, (ghost >> 4) % 2**36


POLICIES: dict[str, type[Lru]] = {"adaptive": Adaptive, "lru": Lru}
