"""Which blocks of each of vLLM's groups a sequence needs. It lives in the scheduler."""

import math
from typing import Any

from vllm.v1.kv_cache_interface import MambaSpec

from kvpool.vllm.keys import prefix_hash
from kvpool.vllm.options import has_only_full_attention


class Groups:
    """The block tables of vLLM's cache manager.

    Attributes:
        block_sizes: By group, the tokens in a block.
        recurrent: The groups whose blocks hold the state after a token, not the KV of each token.
        alignment: Whole blocks of all groups end at the multiples of this many tokens.
        block_pool: vLLM's reference counts of the blocks.
        prepares_blocks: Whether vLLM may zero a new block, or copy a part of another into it.
    """

    def __init__(self, manager: Any) -> None:
        self._manager, self.block_pool = manager, manager.block_pool
        specs = [group.kv_cache_spec for group in manager.kv_cache_config.kv_cache_groups]
        self.block_sizes: list[int] = [spec.block_size for spec in specs]
        self.recurrent = {group for group, spec in enumerate(specs) if isinstance(spec, MambaSpec)}
        self.has_only_full_attention = has_only_full_attention(manager.kv_cache_config)
        self.alignment = math.lcm(*self.block_sizes)
        hits_parts = self.alignment != self.block_pool.hash_block_size
        self.prepares_blocks = manager.kv_cache_config.needs_kv_cache_zeroing or hits_parts

    def is_empty(self) -> bool:
        """Return whether no block is in use, and vLLM's prefix cache has none."""
        pool = self.block_pool
        return pool.get_usage() == 0 and not len(pool.cached_block_hash_to_block)

    def tables(self, request: Any) -> list[list[int]]:
        return list(self._manager.get_block_ids(request.request_id))

    def needed(self, start: int, stop: int) -> list[range]:
        """By group, the places in its table that must be filled to get from `start` to `stop`.

        A sliding window needs only its last blocks, and a recurrent layer only the last one.
        """
        managers = self._manager.coordinator.single_type_managers
        return [
            range(max(start, each.get_num_skipped_tokens(stop)) // size, -(-stop // size))
            for each, size in zip(managers, self.block_sizes, strict=True)
        ]

    def blocks(self, request: Any, start: int, stop: int) -> list[list[int]]:
        """By group, the request's blocks at the `needed` places."""
        pairs = zip(self.tables(request), self.needed(start, stop), strict=True)
        return [table[places.start : places.stop] for table, places in pairs]

    def hash(self, request: Any, num_tokens: int) -> bytes:
        return prefix_hash(request, num_tokens, self.block_pool.hash_block_size)
