"""The layout of a version: one range of shared memory that starts with its own manifest.

The memory holds the manifest's length in 8 bytes, then the manifest, and from the next page on, the
tensors. Tied tensors have the same offset. A tensor is stored whole, unless its shards were
published on several hosts: then each shard is a *piece* with its own offset.

All hosts use the same layout, but a host may have only some *chunks* of it. Two flags for each
chunk follow the tensors (see `memory.Copy`).
"""

import math
import os
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hixl.base.arrays import Array, DType, as_dtype
from hixl.base.codec import Codec, DecodeError
from hixl.base.segment import PAGE, round_up
from hixl.base.units import KiB, MiB
from hixl.errors import HixlError, UsageError
from hixl.weights.slices import Box, Shape

CHUNK_BYTES = 128 * KiB  # the unit that hosts exchange. An index of its 2-byte words fits 16 bits
_MAX_MANIFEST_BYTES = 256 * MiB


class Source(NamedTuple):
    """A tensor, or a part of one, that is about to be published."""

    name: str
    dtype: DType
    shape: Shape  # of the whole tensor
    fill: Callable[[Array], object]  # copies the values into the given array
    identity: Hashable  # the same for tied tensors
    box: Box | None = None  # the part, or None for the whole
    sample: Callable[[], int] | None = None  # hashes a few values, if replicas must be equal


class Piece(NamedTuple):
    box: Box
    offset: int


class Host(NamedTuple):
    """A host of the publisher's ranks. It has the chunks between the previous host's and `stop`."""

    address: str  # empty if the publisher does not listen
    stop: int


class Manifest(NamedTuple):
    name: str
    version: int
    stamp: int  # the time of publication in ns; unlike `version`, it increases across restarts
    nbytes: int  # of the tensors and the gaps between them
    names: tuple[str, ...]
    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]
    offsets: tuple[int, ...]
    pieces: tuple[tuple[str, tuple[Piece, ...]], ...] = ()  # of the tensors that are not whole
    hosts: tuple[Host, ...] = ()  # rank 0's is the first

    @property
    def num_chunks(self) -> int:
        return math.ceil(self.nbytes / CHUNK_BYTES)

    @property
    def layout(self) -> "Manifest":
        """What is the same for all versions whose tensors lie in the same places."""
        return self._replace(version=0, stamp=0, hosts=())

    def chunks_of(self, host: int) -> range:
        return range(self.hosts[host - 1].stop if host else 0, self.hosts[host].stop)

    @classmethod
    def read(cls, fd: int) -> "tuple[Manifest, int]":
        """Returns the manifest, and the offset at which the tensors start."""
        length = int.from_bytes(os.pread(fd, 8, 0), "little")
        found = _CODEC.decode(os.pread(fd, min(length, _MAX_MANIFEST_BYTES), 8))
        return found, tensors_start(fd)

    @classmethod
    def from_heading(cls, heading: bytes) -> "Manifest":
        found: Manifest = _CODEC.decode(heading[8 : 8 + int.from_bytes(heading[:8], "little")])
        return found

    def heading(self) -> bytes:
        """Encode everything that comes before the tensors."""
        encoded = _CODEC.encode(self)
        if len(encoded) > _MAX_MANIFEST_BYTES:
            raise UsageError(f"the names and shapes take more than {_MAX_MANIFEST_BYTES} bytes")
        heading = len(encoded).to_bytes(8, "little") + encoded
        return heading.ljust(round_up(len(heading), PAGE), b"\0")

    def views(self, memory: Any, start: int) -> dict[str, Array]:
        """View the tensors that are stored whole."""
        in_pieces = dict(self.pieces)
        dtypes = {name: as_dtype(name) for name in set(self.dtypes)}
        tensors = zip(self.names, self.dtypes, self.shapes, self.offsets, strict=True)
        try:
            if min(chain(self.offsets, *self.shapes), default=0) < 0:
                raise DecodeError("an offset or a length is negative")
            if any(dtype.shape for dtype in dtypes.values()):
                raise DecodeError("a dtype has a shape of its own")
            return {
                name: np.ndarray(shape, dtypes[dtype], memory, start + offset)
                for name, dtype, shape, offset in tensors
                if name not in in_pieces
            }
        except (TypeError, ValueError, OverflowError, DecodeError) as error:
            raise HixlError(f"the manifest of {self.name!r} is damaged: {error}") from None


def as_version(number: Any, lowest: int) -> int:
    if not isinstance(number, int | np.integer) or not lowest <= number < 2**63:
        raise UsageError(f"version must be an integer of at least {lowest}, not {number!r}")
    return int(number)


def tensors_start(fd: int) -> int:
    return round_up(8 + int.from_bytes(os.pread(fd, 8, 0), "little"), PAGE)


_CODEC = Codec(Manifest)
