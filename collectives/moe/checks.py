"""Checks of one rank's MoE arguments. Each raises `UsageError` for an invalid value."""

from typing import Any

import numpy as np

from collectives.api.arguments import as_integer
from collectives.moe.exchange import CODES
from hixl.base.arrays import Array, as_array, dtype_name
from hixl.errors import UsageError

DTYPES = ("float32", "float16", "bfloat16")
MAX_HIDDEN = 1 << 17  # so that one token fits into a shared-memory slot
MAX_SLOTS = 256  # per token: top_k plus the shared experts
MAX_VALUES_PER_TOKEN = 1 << 22  # summed over its slots, so that they fit into one message
MAX_ALIGNMENT = 4096


def as_count(name: str, value: Any, least: int, most: int) -> int:
    if not least <= (count := as_integer(name, value)) <= most:
        raise UsageError(f"{name} is {count}, but must be from {least} to {most}")
    return count


def as_rows(name: str, value: Any, num_slots: int) -> Array:
    rows = _as_named_array(name, value)
    if rows.ndim != 2:
        raise UsageError(f"{name} has shape {rows.shape}, but must be [rows, hidden]")
    if dtype_name(rows.dtype) not in DTYPES:
        raise UsageError(f"{name} has dtype {rows.dtype}, but must be {' or '.join(DTYPES)}")
    widest = min(MAX_HIDDEN, MAX_VALUES_PER_TOKEN // num_slots)
    as_count(f"the hidden size of {name}", rows.shape[1], 1, widest)
    return rows


def as_expert_ids(value: Any, num_shared: int) -> Array:
    ids = _as_named_array("expert_ids", value)
    if ids.ndim != 2:
        raise UsageError(f"expert_ids has shape {ids.shape}, but must be [tokens, top_k]")
    if ids.dtype.kind not in "iu" and ids.size:
        raise UsageError(f"expert_ids has dtype {ids.dtype}, but must hold integers")
    as_count("top_k", ids.shape[1], 1, MAX_SLOTS - num_shared)
    return ids


def require_in_range(ids: Array, mask: Array | None, num_experts: int) -> None:
    """A slot that the mask leaves out may hold any id."""
    is_invalid = (ids < -1) | (ids >= num_experts)
    if mask is not None:
        is_invalid &= mask
    if is_invalid.any():
        token, slot = np.argwhere(is_invalid)[0]
        raise UsageError(
            f"expert_ids[{token}, {slot}] is {ids[token, slot]}, "
            f"but must be from 0 to {num_experts - 1}, or -1 for an unused slot"
        )


def as_mask(value: Any, shape: tuple[int, ...]) -> Array:
    """Returns a mask with one entry for each slot."""
    mask = _as_named_array("mask", value)
    if mask.dtype != bool or mask.shape not in (shape, shape[:1]):
        wanted = f"bool of {shape[:1]} or {shape}"
        raise UsageError(f"mask is {mask.dtype} of shape {mask.shape}, but must be {wanted}")
    return mask if mask.ndim == 2 else np.broadcast_to(mask[:, None], shape)


def as_code(value: Any) -> str | None:
    """Returns a plain `str` even for a subclass, so that all ranks compute the same digest."""
    code = next((name for name in CODES if isinstance(value, str) and value == name), None)
    if code is None and value is not None:
        raise UsageError(f"quantize is {value!r:.60}, but must be 'int8', 'fp8' or None")
    return code


def as_weights(value: Any, num_tokens: int, num_slots: int, num_shared: int) -> Array:
    """Returns a new float32 array with one entry for each slot. Missing weights are 1."""
    weights = np.ones((num_tokens, num_slots), np.float32)
    if value is not None:
        given = _as_named_array("weights", value)
        shapes = {weights.shape, (num_tokens, num_slots - num_shared)}
        if given.shape not in shapes:
            wanted = " or ".join(map(str, sorted(shapes)))
            raise UsageError(f"weights has shape {given.shape}, but must have {wanted}")
        if not np.can_cast(given.dtype, np.float64, "same_kind"):
            raise UsageError(f"weights has dtype {given.dtype}, but must hold real numbers")
        weights[:, : given.shape[1]] = given
    return weights


def _as_named_array(name: str, value: Any) -> Array:
    try:
        return as_array(value)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
