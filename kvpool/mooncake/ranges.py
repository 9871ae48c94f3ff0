"""Gets of ranges within values."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TypeVar

import numpy as np

from hixl.base.arrays import Array
from hixl.errors import UsageError
from kvpool.mooncake.backend import Backend, Lists, extents
from kvpool.mooncake.codes import BAD_PARAMETERS, NOT_FOUND
from kvpool.pool.getting import Pinned

_Item = TypeVar("_Item")


def read_ranges(
    backend: Backend, keys: Sequence[str], addresses: Lists, offsets: Lists, sizes: Lists
) -> Array:
    """Each list has a key's ranges. Returns for every range, in order, its size or a code."""
    counts = [len(each) for each in offsets]
    if len(extents(addresses, sizes).sizes) != len(keys) or counts != [len(it) for it in sizes]:
        raise UsageError("the keys, the offsets and the sizes differ in number")
    targets, starts, lengths = (
        np.array(flatten(it), np.int64) for it in (addresses, offsets, sizes)
    )
    owners, codes = np.repeat(np.arange(len(keys)), counts), np.full(len(starts), NOT_FOUND)

    def copy(hits: Pinned) -> None:
        ranges = np.flatnonzero(np.isin(owners, hits.positions))
        its_hit = np.searchsorted(hits.positions, owners[ranges])
        fits = (starts[ranges] >= 0) & (starts[ranges] <= hits.sizes[its_hit] - lengths[ranges])
        chosen = ranges[fits]
        hits.pool.read(
            targets[chosen], hits.offsets[its_hit[fits]] + starts[chosen], lengths[chosen]
        )
        codes[ranges] = np.where(fits, lengths[ranges], BAD_PARAMETERS)

    backend.read(keys, copy)
    return codes


def flatten(lists: Iterable[Iterable[_Item]]) -> list[_Item]:
    return list(chain.from_iterable(lists))
