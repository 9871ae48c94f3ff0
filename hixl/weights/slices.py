"""Which part of a tensor a rank has: all of it, a declared `Slice`, or a DTensor's local shard."""

import itertools
import math
import operator
import sys
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hixl.base.arrays import Array, as_array
from hixl.errors import UsageError
from hixl.weights.rules import Slice

Shape: TypeAlias = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    starts: Shape
    shape: Shape

    def __str__(self) -> str:
        return f"[{', '.join(f'{at}:{at + n}' for at, n in zip(*self, strict=True))}]"

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, array: Array) -> Array:
        """View this part of `array`, within which it must lie."""
        if self.shape == array.shape:
            return array
        index: Any = [slice(at, at + n) for at, n in zip(self.starts, self.shape, strict=True)]
        view: Array = array[*index, ...]
        return view


class Part(NamedTuple):
    in_tensor: Box
    in_array: Box


class Local(NamedTuple):
    """What a rank has of one tensor."""

    array: Array
    shape: Shape  # of the whole tensor
    parts: tuple[Part, ...]  # several for a strided shard, and none for an empty one

    @property
    def identity(self) -> Hashable:
        """The same for tied tensors."""
        array = self.array
        return array.ctypes.data, array.dtype, array.shape, array.strides, self.shape, self.parts


class Sharding(NamedTuple):
    """How one dimension of a device mesh divides a tensor."""

    dim: int
    rank: int
    num_ranks: int
    split_factor: int = 1  # the dimension is cut into this many chunks first, and each is divided


def as_local(name: str, value: Any) -> Local:
    try:
        if is_dtensor(value):
            return _from_dtensor(value)
        if isinstance(value, Slice):
            return _from_slice(value)
        array = as_array(np.asarray(value) if isinstance(value, np.generic) else value)
    except UsageError as error:
        raise UsageError(f"tensor {name!r}: {error}") from None
    whole = Box.whole(array.shape)
    return Local(array, array.shape, (Part(whole, whole),) if array.size else ())


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # imported, if there is a DTensor
    return module is not None and isinstance(value, module.DTensor)


def local_tensor(tensor: Any) -> Any:
    """The tensor itself, or the tensor that holds a DTensor's shard."""
    # `to_local` returns a view of it, and giving other memory to a view would change nothing.
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # noqa: SLF001


def chunk_of(length: int, index: int, num_chunks: int) -> slice:
    """As `torch.chunk` divides: the last chunks may be shorter, or empty."""
    step = -(-length // num_chunks)
    return slice(min(index * step, length), min((index + 1) * step, length))


def consecutive(numbers: Array) -> list[range]:
    """Group increasing integers into ranges."""
    groups = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    return [range(int(group[0]), int(group[-1]) + 1) for group in groups if group.size]


@lru_cache(1024)
def parts_of_shard(shape: Shape, shardings: tuple[Sharding, ...]) -> tuple[Part, ...]:
    """Apply the mesh's dimensions from left to right, as DTensor does."""
    indices = [np.arange(length) for length in shape]
    for dim, rank, num_ranks, factor in shardings:
        chunks = [indices[dim][chunk_of(len(indices[dim]), i, factor)] for i in range(factor)]
        indices[dim] = np.concatenate([x[chunk_of(len(x), rank, num_ranks)] for x in chunks])
    ranges = [
        [(run.start, int(np.searchsorted(kept, run.start)), len(run)) for run in consecutive(kept)]
        for kept in indices
    ]
    parts = []
    for combination in itertools.product(*ranges):
        in_tensor, in_array, lengths = (tuple(each[i] for each in combination) for i in range(3))
        parts.append(Part(Box(in_tensor, lengths), Box(in_array, lengths)))
    return tuple(parts)


def _from_slice(declared: Slice) -> Local:
    array = as_array(declared.array)
    try:
        shape, starts = (tuple(map(operator.index, each)) for each in declared[1:])
        bounds = list(zip(starts, array.shape, shape, strict=True))
    except (TypeError, ValueError):
        raise UsageError(f"a Slice's shape and starts must be {array.ndim} integers each") from None
    box = Box(starts, array.shape)
    if not all(0 <= start <= length - count for start, count, length in bounds):
        raise UsageError(f"the slice {box} lies outside the shape {list(shape)}")
    return Local(array, shape, (Part(box, Box.whole(array.shape)),) if array.size else ())


def _from_dtensor(tensor: Any) -> Local:
    array, shape, mesh = as_array(local_tensor(tensor)), tuple(tensor.shape), tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:  # the rank is not in the mesh
        return Local(array, shape, ())
    shardings = []
    for placement, rank, num_ranks in zip(tensor.placements, coordinate, mesh.shape, strict=True):
        if hasattr(placement, "dim"):
            factor = getattr(placement, "split_factor", 1)  # FSDP2 over tensor parallelism
            shardings.append(Sharding(placement.dim, rank, num_ranks, factor))
        elif not placement.is_replicate():
            raise UsageError(f"its placement is {placement!r}; redistribute it to shards first")
    parts = parts_of_shard(shape, tuple(shardings))
    ends = tuple(map(operator.add, *parts[-1].in_array)) if parts else None
    if ends != (array.shape if array.size else None):
        raise UsageError(
            f"its local shape {list(array.shape)} is not what its placements give; "
            "declare its position with a Slice"
        )
    return Local(array, shape, parts)
