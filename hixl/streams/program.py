"""The internals of a `Kernel`: chooses and compiles the code for the arguments of a launch."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hixl._native import Launches
from hixl.base.arrays import as_array
from hixl.errors import UsageError
from hixl.streams.constants import Template, c_type, macros_of
from hixl.streams.entries import Entries


@dataclass(frozen=True)
class Program:
    entries: Entries
    tiling: Entries | None
    constants: str | Callable[..., Mapping[str, Any]]  # macros, or what computes them for a launch
    template: Template
    key: int | None  # None if the tiling function or the user has yet to choose a variant

    def plan_launch(self, num_blocks: Any, arguments: Sequence[Any]) -> Launches:
        """Check the arguments, and return a callable that runs the kernel and keeps them alive."""
        num_blocks = as_num_blocks(num_blocks)
        held = [each if _is_number(each) else as_array(each) for each in arguments]
        encoded = [_encode(each) for each in held]
        c_types, words = tuple(kind for kind, _ in encoded), b"".join(word for _, word in encoded)
        macros = macros_of(self.constants(*held)) if callable(self.constants) else self.constants
        if self.tiling is None:
            return Launches.of_kernel(self.entry(macros, c_types), num_blocks, words, held)
        by_key = [macros + each for each in self.template.macros_by_key]
        variants = [self.entries[each, c_types] for each in by_key]
        tiling = self.tiling[by_key[0], c_types]
        return Launches.of_tiled_kernel(tiling, variants, num_blocks, words, held)

    def entry(self, macros: str, c_types: tuple[str, ...]) -> int:
        if self.key is None:
            raise UsageError("this kernel has several variants: choose one with `variant(key)`")
        return self.entries[macros + self.template.macros_by_key[self.key], c_types]


def as_num_blocks(value: Any) -> int:
    if not isinstance(value, int | np.integer) or not 0 <= value <= Launches.MAX_BLOCKS:
        raise UsageError(f"num_blocks must be an integer from 0 to 2^40, not {value!r}")
    return int(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_)


def _encode(value: Any) -> tuple[str, bytes]:
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous or not value.flags.aligned:
            raise UsageError("a C kernel takes only arrays that are contiguous and aligned")
        const = "" if value.flags.writeable else "const "
        return f"{const}{c_type(value.dtype)}*", struct.pack("Q", value.ctypes.data)
    if isinstance(value, float | np.floating):
        return "double", struct.pack("d", value)
    if not -(2**63) <= int(value) < 2**64:
        raise UsageError(f"{value} does not fit 64 bits")
    return "int64_t", struct.pack("Q", int(value) % 2**64)
