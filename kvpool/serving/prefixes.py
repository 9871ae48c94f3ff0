"""A worker's prefix cache: the blocks of earlier prompts stay until their memory is needed."""

import logging
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile

from hixl.errors import HixlError
from kvpool.errors import PoolFullError
from kvpool.paged.cache import PagedCache
from kvpool.pool.client import Client

_BACKOFF_S = 60.0

_log = logging.getLogger("hixl")


class PrefixCache:
    """Without a pool, no prefix is reused. An error from the pool only causes misses."""

    def __init__(self, cache: PagedCache, pool: Client | None, weight_version: str) -> None:
        self._cache, self._pool, self._weight_version = cache, pool, weight_version
        self._skip_pool_until = 0.0
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # the first is evicted next

    @property
    def num_used(self) -> int:
        """The blocks that a job or a lease holds. On another thread, it may be slightly stale."""
        idle = sum(self._cache.references(block) == 1 for block in list(self._cached.values()))
        return self._cache.num_blocks - self._cache.num_free - idle

    def allocate(self, count: int, keys: Sequence[bytes] = ()) -> tuple[list[int], int] | None:
        """Return a sequence's blocks and how many leading ones hold its KV, or None if full."""
        cache = self._cache
        blocks = [self._cached[key] for key in takewhile(self._cached.__contains__, keys)]
        cache.retain(blocks)
        if (num_short := count - len(blocks) - cache.num_free) > 0:
            idle = [key for key, block in self._cached.items() if cache.references(block) == 1]
            if len(idle) < num_short:
                cache.release(blocks)
                return None
            cache.release([self._cached.pop(key) for key in idle[:num_short]])
        num_found = len(blocks)
        blocks += cache.allocate(count - num_found)
        if self._pool is not None and keys[num_found:] and time.monotonic() > self._skip_pool_until:
            with self._back_off_on_error():
                num_found += self._pool.get_blocks(keys[num_found:], cache, blocks[num_found:])
        return blocks, num_found

    def store(self, keys: Sequence[bytes], blocks: Sequence[int]) -> None:
        """Add a sequence's full blocks to this cache and to the pool."""
        if self._pool is None:
            return
        for key, block in reversed(list(zip(keys, blocks, strict=False))):
            if key not in self._cached:
                self._cache.retain([block])
                self._cached[key] = block
            self._cached.move_to_end(key)
        if time.monotonic() > self._skip_pool_until:
            with self._back_off_on_error(), suppress(PoolFullError):
                version = self._weight_version
                self._pool.put_blocks(keys, self._cache, blocks, version=version, wait_s=0)

    @contextmanager
    def _back_off_on_error(self) -> Iterator[None]:
        try:
            yield
        except HixlError as error:
            self._skip_pool_until = time.monotonic() + _BACKOFF_S
            _log.warning("hixl: not using the pool for %g s: %s", _BACKOFF_S, error)
