"""`Routed`, the result of a dispatch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from collectives.moe.checks import MAX_HIDDEN, as_count
from collectives.moe.exchange import CODES, Batch, Exchange
from hixl.base.arrays import DType, as_array, as_dtype, like, never_compiled


@dataclass(slots=True, eq=False)
class Routing:
    """The internal part of a `Routed`, which combine and the backward pass need."""

    exchange: Exchange
    batch: Batch
    dtype: DType  # of the tokens before quantization
    quantize: str | None
    # After a differentiable dispatch, these tensors pass gradients back to the tokens.
    anchor: Any = None  # empty; combine takes it as an input
    straight_through: Any = None  # zeros; `dequantize` adds them to the rows


class Routed:
    """The rows that `ExpertParallel.dispatch` has delivered to this rank's experts.

    The rows are ordered by expert, then by source rank, then by token. The attributes are tensors
    if the dispatched tokens were a tensor, and otherwise NumPy arrays.

    Attributes:
        tokens: Shape `(num_rows, hidden)`. After quantization its dtype is int8 or float8_e4m3fn.
        scales: None without quantization. Otherwise float32, of shape `(num_rows, 1)` for "int8"
            and `(num_rows, ceil(hidden / 128))` for "fp8".
        tokens_per_expert: The number of rows for each of `local_experts`, without padding.
        offsets: The first row of each of `local_experts`, followed by `num_rows`. The rows between
            an expert's last token and the next offset are zeros that alignment has added.
    """

    tokens: Any
    scales: Any
    tokens_per_expert: Any
    offsets: Any

    def __init__(self, routing: Routing) -> None:
        self._routing = routing

    def __repr__(self) -> str:
        rows = f"{len(self.tokens)} rows for {len(self.tokens_per_expert)} experts"
        return f"<collectives.Routed: {rows}, from step {self._routing.batch.step}>"

    @never_compiled
    def per_expert(self) -> list[Any]:
        """Split the rows of `dequantize()` by expert, and leave out the padding.

        Returns:
            For `local_experts[i]`, an array of shape `(tokens_per_expert[i], hidden)`.
        """
        rows, starts = self.dequantize(), self.offsets.tolist()
        counts = self.tokens_per_expert.tolist()
        if isinstance(rows, np.ndarray):
            return [rows[at : at + n] for at, n in zip(starts, counts, strict=False)]
        # The backward pass of a split allocates one gradient. With slices, each would allocate one.
        parts = rows.split(np.diff(starts).tolist()) if counts else ()
        return [part[:n] for part, n in zip(parts, counts, strict=True)]

    @never_compiled
    def empty_output(self, *, hidden: int | None = None, dtype: Any = None) -> Any:
        """Allocate an array for the experts' output.

        From 256 KiB on it is device memory, which `combine` reads in place. That saves a copy.

        Args:
            hidden: The width of a row. By default that of the dispatched tokens.
            dtype: By default that of the dispatched tokens before quantization.

        Returns:
            An uninitialized array or tensor of shape `(num_rows, hidden)`.

        Raises:
            UsageError: `hidden` is not from 1 to 131072, or `dtype` is unknown.
            DeviceMemoryError: The device is full.
        """
        num_rows, width = self.tokens.shape
        shape = num_rows, width if hidden is None else as_count("hidden", hidden, 1, MAX_HIDDEN)
        kind = self._routing.dtype if dtype is None else as_dtype(dtype)
        return like(self.tokens, self._routing.exchange.device_recycler.empty(shape, kind))

    @never_compiled
    def dequantize(self) -> Any:
        """Multiply quantized rows by their scales. Gradients pass straight through the rounding.

        Returns:
            The rows in the dtype of the dispatched tokens. Without quantization, `tokens` itself.
        """
        routing = self._routing
        if routing.quantize is None:
            return self.tokens
        values, scales = as_array(self.tokens).astype(np.float32), as_array(self.scales)
        group = CODES[routing.quantize].group or values.shape[1]
        for index in range(scales.shape[1]):
            values[:, index * group : (index + 1) * group] *= scales[:, index, None]
        rows = like(self.tokens, values.astype(routing.dtype, copy=False))
        return rows if routing.straight_through is None else rows + routing.straight_through


def routing_of(routed: Routed) -> Routing:
    """The internals of a `Routed`, for the library's own modules."""
    return routed._routing  # noqa: SLF001
