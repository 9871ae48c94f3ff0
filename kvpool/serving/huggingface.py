"""A `transformers` model on a paged cache. All its layers must have the same attention."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from hixl.base.arrays import Array, as_array
from hixl.errors import UsageError
from hixl.weights import Weights
from kvpool.fingerprint import fingerprint
from kvpool.paged.cache import PagedCache
from kvpool.paged.planes import axis_lengths
from kvpool.serving import configs
from kvpool.serving.attention import PACKED_ATTENTION, Packed, Padded
from kvpool.serving.model import Step

_TOLERANCE = 1e-3  # of the logits' range. Rounding in float32 causes about a thousandth of this
_FAILS = "its code does not run on a paged cache: "


class HuggingFaceModel:
    """Wraps a causal language model. `name` and `weight_version` go into the pool's keys.

    LongRoPE rotates all tokens of a long sequence differently from those of a short one. Such a
    model has a second object for its long sequences, with `is_long` set.
    """

    def __init__(
        self, module: Any, name: str, weight_version: str = "", *, is_long: bool = False
    ) -> None:
        self.module, self.weight_version, self._is_long = module.eval(), weight_version, is_long
        config = module.config.get_text_config(decoder=True)
        self.spec = configs.cache_spec(config, module.dtype, name)
        self.accepts_any_steps = self.is_reentrant = False
        self.vocab_size: int = config.vocab_size
        self.max_tokens = configs.max_tokens(config)
        is_renamed = "cache" in inspect.signature(module.forward).parameters
        self._cache_argument = "cache" if is_renamed else "past_key_values"
        ends = module.generation_config.eos_token_id
        self.stop_tokens: Sequence[int] = [ends] if isinstance(ends, int) else list(ends or ())
        self._max_short, self._long = min([*configs.rope_thresholds(config), self.max_tokens]), self
        if self._max_short < self.max_tokens:
            self.weight_version += " long" if is_long else " short"
            if not is_long:
                self._long = HuggingFaceModel(module, name, weight_version, is_long=True)

    @classmethod
    def load(cls, name: str) -> "HuggingFaceModel":
        """Load in float32, because in half precision the tokens would depend on the batching."""
        transformers.logging.disable_progress_bar()
        with _refusing(f"cannot load the model {name!r}"):
            module, report = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype="float32", trust_remote_code=False, output_loading_info=True
            )
            if missing := report["missing_keys"]:  # transformers has made them random
                raise UsageError(f"its files lack {len(missing)} tensor(s), such as {min(missing)}")
        with _refusing(f"cannot serve {name!r} ({module.config.model_type})", _FAILS):
            _use_onednn(module)
            model = cls(module, name, _version_of(name, module))
            is_standard = module.get_correct_attn_implementation(None) == "sdpa"
            if is_standard and module.is_backend_compatible():
                with suppress(Exception):  # it may still work with padding
                    module.set_attn_implementation(PACKED_ATTENTION)
                    return model.check(packs=True)
                module.set_attn_implementation("sdpa")
            return model.check(packs=False)

    def load_weights(self, weights: Weights) -> None:
        """Weights in float32 are used in place. Others are converted, and so copied."""
        tensors = [*self.module.parameters(), *self.module.buffers()]
        with ExitStack() as undo:
            dtypes = [tensor.dtype for tensor in tensors]
            for tensor in tensors:
                undo.callback(setattr, tensor, "data", tensor.data)
            weights.load_into(self.module)
            for tensor, dtype in zip(tensors, dtypes, strict=True):
                tensor.data = tensor.data.to(dtype)
            undo.pop_all()

    def for_length(self, num_tokens: int) -> "HuggingFaceModel":
        return self._long if num_tokens > self._max_short else self

    def forward(
        self, cache: PagedCache, steps: Sequence[Step], on_layer: Callable[[int], None]
    ) -> Array:
        adapter = (Packed if self.accepts_any_steps else Padded)(cache, steps, on_layer)
        with torch.inference_mode(), ExitStack() as stack:
            if self._is_long:
                stack.enter_context(_rotating_as_with(self.module, self._max_short))
            inputs = adapter.inputs(self.module.dtype) | {self._cache_argument: adapter}
            logits = adapter.select(self.module(**inputs).logits)
            for layer in sorted(adapter.unwritten):  # these read another layer's KV
                on_layer(layer)
            return as_array(logits.float().clone())

    def check(self, *, packs: bool) -> "HuggingFaceModel":
        """Choose packed or padded calls, and check them for short and for long sequences."""
        for each in {self, self._long}:
            each.accepts_any_steps = packs
            each.is_reentrant = packs and self._long is self  # a long call changes the module
            each.check_logits()
        return self

    def check_logits(self) -> None:
        """Raise unless two short prompts, cut up and batched, give the logits that they do alone.

        No list of settings can tell whether a family's code respects our mask, positions and cache.
        """
        count, random = min(12, self._max_short), np.random.default_rng(0)
        first, second = (random.integers(self.vocab_size, size=n).tolist() for n in (count, 3))
        lengths = axis_lengths(self.spec, 2 * self.spec.blocks_for(count))
        memory = torch.zeros([lengths[axis] for axis in self.spec.axes], dtype=self.module.dtype)
        cache = PagedCache.adopt(self.spec, memory)
        ours, other = (cache.allocate(self.spec.blocks_for(count)) for _ in range(2))

        def interrupt(layer: int) -> None:
            if self.is_reentrant and layer == 0:
                self.forward(cache, [Step(second[:1], 0, other)], lambda _: None)

        self.forward(cache, [Step(first[:2], 0, ours)], interrupt)
        prompts = [Step(second[:-1], 0, other), Step(first[2:-1], 2, ours)]
        for steps in (
            *([prompts] if self.accepts_any_steps else [prompts[:1], prompts[1:]]),
            [Step(first[-1:], count - 1, ours), Step(second[-1:], 2, other)],
        ):
            logits = self.forward(cache, steps, lambda _: None)
        for row, tokens in zip(logits, (first, second), strict=True):
            expected = self._logits_without_cache(tokens)
            spread = np.ptp(expected[expected > -1e30])  # without the tokens that a model forbids
            if not np.allclose(row, expected, rtol=0, atol=_TOLERANCE * spread):
                raise UsageError("its logits change with the batch or with a cached prefix")

    def _logits_without_cache(self, tokens: list[int]) -> Array:
        inputs = {"input_ids": torch.tensor([tokens])}
        if self._is_long:  # a later token, at the first long position, stands for a long sequence
            inputs["input_ids"] = torch.tensor([[*tokens, 0]])
            inputs["position_ids"] = torch.tensor([[*range(len(tokens)), self._max_short]])
        with torch.inference_mode():
            logits = self.module(**inputs, use_cache=False).logits
            return as_array(logits[0, len(tokens) - 1].float().clone())


@contextmanager
def _rotating_as_with(module: Any, position: int) -> Iterator[None]:
    """Show each rotary embedding one more position, since the largest one chooses its factors."""

    def add(rotary: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        call = inspect.signature(rotary.forward).bind(*args, **kwargs)
        positions = call.arguments["position_ids"]
        call.arguments["position_ids"] = torch.nn.functional.pad(positions, (0, 1), value=position)
        return call.args, call.kwargs

    def remove(rotary: Any, args: Any, output: Any) -> Any:
        return tuple(table[..., :-1, :] for table in output)

    with ExitStack() as hooks:
        for each in module.modules():
            if type(each).__name__.endswith("RotaryEmbedding"):
                hooks.enter_context(each.register_forward_pre_hook(add, with_kwargs=True))
                hooks.enter_context(each.register_forward_hook(remove))
        yield


@contextmanager
def _refusing(refusal: str, before_cause: str = "") -> Iterator[None]:
    """For a damaged file or an unusual model, `transformers` may raise an error of any type."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{refusal}: {error}") from None
    except Exception as error:
        cause = " ".join(str(error).strip().partition("\n\n")[0].split())[:500]
        raise UsageError(f"{refusal}: {before_cause}{cause or type(error).__name__}") from error


def _use_onednn(module: Any) -> None:
    """PyTorch multiplies float32 with MKL. On AMD's processors, oneDNN is up to twice as fast."""

    def forward(layer: Any, inputs: Any) -> Any:
        return linear(inputs, layer.weight, layer.bias, "none", [], "")

    linear: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    if linear is not None and torch.backends.mkl.is_available():
        for layer in module.modules():
            if type(layer) is torch.nn.Linear:
                layer.forward = partial(forward, layer)


def _version_of(name: str, module: Any) -> str:
    """Return the hub's commit, or for a folder, a hash of the configuration and the weights."""
    if not Path(name).is_dir():
        return Path(transformers.utils.cached_file(name, "config.json")).parent.name
    return fingerprint(module.config.to_json_string(), module.state_dict().items())
