"""Collectives whose sizes only the ranks themselves know. They gather the sizes first.

Every rank sees all the sizes, so every rank reaches the same verdict on them.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from collectives.arguments import matching_target, output
from collectives.calls import Calls, Signature
from hixl.arrays import Array, as_dtype, dtype_name
from hixl.errors import MismatchError, UsageError
from hixl.units import MiB, format_bytes

MAX_VALUE_BYTES = 16 * MiB

_BYTE = np.dtype(np.uint8)
_NO_OUT = -1


class Uneven:
    def __init__(self, calls: Calls, rank: int, size: int) -> None:
        self._calls, self._rank, self._size = calls, rank, size

    def rows(
        self, operation: str, model: Any, source: Array, counts: Sequence[int], out: Any, room: int
    ) -> Any:
        """`counts` has the rows for each peer, or one entry if all get the same rows."""
        row_shape = source.shape[1:]
        signature = Signature(operation, dtype_name(source.dtype), row_shape=str(row_shape))
        sizes = self._gather_sizes(signature, [*counts, room])
        rows, rooms = sizes[:, :-1], sizes[:, -1]
        incoming = np.broadcast_to(rows.sum(axis=0), self._size)
        for rank, needed in enumerate(incoming * math.prod(row_shape)):
            if rooms[rank] not in (_NO_OUT, needed):
                raise MismatchError(
                    f"{operation}: rank {rank}'s out has {rooms[rank]} elements, "
                    f"but its result has {needed}"
                )
        elements = (rows * math.prod(row_shape)).tolist()
        count = (
            tuple(e for (e,) in elements)
            if operation == "all_gather_v"
            else tuple(map(tuple, elements))
        )
        target, result = output(out, model, source, (incoming[self._rank], *row_shape))
        return self._calls.get(operation, source.dtype, count).run(source, target, result)

    def broadcast_value(self, packed: bytes, root: int) -> Any:
        sizes = self._gather_sizes(Signature("broadcast_value", root=str(root)), [len(packed)])
        call = self._calls.get("broadcast", _BYTE, int(sizes[root, 0]), "", root)
        if self._rank == root:
            return _unpack(call.run(np.frombuffer(packed, _BYTE), None, packed))
        received = np.empty(sizes[root, 0], _BYTE)
        return _unpack(call.run(None, received, received.data))

    def gather_values(self, operation: str, packed: bytes, root: int | None) -> list[Any] | None:
        """To `root`, or without one, to all."""
        signature = Signature(operation, root="" if root is None else str(root))
        sizes = self._gather_sizes(signature, [len(packed)])[:, 0].tolist()
        if root is None:
            call = self._calls.get("all_gather_v", _BYTE, tuple(sizes))
        else:
            pairs = tuple(
                tuple(n if peer == root else 0 for peer in range(self._size)) for n in sizes
            )
            call = self._calls.get("all_to_all_v", _BYTE, pairs)
        received = np.empty(sum(sizes), _BYTE) if root in (None, self._rank) else None
        call.run(np.frombuffer(packed, _BYTE), received)
        if received is None:
            return None
        return [_unpack(part.data) for part in np.split(received, np.cumsum(sizes[:-1], dtype=int))]

    def _gather_sizes(self, signature: Signature, mine: Sequence[int]) -> Array:
        sizes = np.empty((self._size, len(mine)), np.int64)
        self._calls.preamble(signature, len(mine)).run(np.array(mine, np.int64), sizes)
        return sizes


def room_in(out: Any, source: Array) -> int:
    """Check all that one rank can check alone, and say how many elements `out` holds."""
    as_dtype(source.dtype)
    return _NO_OUT if out is None else matching_target(out, source).size


def pack(value: Any) -> bytes:
    try:
        packed = msgpack.packb(value, default=_plain)
        if len(packed) <= MAX_VALUE_BYTES:
            _unpack(packed)  # a map with a tuple for a key packs, but would fail every receiver
            return packed
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"msgpack cannot carry this value: {error}") from None
    limit = format_bytes(MAX_VALUE_BYTES)
    raise UsageError(f"the value packs to {len(packed)} bytes; past {limit}, send an array")


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic) and not isinstance(item := value.item(), np.generic):
        return item
    raise TypeError(f"it holds a {type(value).__name__} that has no msgpack form")


def _unpack(packed: bytes | memoryview) -> Any:
    return msgpack.unpackb(packed, strict_map_key=False)
