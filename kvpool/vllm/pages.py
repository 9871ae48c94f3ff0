"""One group's blocks in a worker's memory, as the pool and a hand-over see them.

The CPU kernels arrange the bytes of one head of one block in their own way, so no smaller unit is
ever moved. A *part* of a block is one head in all of the worker's layers of the group. Instances of
different tensor-parallel sizes hold the same parts, in different workers.
"""

import math
from typing import Any

import numpy as np
from vllm.distributed import get_pp_group
from vllm.v1.kv_cache_interface import MambaSpec

from hixl.base.arrays import Array, as_array
from hixl.errors import UsageError
from kvpool.keys import digest
from kvpool.paged.cache import PagedCache
from kvpool.paged.spec import CacheSpec
from kvpool.pool.client import Client
from kvpool.pool.strided import StridedBlocks
from kvpool.vllm.keys import of_part
from kvpool.vllm.plan import Chain

_MAX_ROW_BYTES = 1024


class Pages:
    """Views the tensors that vLLM has allocated for some layers.

    Attributes:
        cache: The same memory. Its tokens are rows of bytes, and only whole blocks have a meaning.
        parts: The name of each part that this worker holds.
    """

    def __init__(
        self, config: Any, spec: Any, tensors: dict[str, Any], num_blocks: int, tp_rank: int
    ) -> None:
        arrays = [_as_rows(tensor, num_blocks) for tensor in tensors.values()]
        _, num_own_heads, num_rows, row_bytes = arrays[0].shape
        tp_size = config.parallel_config.tensor_parallel_size
        num_heads = _count_heads(config, spec, num_own_heads)
        layers = digest(repr([*tensors]).encode(), b"layers").hex()
        sizes = len(arrays), num_heads, row_bytes
        own = CacheSpec(*sizes, "uint8", num_rows, "LBHTD", tp_rank, tp_size, layers)
        self.cache = PagedCache.adopt(own, arrays)
        self.parts = [
            f"{layers} {num_rows * row_bytes} {h}/{num_heads}".encode() for h in own.heads
        ]
        self._has_first_part = own.heads.start == 0 and get_pp_group().is_first_rank
        self._heads = [
            StridedBlocks([array[:, head] for array in arrays], num_blocks)
            for head in range(num_own_heads)
        ]

    def save(self, client: Client, chain: Chain, version: str) -> None:
        if chain.info and chain.info.hashes and self._has_first_part:
            count = len(chain.info.hashes)
            keys, blocks = of_part(self.parts[0], chain.keys[:count]), chain.blocks[:count]
            self._heads[0].save(client, keys, blocks, version, chain.info)
        for part, head in zip(self.parts, self._heads, strict=True) if chain.keys else ():
            head.save(client, of_part(part, chain.keys), chain.blocks, version)

    def load(self, client: Client, chain: Chain) -> set[int]:
        """Return the blocks that now hold their KV."""
        loaded = set(chain.blocks)
        for part, head in zip(self.parts, self._heads, strict=True):
            found = head.load(client, of_part(part, chain.keys), chain.blocks)
            loaded -= {b for b, is_found in zip(chain.blocks, found, strict=True) if not is_found}
        return loaded


def _as_rows(tensor: Any, num_blocks: int) -> Array:
    """Return the bytes of a layer as [block, head, row, byte]."""
    if tensor.device.type != "cpu":
        raise UsageError("hixl's connector needs the KV cache in host memory")
    if tensor.ndim != 4 or len(tensor) != num_blocks:
        shape = list(tensor.shape)
        raise UsageError(f"a layer's cache is {shape}, not [{num_blocks}, heads, tokens, content]")
    array = as_array(tensor).view(np.uint8)
    if array.shape[2] > 1:
        return array
    # A recurrent state is a single row, which may be longer than a `CacheSpec` allows.
    return array.reshape(*array.shape[:2], -1, math.gcd(array.shape[3], _MAX_ROW_BYTES))


def _count_heads(config: Any, spec: Any, num_own_heads: int) -> int:
    """Count the different heads of all ranks. A rank's share of a recurrent state counts as one."""
    tp_size: int = config.parallel_config.tensor_parallel_size
    if isinstance(spec, MambaSpec) or num_own_heads > 1:
        return num_own_heads * tp_size
    return min(tp_size, int(spec.max_tp_shards or config.model_config.get_total_num_kv_heads()))
