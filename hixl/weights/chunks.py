"""A chunk on the wire: whole, or as its changes from an older version, the *base*.

The changes are the indices of the 2-byte words that differ, followed by their new values. That is
4 bytes for each changed bfloat16. Words are compared as bits, so any dtype arrives exactly.
"""

from typing import NamedTuple

import numpy as np
import xxhash

from hixl.base.arrays import Array
from hixl.errors import HixlError
from hixl.weights.manifest import CHUNK_BYTES


class ChecksumError(HixlError):
    """A chunk was damaged on its way, or its changes were applied to another base."""


class Encoded(NamedTuple):
    checksum: int  # of the whole chunk, so it checks the receiver's base too
    data: memoryview

    @property
    def is_whole(self) -> bool:
        return len(self.data) == CHUNK_BYTES


def encode(chunk: Array, base: Array | None) -> Encoded:
    """The result may be a view of `chunk`."""
    checksum = xxhash.xxh3_64_intdigest(chunk.data)
    if base is not None:
        words = chunk.view("<u2")
        differs = words != base.view("<u2")
        if 4 * np.count_nonzero(differs) < CHUNK_BYTES:
            indices = np.flatnonzero(differs)
            changes = np.concatenate([indices.astype("<u2"), words.take(indices)])
            return Encoded(checksum, changes.view(np.uint8).data)
    return Encoded(checksum, chunk.data)


def decode(encoded: Encoded, base: Array | None) -> Array:
    """Return the chunk's bytes, or raise `ChecksumError`."""
    nbytes = len(encoded.data)
    if encoded.is_whole:
        chunk = np.frombuffer(encoded.data, np.uint8)
    elif base is not None and nbytes % 4 == 0:
        indices, values = np.frombuffer(encoded.data, "<u2").reshape(2, nbytes // 4)
        chunk = base.copy()
        chunk.view("<u2").put(indices, values)
    else:
        raise ChecksumError(f"a chunk of the weights arrived with {nbytes} bytes")
    if xxhash.xxh3_64_intdigest(chunk.data) != encoded.checksum:
        raise ChecksumError("a chunk of the weights arrived with a wrong checksum")
    return chunk
