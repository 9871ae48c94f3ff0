"""Find the steps of a program that marks none, from the repeating pattern of its calls."""

import zlib
from collections import Counter
from functools import lru_cache

import numpy as np

from hixl.base.arrays import Array
from hixl.trace.records import Kind

MIN_STEPS = 8

_MIN_REGULARITY = 0.6  # the share of a pattern's intervals that equal the interval before
_MAX_EQUAL_PARTS = 16  # of one step, such as gradient buckets of one size
_MIN_CONTRAST = 3.0  # of the own time before the first of those parts, to that before the others
_MULTIPLIER = np.uint64(0x9E37_79B9_7F4A_7C15)  # any large odd number


def signatures_of(operations: Array, names: tuple[str, ...], rank: int) -> Array:
    """Hash each call's name, group and distance to its peer. Equal calls agree across ranks."""
    hashes = np.array([zlib.crc32(name.encode(errors="replace")) for name in names], np.uint64)
    has_peer = (operations["kind"] != Kind.COLLECTIVE) & (operations["peer"] >= 0)
    distances = (operations["peer"] - rank) * has_peer
    return combine(combine(hashes[operations["name"]], operations["group"]), distances)


def combine(hashes: Array, values: Array) -> Array:
    mixed = hashes * _MULTIPLIER
    return (mixed ^ (mixed >> np.uint64(29))) + values.astype(np.uint64)


def pattern_ends(signatures: Array, sizes: Array) -> Array | None:
    """For each call, return whether the pattern ends with it. Return None if nothing repeats."""
    return _pattern_ends(signatures.tobytes(), combine(signatures, sizes).tobytes())


@lru_cache(maxsize=4)  # neighbouring ranks usually make the same calls
def _pattern_ends(plain: bytes, with_sizes: bytes) -> Array | None:
    """Look for the run of 1, 4 or 16 calls that recurs at the longest regular interval.

    A single call is not enough for a pipeline, which makes each call many times in a step. Sizes
    tell equal calls apart, but in some programs they change from step to step.
    """
    variants = [np.frombuffer(each, np.uint64) for each in (with_sizes, plain)]
    longest, ends = 0, None
    for length in (1, 2, 4, 8, 16):
        for runs in variants if length in (1, 4, 16) else ():
            period, is_end = _longest_period(runs)
            if period > longest:
                longest, ends = period, is_end
        variants = [combine(np.roll(runs, length), runs) for runs in variants]
    return ends


def _longest_period(values: Array) -> tuple[int, Array | None]:
    """Return the longest interval at which one value recurs, and where that value is."""
    order = np.argsort(values, kind="stable")
    distinct, which, counts = np.unique(values[order], return_inverse=True, return_counts=True)
    gaps = np.diff(order)
    is_regular = (which[2:] == which[:-2]) & (gaps[1:] == gaps[:-1])
    num_regular, total = (
        np.bincount(which[2:][is_regular], weights, len(distinct))
        for weights in (None, gaps[1:][is_regular])
    )
    periods = np.round(total / num_regular.clip(1))
    periods *= (counts >= MIN_STEPS) & (num_regular >= _MIN_REGULARITY * (counts - 2))
    periods *= periods * counts >= len(values) / 2
    if not periods.any():
        return 0, None
    # Choose among equals by their hash, so that the ranks agree wherever their traces begin.
    num_regular *= periods == periods.max()
    counts *= num_regular >= num_regular.max() - 2
    chosen = distinct[np.argmax(counts >= counts.max() - 1)]
    return int(periods.max()), values == chosen


def messages_by_peer(peers: Array, is_message: Array, is_end: Array) -> dict[int, int]:
    """Return how many messages a typical repeat of the pattern has with each peer."""
    ends = np.flatnonzero(is_end)
    middle = np.argsort(np.diff(ends))[len(ends) // 2 - 1]
    one = slice(ends[middle], ends[middle + 1])
    return Counter(peers[one][is_message[one]].tolist())


def count_equal_parts(is_end: Array, work_s: Array) -> int:
    """Return how many repeats of the pattern make one step.

    DDP reduces equal buckets in quick succession, so only the time between the calls shows a step.
    """
    for count in range(2, min(_MAX_EQUAL_PARTS, int(is_end.sum()) // MIN_STEPS) + 1):
        low_s, middle_s = np.quantile(_work_by_part(is_end, work_s, count), [0.2, 0.5], axis=0)
        if low_s.max() > _MIN_CONTRAST * np.delete(middle_s, low_s.argmax()).max():
            return count
    return 1


def join_equal_parts(is_end: Array, work_s: Array, count: int) -> Array:
    """Keep every `count`-th end, so that a step begins with the longest own time."""
    if count == 1 or is_end.sum() <= count:
        return is_end
    first = np.median(_work_by_part(is_end, work_s, count), axis=0).argmax()
    return is_end & ((np.cumsum(is_end) - 1) % count == first)


def _work_by_part(is_end: Array, work_s: Array, count: int) -> Array:
    """Return the work from each end to the next, in rows of `count`."""
    between_s = np.diff(np.cumsum(work_s)[is_end])
    return between_s[: len(between_s) // count * count].reshape(-1, count)
