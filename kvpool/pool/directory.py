"""The directory, which lists the keys of each pool. It is only a hint, and can be rebuilt.

A pool that is silent for `TTL_S` is removed from it. Every method may raise `HixlError`.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from hixl import rpc
from hixl.base.arrays import Array
from hixl.errors import HixlError, UsageError
from kvpool.keys import split
from kvpool.pool.messages import Locate, Update

TTL_S = 10
TIMEOUT_S = 2.0


class Directory(Protocol):
    def update(self, update: Update) -> bool:
        """Returns False if the member was unknown, and must send all its keys again."""

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        """Return, for every member, a bool for each key."""


class Embedded:
    """The directory in this pool's own process. The federation removes members that disconnect."""

    def __init__(self) -> None:
        self._keys: dict[str, set[bytes]] = {}
        self._lock = threading.Lock()

    def update(self, update: Update) -> bool:
        with self._lock:
            if update.reset:
                self._keys[update.member] = set()
            if (keys := self._keys.get(update.member)) is not None:
                keys.update(split(update.added))
                keys.difference_update(split(update.removed))
            return keys is not None

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        with self._lock:
            return {
                member: np.fromiter(map(held.__contains__, keys), bool, len(keys))
                for member, held in self._keys.items()
            }

    def remove(self, member: str) -> None:
        with self._lock:
            self._keys.pop(member, None)


class InAnotherPool:
    def __init__(self, connect: Callable[[], rpc.Connection]) -> None:
        self._connect = connect

    def update(self, update: Update) -> bool:
        return self._connect().call(update, TIMEOUT_S)

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        found = self._connect().call(Locate(b"".join(keys)), TIMEOUT_S)
        return {
            member: np.unpackbits(np.frombuffer(bits, np.uint8), count=len(keys)).astype(bool)
            for member, bits in found.items()
        }


class InRedis:
    """A set of members, and for each a set of its keys that expires. Redis 6.2 or later."""

    _MEMBERS, _KEYS, _WHOLE = "hixl:pools", "hixl:pool:{}", b"whole"  # in a set that missed nothing

    def __init__(self, url: str) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise UsageError("a Redis directory needs: pip install 'hixl[redis]'") from None
        self._errors = redis.RedisError
        limits = {"socket_timeout": TIMEOUT_S, "socket_connect_timeout": TIMEOUT_S}
        try:
            self._redis: Any = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), **limits)
            self._redis.connection_pool.make_connection()  # checks the options, and dials nothing
        except (TypeError, ValueError) as error:
            raise UsageError(f"the directory's URL is wrong: {error}") from None

    def update(self, update: Update) -> bool:
        name, batch = self._KEYS.format(update.member), self._redis.pipeline()
        if update.reset:
            batch.unlink(name).sadd(name, self._WHOLE)
        if update.added:
            batch.sadd(name, *split(update.added))
        if update.removed:
            batch.srem(name, *split(update.removed))
        batch.expire(name, TTL_S).sadd(self._MEMBERS, update.member).sismember(name, self._WHOLE)
        with self._translating():
            return bool(batch.execute()[-1])

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        with self._translating():
            members = [
                each.decode(errors="replace") for each in self._redis.smembers(self._MEMBERS)
            ]
            batch = self._redis.pipeline(transaction=False)
            for member in members:
                batch.smismember(self._KEYS.format(member), [self._WHOLE, *keys])
            rows = dict(zip(members, batch.execute(), strict=True))
            if gone := [member for member, row in rows.items() if not row[0]]:
                self._redis.srem(self._MEMBERS, *gone)
        return {member: np.array(row[1:], bool) for member, row in rows.items() if row[0]}

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise HixlError(f"Redis: {error}") from None
