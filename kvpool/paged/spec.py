"""The description of a KV cache: its sizes, its memory layout and its share of the heads.

A *plane* is the keys, or the values, of one layer: an array of [block, token, head, dimension]. An
MLA cache has one plane for each layer, with one head.
"""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from hixl.base.arrays import as_dtype, dtype_name
from hixl.errors import MismatchError, UsageError

TOKEN_MAJOR, HEAD_MAJOR, MLA = "LKBTHD", "LKBHTD", "LBTD"


@dataclass(frozen=True)
class CacheSpec:
    """The shape and layout of one tensor-parallel rank's KV cache. Immutable.

    Attributes:
        num_layers: The number of attention layers.
        num_heads: The number of KV heads of all ranks together. It must be a multiple or a divisor
            of `tp_size`.
        head_size: The number of elements in one head's key or value.
        dtype: A NumPy or PyTorch dtype, or its name. It is stored as the name.
        block_size: The number of tokens in a block.
        axes: The order of the axes in memory, outermost first, by the letters of Layer, Key or
            value, Block, Token, Head and Dimension. D must be last. Without K, the cache has one
            latent in place of keys and values. Without H, the rank has one head.
        tp_rank: This process's tensor-parallel rank.
        tp_size: The number of tensor-parallel ranks.
        model: The model's name. Caches exchange KV only if their names are equal.

    Raises:
        UsageError: A size is not from 1 to 2^20 - 1, the ranks cannot share the heads evenly, or
            `tp_rank`, `dtype` or `axes` is not valid.
    """

    num_layers: int
    num_heads: int
    head_size: int
    dtype: Any = "float32"
    block_size: int = 16
    axes: str = TOKEN_MAJOR
    tp_rank: int = 0
    tp_size: int = 1
    model: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_name(as_dtype(self.dtype)))
        for name in (field.name for field in fields(self) if field.type is int):
            value = getattr(self, name)
            lowest = 0 if name == "tp_rank" else 1
            if not isinstance(value, int | np.integer) or not lowest <= value < 2**20:
                raise UsageError(f"{name} must be an integer from {lowest} to 2^20, not {value!r}")
            object.__setattr__(self, name, int(value))
        if self.tp_rank >= self.tp_size:
            raise UsageError(f"tp_rank is {self.tp_rank}, but tp_size is {self.tp_size}")
        if self.num_heads % self.tp_size and self.tp_size % self.num_heads:
            raise UsageError(f"{self.tp_size} ranks cannot share {self.num_heads} heads evenly")
        needed = set("LBTHD" if len(self.heads) > 1 else "LBTD")
        axes = self.axes if isinstance(self.axes, str) and isinstance(self.model, str) else ""
        if (
            len(set(axes)) < len(axes)
            or not needed <= set(axes) <= set(TOKEN_MAJOR)
            or axes[-1] != "D"
        ):
            raise UsageError(
                f"axes must order the letters of {TOKEN_MAJOR}, D last; not {self.axes!r}"
            )

    @property
    def heads(self) -> range:
        """The indices of this rank's heads. With more ranks than heads, heads are replicated."""
        first = self.tp_rank * self.num_heads // self.tp_size
        return range(first, first + max(1, self.num_heads // self.tp_size))

    @property
    def num_parts(self) -> int:
        """The number of planes in a layer: 2 for keys and values, or 1 for a latent."""
        return 2 if "K" in self.axes else 1

    @property
    def block_bytes(self) -> int:
        """The size of one block in bytes, summed over all layers, keys and values."""
        return (
            self.num_layers * self.num_parts * self.block_size * len(self.heads) * head_bytes(self)
        )

    def blocks_for(self, num_tokens: int) -> int:
        """Compute how many blocks a sequence needs.

        Args:
            num_tokens: The sequence's length.

        Returns:
            `num_tokens / block_size`, rounded up.
        """
        return -(-num_tokens // self.block_size)


def num_replicas(spec: CacheSpec) -> int:
    """Return how many tensor-parallel ranks hold each head."""
    return max(1, spec.tp_size // spec.num_heads)


def is_head_major(spec: CacheSpec) -> bool:
    """Return whether a block has several heads, and stores each head's tokens together."""
    return len(spec.heads) > 1 and spec.axes.index("H") < spec.axes.index("T")


def head_bytes(spec: CacheSpec) -> int:
    """Return the size of one head of one token in one plane."""
    return spec.head_size * as_dtype(spec.dtype).itemsize


def encode_spec(spec: CacheSpec) -> str:
    """Convert a spec to JSON, for another process."""
    return json.dumps(asdict(spec))


def decode_spec(text: str) -> CacheSpec:
    """Reverse `encode_spec`. Raises `UsageError` if the text is not a valid spec."""
    try:
        return CacheSpec(**json.loads(text))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"the other side's description of its cache is damaged: {error}") from None


def check_compatible(here: CacheSpec, there: CacheSpec) -> None:
    """Block sizes, axes and ranks may differ: data is rearranged, but never converted."""
    names = "model", "num_layers", "num_heads", "head_size", "dtype", "num_parts"
    if differing := [name for name in names if getattr(here, name) != getattr(there, name)]:
        raise MismatchError(
            f"the two caches differ in {', '.join(differing)}:\n  here:  {here}\n  there: {there}"
        )
