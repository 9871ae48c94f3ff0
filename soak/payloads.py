"""Test data that any process can compute again from its name, and so verify."""

import zlib

import numpy as np

MAX_WORDS = 1 << 20
_NOISE = np.random.default_rng(0).integers(0, 1 << 32, MAX_WORDS, np.uint32)


def words(count, *name):
    """Each uint32 depends on its index and on the name, so a moved or stale value is detected."""
    assert count <= MAX_WORDS
    return _NOISE[:count] + np.uint32(zlib.crc32(repr(name).encode()))


def floats(shape, *name):
    """Whole numbers, small enough that their sums are exact in any order."""
    return (words(int(np.prod(shape)), *name) >> 16).astype(np.float32).reshape(shape)


def difference(found, expected):
    """Describe how two arrays differ. Returns an empty string if they are equal."""
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        return f"its shape is {found.shape}, not {expected.shape}"
    if not (wrong := np.flatnonzero(found != expected)).size:
        return ""
    return f"{wrong.size} of {found.size} elements are wrong, from {wrong[0]} to {wrong[-1]}"
