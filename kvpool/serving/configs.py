"""What a `transformers` configuration says about a model's KV, and how far it can be reused."""

from typing import Any

from hixl.errors import UsageError
from kvpool.paged.spec import HEAD_MAJOR, CacheSpec

_REQUIRED = "num_hidden_layers", "num_attention_heads", "max_position_embeddings"
# Up to each of these lengths, a model has plain causal attention. Beyond it, it needs another mask,
# or takes positions from the batch's shape. Dynamic NTK scaling starts beyond the first.
_LIMITS = (
    "max_position_embeddings",
    "sliding_window",
    "window_size",  # GPT-Neo
    "keep_window_size",  # Doge
    "floor_scale",  # Llama 4
    "index_topk",  # sparse attention
)


def cache_spec(config: Any, dtype: Any, name: str) -> CacheSpec:
    """Describe the model's KV cache, or raise `UsageError` if a paged cache cannot hold it."""
    if getattr(config, "is_heterogeneous", False):
        raise UsageError("its layers differ in their settings, but all need the same attention")
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise UsageError(f"it has {min(others)} layers, but every layer needs plain attention")
    if getattr(config, "kv_lora_rank", None):
        raise UsageError("it has latent attention, but every layer needs plain attention")
    for setting in _REQUIRED:
        if (getattr(config, setting, None) or 0) <= 0:
            raise UsageError(f"a model with no {setting} in its configuration is not supported")
    num_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", 0):
        num_heads = 1
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return CacheSpec(config.num_hidden_layers, num_heads, size, dtype, axes=HEAD_MAJOR, model=name)


def max_tokens(config: Any) -> int:
    """Return the length up to which a sequence is computed exactly as it would be alone."""
    limits = [getattr(config, setting, None) for setting in _LIMITS]
    return min([*(n for n in limits if type(n) is int and n > 0), *rope_thresholds(config)[1:]])


def rope_thresholds(config: Any) -> list[int]:
    """Return the lengths beyond which LongRoPE rotates all tokens differently, in order."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    return sorted(
        {
            each["original_max_position_embeddings"]
            for each in [rope, *by_layer_type]
            if each.get("rope_type") == "longrope" or "long_mscale" in each
        }
    )
