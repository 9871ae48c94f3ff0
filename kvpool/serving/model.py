"""What serving needs of a model, and how one is named."""

import importlib
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from hixl.base.arrays import Array
from hixl.errors import UsageError
from kvpool.paged.cache import PagedCache
from kvpool.paged.spec import CacheSpec


class Step(NamedTuple):
    """Some new tokens of one sequence. The KV of those before `start` is in `blocks` already."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]


class Model(Protocol):
    spec: CacheSpec  # its `model` must differ wherever the KV would
    weight_version: str
    vocab_size: int
    max_tokens: int  # of a prompt and its answer
    stop_tokens: Sequence[int]

    def forward(
        self, cache: PagedCache, steps: Sequence[Step], on_layer: Callable[[int], None]
    ) -> Array:
        """Write the steps' KV to the cache, and return the logits after each step's last token.

        There is one step, or several of one token each. Call `on_layer` once a layer is written.
        """


def load_model(name: str) -> Model:
    """`name` is "toy", a Hugging Face model's id or folder, or `module:function` for your own."""
    if name == "toy":
        name = "kvpool.serving.toy:Toy"
    if not re.fullmatch(r"[\w.]+:\w+", name):
        try:
            from kvpool.serving.huggingface import HuggingFaceModel
        except ImportError as error:
            raise UsageError(f"{name!r} needs {error.name}: pip install 'hixl[models]'") from None
        return HuggingFaceModel.load(name)
    module, _, function = name.partition(":")
    try:
        make: Callable[[], Model] = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise UsageError(f"cannot load the model {name!r}: {error}") from None
    return make()
