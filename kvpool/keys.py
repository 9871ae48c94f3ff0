"""The pool's keys: 16 bytes of BLAKE2b, the same in every process and every release."""

import json
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from hixl.base.arrays import Array
from hixl.errors import UsageError
from kvpool.paged.spec import CacheSpec

KEY_BYTES = 16
VERSION_BYTES = 8


def prefix_keys(
    tokens: Sequence[int] | Any,
    spec: CacheSpec,
    *,
    weight_version: str | int = "",
    adapter: str = "",
    salt: str = "",
) -> list[bytes]:
    """A key for each full block of `tokens`, which stands for that block and all before it."""
    if not isinstance(spec, CacheSpec):
        raise UsageError(f"spec must be a kvpool.CacheSpec, not {type(spec).__name__}")
    shape = spec.num_layers, spec.num_parts, spec.heads.start, spec.heads.stop, spec.head_size
    layout = spec.dtype, spec.block_size, spec._is_head_major, *shape
    root = json.dumps([spec.model, str(weight_version), str(adapter), str(salt), *layout])
    key, keys = digest(root.encode(), b"root"), []
    data, step = as_tokens(tokens).tobytes(), 4 * spec.block_size
    for start in range(0, len(data) - step + 1, step):
        keys.append(key := digest(key + data[start : start + step], b"block"))
    return keys


def as_tokens(tokens: Any) -> Array:
    try:
        array = np.asarray(tokens)
    except ValueError:
        array = np.array(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UsageError("tokens are a flat sequence of integers")
    if array.size and not 0 <= array.min() <= array.max() < 2**31:
        raise UsageError("a token lies outside 0 to 2^31")
    return array.astype("<i4")


def digest(data: bytes, kind: bytes, nbytes: int = KEY_BYTES) -> bytes:
    return blake2b(data, digest_size=nbytes, person=kind).digest()


def as_keys(keys: Iterable[str | bytes]) -> list[bytes]:
    """16 bytes are taken to be a digest already. Text and its UTF-8 are one key."""
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise UsageError("keys is a list of str or bytes; for one key, pass [key]")
    return [key if type(key) is bytes and len(key) == KEY_BYTES else _as_key(key) for key in keys]


def as_version(version: str | int) -> bytes:
    return digest(str(version).encode(errors="surrogatepass"), b"version", VERSION_BYTES)


def split(joined: bytes, nbytes: int = KEY_BYTES) -> list[bytes]:
    parts: list[bytes] = np.frombuffer(joined, f"V{nbytes}").tolist()
    return parts


def _as_key(key: Any) -> bytes:
    if not isinstance(key, str | bytes):
        raise UsageError(f"a key is str or bytes, not {type(key).__name__}")
    data = key.encode(errors="surrogatepass") if isinstance(key, str) else bytes(key)
    return data if len(data) == KEY_BYTES else digest(data, b"key")
