"""The reference counts and the free list of a cache's blocks. It handles only integers."""

import heapq
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from hixl.base.arrays import Array
from hixl.base.locks import new_lock, refuse_reentry
from hixl.errors import UsageError
from kvpool.errors import OutOfBlocksError


class BlockAllocator:
    def __init__(self, num_blocks: int) -> None:
        self._counts = [0] * num_blocks
        # A heap: the lowest block is allocated first, so a sequence's blocks are often adjacent.
        self._free = list(range(num_blocks))
        self._lock = new_lock()

    @property
    def num_free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        if not isinstance(count, int | np.integer) or count < 0:
            raise UsageError(f"{count!r} is not a number of blocks")
        refuse_reentry(self._lock, "a cache")  # `change` is safe there, as `Claim.abort` needs
        with self._lock:
            if count > len(self._free):
                free = f"{len(self._free)} of {len(self._counts)} are free"
                raise OutOfBlocksError(f"{count} blocks were asked for, and {free}")
            blocks = [heapq.heappop(self._free) for _ in range(count)]
            for block in blocks:
                self._counts[block] = 1
        return blocks

    def references(self, block: int) -> int:
        return self._counts[block]

    def change(self, blocks: Iterable[int], step: int) -> None:
        """Add `step` to each block's reference count. After an error, no count has changed."""
        times = Counter(self.checked(blocks).tolist())
        with self._lock:
            for block, count in times.items():
                if self._counts[block] < max(1, -step * count):
                    raise UsageError(f"block {block} is not allocated, or has been released")
            for block, count in times.items():
                self._counts[block] += step * count
                if self._counts[block] == 0:
                    heapq.heappush(self._free, block)

    def check_distinct(self, blocks: Any) -> None:
        """Check the targets of a copy: a repeated block would silently be overwritten."""
        ids, times = np.unique(self.checked(blocks), return_counts=True)
        if (twice := ids[times > 1]).size:
            raise UsageError(f"block {twice[0]} is a target twice")

    def checked(self, blocks: Any) -> Array:
        array = np.asarray(blocks)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise UsageError(f"blocks must be a flat sequence of integers, not {blocks!r:.60}")
        if (outside := array[(array < 0) | (array >= len(self._counts))]).size:
            raise UsageError(f"there is no block {outside[0]}: the cache has {len(self._counts)}")
        return array.astype(np.int64)
