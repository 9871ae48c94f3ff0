"""What an executor must know of the data, to turn a plan's elements into bytes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from collectives.plans.model import Place, Space
from hixl import _native
from hixl.arrays import DType
from hixl.reductions import Op, Stage, find_kernel

# Takes the digest, the window's start and stop, then scratch, input and output. Returns whether
# every peer it heard from gave the same digest; if not, it has written nothing.
RunRounds: TypeAlias = Callable[[int, int, int, Any, Any, Any], bool]


@dataclass(frozen=True)
class Elements:
    """By default, bytes that are only moved."""

    itemsize: int = 1
    partial_itemsize: int = 1
    kernels: Mapping[Stage, _native.Kernel] = field(default_factory=dict)

    @classmethod
    def reduced_by(cls, op: Op, dtype: DType) -> Self:
        kernels = {stage: find_kernel(dtype, op, stage) for stage in Stage}
        return cls(dtype.itemsize, kernels[Stage.TO_PARTIAL].target_itemsize, kernels)

    def itemsize_at(self, place: Place) -> int:
        return self.partial_itemsize if place.space is Space.SCRATCH else self.itemsize

    def byte_offset(self, place: Place, window: int) -> int:
        unit = window if place.space is Space.SCRATCH else 1
        return place.offset * unit * self.itemsize_at(place)
