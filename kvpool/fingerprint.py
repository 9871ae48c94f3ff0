"""A hash of a model's weights as they are in memory, for the keys of its KV."""

from collections.abc import Iterable
from typing import Any

import torch
import xxhash


def fingerprint(settings: str, tensors: Iterable[tuple[str, Any]]) -> str:
    """Hash the settings, and then the name, dtype, shape and every byte of each tensor.

    The hash is XXH3 with 128 bits, which is about as fast as reading memory. It tells weights
    apart, but it does not resist an attacker.
    """
    state = xxhash.xxh3_128(settings.encode())
    for name, tensor in tensors:
        state.update(repr((name, str(tensor.dtype), tuple(tensor.shape))).encode())
        if tensor.numel():
            state.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy())
    return state.hexdigest()
