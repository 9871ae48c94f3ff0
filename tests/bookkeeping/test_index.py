"""Compares the native index's hash table with a dict, at a size at which keys collide."""

import random

import pytest

from kvpool.pool.index import Entry, Index


def test_the_table_finds_what_a_dict_finds():
    rng, index, expected = random.Random(0), Index("lru"), {}
    keys = [
        number.to_bytes(16, order) for number in range(1, 10_000) for order in ("big", "little")
    ]
    for share_added in (0.9, 0.5, 0.1):
        for key in rng.choices(keys, k=20_000):
            if rng.random() < share_added:
                index.add([entry := Entry(key, 1, 0, b"", "")])
                expected.setdefault(key, entry)
            elif key in expected:
                index.remove(expected.pop(key))
        assert index.entries.get_each(keys) == list(map(expected.get, keys))
        assert sorted(index.entries) == sorted(expected) and len(index.entries) == len(expected)


def test_a_wrong_argument_raises_and_changes_nothing():
    index, entry = Index("adaptive"), Entry(bytes(16), 1, 0, b"", "")
    for error, call, argument in (
        (KeyError, index.remove, entry),
        (ValueError, index.unpin, [entry]),
        (TypeError, index.pin, [None]),
        (ValueError, index.entries.get, b"short"),
    ):
        with pytest.raises(error):
            call(argument)
    assert (len(index.entries), index.pinned_bytes) == (0, 0)
