"""A paged KV cache: planes of memory, and counted references to their blocks."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

import hixl
from hixl._native import copy_addresses
from hixl.base.arrays import Array, as_array
from hixl.errors import MismatchError, UsageError
from kvpool.paged.blocks import BlockAllocator
from kvpool.paged.planes import axis_lengths, find_planes, find_spans
from kvpool.paged.reshard import Side, plan, shared_heads
from kvpool.paged.spec import CacheSpec, check_compatible


class PagedCache:
    """A sequence's KV lies in a list of blocks, in its tokens' order. Safe from any thread."""

    def __init__(self, spec: CacheSpec, num_blocks: int) -> None:
        """Allocate it on the device."""
        if not isinstance(spec, CacheSpec):
            raise UsageError(f"spec must be a kvpool.CacheSpec, not {type(spec).__name__}")
        lengths = axis_lengths(spec, num_blocks)
        self._use(spec, hixl.current_device().zeros([lengths[a] for a in spec.axes], spec.dtype))

    @classmethod
    def adopt(cls, spec: CacheSpec, tensors: Any) -> Self:
        """Use an array with `spec.axes`, of any strides. Leading axes L and K may be lists."""
        cache = cls.__new__(cls)
        cache._use(spec, tensors)
        return cache

    def __repr__(self) -> str:
        return f"<kvpool.PagedCache: {self.num_free} of {self.num_blocks} blocks free>"

    @property
    def num_free(self) -> int:
        return self._allocator.num_free

    def allocate(self, count: int) -> list[int]:
        """Blocks with one reference each, and their old contents."""
        return self._allocator.allocate(count)

    def retain(self, blocks: Sequence[int]) -> None:
        self._allocator.change(blocks, +1)

    def release(self, blocks: Sequence[int]) -> None:
        """A block is free once its last reference has gone."""
        self._allocator.change(blocks, -1)

    def references(self, block: int) -> int:
        if not 0 <= block < self.num_blocks:
            raise UsageError(f"there is no block {block}: the cache has {self.num_blocks}")
        return self._allocator.references(block)

    def planes(self, layer: int) -> list[Array]:
        """The keys and the values, or the one latent, as views of [block, token, head, dim]."""
        if not 0 <= layer < self.spec.num_layers:
            raise UsageError(f"there is no layer {layer}: the cache has {self.spec.num_layers}")
        return self._planes[layer * self.spec.num_parts : (layer + 1) * self.spec.num_parts]

    def write(self, layer: int, blocks: Sequence[int], start: int, *parts: Any) -> None:
        """Store keys and values, each [token, head, dim], for the tokens from `start` on."""
        arrays, planes = [as_array(part) for part in parts], self.planes(layer)
        shapes = [array.shape for array in arrays]
        if not shapes or shapes != [(*shapes[0][:1], *planes[0].shape[2:])] * len(planes):
            wanted = f"{len(planes)} of [tokens, {planes[0].shape[2]}, {planes[0].shape[3]}]"
            raise UsageError(f"a layer takes {wanted}, not {shapes}")
        stop = start + shapes[0][0]
        block, within = np.divmod(np.arange(start, stop), self.spec.block_size)
        ids = self._covering(blocks, start, stop)[block]
        for plane, array in zip(planes, arrays, strict=True):
            plane[ids, within] = array

    def read(self, layer: int, blocks: Sequence[int], num_tokens: int) -> list[Array]:
        """Copies of the keys and the values of the first tokens, each [token, head, dim]."""
        ids = self._covering(blocks, 0, num_tokens)[: self.spec.blocks_for(num_tokens)]
        return [p[ids].reshape(-1, *p.shape[2:])[:num_tokens] for p in self.planes(layer)]

    def copy_from(
        self,
        source: "PagedCache",
        source_blocks: Sequence[int],
        blocks: Sequence[int],
        num_tokens: int | None = None,
    ) -> None:
        """Copy a sequence, by default whole blocks of it, from this or another cache.

        Of a rank with other heads, the heads that both have are copied.
        """
        check_compatible(self.spec, source.spec)
        if not (heads := shared_heads(self.spec, source.spec)):
            raise MismatchError(
                f"the caches share no head:\n  here:  {self.spec}\n  there: {source.spec}"
            )
        if num_tokens is None:
            num_tokens = len(source_blocks) * source.spec.block_size
        here, there = self._side(blocks, num_tokens), source._side(source_blocks, num_tokens)
        self._allocator.check_distinct(blocks)
        if source is self and set(blocks) & set(source_blocks):
            raise UsageError("a block cannot be both a source and a target")
        copy(self._at_addresses(here), source._at_addresses(there), range(num_tokens), heads)

    def swap_to(self, other: "PagedCache", blocks: Sequence[int]) -> list[int]:
        """Move blocks to another cache: allocate there, copy, and release them here."""
        if self.spec.heads != other.spec.heads:
            raise MismatchError(
                f"the caches hold other heads:\n  here:  {self.spec}\n  there: {other.spec}"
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
        self.spec, self._planes = spec, find_planes(spec, tensors)
        self.num_blocks: int = len(self._planes[0])
        self._spans, self._plane_spans, self._plane_offsets = find_spans(self._planes)
        starts = np.array([span.ctypes.data for span in self._spans])
        self._plane_addresses = starts[self._plane_spans] + self._plane_offsets
        self._allocator = BlockAllocator(self.num_blocks)

    def _covering(self, blocks: Sequence[int], start: int, stop: int) -> Array:
        ids = self._allocator.checked(blocks)
        is_whole = isinstance(start, int | np.integer) and isinstance(stop, int | np.integer)
        if not is_whole or not 0 <= start <= stop <= len(ids) * self.spec.block_size:
            held = f"{len(ids)} blocks of {self.spec.block_size}"
            raise UsageError(f"tokens {start} to {stop} do not lie in {held}")
        return ids

    def _side(self, blocks: Sequence[int], num_tokens: int) -> Side:
        block_stride, token_stride, head_stride, _ = self._planes[0].strides
        offsets = self._covering(blocks, 0, num_tokens) * block_stride
        return Side(
            self.spec, self._plane_offsets, self._plane_spans, offsets, token_stride, head_stride
        )

    def _at_addresses(self, side: Side) -> Side:
        return side._replace(planes=self._plane_addresses, spans=np.zeros_like(side.spans))


def copy(target: Side, source: Side, tokens: range, heads: range) -> None:
    """Between sides whose offsets are addresses in this process."""
    for move in plan(target, source, tokens, heads, range(target.spec.num_layers)):
        copy_addresses(move.here, move.there, np.tile(move.nbytes, len(move.here)))
