"""A batch of values in the caller's memory, and copies between that memory and the pool."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from hixl._native import extents
from hixl.base.arrays import Array, as_array
from hixl.errors import UsageError
from kvpool.paged.cache import PagedCache, memory_of
from kvpool.paged.reshard import packed, plan

Mover = Callable[[Array, Array, Array], None]  # `Connection.read` or `Connection.write`


class Values(Protocol):
    sizes: Array

    def copy(self, positions: Array, offsets: Array, move: Mover) -> None:
        """Copy the values at `positions` to or from their `offsets` in the pool."""


class Extents:
    """Value `i` is the next `counts[i]` pieces of memory, joined. Addresses are not checked."""

    def __init__(self, addresses: Array, lengths: Array, counts: Sequence[int] | Array) -> None:
        self._addresses, self._lengths, self._counts = addresses, lengths, np.asarray(counts, int)
        firsts = np.concatenate([[0], np.cumsum(self._counts)])  # each value's first piece
        self._starts = np.concatenate([[0], np.cumsum(lengths)])  # of the pieces, if all are joined
        self._firsts, self.sizes = firsts[:-1], np.diff(self._starts[firsts])
        self._has_one_piece_each = len(lengths) == len(self._counts) and bool(self._counts.all())

    def subset(self, positions: Array) -> "Extents":
        pieces, _ = self._pieces_of(positions)
        return Extents(self._addresses[pieces], self._lengths[pieces], self._counts[positions])

    def copy(
        self, positions: Array, offsets: Array, move: Mover, sizes: Array | None = None
    ) -> None:
        """With `sizes`, only so many bytes of each value are copied."""
        pieces, within = self._pieces_of(positions)
        counts, lengths = self._counts[positions], self._lengths[pieces]
        if sizes is not None:
            lengths = np.clip(np.repeat(sizes, counts) - within, 0, lengths)
        move(self._addresses[pieces], np.repeat(offsets, counts) + within, lengths)

    def _pieces_of(self, positions: Array) -> tuple[Array, Array | int]:
        """Return the indices of the values' pieces, and where each begins in its value."""
        if self._has_one_piece_each:
            return positions, 0
        counts = self._counts[positions]
        firsts = np.repeat(self._firsts[positions], counts)
        pieces = firsts + np.arange(len(firsts)) - np.repeat(np.cumsum(counts) - counts, counts)
        return pieces, self._starts[pieces] - self._starts[firsts]


class Arrays(Extents):
    """Each value is an array, or the concatenated bytes of a list of arrays."""

    def __init__(self, values: Any, are_targets: bool) -> None:
        if not hasattr(values, "__len__") or isinstance(values, str | bytes | dict):
            raise UsageError(
                "the values must be a list with an array, or a list of arrays, for each key"
            )
        self._pieces: list[Array] = []
        if isinstance(values, np.ndarray) and not values.dtype.hasobject:
            if values.ndim < 2:
                raise UsageError("give one array for each key; for a single key, [array]")
            if values.flags.c_contiguous and values.size:  # no need to look at each row
                self._pieces.append(whole := _as_piece(values, are_targets))
                count, nbytes = len(whole), whole[0].nbytes
                addresses = whole.ctypes.data + nbytes * np.arange(count)
                super().__init__(addresses, np.full(count, nbytes), np.ones(count, int))
                return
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
        self._cache, memory = cache, memory_of(cache)  # a background call keeps the cache alive
        self._side = memory.side(blocks, 0, is_absolute=True)
        if are_targets:
            memory.allocator.check_distinct(blocks)
        self.sizes = np.full(len(blocks), cache.spec.block_bytes)

    def copy(self, positions: Array, offsets: Array, move: Mover) -> None:
        spec = self._side.spec
        in_caller = self._side._replace(blocks=self._side.blocks[positions])
        tokens, layers = range(len(positions) * spec.block_size), range(spec.num_layers)
        for each in plan(in_caller, packed(spec, offsets), tokens, spec.heads, layers):
            move(each.here.ravel(), each.there.ravel(), np.tile(each.nbytes, len(each.here)))


def as_values(values: Any, num_keys: int, are_targets: bool) -> Values:
    """Accept what `Client.put` and `Client.get` do, and this module's own classes."""
    batch = values if isinstance(values, Extents | Blocks) else Arrays(values, are_targets)
    if num_keys != len(batch.sizes):
        raise UsageError(f"there are {num_keys} keys, but {len(batch.sizes)} values")
    return batch


def _as_piece(value: Any, is_target: bool) -> Array:
    array = as_array(value)
    flags = array.flags
    if array.dtype.hasobject:
        raise UsageError("an array of Python objects cannot leave its process")
    if is_target and not (flags.c_contiguous and flags.writeable):
        raise UsageError("an array to get into must be contiguous and writable")
    return array if flags.c_contiguous else array.copy()
