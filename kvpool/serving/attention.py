"""Replaces a `transformers` model's cache with a paged one, during one call.

A *packed* call has the new tokens of all sequences in one row. The model's linear layers then read
their weights once for all of them, and `Packed.attend` takes each sequence apart. A model whose
attention cannot be replaced gets a *padded* call instead, with one row for each sequence.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from hixl.base.arrays import to_tensor
from hixl.errors import UsageError
from kvpool.paged.cache import PagedCache
from kvpool.serving.model import Step

PACKED_ATTENTION = "hixl_packed"
_UNSUPPORTED = "softcap", "s_aux", "position_bias"  # arguments of `transformers`' attention


class _Sequence:
    """The new tokens of one sequence, from `start` to `stop`."""

    def __init__(self, step: Step, cache: PagedCache) -> None:
        self.blocks, self.start, self.stop = step.blocks, step.start, step.start + len(step.tokens)
        self.table, num_heads = torch.tensor(list(step.blocks)), cache.spec.num_heads
        self._rows = self.table * num_heads + torch.arange(num_heads)[:, None]

    def read(self, plane: Any) -> Any:
        """Copy the KV of all its tokens from [block, head, token, dim] to [head, token, dim]."""
        _, num_heads, block_size, size = plane.shape
        rows = self._rows[:, : -(-self.stop // block_size)].flatten()
        whole = plane.reshape(-1, block_size * size).index_select(0, rows)
        return whole.view(num_heads, -1, size)[:, : self.stop]


class _Adapter(transformers.DynamicCache):  # type: ignore[misc]
    def __init__(self, cache: PagedCache, steps: Sequence[Step], on_layer: Callable[[int], None]):
        super().__init__()
        self._paged, self._on_layer = cache, on_layer
        self.unwritten = set(range(cache.spec.num_layers))
        self._sequences: list[_Sequence] = []
        for step in steps:
            last = self._sequences[-1] if self._sequences else None
            if last is not None and last.blocks is step.blocks and last.stop == step.start:
                last.stop += len(step.tokens)
            else:
                self._sequences.append(_Sequence(step, cache))
        self._tokens, size = [list(step.tokens) for step in steps], cache.spec.block_size
        positions = {each: torch.arange(each.start, each.stop) for each in self._sequences}
        blocks = [sequence.table[some // size] for sequence, some in positions.items()]
        self._positions = torch.cat(list(positions.values()))
        self._slots = torch.cat(blocks), slice(None), self._positions % size

    def _write(self, layer: int, *parts: Any) -> list[Any]:
        """Store KV of the shape [row, head, token, dim]. Returns the layer's planes."""
        planes = [to_tensor(plane.transpose(0, 2, 1, 3)) for plane in self._paged.planes(layer)]
        for plane, part in zip(planes, parts, strict=True):
            if part.shape[1::2] != plane.shape[1::2]:
                raise UsageError("its keys or values do not have the size in its configuration")
            plane[self._slots] = part.transpose(1, 2).flatten(0, 1)
        self.unwritten.discard(layer)
        self._on_layer(layer)
        return planes


class Padded(_Adapter):
    """For steps of equal lengths."""

    def inputs(self, dtype: Any) -> dict[str, Any]:
        """Return the arguments of the model's `forward`, except for its cache."""
        positions = self._positions.view(len(self._tokens), -1)
        is_visible = torch.arange(int(positions.max()) + 1) <= positions[:, None, :, None]
        return {
            "input_ids": torch.tensor(self._tokens),
            "position_ids": positions,
            "attention_mask": _additive(is_visible, dtype),
            "logits_to_keep": 1,
        }

    def select(self, logits: Any) -> Any:
        """Return the logits of each step's last token."""
        return logits[:, -1]

    def update(self, keys: Any, values: Any, layer: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        """Store the new tokens' KV, and return that of all tokens: [sequence, head, token, dim]."""
        shape = len(keys), keys.shape[1], max(it.stop for it in self._sequences), keys.shape[3]
        gathered = keys.new_zeros(shape), values.new_zeros(shape)
        for whole, plane in zip(gathered, self._write(layer, keys, values), strict=True):
            for row, sequence in zip(whole, self._sequences, strict=True):
                row[:, : sequence.stop] = sequence.read(plane)
        return gathered


class Packed(_Adapter):
    def inputs(self, dtype: Any) -> dict[str, Any]:
        """Return the arguments of the model's `forward`, except for its cache."""
        self._masks = [  # a single token sees all, and a first chunk needs only `is_causal`
            _additive(torch.arange(it.stop) <= torch.arange(it.start, it.stop)[:, None], dtype)
            if 0 < it.start < it.stop - 1
            else None
            for it in self._sequences
        ]
        self._no_mask = torch.zeros((1, 1, 1, 1), dtype=dtype)  # or the model would make one
        return {
            "input_ids": torch.tensor([[token for some in self._tokens for token in some]]),
            "position_ids": self._positions[None],
            "attention_mask": self._no_mask,
            "logits_to_keep": torch.tensor(list(map(len, self._tokens))).cumsum(0) - 1,
            "packed": self,
        }

    def select(self, logits: Any) -> Any:
        """Return the logits of each step's last token."""
        return logits[0]

    def update(self, keys: Any, values: Any, layer: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        """Store the new tokens' KV. `attend` is called next, and reads it."""
        self._latest, self._planes = (keys, values), self._write(layer, keys, values)
        return keys, values

    def attend(self, queries: Any, keys: Any, values: Any, mask: Any, **options: Any) -> Any:
        """Take queries of the shape [1, head, token, dim], and return [1, token, head, dim]."""
        is_plain = keys is self._latest[0] and values is self._latest[1] and mask is self._no_mask
        if not is_plain or any(options.get(name) is not None for name in _UNSUPPORTED):
            raise UsageError("its attention is not the plain one")
        (_, num_heads, _, size), results = queries.shape, []
        counts = [sequence.stop - sequence.start for sequence in self._sequences]
        for sequence, some, own_mask in zip(
            self._sequences, queries.split(counts, 2), self._masks, strict=True
        ):
            count = some.shape[2]
            if count == 1:  # as rows, the queries that share a KV head read it only once
                some = some.reshape(1, keys.shape[1], -1, size)
            all_keys, all_values = (sequence.read(plane)[None] for plane in self._planes)
            result = scaled_dot_product_attention(
                some,
                all_keys,
                all_values,
                attn_mask=own_mask,
                is_causal=count > 1 and own_mask is None,
                scale=options.get("scaling"),
                enable_gqa=True,
            )
            results.append(result.reshape(1, num_heads, count, size).transpose(1, 2))
        return torch.cat(results, 1)


def _additive(is_visible: Any, dtype: Any) -> Any:
    return torch.zeros((), dtype=dtype).where(is_visible, torch.finfo(dtype).min)


def _attention(module: Any, *arguments: Any, packed: Packed | None = None, **options: Any) -> Any:
    if packed is None:
        return sdpa_attention_forward(module, *arguments, **options)
    mask = [options.pop("attention_mask")] if "attention_mask" in options else []
    return packed.attend(*arguments, *mask, **options), None


transformers.AttentionInterface.register(PACKED_ATTENTION, _attention)
transformers.AttentionMaskInterface.register(PACKED_ATTENTION, sdpa_mask)
