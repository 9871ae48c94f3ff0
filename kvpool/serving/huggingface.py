"""A `transformers` model on a paged cache. All its layers must have the same attention."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from hixl.base.arrays import Array, as_array, to_tensor
from hixl.errors import UsageError
from kvpool.paged.cache import PagedCache
from kvpool.paged.spec import HEAD_MAJOR, CacheSpec
from kvpool.serving.model import Step


class HuggingFaceModel:
    """Wraps a causal language model. `name` and `weight_version` go into the pool's keys."""

    def __init__(self, module: Any, name: str, weight_version: str = "") -> None:
        self.module, self.weight_version, config = module.eval(), weight_version, module.config
        kinds = set(getattr(config, "layer_types", None) or ()) - {
            "full_attention",
            "sliding_attention",
        }
        if (
            kinds
            or getattr(config, "kv_lora_rank", None)
            or not hasattr(config, "num_attention_heads")
        ):
            raise UsageError(f"{name!r} does not have plain attention in every layer")
        num_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_size = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        self.spec = CacheSpec(
            config.num_hidden_layers,
            num_heads,
            head_size,
            module.dtype,
            axes=HEAD_MAJOR,
            model=name,
        )
        self.vocab_size: int = config.vocab_size
        limits = config.max_position_embeddings, getattr(config, "sliding_window", None)
        self.max_tokens: int = min(filter(None, limits))  # so a sliding window has no effect
        is_renamed = "cache" in inspect.signature(module.forward).parameters
        self._cache_argument = "cache" if is_renamed else "past_key_values"
        ends = module.generation_config.eos_token_id
        self.stop_tokens: Sequence[int] = [ends] if isinstance(ends, int) else list(ends or ())

    @classmethod
    def load(cls, name: str) -> "HuggingFaceModel":
        """Load in float32, because in half precision the tokens would depend on the batching."""
        transformers.logging.disable_progress_bar()
        try:
            module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UsageError(f"cannot load the model {name!r}: {cause}") from None
        return cls(module, name, _version_of(name))

    def forward(
        self, cache: PagedCache, steps: Sequence[Step], on_layer: Callable[[int], None]
    ) -> Array:
        positions = torch.tensor(
            [range(step.start, step.start + len(step.tokens)) for step in steps]
        )
        is_masked = torch.arange(int(positions.max()) + 1) > positions[:, None, :, None]
        dtype = self.module.dtype
        with torch.inference_mode():
            output = self.module(
                input_ids=torch.tensor([list(step.tokens) for step in steps]),
                position_ids=positions,
                attention_mask=torch.zeros((), dtype=dtype).where(
                    ~is_masked, torch.finfo(dtype).min
                ),
                logits_to_keep=1,
                **{self._cache_argument: _PagedAdapter(cache, steps, on_layer)},
            )
            return as_array(output.logits[:, -1].float().clone())


class _PagedAdapter(transformers.DynamicCache):  # type: ignore[misc]
    """Replaces the model's own cache during one call, and stores the KV in a paged cache."""

    def __init__(self, cache: PagedCache, steps: Sequence[Step], on_layer: Callable[[int], None]):
        super().__init__()
        self._paged, self._steps, self._on_layer = cache, steps, on_layer
        self._lengths = [step.start + len(step.tokens) for step in steps]

    def update(self, keys: Any, values: Any, layer: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        """Store the new tokens' KV, and return that of all tokens: [sequence, head, token, dim]."""
        shape = len(self._steps), keys.shape[1], max(self._lengths), keys.shape[3]
        gathered = keys.new_empty(shape), values.new_empty(shape)
        for row, (step, length) in enumerate(zip(self._steps, self._lengths, strict=True)):
            new = (each[row].transpose(0, 1) for each in (keys, values))
            self._paged.write(layer, step.blocks, step.start, *new)
            for whole, part in zip(
                gathered, self._paged.read(layer, step.blocks, length), strict=True
            ):
                whole[row, :, :length], whole[row, :, length:] = to_tensor(part).transpose(0, 1), 0
        self._on_layer(layer)
        return gathered


def _version_of(name: str) -> str:
    """Return the hub's commit, or for a folder, the sizes and times of its weight files."""
    if not Path(name).is_dir():
        return Path(transformers.utils.cached_file(name, "config.json")).parent.name
    files = sorted(path for kind in ("*.safetensors", "*.bin") for path in Path(name).glob(kind))
    return repr([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])
