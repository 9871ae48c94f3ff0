"""The pages of SGLang's host pools, as values of the pool. It does not import SGLang."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from hixl.errors import HixlError, UsageError, WaitTimeoutError
from kvpool.pool.client import connect
from kvpool.pool.values import Extents

KV = "kv"  # SGLang's name of the main host pool

_OPTIONS = {"address": "default", "tenant": "", "timeout_s": 10.0, "weight_version": ""}
_BACKOFF_S = 5.0  # after a timeout, the pool is not asked for this long

_Result = TypeVar("_Result")
_log = logging.getLogger("hixl")


class Pages:
    """`config` is a `HiCacheStorageConfig`. A failure of the pool is logged, and is a miss."""

    def __init__(self, config: Any) -> None:
        if config.should_split_heads or config.unified_suffixes or config.unified_pool_plans:
            raise UsageError("hixl's storage supports neither split heads nor unified keys")
        options = {name: config.extra_config.get(name, value) for name, value in _OPTIONS.items()}
        self.host_pools: dict[str, Any] = {}
        self._config, self._skipped_until = config, 0.0
        self._version = json.dumps(["sglang", config.model_name, str(options["weight_version"])])
        self._client = connect(
            options["address"], timeout_s=options["timeout_s"], tenant=options["tenant"]
        )
        self.close = self._client.close

    def count_leading(self, name: str, keys: Sequence[str]) -> int:
        return self._try(lambda: self._client.lookup(self._keys(name, keys)), 0)

    def contains(self, name: str, keys: Sequence[str]) -> list[bool]:
        return self._try(lambda: self._client.contains(self._keys(name, keys)), [False] * len(keys))

    def get(self, name: str, keys: Sequence[str], out: Any) -> list[bool]:
        return self._try(lambda: self._client.get(self._keys(name, keys), out), [False] * len(keys))

    def put(self, name: str, keys: Sequence[str], values: Any) -> list[bool]:
        return self._try(
            lambda: self._client.put(self._keys(name, keys), values, version=self._version),
            [False] * len(keys),
        )

    def in_place(self, name: str, num_pages: int, host_indices: Any) -> Extents:
        """Describe pages where they are in a host pool, so that they are copied only once."""
        addresses, lengths = self.host_pools[name].get_page_buffer_meta(host_indices)
        if len(addresses) % max(num_pages, 1):
            raise UsageError(f"{len(addresses)} buffers of pool {name!r} are not {num_pages} pages")
        counts = [len(addresses) // max(num_pages, 1)] * num_pages
        return Extents(np.array(addresses, np.int64), np.array(lengths, np.int64), counts)

    def clear(self) -> None:
        self._client.invalidate(self._version)

    def _keys(self, name: str, keys: Sequence[str]) -> list[str]:
        """SGLang's keys hash only the tokens, so these add all else that the bytes depend on."""
        config, pool = self._config, self.host_pools.get(name)
        is_replicated = name == KV and config.is_rank_replicated  # as MLA's latent vectors are
        parts = [
            *((None, None) if is_replicated else (config.tp_rank, config.tp_size)),
            *(config.pp_rank, config.pp_size, config.attn_cp_rank, config.attn_cp_size),
            *(config.dcp_rank, config.dcp_size, config.kv_sharded_store, name),
            *(str(getattr(pool, each, "")) for each in ("layout", "dtype", "page_size")),
        ]
        prefix = self._version + json.dumps(parts)
        return [prefix + key for key in keys]

    def _try(self, call: Callable[[], _Result], otherwise: _Result) -> _Result:
        """An exception would end the thread of SGLang that does all its storage work."""
        if time.monotonic() >= self._skipped_until:
            try:
                return call()
            except HixlError as error:
                _log.warning("hixl: SGLang goes on without the pool: %s", error)
                if isinstance(error, WaitTimeoutError):
                    self._skipped_until = time.monotonic() + _BACKOFF_S
        return otherwise
