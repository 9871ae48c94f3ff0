"""What a KV cache holds.

A *plane* is the keys, or the values, of one layer: an array of [block, token, head, dimension].
An MLA cache has one plane for each layer, with one head.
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
    """One tensor-parallel rank's share of a model's KV. `num_heads` counts all ranks' KV heads.

    `axes` names the memory's axes, outermost first: Layer, Key or value, Block, Token, Head and
    Dimension. Without K there is one latent in place of keys and values; without H, one head.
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
        """Those of this rank. Where ranks outnumber heads, several hold each."""
        first = self.tp_rank * self.num_heads // self.tp_size
        return range(first, first + max(1, self.num_heads // self.tp_size))

    @property
    def num_parts(self) -> int:
        """The planes of a layer."""
        return 2 if "K" in self.axes else 1

    @property
    def block_bytes(self) -> int:
        """Of one block, in all planes."""
        return (
            self.num_layers * self.num_parts * self.block_size * len(self.heads) * self._row_bytes
        )

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    @property
    def _num_replicas(self) -> int:
        return max(1, self.tp_size // self.num_heads)

    @property
    def _is_head_major(self) -> bool:
        return len(self.heads) > 1 and self.axes.index("H") < self.axes.index("T")

    @property
    def _row_bytes(self) -> int:
        """Of one head of one token in one plane."""
        return self.head_size * as_dtype(self.dtype).itemsize

    def _encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def _decode(cls, text: str) -> "CacheSpec":
        try:
            return cls(**json.loads(text))
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(
                f"the other side's description of its cache is damaged: {error}"
            ) from None


def check_compatible(here: CacheSpec, there: CacheSpec) -> None:
    """Block sizes, axes and ranks may differ: data is rearranged, but never converted."""
    names = "model", "num_layers", "num_heads", "head_size", "dtype", "num_parts"
    if differing := [name for name in names if getattr(here, name) != getattr(there, name)]:
        raise MismatchError(
            f"the two caches differ in {', '.join(differing)}:\n  here:  {here}\n  there: {there}"
        )
