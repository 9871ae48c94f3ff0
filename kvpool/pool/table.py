"""A dict for millions of keys, which never stops its thread for long."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

_Value = TypeVar("_Value")

_NUM_SHARDS = 251  # a prime, because each dict chooses its slots by the hash's low bits


class Table(Mapping[bytes, _Value]):
    """It is split into many dicts: resizing one with a million keys would take about 50 ms.

    One thread at a time may change it, and any thread may read it meanwhile.
    """

    def __init__(self) -> None:
        self._shards: list[dict[bytes, _Value]] = [{} for _ in range(_NUM_SHARDS)]
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[bytes]:
        for shard in self._shards:
            yield from list(shard)

    def __getitem__(self, key: bytes) -> _Value:
        return self._shards[hash(key) % _NUM_SHARDS][key]

    def __contains__(self, key: Any) -> bool:
        return key in self._shards[hash(key) % _NUM_SHARDS]

    def __delitem__(self, key: bytes) -> None:
        del self._shards[hash(key) % _NUM_SHARDS][key]
        self._length -= 1

    def add(self, key: bytes, value: _Value) -> bool:
        """Returns False if the key has a value already, which stays."""
        if key in (shard := self._shards[hash(key) % _NUM_SHARDS]):
            return False
        shard[key] = value
        self._length += 1
        return True

    def get_each(self, keys: Iterable[bytes]) -> list[_Value | None]:
        shards = self._shards
        return [shards[hash(key) % _NUM_SHARDS].get(key) for key in keys]

    def has_each(self, keys: Iterable[bytes]) -> list[bool]:
        shards = self._shards
        return [key in shards[hash(key) % _NUM_SHARDS] for key in keys]
