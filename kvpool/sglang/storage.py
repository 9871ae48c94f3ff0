"""`HixlStorage`: SGLang's `HiCacheStorage` interface, on a pool."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolTransferResult

from hixl.errors import UsageError
from kvpool.sglang.pages import KV, Pages


class HixlStorage(HiCacheStorage):
    """The storage tier of SGLang's hierarchical cache. SGLang creates it and calls its methods.

    If the pool fails, every key misses and nothing is stored.

    Args:
        storage_config: SGLang's `HiCacheStorageConfig`. Its `extra_config` may have `address`,
            `tenant`, `timeout_s` and `weight_version`.
        options: Ignored.

    Raises:
        PeerLostError: No pool is running at the address.
        UsageError: `interface_v1` is not set, or the configuration is not supported.
    """

    # Every rank saves its own state. The pool copies a page that all ranks share only once.
    requires_rank_local_backup = True

    def __init__(self, storage_config: Any, options: Any = None) -> None:
        if not (storage_config.extra_config or {}).get("interface_v1"):
            raise UsageError('add "interface_v1": 1 to --hicache-storage-backend-extra-config')
        self._pages = Pages(storage_config)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        """Take note of the host memory that holds the KV pages.

        Args:
            mem_pool_host: SGLang's `HostKVCache`.
        """
        super().register_mem_pool_host(mem_pool_host)
        self._pages.host_pools[KV] = mem_pool_host

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        """Take note of a further host pool, such as that of a sliding window or of Mamba's state.

        Args:
            host_pool: SGLang's `HostKVCache`.
            host_pool_name: The name by which transfers refer to it.
        """
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        self._pages.host_pools.setdefault(str(host_pool_name), host_pool)

    def exists(self, key: str) -> bool:
        """Check whether a page is stored.

        Args:
            key: The page's hash.

        Returns:
            Whether it is stored.
        """
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        """Find the longest stored prefix.

        Args:
            keys: The pages' hashes.
            extra_info: Ignored.

        Returns:
            How many pages were found before the first miss.
        """
        return self._pages.count_leading(KV, keys)

    def batch_exists_v2(
        self,
        keys: Sequence[str],
        pool_transfers: Sequence[Any] | None = None,
        extra_info: Any = None,
    ) -> Any:
        """Find the prefixes for which every host pool has the pages that it needs.

        Args:
            keys: The pages' hashes.
            pool_transfers: A `PoolTransfer` with the hit policy of each further host pool.
            extra_info: Ignored.

        Returns:
            A `PoolTransferResult` with the longest such prefix, and with all of them.
        """
        count = self.batch_exists(keys) if self._has_bytes(KV) else len(keys)
        hits, lengths = {KV: count} if count else {}, set(range(1, count + 1))
        for transfer in pool_transfers or ():
            if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS:
                continue  # such a pool is optional, and never shortens the prefix
            is_trailing = transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES
            window = max(1, len(transfer.keys or ())) if is_trailing else count
            found = self._pages.contains(transfer.name, keys[:count])
            runs = accumulate(found, lambda run, is_found: (run + 1) * is_found, initial=0)
            usable = {end for end, run in enumerate(runs) if run and run >= min(window, end)}
            if usable:
                hits[transfer.name] = max(usable)
            lengths &= usable
        return PoolTransferResult(max(lengths, default=0), hits, sorted(lengths))

    def batch_get_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        """Load KV pages into the host memory.

        Args:
            keys: The pages' hashes.
            host_indices: The slot of each of their tokens.
            extra_info: Ignored.

        Returns:
            For each page, whether it was loaded.
        """
        return self._move(self._pages.get, KV, keys, host_indices)

    def batch_set_v1(
        self, keys: Sequence[str], host_indices: Any, extra_info: Any = None
    ) -> list[bool]:
        """Save KV pages from the host memory.

        Args:
            keys: The pages' hashes.
            host_indices: The slot of each of their tokens.
            extra_info: Ignored.

        Returns:
            For each page, whether the pool now has it.
        """
        return self._move(self._pages.put, KV, keys, host_indices)

    def batch_get_v2(
        self, transfers: Sequence[Any], extra_info: Any = None
    ) -> dict[str, list[bool]]:
        """Like `batch_get_v1`, for any host pools.

        Args:
            transfers: `PoolTransfer`s, each with a pool's name, keys and slots.
            extra_info: Ignored.

        Returns:
            By the pool's name, whether each page was loaded.
        """
        return self._move_all(self._pages.get, transfers)

    def batch_set_v2(
        self, transfers: Sequence[Any], extra_info: Any = None
    ) -> dict[str, list[bool]]:
        """Like `batch_set_v1`, for any host pools.

        Args:
            transfers: `PoolTransfer`s, each with a pool's name, keys and slots.
            extra_info: Ignored.

        Returns:
            By the pool's name, whether each page is now stored.
        """
        return self._move_all(self._pages.put, transfers)

    def get(self, key: str, target_location: Any = None, target_sizes: Any = None) -> Any:
        """Load a page that `set` has saved.

        Args:
            key: The page's hash.
            target_location: A contiguous tensor of the page's size.
            target_sizes: Ignored.

        Returns:
            The tensor, or None for a miss.
        """
        return self.batch_get([key], [target_location])[0]

    def batch_get(
        self, keys: Sequence[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[Any]:
        """Like `get`, for several pages.

        Args:
            keys: The pages' hashes.
            target_locations: A tensor for each page.
            target_sizes: Ignored.

        Returns:
            For each page, its tensor or None.
        """
        found = self._pages.get(KV, keys, target_locations)
        return [target_locations[at] if is_found else None for at, is_found in enumerate(found)]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        """Save a page from a tensor.

        Args:
            key: The page's hash.
            value: The tensor.
            target_location: Ignored.
            target_sizes: Ignored.

        Returns:
            Whether the pool now has it.
        """
        return self.batch_set([key], [value])

    def batch_set(
        self,
        keys: Sequence[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        """Like `set`, for several pages.

        Args:
            keys: The pages' hashes.
            values: A tensor for each page.
            target_locations: Ignored.
            target_sizes: Ignored.

        Returns:
            Whether the pool now has all of them.
        """
        return all(self._pages.put(KV, keys, values))

    def clear(self) -> None:
        """Remove all pages of this model and weight version, for all ranks and instances."""
        self._pages.clear()

    def close(self) -> None:
        """Disconnect from the pool. Idempotent."""
        self._pages.close()

    def _has_bytes(self, name: str) -> bool:
        """In some models the KV pool only numbers the pages, and the other pools hold the bytes."""
        return name != KV or getattr(self.mem_pool_host, "kv_buffer", True) is not None

    def _move(
        self, call: Callable[..., list[bool]], name: str, keys: Sequence[str], host_indices: Any
    ) -> list[bool]:
        if not keys or not self._has_bytes(name):
            return [True] * len(keys)
        return call(name, keys, self._pages.in_place(name, len(keys), host_indices))

    def _move_all(
        self, call: Callable[..., list[bool]], transfers: Sequence[Any]
    ) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for each in transfers:
            moved = self._move(call, each.name, each.keys or [], each.host_indices)
            results.setdefault(each.name, []).extend(moved)
        return results
