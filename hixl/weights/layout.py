"""Decides where the ranks' shards go in a version, and which rank writes each. It moves no bytes.

The ranks of one host write into the same memory. So if all shards of a tensor are on one host, they
form the whole tensor there, and a reader can use any rows of it without a copy.
"""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hixl.base.arrays import as_dtype, portable_name
from hixl.base.phrases import name_difference, name_ranks
from hixl.base.segment import round_up
from hixl.errors import MismatchError, UsageError
from hixl.weights.manifest import CHUNK_BYTES, Host, Manifest, Piece, Source
from hixl.weights.slices import Box, Shape

_ALIGNMENT = 256


class Shard(NamedTuple):
    """Describes a rank's source to rank 0."""

    name: str
    dtype: str
    shape: Shape  # of the whole tensor
    box: Box
    identity: int  # on one rank, the same for tied tensors
    sample: int | None = None


class Write(NamedTuple):
    """A rank copies its source number `source` to `box` of the array at `offset`."""

    source: int
    offset: int
    shape: Shape
    box: Box


class _Replica(NamedTuple):
    rank: int
    source: int
    shard: Shard


class _Stored(NamedTuple):
    """A whole tensor or a piece. Its offset is counted from the first chunk of its host."""

    host: int
    offset: int
    box: Box
    writers: list[_Replica]


def describe(sources: Sequence[Source]) -> list[Shard]:
    numbers: dict[Hashable, int] = {}
    return [
        Shard(
            source.name,
            portable_name(source.dtype),
            source.shape,
            source.box or Box.whole(source.shape),
            numbers.setdefault(source.identity, len(numbers)),
        )
        for source in sources
    ]


def lay_out(
    name: str, shards: Sequence[Sequence[Shard]], hosts: Sequence[int], addresses: Sequence[str]
) -> tuple[Manifest, list[list[Write]]]:
    """Return a manifest without a version, and each rank's writes.

    `shards` and `hosts` have an item for each rank, and `addresses` one for each host.
    """
    tensors: dict[str, list[_Replica]] = {}
    for rank, of_rank in enumerate(shards):
        for source, shard in enumerate(of_rank):
            tensors.setdefault(shard.name, []).append(_Replica(rank, source, shard))
    if not tensors:
        raise UsageError("there is no tensor to publish")

    placer = _Placer(hosts)
    stored = {key: placer.place(replicas) for key, replicas in tensors.items()}
    starts = [0]
    for nbytes in placer.host_bytes:  # no chunk belongs to two hosts
        starts.append(starts[-1] + round_up(nbytes, CHUNK_BYTES))

    writes: list[list[Write]] = [[] for _ in shards]
    for host, offset, box, writers in placer.stored:
        for rank, source, shard in writers:
            within = Box.whole(box.shape) if shard.box == box else shard.box
            writes[rank].append(Write(source, starts[host] + offset, box.shape, within))
    pieces = {
        key: tuple(Piece(x.box, starts[x.host] + x.offset) for x in each)
        for key, each in stored.items()
    }
    manifest = Manifest(
        name,
        version=0,
        stamp=0,
        nbytes=starts[-2] + placer.host_bytes[-1],
        names=tuple(tensors),
        dtypes=tuple(each[0].shard.dtype for each in tensors.values()),
        shapes=tuple(each[0].shard.shape for each in tensors.values()),
        offsets=tuple(each[0].offset for each in pieces.values()),
        pieces=tuple((key, each) for key, each in pieces.items() if len(each) > 1),
        hosts=tuple(Host(x, starts[i + 1] // CHUNK_BYTES) for i, x in enumerate(addresses)),
    )
    return manifest, writes


class _Placer:
    def __init__(self, hosts: Sequence[int]) -> None:
        self._hosts, self._rank_bytes = hosts, [0] * len(hosts)
        self._tied: dict[Hashable, list[_Stored]] = {}
        self.host_bytes = [0] * (max(hosts) + 1)
        self.stored: list[_Stored] = []

    def place(self, replicas: list[_Replica]) -> list[_Stored]:
        first, by_box = replicas[0].shard, _check(replicas)
        key = tuple((x.rank, x.shard.identity) for x in replicas if x.shard.box.size)
        if key and key in self._tied:
            return self._tied[key]
        itemsize = as_dtype(first.dtype).itemsize
        writers = [self._choose_writer(each, itemsize) for each in by_box.values()]
        if len(hosts := {self._hosts[writer.rank] for writer in writers}) <= 1:
            placed = [self._add(min(hosts, default=0), Box.whole(first.shape), itemsize, writers)]
        else:
            placed = [self._add(self._hosts[x.rank], x.shard.box, itemsize, [x]) for x in writers]
        self._tied[key] = placed
        return placed

    def _choose_writer(self, replicas: list[_Replica], itemsize: int) -> _Replica:
        """Replicas that are equal share the work. The first host is preferred, to join shards."""
        writer = replicas[0]
        if writer.shard.sample is not None:
            writer = min(replicas, key=lambda x: (self._hosts[x.rank], self._rank_bytes[x.rank]))
        self._rank_bytes[writer.rank] += writer.shard.box.size * itemsize
        return writer

    def _add(self, host: int, box: Box, itemsize: int, writers: list[_Replica]) -> _Stored:
        self.stored.append(_Stored(host, self.host_bytes[host], box, writers))
        self.host_bytes[host] += round_up(box.size * itemsize, _ALIGNMENT)
        return self.stored[-1]


def _check(replicas: list[_Replica]) -> dict[Box, list[_Replica]]:
    """Check that the shards form one tensor, and return the replicas of each that is not empty."""
    name, dtype, shape = replicas[0].shard[:3]
    if any(x.shard[1:3] != (dtype, shape) for x in replicas):
        kinds = {x.rank: f"{as_dtype(x.shard.dtype)}{list(x.shard.shape)}" for x in replicas}
        raise MismatchError(f"tensor {name!r} is {name_difference(kinds)}")
    by_box: dict[Box, list[_Replica]] = {}
    for replica in replicas:
        if replica.shard.box.size:
            by_box.setdefault(replica.shard.box, []).append(replica)
    for same in by_box.values():
        if len({x.shard.sample for x in same} - {None}) > 1:
            raise MismatchError(
                f"tensor {name!r} has different values on {name_ranks(x.rank for x in same)}. "
                "Declare shards with Slice, and give each pipeline stage its own names"
            )
    if len(by_box) > 1 and (pair := _find_overlap(tuple(by_box))):
        where = (f"{box} on rank {by_box[box][0].rank}" for box in pair)
        raise MismatchError(f"shards of tensor {name!r} overlap: {' and '.join(where)}")
    if (found := sum(box.size for box in by_box)) != math.prod(shape):
        raise UsageError(
            f"the shards of tensor {name!r} have {found:,} of its {math.prod(shape):,} elements. "
            "Every rank that has a shard must publish, with the same `group`"
        )
    return by_box


@lru_cache(64)  # most tensors of a model are sharded like many others
def _find_overlap(boxes: tuple[Box, ...]) -> tuple[Box, Box] | None:
    starts = np.array([box.starts for box in boxes])
    stops = starts + np.array([box.shape for box in boxes])
    for index in range(1, len(boxes)):
        meets = (starts[:index] < stops[index]) & (starts[index] < stops[:index])
        if (earlier := np.flatnonzero(meets.all(axis=1))).size:
            return boxes[earlier[0]], boxes[index]
    return None
