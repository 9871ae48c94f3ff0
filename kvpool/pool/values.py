"""A batch of values in the caller's memory, and copies between that memory and the pool."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from hixl._native import copy_addresses, extents
from hixl.base.arrays import Array, as_array
from hixl.errors import UsageError
from kvpool.paged.cache import PagedCache, memory_of
from kvpool.paged.memory import copy
from kvpool.paged.reshard import packed


class Values(Protocol):
    sizes: Array

    def copy(self, positions: Array, addresses: Array, into_pool: bool) -> None:
        """Copy the values at `positions`, which ascend, to or from their pool `addresses`."""


class Extents:
    """Value `i` is the next `counts[i]` pieces of memory, joined. Addresses are not checked."""

    def __init__(self, addresses: Array, lengths: Array, counts: Sequence[int] | Array) -> None:
        self._addresses, self._lengths, self._counts = addresses, lengths, np.asarray(counts, int)
        self._owners = np.repeat(np.arange(len(counts)), self._counts)
        ends = np.concatenate([[0], np.cumsum(lengths)])
        bounds = ends[np.concatenate([[0], np.cumsum(self._counts)])]
        self.sizes = np.diff(bounds)
        self._within = ends[:-1] - bounds[self._owners]

    def subset(self, positions: Array) -> "Extents":
        is_kept = np.isin(self._owners, positions)
        return Extents(self._addresses[is_kept], self._lengths[is_kept], self._counts[positions])

    def cut_to(self, sizes: Array) -> "Extents":
        lengths = np.clip(sizes[self._owners] - self._within, 0, self._lengths)
        return Extents(self._addresses, lengths, self._counts)

    def copy(self, positions: Array, addresses: Array, into_pool: bool) -> None:
        starts = np.zeros(len(self.sizes), np.int64)
        starts[positions] = addresses
        chosen = np.flatnonzero(starts[self._owners])
        in_pool, in_caller = (
            starts[self._owners[chosen]] + self._within[chosen],
            self._addresses[chosen],
        )
        targets, sources = (in_pool, in_caller) if into_pool else (in_caller, in_pool)
        copy_addresses(targets, sources, self._lengths[chosen])


class Arrays(Extents):
    """Each value is an array, or the concatenated bytes of a list of arrays."""

    def __init__(self, values: Any, are_targets: bool) -> None:
        if not hasattr(values, "__len__") or isinstance(values, str | bytes | dict):
            raise UsageError(
                "the values must be a list with an array, or a list of arrays, for each key"
            )
        if isinstance(values, np.ndarray) and values.ndim < 2 and not values.dtype.hasobject:
            raise UsageError("give one array for each key; for a single key, [array]")
        self._pieces: list[Array] = []
        counts = []
        for value in values:
            pieces = value if isinstance(value, list | tuple) else [value]
            self._pieces += [_as_piece(piece, are_targets) for piece in pieces]
            counts.append(len(pieces))
        addresses, lengths = np.frombuffer(extents(self._pieces), np.int64).reshape(-1, 2).T
        super().__init__(addresses, lengths, counts)


class Blocks:
    """Each value is one block of a paged cache, in all its layers."""

    def __init__(self, cache: PagedCache, blocks: Sequence[int], are_targets: bool) -> None:
        if not isinstance(cache, PagedCache):
            raise UsageError(f"expected a kvpool.PagedCache, not {type(cache).__name__}")
        memory = memory_of(cache)
        self._side = memory.side(blocks, 0, is_absolute=True)
        if are_targets:
            memory.allocator.check_distinct(blocks)
        self.sizes = np.full(len(blocks), cache.spec.block_bytes)

    def copy(self, positions: Array, addresses: Array, into_pool: bool) -> None:
        spec = self._side.spec
        in_pool = packed(spec, addresses)
        in_caller = self._side._replace(blocks=self._side.blocks[positions])
        target, source = (in_pool, in_caller) if into_pool else (in_caller, in_pool)
        copy(target, source, range(len(positions) * spec.block_size), spec.heads)


def _as_piece(value: Any, is_target: bool) -> Array:
    array = as_array(value)
    flags = array.flags
    if array.dtype.hasobject:
        raise UsageError("an array of Python objects cannot leave its process")
    if is_target and not (flags.c_contiguous and flags.writeable):
        raise UsageError("an array to get into must be contiguous and writable")
    return array if flags.c_contiguous else array.copy()
