"""`npu_fusion_attention`.

In a layout's name, B is the batch, S the sequence, N the heads, D the width of a head, H is N * D,
and T the tokens of all sequences, one sequence after another. In a mask, True means hidden.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from collectives.npu.coverage import not_covered
from collectives.npu.torch_npu.operators.elementwise import FLOATS
from collectives.npu.torch_npu.operators.library import (
    composite,
    require,
    require_dtype,
    require_shape,
)

_DEFAULT_MASK, _FULL_MASK, _CAUSAL_FROM_FIRST, _CAUSAL_FROM_LAST, _BAND = range(5)  # sparse_mode
_COMPRESSED_MASK = 2048, 2048  # stands for a causal or band mask of any size
_STATISTIC_COPIES = 8  # the card repeats each softmax statistic along a last axis

# For each layout: the axes of BNSD in the layout's order, with H as two axes.
_AXES = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (2, 0, 1, 3)}


@composite(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
    "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., "
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, "
    "int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None, "
    "int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
    'bool sync=False, str softmax_layout="", Tensor? sink=None) '
    "-> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    tuning=("inner_precise", "gen_mask_parallel", "sync"),
)
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None,
    atten_mask: Tensor | None,
    scale: float,
    keep_prob: float,
    pre_tockens: int,
    next_tockens: int,
    actual_seq_qlen: list[int] | None,
    actual_seq_kvlen: list[int] | None,
    sparse_mode: int,
    softmax_layout: str,
) -> tuple[Any, ...]:
    """Returns the output, and the maximum and sum of each softmax. The other results are unused."""
    require_dtype("query", query, *FLOATS)
    require_dtype("key", key, query.dtype)
    require_dtype("value", value, query.dtype)
    require(0 < keep_prob <= 1, f"keep_prob is {keep_prob}, but must be above 0 and at most 1")
    layout = input_layout.upper()
    require(layout in (*_AXES, "TND"), f"input_layout {input_layout!r} is unknown")
    for each in (query, key, value):
        require(each.dim() == len(layout), f"layout {layout} needs {len(layout)} axes")

    def attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Takes and returns the layout BNSD."""
        require(q.size(1) == head_num, f"query has {q.size(1)} heads, but head_num is {head_num}")
        require(head_num % k.size(1) == 0, f"{k.size(1)} heads of key do not divide {head_num}")
        k, v = (each.float().repeat_interleave(head_num // k.size(1), 1) for each in (k, v))
        scores = q.float() @ k.mT
        scores = (scores if pse is None else scores + pse) * scale
        if atten_mask is not None:
            mask = atten_mask
            if layout == "TND" and sparse_mode <= _FULL_MASK:  # it fits the longest sequence
                mask = mask[: q.size(2), : k.size(2)]
            hidden = _hidden(scores, mask, sparse_mode, pre_tockens, next_tockens)
            scores = scores.masked_fill(hidden, -torch.inf)
        # With a finite maximum, a row that is hidden entirely gives zeros.
        largest = scores.detach().amax(-1, keepdim=True).clamp(min=torch.finfo().min)
        weights = (scores - largest).exp()
        total = weights.sum(-1, keepdim=True)
        weights = torch.nn.functional.dropout(weights / total.clamp(min=1), 1 - keep_prob)
        copies = 1, 1, 1, _STATISTIC_COPIES
        return (weights @ v).to(q.dtype), largest.repeat(copies), total.detach().repeat(copies)

    if layout == "TND":
        if pse is not None:
            raise not_covered("npu_fusion_attention with pse in the layout TND")
        queries = _sequences("actual_seq_qlen", actual_seq_qlen, query)
        keys, values = (_sequences("actual_seq_kvlen", actual_seq_kvlen, x) for x in (key, value))
        require(len(queries) == len(keys), "actual_seq_qlen and actual_seq_kvlen differ in length")
        parts = [
            attend(*each) for each in zip(queries, keys, values, strict=True) if each[0].numel()
        ]
        outputs, *statistics = zip(*parts, strict=True)
        output = _join(outputs, by_token=True)
        statistics = [_join(each, by_token=softmax_layout == "TND") for each in statistics]
    else:
        inputs, axes = [query, key, value], _AXES[layout]
        if "H" in layout:
            require(query.size(-1) % head_num == 0, f"{head_num} heads do not divide the query")
            num_key_heads = key.size(-1) // (query.size(-1) // head_num)
            heads = head_num, num_key_heads, num_key_heads
            inputs = [each.unflatten(-1, (n, -1)) for each, n in zip(inputs, heads, strict=True)]
        output, *statistics = attend(*(each.movedim((0, 1, 2, 3), axes) for each in inputs))
        output = output.permute(axes).flatten(len(layout) - 1).contiguous()
    return output, *statistics, query.new_empty(0), 0, 0, 0


def _hidden(scores: Tensor, mask: Tensor, mode: int, before: int, after: int) -> Tensor:
    """A query sees the keys from `before` positions before its own to `after` after it."""
    if not _DEFAULT_MASK <= mode <= _BAND:
        raise not_covered(f"npu_fusion_attention with sparse_mode={mode}")
    require_dtype("atten_mask", mask, torch.bool, torch.uint8)
    batch, heads, *size = scores.shape
    rows, columns = (torch.arange(length, device=scores.device) for length in size)
    distance = columns - rows[:, None]
    if mode <= _FULL_MASK:
        leading = (), (1, 1), (batch, 1), (1, heads), (batch, heads)
        require_shape("atten_mask", mask, *[(*each, *size) for each in leading])
        if mode == _FULL_MASK:
            return mask.bool()
        return mask.bool() | (distance > after) | (distance < -before)
    require_shape(f"with sparse_mode={mode}, atten_mask", mask, _COMPRESSED_MASK)
    if mode != _CAUSAL_FROM_FIRST:  # the last query has the position of the last key
        distance = distance - (size[1] - size[0])
    return (distance > after) | (distance < -before) if mode == _BAND else distance > 0


def _sequences(name: str, ends: list[int] | None, tokens: Tensor) -> list[Tensor]:
    """Split a tensor of layout TND into sequences of layout BNSD. `ends` are running totals."""
    bounds = list(pairwise([0, *(ends or [])]))
    is_valid = bool(ends) and all(a <= b for a, b in bounds) and bounds[-1][1] == len(tokens)
    require(is_valid, f"{name} must be running totals that end at {len(tokens)}, not {ends}")
    return [tokens[start:stop].transpose(0, 1)[None] for start, stop in bounds]


def _join(sequences: tuple[Tensor, ...], by_token: bool) -> Tensor:
    """The result has the shape TND. Unless `by_token`, each sequence lies in it head by head."""
    _, heads, _, width = sequences[0].shape
    ordered = [each.transpose(1, 2) if by_token else each for each in sequences]
    return torch.cat([each.reshape(-1, heads, width) for each in ordered])
