"""The inside of a paged cache: where its blocks are in memory, and which are allocated."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hixl._native import copy_addresses
from hixl.base.arrays import Array
from hixl.errors import UsageError
from kvpool.paged.blocks import BlockAllocator
from kvpool.paged.planes import find_planes, find_spans
from kvpool.paged.reshard import Side, plan
from kvpool.paged.spec import CacheSpec


class CacheMemory:
    """`spans` are the contiguous ranges of memory that hold the `planes`, as arrays of bytes.

    Without `counts_references`, another engine keeps track of which blocks are in use.
    """

    def __init__(self, spec: CacheSpec, tensors: Any) -> None:
        self.counts_references = True
        self._spec, self.planes = spec, find_planes(spec, tensors)
        self.spans, plane_spans, plane_offsets = find_spans(self.planes)
        self.allocator = BlockAllocator(len(self.planes[0]))
        starts = np.array([span.ctypes.data for span in self.spans])
        self._in_spans = plane_offsets, plane_spans
        self._absolute = starts[plane_spans] + plane_offsets, np.zeros_like(plane_spans)

    def hold(self, blocks: Sequence[int]) -> list[int]:
        """Add a reference to each block for a hand-over. Return the blocks to release after it."""
        if not self.counts_references:
            return []
        self.allocator.change(blocks, +1)
        return list(blocks)

    def check_tokens(self, blocks: Sequence[int], start: int, stop: int) -> Array:
        """Check that the blocks hold the tokens `start` to `stop`. Return them as an array."""
        ids = self.allocator.checked(blocks)
        are_integers = isinstance(start, int | np.integer) and isinstance(stop, int | np.integer)
        if not are_integers or not 0 <= start <= stop <= len(ids) * self._spec.block_size:
            held = f"{len(ids)} blocks of {self._spec.block_size}"
            raise UsageError(f"tokens {start} to {stop} do not lie in {held}")
        return ids

    def side(self, blocks: Sequence[int], num_tokens: int, *, is_absolute: bool = False) -> Side:
        """Describe where a sequence is: by offsets in `spans`, or by absolute addresses."""
        block_stride, token_stride, head_stride, _ = self.planes[0].strides
        offsets = self.check_tokens(blocks, 0, num_tokens) * block_stride
        planes, spans = self._absolute if is_absolute else self._in_spans
        return Side(self._spec, planes, spans, offsets, token_stride, head_stride)


def copy(target: Side, source: Side, tokens: range, heads: range) -> None:
    """Copy between two sides whose offsets are absolute addresses in this process."""
    for move in plan(target, source, tokens, heads, range(target.spec.num_layers)):
        copy_addresses(move.here, move.there, np.tile(move.nbytes, len(move.here)))
