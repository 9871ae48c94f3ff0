"""A vLLM worker's *identity*: a hash of all that determines a block's bytes, except its tokens."""

import json
import logging
import platform
from collections.abc import Iterator
from typing import Any

import torch
import vllm
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

from hixl.errors import UsageError
from hixl.weights.manifest import Manifest
from hixl.weights.vllm.backend import LISTENERS
from kvpool.fingerprint import fingerprint
from kvpool.vllm.checkpoint import hash_checkpoint

_NUM_PROBES = 8  # the inputs given to each linear layer. They cost about one decode step

_log = logging.getLogger("hixl")


class Identity:
    """The identity of the model that this process has loaded.

    Attributes:
        is_current: False until `get` is called, and again after the model's `load_weights`.
        version: The number of the published version that `get` has found the model to have, or "".
    """

    def __init__(self, config: Any, block_sizes: list[int]) -> None:
        self._config, self._block_sizes, self._model = config, block_sizes, _find_model(config)
        self._value, self._num_resets, self.is_current, self.version = "", 0, False, ""
        self._published: dict[str, Manifest] = {}  # the last one loaded, by the weights' hash
        self._checkpoints = {}  # by the hash of the weights that were loaded from them
        if files := hash_checkpoint(config):
            self._checkpoints[self._hash_weights()] = fingerprint(self._settings() + files, ())
        load_weights = self._model.load_weights

        def note_and_load(*args: Any, **kwargs: Any) -> Any:
            self.is_current = False
            return load_weights(*args, **kwargs)

        self._model.load_weights = note_and_load  # vLLM tells no connector about an update
        LISTENERS[self._model] = self._note_published

    def get(self, num_resets: int) -> tuple[str, str]:
        """Return the hashes of a `WorkerInfo`. After a reset, the weights are read anew."""
        if not self.is_current or num_resets != self._num_resets:
            self._value, self._num_resets, self.is_current = self._hash_weights(), num_resets, True
        published = self._published.get(self._value)
        self.version = str(published.version) if published else ""
        if published is None:
            return self._value, self._checkpoints.get(self._value, "")
        # Unlike the hash, this differs between any two versions, and not between parallel sizes.
        name = fingerprint(repr([self._settings(), published.name, published.stamp]), ())
        return name, name

    def _note_published(self, manifest: Manifest) -> None:
        self._published = {weights: manifest} if (weights := self._hash_weights()) else {}

    def _hash_weights(self) -> str:
        try:
            with torch.inference_mode():
                return fingerprint(self._settings(), self._weights())
        except Exception:  # an unusual layer must not stop the engine
            _log.exception("hixl: cannot hash the model's weights")
            return ""

    def _settings(self) -> str:
        """The CPU's type is included, because its kernels choose the layout within a block."""
        config = self._config
        model, cache = config.model_config, config.cache_config
        return json.dumps(
            [
                *(model.model, model.revision, model.hf_config.to_json_string()),
                *(model.quantization, model.dtype, cache.cache_dtype, self._block_sizes),
                *(cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype, get_conv_state_layout()),
                *(vllm.__version__, platform.machine(), torch.backends.cpu.get_cpu_capability()),
                torch.cpu.get_capabilities().get("amx_tile"),
                model.get_sliding_window(),
                model.multimodal_config and model.multimodal_config.mm_processor_kwargs,
                # vLLM chooses LongRoPE's factors for all requests at once, by `max_model_len`.
                any(getattr(each, "use_long_rope", False) for each in self._model.modules()),
            ],
            default=str,
        )

    def _weights(self) -> Iterator[tuple[str, Any]]:
        """Yield the model's tensors, and the result of each linear layer for fixed inputs.

        On a CPU, vLLM packs a linear layer's weight into an object that cannot be read, and leaves
        an empty parameter behind.
        """
        for name, tensor in self._model.state_dict().items():
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                yield name, tensor
        random = torch.Generator().manual_seed(0)
        for name, layer in self._model.named_modules():
            if isinstance(layer, LinearBase) and not _is_convolution(layer):
                width = getattr(layer, "input_size_per_partition", layer.input_size)
                inputs = torch.randint(-128, 128, (_NUM_PROBES, width), generator=random) + 0.5
                yield name, layer.quant_method.apply(layer, (inputs / 128).to(layer.params_dtype))


def _is_convolution(layer: Any) -> bool:
    """Recurrent models keep its weight in a linear layer, which can be read but not called."""
    is_plain = isinstance(layer.quant_method, UnquantizedLinearMethod)
    return is_plain and not hasattr(layer, "cpu_linear")


def _find_model(config: Any) -> Any:
    """vLLM gives a connector only the attention layers, but it records all modules for reloads."""
    layers = set(config.compilation_config.static_forward_context.values())
    owners = [module for module in LAYERWISE_INFO if layers <= set(module.modules())]
    if not owners:
        raise UsageError("hixl's connector cannot find the model that vLLM has loaded")
    return max(owners, key=lambda module: len(list(module.modules())))
