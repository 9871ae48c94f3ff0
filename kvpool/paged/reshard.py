"""Which bytes go where, between any two arrangements of the same KV. It handles integers only."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hixl.base.arrays import Array
from kvpool.paged.spec import CacheSpec

_MAX_PIECES = 1 << 17  # at once, which bounds the memory that a plan takes


class Side(NamedTuple):
    """Where one sequence's KV lies. All is in bytes."""

    spec: CacheSpec
    planes: Array  # where each begins, in its span of memory
    spans: Array  # which span each plane lies in
    blocks: Array  # where each of the sequence's begins, in any plane
    token_stride: int
    head_stride: int

    def offsets(self, tokens: Array, heads: Array) -> Array:
        """Within a plane, by token and then head."""
        block, within = np.divmod(tokens, self.spec.block_size)
        rows = self.blocks[block] + within * self.token_stride
        found: Array = rows[:, None] + (heads - self.spec.heads.start) * self.head_stride
        return found.ravel()


class Move(NamedTuple):
    here_span: int
    there_span: int
    here: Array  # offsets, by plane and then piece
    there: Array
    nbytes: Array  # by piece


def shared_heads(first: CacheSpec, second: CacheSpec) -> range:
    return range(
        max(first.heads.start, second.heads.start), min(first.heads.stop, second.heads.stop)
    )


def plan(
    here: Side, there: Side, tokens: range, heads: range, layers: Sequence[int]
) -> Iterator[Move]:
    """Pieces are as long as both sides allow. The copy itself joins any that are adjacent."""
    if not (tokens and heads):
        return
    row_bytes, first_heads = here.spec._row_bytes, np.array(heads)
    if len(heads) == 1 or here.head_stride == there.head_stride == row_bytes:
        row_bytes, first_heads = row_bytes * len(heads), first_heads[:1]
    first_tokens = np.arange(tokens.start, tokens.stop)
    if here.token_stride == there.token_stride == row_bytes:
        begins_block = (first_tokens % here.spec.block_size == 0) | (
            first_tokens % there.spec.block_size == 0
        )
        first_tokens = first_tokens[begins_block | (first_tokens == tokens.start)]
    nbytes = np.repeat(np.diff(first_tokens, append=tokens.stop) * row_bytes, len(first_heads))
    within = [side.offsets(first_tokens, first_heads) for side in (here, there)]

    parts = here.spec.num_parts
    by_spans: dict[tuple[int, int], list[int]] = {}
    for plane in (layer * parts + part for layer in layers for part in range(parts)):
        by_spans.setdefault((int(here.spans[plane]), int(there.spans[plane])), []).append(plane)
    step = max(1, _MAX_PIECES // len(nbytes))
    for spans, planes in by_spans.items():
        for some in (planes[start : start + step] for start in range(0, len(planes), step)):
            starts = here.planes[some, None], there.planes[some, None]
            yield Move(*spans, starts[0] + within[0], starts[1] + within[1], nbytes)


def packed(spec: CacheSpec, blocks: Array) -> Side:
    """Blocks that are each in one piece, at the given addresses, as the pool stores them."""
    num_planes, row_bytes = spec.num_layers * spec.num_parts, spec._row_bytes
    planes = np.arange(num_planes) * (spec.block_bytes // num_planes)
    strides = (
        (row_bytes, row_bytes * spec.block_size)
        if spec._is_head_major
        else (row_bytes * len(spec.heads), row_bytes)
    )
    return Side(spec, planes, np.zeros(num_planes, int), blocks, *strides)
