"""Generated batches, and a slow reference implementation in one process."""

from typing import NamedTuple

import numpy as np

from hixl.base.arrays import as_dtype


class Batch(NamedTuple):
    tokens: np.ndarray
    ids: np.ndarray
    weights: np.ndarray


def batches(seed, counts, hidden=40, top_k=3, num_experts=11, dtype="float32", unused=0.2):
    """One batch for each rank. Low ids are more frequent, and a token may list an id twice."""
    rng, made = np.random.default_rng(seed), []
    for count in counts:
        ids = (rng.random((count, top_k)) ** 2 * num_experts).astype(np.int64)
        ids[rng.random(ids.shape) < unused] = -1
        tokens = rng.standard_normal((count, hidden), np.float32).astype(as_dtype(dtype))
        made.append(Batch(tokens, ids, rng.standard_normal(ids.shape, np.float32)))
    return made


def rows_for(expert, everyone):
    return np.concatenate([tokens[np.nonzero(ids == expert)[0]] for tokens, ids, _ in everyone])


def expert(number, rows):
    return (rows.astype(np.float32) * np.float32(0.37 * number - 1) + number).astype(rows.dtype)


def run_experts(moe, routed, on_device=False):
    """Padding is NaN, which would show if it were ever read."""
    output = routed.empty_output() if on_device else np.empty_like(routed.dequantize())
    output[:] = np.nan
    for number, at, rows in zip(moe.local_experts, routed.offsets, routed.per_expert()):  # noqa: B905
        output[at : at + len(rows)] = expert(number, rows)
    return output


def layer(batch):
    total = np.zeros(batch.tokens.shape, np.float32)
    for (token, slot), number in np.ndenumerate(batch.ids):
        if number >= 0:
            output = expert(int(number), batch.tokens[token]).astype(np.float32)
            total[token] += batch.weights[token, slot] * output
    return total.astype(batch.tokens.dtype)


def quantized(tokens, code):
    """The values and their scales."""
    group, largest = (tokens.shape[1], 127) if code == "int8" else (128, 448)
    parts = np.hsplit(tokens.astype(np.float32), range(group, tokens.shape[1], group))
    tiny = np.finfo(np.float32).tiny
    scales = [np.maximum(abs(p).max(axis=1, keepdims=True) / largest, tiny) for p in parts]
    values = np.hstack([part * (1 / scale) for part, scale in zip(parts, scales, strict=True)])
    if code == "int8":
        return np.rint(values).astype(np.int8), np.hstack(scales)
    return values.astype(as_dtype("float8_e4m3fn")), np.hstack(scales)


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()
