"""A worker's blocks: those of earlier prompts stay in its cache until the room is needed."""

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

_SHUN_S = 60.0

_log = logging.getLogger("hixl")


class Prefixes:
    """Without a pool, nothing is reused. SimulatedFault with the pool costs only misses."""

    def __init__(self, cache: PagedCache, pool: Client | None, weight_version: str) -> None:
        self._cache, self._pool, self._weight_version = cache, pool, weight_version
        self._shunned_until = 0.0
        self._kept: OrderedDict[bytes, int] = OrderedDict()  # the next to go is first

    @property
    def num_used(self) -> int:
        """Blocks that a job or a lease holds. From another thread, it may be a moment behind."""
        idle = sum(self._cache.references(block) == 1 for block in list(self._kept.values()))
        return self._cache.num_blocks - self._cache.num_free - idle

    def allocate(self, count: int, keys: Sequence[bytes] = ()) -> tuple[list[int], int] | None:
        """Blocks for a sequence, and how many of the first hold its KV already. None if full."""
        cache = self._cache
        blocks = [self._kept[key] for key in takewhile(self._kept.__contains__, keys)]
        cache.retain(blocks)
        if (lacking := count - len(blocks) - cache.num_free) > 0:
            idle = [key for key, block in self._kept.items() if cache.references(block) == 1]
            if len(idle) < lacking:
                cache.release(blocks)
                return None
            cache.release([self._kept.pop(key) for key in idle[:lacking]])
        num_found = len(blocks)
        blocks += cache.allocate(count - num_found)
        if self._pool is not None and keys[num_found:] and time.monotonic() > self._shunned_until:
            with self._sparing_the_worker():
                num_found += self._pool.get_blocks(keys[num_found:], cache, blocks[num_found:])
        return blocks, num_found

    def keep(self, keys: Sequence[bytes], blocks: Sequence[int]) -> None:
        if self._pool is None:
            return
        for key, block in reversed(list(zip(keys, blocks, strict=False))):
            if key not in self._kept:
                self._cache.retain([block])
                self._kept[key] = block
            self._kept.move_to_end(key)
        if time.monotonic() > self._shunned_until:
            with self._sparing_the_worker(), suppress(PoolFullError):
                version = self._weight_version
                self._pool.put_blocks(keys, self._cache, blocks, version=version, wait_s=0)

    @contextmanager
    def _sparing_the_worker(self) -> Iterator[None]:
        try:
            yield
        except HixlError as error:
            self._shunned_until = time.monotonic() + _SHUN_S
            _log.warning("hixl: doing without the pool for %g s: %s", _SHUN_S, error)
