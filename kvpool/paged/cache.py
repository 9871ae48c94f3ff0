"""A paged KV cache, as programs see it."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

import hixl
from hixl.base.arrays import Array, as_array
from hixl.errors import MismatchError, UsageError
from kvpool.paged.memory import CacheMemory, copy
from kvpool.paged.planes import axis_lengths
from kvpool.paged.reshard import shared_heads
from kvpool.paged.spec import CacheSpec, check_compatible


class PagedCache:
    """KV memory that is divided into blocks of tokens, with a reference count for each block.

    A sequence's KV is in a list of blocks (its block table), in the order of its tokens. The
    constructor allocates zeroed memory on the current device. All methods are thread-safe.

    Args:
        spec: The cache's shape and layout.
        num_blocks: How many blocks to allocate.

    Attributes:
        spec: The cache's shape and layout.
        num_blocks: The number of blocks, free or not.

    Raises:
        UsageError: `spec` is not a `CacheSpec`, or `num_blocks` is below 1.
        DeviceMemoryError: The device has too little free memory.
    """

    def __init__(self, spec: CacheSpec, num_blocks: int) -> None:
        if not isinstance(spec, CacheSpec):
            raise UsageError(f"spec must be a kvpool.CacheSpec, not {type(spec).__name__}")
        lengths = axis_lengths(spec, num_blocks)
        self._use(spec, hixl.current_device().zeros([lengths[a] for a in spec.axes], spec.dtype))

    @classmethod
    def adopt(cls, spec: CacheSpec, tensors: Any) -> Self:
        """Create a cache that uses existing arrays or tensors in place.

        Until `allocate` is first called, a hand-over takes any of its blocks and counts no
        references. So an engine can use its own block numbers, but must keep the blocks itself.

        Args:
            spec: The cache's shape and layout.
            tensors: A writable array or tensor with the axes `spec.axes`. The last axis must be
                contiguous, and no stride may be negative. Leading axes L and K may be lists, such
                as one tensor per layer. The tensors can never be resized afterwards.

        Returns:
            A cache whose blocks are all free. The length of axis B is their number.

        Raises:
            UsageError: The shapes, dtype or strides do not fit `spec`, or a tensor is read-only.
        """
        cache = super().__new__(cls)
        cache._use(spec, tensors)
        cache._memory.counts_references = False
        return cache

    def __repr__(self) -> str:
        return f"<kvpool.PagedCache: {self.num_free} of {self.num_blocks} blocks free>"

    @property
    def num_free(self) -> int:
        """The number of blocks that have no reference."""
        return self._allocator.num_free

    def allocate(self, count: int) -> list[int]:
        """Allocate blocks. They are not cleared.

        Args:
            count: How many blocks to allocate.

        Returns:
            The blocks' numbers. Each block has one reference.

        Raises:
            OutOfBlocksError: Fewer than `count` blocks are free. None is allocated.
            UsageError: `count` is negative or not an integer.
        """
        self._memory.counts_references = True
        return self._allocator.allocate(count)

    def retain(self, blocks: Sequence[int]) -> None:
        """Add one reference to each block.

        Args:
            blocks: The numbers of allocated blocks.

        Raises:
            UsageError: A block is not allocated. No count is changed.
        """
        self._allocator.change(blocks, +1)

    def release(self, blocks: Sequence[int]) -> None:
        """Remove one reference from each block. A block with no reference left is free.

        Args:
            blocks: The numbers of allocated blocks.

        Raises:
            UsageError: A block has too few references. No count is changed.
        """
        self._allocator.change(blocks, -1)

    def references(self, block: int) -> int:
        """Get a block's reference count.

        Args:
            block: The block's number.

        Returns:
            The count, which is 0 for a free block.

        Raises:
            UsageError: The cache has no such block.
        """
        if not 0 <= block < self.num_blocks:
            raise UsageError(f"there is no block {block}: the cache has {self.num_blocks}")
        return self._allocator.references(block)

    def planes(self, layer: int) -> list[Array]:
        """Get writable views of one layer's memory.

        Args:
            layer: The layer's index.

        Returns:
            The keys and the values, or only the latent, each of shape [block, token, head, dim].

        Raises:
            UsageError: The cache has no such layer.
        """
        if not 0 <= layer < self.spec.num_layers:
            raise UsageError(f"there is no layer {layer}: the cache has {self.spec.num_layers}")
        return self._planes[layer * self.spec.num_parts : (layer + 1) * self.spec.num_parts]

    def write(self, layer: int, blocks: Sequence[int], start: int, *parts: Any) -> None:
        """Store the KV of consecutive tokens in one layer.

        Args:
            layer: The layer's index.
            blocks: The sequence's blocks, from its first token on.
            start: The index in the sequence of the first token to store.
            *parts: The keys and the values, or only the latent, each of shape [token, head, dim].

        Raises:
            UsageError: The layer, a block or a shape is wrong, or the blocks hold too few tokens.
        """
        arrays, planes = [as_array(part) for part in parts], self.planes(layer)
        shapes = [array.shape for array in arrays]
        if not shapes or shapes != [(*shapes[0][:1], *planes[0].shape[2:])] * len(planes):
            wanted = f"{len(planes)} of [tokens, {planes[0].shape[2]}, {planes[0].shape[3]}]"
            raise UsageError(f"a layer takes {wanted}, not {shapes}")
        stop = start + shapes[0][0]
        block, within = np.divmod(np.arange(start, stop), self.spec.block_size)
        ids = self._memory.check_tokens(blocks, start, stop)[block]
        for plane, array in zip(planes, arrays, strict=True):
            plane[ids, within] = array

    def read(self, layer: int, blocks: Sequence[int], num_tokens: int) -> list[Array]:
        """Copy the KV of a sequence's first tokens out of one layer.

        Args:
            layer: The layer's index.
            blocks: The sequence's blocks, from its first token on.
            num_tokens: How many tokens to read.

        Returns:
            The keys and the values, or only the latent, each of shape [token, head, dim].

        Raises:
            UsageError: The layer or a block does not exist, or the blocks hold too few tokens.
        """
        ids = self._memory.check_tokens(blocks, 0, num_tokens)[: self.spec.blocks_for(num_tokens)]
        return [p[ids].reshape(-1, *p.shape[2:])[:num_tokens] for p in self.planes(layer)]

    def copy_from(
        self,
        source: "PagedCache",
        source_blocks: Sequence[int],
        blocks: Sequence[int],
        num_tokens: int | None = None,
    ) -> None:
        """Copy a sequence's KV, in all layers, from this cache or another one in this process.

        The caches may differ in block size, axes and tensor-parallel rank. Only the heads that both
        have are copied.

        Args:
            source: The cache to read.
            source_blocks: The sequence's blocks in `source`.
            blocks: The blocks of this cache to write.
            num_tokens: How many tokens to copy. By default all that `source_blocks` hold.

        Raises:
            MismatchError: The caches are not compatible, or share no head.
            UsageError: The blocks hold too few tokens, or a target is repeated or also a source.
        """
        check_compatible(self.spec, source.spec)
        if not (heads := shared_heads(self.spec, source.spec)):
            raise MismatchError(
                f"the caches share no head:\n  here:  {self.spec}\n  there: {source.spec}"
            )
        if num_tokens is None:
            num_tokens = len(source_blocks) * source.spec.block_size
        here = self._memory.side(blocks, num_tokens, is_absolute=True)
        there = memory_of(source).side(source_blocks, num_tokens, is_absolute=True)
        self._allocator.check_distinct(blocks)
        if source is self and set(blocks) & set(source_blocks):
            raise UsageError("a block cannot be both a source and a target")
        copy(here, there, range(num_tokens), heads)

    def swap_to(self, other: "PagedCache", blocks: Sequence[int]) -> list[int]:
        """Move blocks to another cache: allocate there, copy, and release them here.

        Args:
            other: The cache to move them to. It must have the same heads.
            blocks: The blocks of this cache to move.

        Returns:
            The new blocks in `other`, with one reference each.

        Raises:
            MismatchError: The caches are not compatible, or hold different heads.
            OutOfBlocksError: `other` has too few free blocks.
            UsageError: A block is not allocated.
        """
        if self.spec.heads != other.spec.heads:
            raise MismatchError(
                f"the caches hold different heads:\n  here:  {self.spec}\n  there: {other.spec}"
            )
        moved = other.allocate(other.spec.blocks_for(len(blocks) * self.spec.block_size))
        try:
            other.copy_from(self, blocks, moved)
            self.release(blocks)
        except BaseException:
            other.release(moved)
            raise
        return moved

    def _use(self, spec: CacheSpec, tensors: Any) -> None:
        memory = self._memory = CacheMemory(spec, tensors)
        self.spec, self._planes, self._allocator = spec, memory.planes, memory.allocator
        self.num_blocks: int = len(memory.planes[0])


def memory_of(cache: PagedCache) -> CacheMemory:
    """Get the cache's internal state."""
    return cache._memory  # noqa: SLF001
