"""A small transformer in NumPy with random, seeded weights, for tests and examples.

Its output has no meaning, but depends on every earlier token, so it shows wrong KV. Its tokens are
bytes. It has grouped-query attention, rotary position embeddings and a ReLU MLP.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hixl.base.arrays import Array
from hixl.errors import UsageError
from kvpool.paged.cache import PagedCache
from kvpool.paged.spec import CacheSpec
from kvpool.serving.model import Step

NUM_LAYERS, NUM_HEADS, NUM_KV_HEADS, HEAD_SIZE = 4, 4, 2, 32
WIDTH = NUM_HEADS * HEAD_SIZE
_QUERIES_AT_ONCE = 128


class Layer(NamedTuple):
    query: Array
    key: Array
    value: Array
    mix: Array
    up: Array
    down: Array


class Toy:
    vocab_size, max_tokens = 256, 4096
    stop_tokens: Sequence[int] = ()
    accepts_any_steps = is_reentrant = True

    def __init__(self, seed: int = 0) -> None:
        self.spec = CacheSpec(NUM_LAYERS, NUM_KV_HEADS, HEAD_SIZE, model="toy")
        self.weight_version = f"seed {seed}"
        rng, kv_width = np.random.default_rng(seed), NUM_KV_HEADS * HEAD_SIZE

        def matrix(rows: int, columns: int, gain: float = 1) -> Array:
            return rng.standard_normal((rows, columns), np.float32) * np.float32(gain / rows**0.5)

        self.embedding, self.unembedding = matrix(256, WIDTH, 16), matrix(WIDTH, 256)
        shapes = [
            (WIDTH, WIDTH, 4),
            *[(WIDTH, kv_width)] * 2,
            (WIDTH, WIDTH),
            (WIDTH, 512),
            (512, WIDTH),
        ]
        self.layers = [Layer(*(matrix(*shape) for shape in shapes)) for _ in range(NUM_LAYERS)]

    def weights(self) -> dict[str, Array]:
        """Return the arrays by name, for a publisher."""
        named = {"embedding": self.embedding, "unembedding": self.unembedding}
        for number, layer in enumerate(self.layers):
            named |= {f"{number}.{name}": array for name, array in layer._asdict().items()}
        return named

    def load_weights(self, weights: Mapping[str, Array]) -> None:
        for name, own in self.weights().items():
            new = weights.get(name)
            if new is None or (new.shape, new.dtype) != (own.shape, own.dtype):
                raise UsageError(f"the toy model needs {name!r} in float32, of shape {own.shape}")
        self.embedding, self.unembedding = weights["embedding"], weights["unembedding"]
        self.layers = [
            Layer(*(weights[f"{number}.{name}"] for name in Layer._fields))
            for number in range(NUM_LAYERS)
        ]

    def forward(
        self, cache: PagedCache, steps: Sequence[Step], on_layer: Callable[[int], None]
    ) -> Array:
        state = self.embedding[np.concatenate([step.tokens for step in steps])]
        positions = np.concatenate([step.start + np.arange(len(step.tokens)) for step in steps])
        ends = np.cumsum([len(step.tokens) for step in steps])
        for number, layer in enumerate(self.layers):
            inputs = normalise(state)
            queries, keys = (rotate(inputs @ each, positions) for each in (layer.query, layer.key))
            values = (inputs @ layer.value).reshape(keys.shape)
            attended = []
            for (tokens, start, blocks), end in zip(steps, ends, strict=True):
                rows = slice(end - len(tokens), end)
                cache.write(number, blocks, start, keys[rows], values[rows])
                attended += _attend(
                    queries[rows], start, *cache.read(number, blocks, start + len(tokens))
                )
            on_layer(number)
            state = state + np.concatenate(attended) @ layer.mix
            state = state + np.maximum(normalise(state) @ layer.up, 0) @ layer.down
        logits: Array = normalise(state[ends - 1]) @ self.unembedding
        return logits


def normalise(state: Array) -> Array:
    scaled: Array = state / np.sqrt(np.mean(state * state, axis=-1, keepdims=True))
    return scaled


def rotate(projected: Array, positions: Array) -> Array:
    """Apply rotary embeddings to [token, head x dim], and return [token, head, dim]."""
    angles = positions[:, None, None] * 1000.0 ** -np.linspace(0, 1, HEAD_SIZE // 2)
    pairs = projected.reshape(len(positions), -1, HEAD_SIZE).view(np.complex64)
    rotated: Array = (pairs * np.exp(1j * angles).astype(np.complex64)).view(np.float32)
    return rotated


def _attend(queries: Array, start: int, keys: Array, values: Array) -> list[Array]:
    results = []
    for first in range(0, len(queries), _QUERIES_AT_ONCE):
        some = queries[first : first + _QUERIES_AT_ONCE]
        count, stop = len(some), start + first + len(some)
        grouped = some.reshape(count, NUM_KV_HEADS, -1, HEAD_SIZE).transpose(1, 2, 0, 3)
        scores = grouped @ keys[:stop].transpose(1, 2, 0)[:, None] * np.float32(HEAD_SIZE**-0.5)
        if count > 1:
            scores[..., -count:] += np.triu(np.full((count, count), -np.inf, np.float32), 1)
        weights = np.exp(np.maximum(scores - scores.max(axis=-1, keepdims=True), -60))
        mixed = weights @ values[:stop].transpose(1, 0, 2)[:, None] / weights.sum(-1, keepdims=True)
        results.append(mixed.transpose(2, 0, 1, 3).reshape(count, WIDTH))
    return results
