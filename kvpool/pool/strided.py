"""Saves and loads the blocks of another engine's paged cache, given only its arrays' strides."""

from collections.abc import Sequence

import numpy as np

from hixl.base.arrays import Array
from hixl.errors import UsageError
from kvpool.keys import KEY_BYTES, digest
from kvpool.pool.client import Client
from kvpool.pool.options import BlockInfo
from kvpool.pool.values import Extents


class StridedBlocks:
    """A value is a digest of the layout, and then the block's bytes of each array in memory order.

    Only whole blocks are moved, because an engine may order the bytes within a block in any way.
    """

    def __init__(self, arrays: Sequence[Array], num_blocks: int) -> None:
        """The first axis of each array counts blocks, or equal parts of blocks."""
        self._arrays, self._num_blocks = arrays, num_blocks
        starts, pitches, lengths, layout = [], [], [], []
        for array in arrays:
            if not array.ndim or len(array) % num_blocks or min(array.strides) < 0:
                raise UsageError(
                    f"an array of shape {array.shape} does not hold {num_blocks} blocks"
                )
            parts = len(array) // num_blocks
            offsets, nbytes, order = _contiguous_runs(array[:parts])
            starts += (array.ctypes.data + offsets).tolist()
            pitches += [parts * array.strides[0]] * len(offsets)
            lengths += [nbytes] * len(offsets)
            layout.append((str(array.dtype), array[:parts].shape, order))
        self._starts, self._pitches, self._lengths = map(np.array, (starts, pitches, lengths))
        self._layout_digest = np.frombuffer(digest(repr(layout).encode(), b"layout"), np.uint8)

    def save(
        self,
        client: Client,
        keys: list[bytes],
        blocks: Sequence[int],
        version: str,
        info: BlockInfo | None = None,
    ) -> None:
        digests = np.tile(self._layout_digest, (len(blocks), 1))
        client.put(keys, self._extents(blocks, digests), version=version, wait_s=0, info=info)

    def load(self, client: Client, keys: list[bytes], blocks: Sequence[int]) -> list[bool]:
        """Return which blocks now hold their KV. The other blocks may have been overwritten."""
        digests = np.zeros((len(blocks), KEY_BYTES), np.uint8)
        found = client.get(keys, self._extents(blocks, digests))  # a miss may be partly written
        has_layout = (digests == self._layout_digest).all(axis=1).tolist()
        return list(map(min, found, has_layout))

    def _extents(self, blocks: Sequence[int], digests: Array) -> Extents:
        if not all(0 <= block < self._num_blocks for block in blocks):
            raise UsageError(f"the cache has {self._num_blocks} blocks, not all of {blocks}")
        pieces = self._starts + np.array(blocks, np.int64)[:, None] * self._pitches
        addresses = np.column_stack(
            [digests.ctypes.data + KEY_BYTES * np.arange(len(blocks)), pieces]
        )
        lengths = np.tile([KEY_BYTES, *self._lengths], len(blocks))
        return Extents(addresses.ravel(), lengths, [addresses.shape[1]] * len(blocks))


def _contiguous_runs(block: Array) -> tuple[Array, int, list[int]]:
    """Return the runs' offsets, their common size, and the block's axes from the innermost."""
    order = sorted(
        (a for a in range(block.ndim) if block.shape[a] > 1), key=block.strides.__getitem__
    )
    offsets, nbytes = np.zeros(1, np.int64), block.itemsize
    for axis in order:
        if len(offsets) == 1 and block.strides[axis] == nbytes:
            nbytes *= block.shape[axis]
        else:
            offsets = (
                block.strides[axis] * np.arange(block.shape[axis])[:, None] + offsets
            ).ravel()
    return offsets, nbytes, order
