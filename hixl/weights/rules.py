"""What a user declares: `Slice`s, and the rules by which tensors are made of published tensors.

Each `source` is the name of a published tensor, or another rule. A name may have placeholders such
as `{layer}`, which get their values from the name of the reader's tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias


class Slice(NamedTuple):
    """Declares that an array is a rectangular part of a larger tensor.

    Attributes:
        array: The part: an array, a CPU tensor or a device buffer.
        shape: The shape of the whole tensor.
        starts: The index in the whole tensor of the part's first element.
    """

    array: Any
    shape: Sequence[int]
    starts: Sequence[int]


@dataclass(frozen=True, init=False)
class Concat:
    """Joins tensors along an existing dimension, such as the q, k and v projections.

    Args:
        sources: Names of published tensors, or other rules.
        dim: The dimension along which they are joined.
        interleave: Cuts each source into this many equal parts, and joins all first parts, then
            all second parts, and so on. With the tensor-parallel size, each rank's shard of the
            result has its own share of every source, as vLLM and Megatron expect.
    """

    sources: "tuple[Rule, ...]"
    dim: int
    interleave: int

    def __init__(self, *sources: "Rule", dim: int = 0, interleave: int = 1) -> None:
        vars(self).update(sources=sources, dim=dim, interleave=interleave)


@dataclass(frozen=True)
class Stack:
    """Joins numbered tensors along a new dimension, such as the experts of a layer.

    Attributes:
        source: A name or a rule that has the placeholder `over`.
        over: The placeholder, without braces. It counts from 0 while such a tensor is published.
        dim: The position of the new dimension.
    """

    source: "Rule"
    over: str
    dim: int = 0


@dataclass(frozen=True, init=False)
class Split:
    """Cuts a tensor into parts along a dimension, and takes one of them.

    Args:
        source: The name of a published tensor, or another rule.
        parts: The number of equal parts, or the length of each part.
        index: Which part to take, counted from 0. It may be a placeholder such as `"{part}"`.
        dim: The dimension that is cut.
    """

    source: "Rule"
    parts: int | tuple[int, ...]
    index: int | str
    dim: int

    def __init__(
        self, source: "Rule", parts: int | Sequence[int], index: int | str, dim: int = 0
    ) -> None:
        parts = tuple(parts) if isinstance(parts, Sequence) else parts
        vars(self).update(source=source, parts=parts, index=index, dim=dim)


@dataclass(frozen=True)
class Select:
    """Takes one index of a dimension and removes that dimension. It is the reverse of `Stack`.

    Attributes:
        source: The name of a published tensor, or another rule.
        index: The index. It may be a placeholder such as `"{expert}"`.
        dim: The dimension.
    """

    source: "Rule"
    index: int | str
    dim: int = 0


@dataclass(frozen=True)
class Transpose:
    """Swaps the last two dimensions.

    Attributes:
        source: The name of a published tensor, or another rule.
    """

    source: "Rule"


Rule: TypeAlias = str | Concat | Stack | Split | Select | Transpose
