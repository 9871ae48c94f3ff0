"""The layout of a version: one range of shared memory that starts with its own manifest.

The memory holds the manifest's length in 8 bytes, then the manifest, and from the next page on, the
tensors. Tied tensors have the same offset.
"""

import math
import os
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from hixl.base.arrays import Array, DType, as_dtype, portable_name
from hixl.base.codec import Codec, DecodeError
from hixl.base.segment import PAGE, round_up
from hixl.base.units import MiB
from hixl.errors import HixlError, UsageError

_ALIGNMENT = 256
_MAX_MANIFEST_BYTES = 256 * MiB


class Source(NamedTuple):
    """A tensor that is about to be published."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    fill: Callable[[Array], object]  # copies the values into the given array
    identity: Hashable  # the same for tied tensors


class Manifest(NamedTuple):
    name: str
    version: int
    stamp: int  # the time of publication in ns; unlike `version`, it increases across restarts
    nbytes: int  # of the tensors and the gaps between them
    names: tuple[str, ...]
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    offsets: tuple[int, ...]

    @classmethod
    def lay_out(cls, name: str, version: int, stamp: int, sources: Sequence[Source]) -> "Manifest":
        placed: dict[Hashable, int] = {}
        nbytes = 0
        for source in sources:
            if source.identity not in placed:
                placed[source.identity] = nbytes
                nbytes += round_up(math.prod(source.shape) * source.dtype.itemsize, _ALIGNMENT)
        return cls(
            name,
            version,
            stamp,
            nbytes,
            tuple(source.name for source in sources),
            tuple(portable_name(source.dtype) for source in sources),
            tuple(source.shape for source in sources),
            tuple(placed[source.identity] for source in sources),
        )

    @classmethod
    def read(cls, fd: int) -> "tuple[Manifest, int]":
        """Returns the manifest, and the offset at which the tensors start."""
        length = int.from_bytes(os.pread(fd, 8, 0), "little")
        found = _CODEC.decode(os.pread(fd, min(length, _MAX_MANIFEST_BYTES), 8))
        return found, round_up(8 + length, PAGE)

    def heading(self) -> bytes:
        """Encode everything that comes before the tensors."""
        encoded = _CODEC.encode(self)
        if len(encoded) > _MAX_MANIFEST_BYTES:
            raise UsageError(f"the names and shapes take more than {_MAX_MANIFEST_BYTES} bytes")
        heading = len(encoded).to_bytes(8, "little") + encoded
        return heading.ljust(round_up(len(heading), PAGE), b"\0")

    def views(self, memory: Any, start: int) -> dict[str, Array]:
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
            }
        except (TypeError, ValueError, OverflowError, DecodeError) as error:
            raise HixlError(f"the manifest of {self.name!r} is damaged: {error}") from None


class Pointer(NamedTuple):
    """Names the latest version, for other hosts. It is registered under the weights' name."""

    stamp: int
    descriptor: bytes  # of the region that holds the version


_CODEC = Codec(Manifest)
POINTERS = Codec(Pointer)
