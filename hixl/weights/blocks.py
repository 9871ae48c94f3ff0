"""Describes a tensor as strided blocks of a version's memory, and cuts and joins such tensors.

Nothing here reads a value: only offsets, shapes and strides change.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hixl.base.arrays import Array, DType, as_dtype
from hixl.weights.copying import copy_values
from hixl.weights.manifest import CHUNK_BYTES, Manifest, Piece
from hixl.weights.slices import Box, Shape, consecutive


class Block(NamedTuple):
    box: Box  # the part of the tensor. It is never empty
    offset: int  # of its first element, from the start of the version's tensors
    strides: Shape
    dtype: DType

    def view(self, data: Any) -> Array:
        return np.ndarray(self.box.shape, self.dtype, data, self.offset, self.strides)

    def moved(self, distance: Shape) -> "Block":
        starts = tuple(map(operator.add, self.box.starts, distance))
        return self._replace(box=Box(starts, self.box.shape))


class Tensor(NamedTuple):
    shape: Shape
    blocks: tuple[Block, ...]

    def crop(self, box: Box) -> "Tensor":
        blocks, stops = [], tuple(map(operator.add, *box))
        for block in self.blocks:
            first = tuple(map(max, block.box.starts, box.starts))
            last = map(min, map(operator.add, *block.box), stops)
            shape = tuple(map(operator.sub, last, first))
            if min(shape, default=1) > 0:
                skipped = map(operator.sub, first, block.box.starts)
                offset = block.offset + sum(map(operator.mul, skipped, block.strides))
                starts = tuple(map(operator.sub, first, box.starts))
                blocks.append(block._replace(box=Box(starts, shape), offset=offset))
        return Tensor(box.shape, tuple(blocks))

    def narrow(self, dim: int, start: int, length: int) -> "Tensor":
        origin = (0,) * len(self.shape)
        return self.crop(Box(_replaced(origin, dim, start), _replaced(self.shape, dim, length)))

    def with_dims(self, dims: Sequence[int | None]) -> "Tensor":
        """Reorder the dimensions. None adds one of length 1. Such a one may also be left out."""

        def pick(values: Shape, new: int) -> Shape:
            return tuple(new if dim is None else values[dim] for dim in dims)

        blocks = (
            Block(Box(pick(box.starts, 0), pick(box.shape, 1)), offset, pick(strides, 0), dtype)
            for box, offset, strides, dtype in self.blocks
        )
        return Tensor(pick(self.shape, 1), tuple(blocks))

    def copy_to(self, target: Array, data: Any) -> None:
        for block in self.blocks:
            copy_values(block.box.of(target), block.view(data))


def concatenate(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """The shapes must agree in the other dimensions."""
    blocks, length, origin = [], 0, (0,) * len(tensors[0].shape)
    for tensor in tensors:
        blocks += [block.moved(_replaced(origin, dim, length)) for block in tensor.blocks]
        length += tensor.shape[dim]
    return Tensor(_replaced(tensors[0].shape, dim, length), tuple(blocks))


def published_tensors(manifest: Manifest) -> dict[str, Tensor]:
    tensors, in_pieces = {}, dict(manifest.pieces)
    columns = manifest.names, manifest.dtypes, manifest.shapes, manifest.offsets
    for name, dtype, shape, offset in zip(*columns, strict=True):
        pieces = in_pieces.get(name) or [Piece(Box.whole(shape), offset)]
        blocks = (_dense(piece, as_dtype(dtype)) for piece in pieces if piece.box.size)
        tensors[name] = Tensor(shape, tuple(blocks))
    return tensors


def chunks_of(blocks: Sequence[Block], num_chunks: int) -> list[range]:
    """The chunks that hold an element of a block."""
    num_begun = np.zeros(num_chunks + 1, np.int64)  # its running sum counts the ranges in a chunk
    for box, offset, strides, dtype in blocks:
        # A gap that is shorter than a chunk saves none, so it counts as a part of its range.
        starts, nbytes = np.array([offset]), dtype.itemsize
        for stride, length in sorted(zip(strides, box.shape, strict=True)):
            if stride - nbytes < CHUNK_BYTES:
                nbytes += (length - 1) * stride
            else:
                starts = np.add.outer(starts, np.arange(length) * stride).reshape(-1)
        np.add.at(num_begun, starts // CHUNK_BYTES, 1)
        np.add.at(num_begun, (starts + nbytes - 1) // CHUNK_BYTES + 1, -1)
    return consecutive(np.flatnonzero(num_begun.cumsum()))


def _dense(piece: Piece, dtype: DType) -> Block:
    shape = piece.box.shape
    strides = tuple(dtype.itemsize * math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return Block(piece.box, piece.offset, strides, dtype)


def _replaced(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])
