"""The directory in Redis 6.2 or later. `docs/pool-hosts.md` lists its keys."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hixl.base.arrays import Array
from hixl.errors import HixlError, UsageError
from kvpool.keys import split
from kvpool.pool.directory import LEASE_S, LISTED_S, TIMEOUT_S, TTL_S, DirectoryDownError
from kvpool.pool.messages import CheckIn, Listing, Update

_POOLS, _KEYS = "hixl:pools", "hixl:pool:{}"
_LISTED, _COUNTS, _STARTED = "hixl:listed", "hixl:removals", "hixl:started"

# Two members of each set of keys are markers, which are shorter than a key.
_COMPLETE = b"whole"  # a set without it has expired, and holds only the later updates
_SERIAL = b"#%d"  # of the last update. Redis may go back to a snapshot or to a lagging replica


class RedisDirectory:
    """It belongs to one pool, and one thread at a time calls `update`."""

    def __init__(self, url: str) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise UsageError("a Redis directory needs: pip install 'hixl[redis]'") from None
        self._errors = redis.RedisError, ValueError
        self._serials = itertools.count()
        try:
            self._redis: Any = redis.Redis.from_url(
                url,
                retry=Retry(NoBackoff(), 0),
                socket_timeout=TIMEOUT_S,
                socket_connect_timeout=TIMEOUT_S,
                max_connections=2**31,  # one for each client that waits; the default is 100
            )
            self._connections = self._redis.connection_pool
            self._connections.connection_kwargs["decode_responses"] = False  # a URL may set it
            self._connections.make_connection()  # checks the options, but does not connect
        except (TypeError, ValueError) as error:
            raise UsageError(f"the directory's URL is wrong: {error}") from None

    def update(self, update: Update) -> bool:
        name, serial = _KEYS.format(update.pool_id), next(self._serials)
        batch = self._redis.pipeline().srem(name, _SERIAL % (serial - 1))
        if update.reset:
            batch.unlink(name).sadd(name, _COMPLETE)
        batch.sadd(name, _SERIAL % serial, *split(update.added))
        if update.removed:
            batch.srem(name, *split(update.removed))
        batch.expire(name, TTL_S).sadd(_POOLS, update.pool_id)
        with self._translate_errors():
            return bool(batch.execute()[0]) or update.reset

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        with self._translate_errors():
            pool_ids = list(map(_text, self._redis.smembers(_POOLS)))
            batch = self._redis.pipeline(transaction=False)
            for pool_id in pool_ids:
                batch.smismember(_KEYS.format(pool_id), [_COMPLETE, *keys])
            rows = dict(zip(pool_ids, batch.execute(), strict=True))
            if gone := [pool_id for pool_id, row in rows.items() if not row[0]]:
                self._redis.srem(_POOLS, *gone)  # one that is back adds itself with its next update
        return {pool_id: np.array(row[1:], bool) for pool_id, row in rows.items() if row[0]}

    def check_in(self, request: CheckIn) -> Listing:
        with self._translate_errors():
            seconds, microseconds = self._redis.time()
            now, batch = seconds + microseconds / 1e6, self._redis.pipeline()
            if request.counts:
                batch.zadd(_COUNTS, request.counts, gt=True)
            batch.zadd(_LISTED, {request.address: now}, gt=True)
            batch.zremrangebyscore(_LISTED, "-inf", now - LISTED_S)
            # It expires without check-ins, so Redis counts as new after loading an old snapshot.
            batch.set(_STARTED, now, nx=True).pexpire(_STARTED, round(1000 * LEASE_S))
            batch.get(_STARTED).zrange(_LISTED, 0, -1).zrange(_COUNTS, 0, -1, withscores=True)
            *_, started, addresses, counts = batch.execute()
            return Listing(
                now - float(started),
                list(map(_text, addresses)),
                {_text(origin): int(count) for origin, count in counts},
            )

    def close(self) -> None:
        self._connections.disconnect()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            # After a failover, the open connections lead to a replica, which refuses writes.
            self._connections.disconnect(inuse_connections=False)
            is_down = isinstance(error.__context__, ConnectionRefusedError | FileNotFoundError)
            raise (DirectoryDownError if is_down else HixlError)(f"Redis: {error}") from None


def _text(name: bytes) -> str:
    return name.decode(errors="replace")
