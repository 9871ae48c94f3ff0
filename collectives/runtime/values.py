"""Packs small Python values with msgpack, for `broadcast_value` and similar collectives."""

from functools import partial
from typing import Any

import msgpack
import numpy as np

from hixl.base.units import MiB, format_bytes
from hixl.errors import UsageError

MAX_VALUE_BYTES = 16 * MiB

unpack = partial(msgpack.unpackb, strict_map_key=False)


def pack(value: Any) -> bytes:
    try:
        packed: bytes = msgpack.Packer(default=_from_numpy_scalar, buf_size=512).pack(value)  # type: ignore[call-arg]
        if len(packed) <= MAX_VALUE_BYTES:
            unpack(packed)  # a dict with a tuple key can be packed, but not unpacked
            return packed
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"msgpack cannot carry this value: {error}") from None
    limit = format_bytes(MAX_VALUE_BYTES)
    raise UsageError(f"the value packs to {len(packed)} bytes, over {limit}; send an array")


def _from_numpy_scalar(value: Any) -> Any:
    if isinstance(value, np.generic) and not isinstance(item := value.item(), np.generic):
        return item
    raise TypeError(f"it holds a {type(value).__name__} that has no msgpack form")
