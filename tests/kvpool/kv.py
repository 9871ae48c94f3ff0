"""Reference code: a sequence's KV as one dense array, and slow copies to and from any cache."""

import numpy as np

from hixl.base.arrays import as_dtype
from kvpool import CacheSpec, PagedCache

SPEC = CacheSpec(num_layers=3, num_heads=4, head_size=8, model="m")


def dense_kv(spec, num_tokens, seed=0):
    """Random KV of shape [layer, part, token, head, dim], with the heads of all ranks."""
    shape = spec.num_layers, spec.num_parts, num_tokens, spec.num_heads, spec.head_size
    return np.random.default_rng(seed).integers(1, 200, shape).astype(as_dtype(spec.dtype))


def share(spec, whole):
    return whole[:, :, :, spec.heads.start : spec.heads.stop]


def scattered(spec, num_tokens, seed=0):
    """Return a new cache, and shuffled blocks for the tokens."""
    count = spec.blocks_for(num_tokens)
    cache = PagedCache(spec, 2 * count + 1)
    blocks = np.random.default_rng(seed).permutation(cache.allocate(cache.num_blocks)).tolist()
    cache.release(blocks[count:])
    return cache, blocks[:count]


def store(cache, blocks, whole):
    size = cache.spec.block_size
    for layer, parts in enumerate(share(cache.spec, whole)):
        for plane, rows in zip(cache.planes(layer), parts, strict=True):
            for token, row in enumerate(rows):
                plane[blocks[token // size], token % size] = row


def load(cache, blocks, num_tokens):
    size, layers = cache.spec.block_size, range(cache.spec.num_layers)
    places = [(blocks[token // size], token % size) for token in range(num_tokens)]
    return np.array([[[plane[at] for at in places] for plane in cache.planes(n)] for n in layers])


def num_written(cache):
    return sum(np.count_nonzero(p) for n in range(cache.spec.num_layers) for p in cache.planes(n))
