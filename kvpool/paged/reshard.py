"""Plans the copy of a sequence's KV between any two layouts. It computes only offsets."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hixl.base.arrays import Array
from kvpool.paged.spec import CacheSpec, head_bytes, is_head_major

_MAX_PIECES = 1 << 17  # in one `Move`. This bounds the memory that a plan takes


class Side(NamedTuple):
    """Where one sequence's KV is in the source or the target. Offsets and strides are in bytes."""

    spec: CacheSpec
    planes: Array  # the offset of each plane in its span (a contiguous range of memory)
    spans: Array  # the index of each plane's span
    blocks: Array  # the offset of each of the sequence's blocks in a plane
    token_stride: int
    head_stride: int

    def offsets(self, tokens: Array, heads: Array) -> Array:
        """Return the offsets within a plane, ordered by token and then by head."""
        block, within = np.divmod(tokens, self.spec.block_size)
        rows = self.blocks[block] + within * self.token_stride
        found: Array = rows[:, None] + (heads - self.spec.heads.start) * self.head_stride
        return found.ravel()


class Move(NamedTuple):
    """A batch of copies between one span of each side."""

    here_span: int
    there_span: int
    here: Array  # offsets, by plane and then piece
    there: Array
    nbytes: Array  # the size of each piece


def shared_heads(first: CacheSpec, second: CacheSpec) -> range:
    return range(
        max(first.heads.start, second.heads.start), min(first.heads.stop, second.heads.stop)
    )


def plan(
    here: Side, there: Side, tokens: range, heads: range, layers: Sequence[int]
) -> Iterator[Move]:
    """Make each piece as long as both layouts allow. The copy later joins adjacent pieces."""
    if not (tokens and heads):
        return
    run_bytes, first_heads = head_bytes(here.spec), np.array(heads)
    if len(heads) == 1 or here.head_stride == there.head_stride == run_bytes:
        run_bytes, first_heads = run_bytes * len(heads), first_heads[:1]
    first_tokens = np.arange(tokens.start, tokens.stop)
    if here.token_stride == there.token_stride == run_bytes:
        begins_block = (first_tokens % here.spec.block_size == 0) | (
            first_tokens % there.spec.block_size == 0
        )
        first_tokens = first_tokens[begins_block | (first_tokens == tokens.start)]
    nbytes = np.repeat(np.diff(first_tokens, append=tokens.stop) * run_bytes, len(first_heads))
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
    """Describe blocks as the pool stores them: each is contiguous, at its address in `blocks`."""
    num_planes, run_bytes = spec.num_layers * spec.num_parts, head_bytes(spec)
    planes = np.arange(num_planes) * (spec.block_bytes // num_planes)
    strides = (
        (run_bytes, run_bytes * spec.block_size)
        if is_head_major(spec)
        else (run_bytes * len(spec.heads), run_bytes)
    )
    return Side(spec, planes, np.zeros(num_planes, int), blocks, *strides)
