"""A worker's prefix cache: the blocks of earlier prompts stay until their memory is needed."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import islice, takewhile

from hixl.base.work import Work
from hixl.errors import HixlError
from kvpool.errors import PoolFullError
from kvpool.paged.cache import PagedCache
from kvpool.pool.client import Client
from kvpool.serving.background import Background

_BACKOFF_S = 60.0

_log = logging.getLogger("hixl")


class PrefixCache:
    """Without a pool, no prefix is reused. The pool is only used in the background.

    An error from the pool only causes misses. `num_used` and `look_up` may be called on any thread.
    """

    def __init__(self, cache: PagedCache, pool: Client | None, background: Background) -> None:
        self._cache, self._pool, self._background = cache, pool, background
        self._skip_pool_until = 0.0
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # the first is evicted next

    @property
    def num_used(self) -> int:
        """The blocks that a job or a lease holds. On another thread, it may be slightly stale."""
        idle = sum(self._cache.references(block) == 1 for block in list(self._cached.values()))
        return self._cache.num_blocks - self._cache.num_free - idle

    def num_cached(self, keys: Sequence[bytes]) -> int:
        return sum(1 for _ in takewhile(self._cached.__contains__, keys))

    def allocate(
        self, count: int, keys: Sequence[bytes] = (), num_spare: int = 0
    ) -> tuple[list[int], int] | None:
        """Return a sequence's blocks, and how many leading ones hold its KV.

        Returns None unless `num_spare` further blocks could be allocated afterwards.
        """
        cache = self._cache
        blocks = [self._cached[key] for key in keys[: self.num_cached(keys)]]
        cache.retain(blocks)
        num_short = count - len(blocks) - cache.num_free
        idle = (key for key, block in self._cached.items() if cache.references(block) == 1)
        evictable = list(islice(idle, max(0, num_short + num_spare)))
        if len(evictable) < num_short + num_spare:
            cache.release(blocks)
            return None
        cache.release([self._cached.pop(key) for key in evictable[: max(0, num_short)]])
        return blocks + cache.allocate(count - len(blocks)), len(blocks)

    def keep(self, keys: Sequence[bytes], blocks: Sequence[int]) -> None:
        """Add a sequence's full blocks to this cache."""
        if self._pool is None:
            return
        for key, block in reversed(list(zip(keys, blocks, strict=False))):
            if key not in self._cached:
                self._cache.retain([block])
                self._cached[key] = block
            self._cached.move_to_end(key)

    def look_up(self, keys: Sequence[bytes]) -> Work | None:
        """Start counting the leading keys that are here or in the pool, unless all are here."""
        start = self.num_cached(keys)
        return self._use_pool(start, keys, (), lambda pool: pool.lookup(keys[start:]))

    def load(self, keys: Sequence[bytes], blocks: Sequence[int], start: int) -> Work | None:
        """Start filling the blocks from `start` on. The result is how many then hold their KV."""
        missing = blocks[start:]
        return self._use_pool(
            start, keys, missing, lambda pool: pool.get_blocks(keys[start:], self._cache, missing)
        )

    def store(self, keys: Sequence[bytes], blocks: Sequence[int], version: str) -> None:
        """Start putting a sequence's full blocks into the pool."""
        full = blocks[: len(keys)]

        def put(pool: Client) -> int:
            return sum(pool.put_blocks(keys, self._cache, full, version=version, wait_s=0))

        self._use_pool(0, keys, full, put)

    def _use_pool(
        self,
        start: int,
        keys: Sequence[bytes],
        blocks: Sequence[int],
        call: Callable[[Client], int],
    ) -> Work | None:
        """`call` counts keys from `start` on. Returns None if there are none, or no pool."""
        pool = self._pool
        if pool is None or start == len(keys) or time.monotonic() < self._skip_pool_until:
            return None

        def count() -> int:
            try:
                return start + call(pool)
            except PoolFullError:
                pass
            except HixlError as error:
                if time.monotonic() >= self._skip_pool_until:
                    _log.warning("hixl: not using the pool for %g s: %s", _BACKOFF_S, error)
                self._skip_pool_until = time.monotonic() + _BACKOFF_S
            return start

        return self._background.run(count, blocks)
