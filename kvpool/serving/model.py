"""The interface between a worker and its model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from hixl.base.arrays import Array
from kvpool.paged.cache import PagedCache
from kvpool.paged.spec import CacheSpec


class Step(NamedTuple):
    """The new tokens of one sequence, for one call of `Model.forward`.

    Attributes:
        tokens: The ids of the new tokens.
        start: The position of the first new token. The cache has the KV of all earlier tokens.
        blocks: The sequence's blocks, from its first token on. They have room for the new tokens.
    """

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]


class Model(Protocol):
    """What a worker needs of a language model. Any object with these members will do.

    A token's KV must depend only on the tokens up to it. Four further members are optional:

    - `accepts_any_steps = True`: `forward` takes several steps of any lengths, and consecutive ones
      may belong to the same sequence. Prompts and answers are then computed in one call.
    - `is_reentrant = True`: `on_layer` may call `forward` for other sequences. A short prompt then
      waits for one layer of a long prompt's chunk, and not for the whole chunk.
    - `load_weights(weights)`: replace the weights with a `hixl.weights.Weights`, or raise and leave
      them unchanged. A worker needs it to follow a publisher.
    - `for_length(num_tokens)`, if the KV also depends on the length of the whole sequence, as with
      LongRoPE. It returns the `Model` that runs sequences of that length: one of a few objects,
      each with its own `weight_version`.

    Attributes:
        spec: The layout of its KV cache. Models with different KV must differ in `spec.model`.
        weight_version: The version of its weights. It is part of the pool's keys.
        vocab_size: The number of different tokens.
        max_tokens: The maximum length of a prompt and its answer together.
        stop_tokens: The tokens that end an answer by default.
    """

    spec: CacheSpec
    weight_version: str
    vocab_size: int
    max_tokens: int
    stop_tokens: Sequence[int]

    def forward(
        self, cache: PagedCache, steps: Sequence[Step], on_layer: Callable[[int], None]
    ) -> Array:
        """Run the model on new tokens, and write their KV to the cache.

        Args:
            cache: The worker's cache.
            steps: Either one step of any length, or one token of each of several sequences.
            on_layer: Must be called with each layer's index, as soon as its KV has been written.

        Returns:
            The logits after each step's last token, of shape [len(steps), vocab_size].
        """


def for_length(model: Model, num_tokens: int) -> Model:
    """Return the model that computes the token which follows `num_tokens` tokens."""
    chosen: Model = model.for_length(num_tokens) if hasattr(model, "for_length") else model
    return chosen
