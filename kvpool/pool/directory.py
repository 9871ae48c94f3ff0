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
        """Returns False if the directory did not know the pool, which must resend all its keys."""

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        """Return, for the id of every pool, a bool for each key."""


class LocalDirectory:
    """The directory in this pool's own process. `Federation` removes the pools that disconnect."""

    def __init__(self) -> None:
        self._keys: dict[str, set[bytes]] = {}
        self._lock = threading.Lock()

    def update(self, update: Update) -> bool:
        with self._lock:
            if update.reset:
                self._keys[update.pool_id] = set()
            if (keys := self._keys.get(update.pool_id)) is not None:
                keys.update(split(update.added))
                keys.difference_update(split(update.removed))
            return keys is not None

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        with self._lock:
            return {
                pool_id: np.fromiter(map(held.__contains__, keys), bool, len(keys))
                for pool_id, held in self._keys.items()
            }

    def remove(self, pool_id: str) -> None:
        with self._lock:
            self._keys.pop(pool_id, None)


class RemoteDirectory:
    """The directory in another pool's process."""

    def __init__(self, connect: Callable[[], rpc.Connection]) -> None:
        self._connect = connect

    def update(self, update: Update) -> bool:
        return self._connect().call(update, TIMEOUT_S)

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        found = self._connect().call(Locate(b"".join(keys)), TIMEOUT_S)
        return {
            pool_id: np.unpackbits(np.frombuffer(bits, np.uint8), count=len(keys)).astype(bool)
            for pool_id, bits in found.items()
        }


class RedisDirectory:
    """A set of pool ids, and for each pool an expiring set of keys. Needs Redis 6.2 or later."""

    _POOLS, _KEYS = "hixl:pools", "hixl:pool:{}"
    _COMPLETE = b"whole"  # a marker in each set of keys. A set without it has missed updates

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
            self._redis.connection_pool.make_connection()  # checks options, but does not connect
        except (TypeError, ValueError) as error:
            raise UsageError(f"the directory's URL is wrong: {error}") from None

    def update(self, update: Update) -> bool:
        name, batch = self._KEYS.format(update.pool_id), self._redis.pipeline()
        if update.reset:
            batch.unlink(name).sadd(name, self._COMPLETE)
        if update.added:
            batch.sadd(name, *split(update.added))
        if update.removed:
            batch.srem(name, *split(update.removed))
        batch.expire(name, TTL_S).sadd(self._POOLS, update.pool_id).sismember(name, self._COMPLETE)
        with self._translate_errors():
            return bool(batch.execute()[-1])

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        with self._translate_errors():
            pool_ids = [each.decode(errors="replace") for each in self._redis.smembers(self._POOLS)]
            batch = self._redis.pipeline(transaction=False)
            for pool_id in pool_ids:
                batch.smismember(self._KEYS.format(pool_id), [self._COMPLETE, *keys])
            rows = dict(zip(pool_ids, batch.execute(), strict=True))
            if gone := [pool_id for pool_id, row in rows.items() if not row[0]]:
                self._redis.srem(self._POOLS, *gone)
        return {pool_id: np.array(row[1:], bool) for pool_id, row in rows.items() if row[0]}

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise HixlError(f"Redis: {error}") from None
