"""The pool's keys: 16 bytes of BLAKE2b, the same in every process and every release."""

import json
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from hixl.base.arrays import Array
from hixl.errors import UsageError
from kvpool.paged.spec import CacheSpec, is_head_major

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
    """Compute the pool's key for each full block of a sequence.

    A key is a hash of its block's tokens, all earlier tokens, the arguments below, and the cache's
    model, dtype, layout and heads. So equal keys stand for equal KV.

    Args:
        tokens: The sequence's token ids, each from 0 to 2^31 - 1.
        spec: The description of the cache.
        weight_version: The version of the model's weights.
        adapter: The name of a LoRA adapter, if any.
        salt: Only sequences with the same salt share keys.

    Returns:
        `len(tokens) // spec.block_size` keys of 16 bytes each.

    Raises:
        UsageError: `spec` is not a `CacheSpec`, or the tokens are not valid.
    """
    if not isinstance(spec, CacheSpec):
        raise UsageError(f"spec must be a kvpool.CacheSpec, not {type(spec).__name__}")
    shape = spec.num_layers, spec.num_parts, spec.heads.start, spec.heads.stop, spec.head_size
    layout = spec.dtype, spec.block_size, is_head_major(spec), *shape
    root = json.dumps([spec.model, str(weight_version), str(adapter), str(salt), *layout])
    key, keys = digest(root.encode(), b"root"), []
    data, step = as_tokens(tokens).tobytes(), 4 * spec.block_size
    for start in range(0, len(data) - step + 1, step):
        keys.append(key := digest(key + data[start : start + step], b"block"))
    return keys


def as_tokens(tokens: Any) -> Array:
    """Check token ids, and return them as an array of little-endian int32."""
    try:
        array = np.asarray(tokens)
    except ValueError:
        array = np.array(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UsageError("tokens must be a flat sequence of integers")
    if array.size and not 0 <= array.min() <= array.max() < 2**31:
        raise UsageError("a token lies outside 0 to 2^31")
    return array.astype("<i4")


def digest(data: bytes, kind: bytes, nbytes: int = KEY_BYTES) -> bytes:
    """Hash `data`. Digests of a different `kind` differ, even for the same data."""
    return blake2b(data, digest_size=nbytes, person=kind).digest()


def as_keys(keys: Iterable[str | bytes]) -> list[bytes]:
    """Hash each key to 16 bytes, unless it has that length. Text is first encoded as UTF-8."""
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise UsageError("keys must be a list of str or bytes; for one key, pass [key]")
    return [key if type(key) is bytes and len(key) == KEY_BYTES else _as_key(key) for key in keys]


def as_version(version: str | int) -> bytes:
    """Hash a version label to `VERSION_BYTES` bytes."""
    return digest(str(version).encode(errors="surrogatepass"), b"version", VERSION_BYTES)


def split(joined: bytes, nbytes: int = KEY_BYTES) -> list[bytes]:
    """Cut concatenated keys, or versions, into a list."""
    parts: list[bytes] = np.frombuffer(joined, f"V{nbytes}").tolist()
    return parts


def _as_key(key: Any) -> bytes:
    if not isinstance(key, str | bytes):
        raise UsageError(f"a key must be str or bytes, not {type(key).__name__}")
    data = key.encode(errors="surrogatepass") if isinstance(key, str) else bytes(key)
    return data if len(data) == KEY_BYTES else digest(data, b"key")
