"""Bytes that check themselves: whoever knows a payload's name can make it again."""

import zlib

import numpy as np

MAX_WORDS = 1 << 20
_NOISE = np.random.default_rng(0).integers(0, 1 << 32, MAX_WORDS, np.uint32)


def words(count, *name):
    """Each word depends on its place and on the name, so a moved or a stale one shows."""
    assert count <= MAX_WORDS
    return _NOISE[:count] + np.uint32(zlib.crc32(repr(name).encode()))


def floats(shape, *name):
    """Whole numbers, small enough that their sums are exact in any order."""
    return (words(int(np.prod(shape)), *name) >> 16).astype(np.float32).reshape(shape)


def difference(found, expected):
    """How two arrays differ, or nothing if they do not."""
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        return f"its shape is {found.shape}, not {expected.shape}"
    if not (wrong := np.flatnonzero(found != expected)).size:
        return ""
    return f"{wrong.size} of {found.size} elements are wrong, from {wrong[0]} to {wrong[-1]}"
