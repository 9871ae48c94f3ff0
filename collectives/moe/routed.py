"""What dispatch returns."""

from typing import Any

import numpy as np

from collectives.moe.checks import MAX_HIDDEN, as_count
from collectives.moe.exchange import CODES, Batch, Exchange
from hixl.base.arrays import DType, as_array, as_dtype, like, never_compiled


class Routed:
    """The rows for one rank's experts, and the routing that `combine` needs to send them back.

    The rows of `local_experts[i]` are the `tokens_per_expert[i]` from `offsets[i]` on. From there
    to `offsets[i + 1]` lie the zeros that alignment adds. All are tensors if the input was one.
    """

    tokens: Any
    scales: Any  # float32 [rows, groups of channels], or None unless quantised
    tokens_per_expert: Any
    offsets: Any

    def __init__(
        self, exchange: Exchange, batch: Batch, dtype: DType, quantize: str | None
    ) -> None:
        self._exchange, self._batch, self._dtype, self._quantize = exchange, batch, dtype, quantize
        # In a differentiable dispatch, tensors whose gradients go back to the tokens:
        self._anchor: Any = None  # empty, for combine to depend on
        self._stand_in: Any = None  # zeros, for quantised rows to be added to

    def __repr__(self) -> str:
        rows = f"{len(self.tokens)} rows for {len(self.tokens_per_expert)} experts"
        return f"<collectives.Routed: {rows}, from step {self._batch.step}>"

    @never_compiled
    def per_expert(self) -> list[Any]:
        """Each local expert's rows of `dequantize()`, without padding."""
        rows, starts = self.dequantize(), self.offsets.tolist()
        counts = self.tokens_per_expert.tolist()
        if isinstance(rows, np.ndarray):
            return [rows[at : at + n] for at, n in zip(starts, counts, strict=False)]
        # One split has one gradient to fill, where each slice would fill its own.
        parts = rows.split(np.diff(starts).tolist()) if counts else ()
        return [part[:n] for part, n in zip(parts, counts, strict=True)]

    @never_compiled
    def empty_output(self, *, hidden: int | None = None, dtype: Any = None) -> Any:
        """Room for the experts' output that `combine` reads in place, which saves it a copy.

        By default it has the width and dtype of the tokens that were sent.
        """
        num_rows, width = self.tokens.shape
        shape = num_rows, width if hidden is None else as_count("hidden", hidden, 1, MAX_HIDDEN)
        kind = self._dtype if dtype is None else as_dtype(dtype)
        return like(self.tokens, self._exchange.device_recycler.empty(shape, kind))

    @never_compiled
    def dequantize(self) -> Any:
        """The rows in the dtype they were sent in. Gradients pass straight through the rounding."""
        if self._quantize is None:
            return self.tokens
        values, scales = as_array(self.tokens).astype(np.float32), as_array(self.scales)
        group = CODES[self._quantize].group or values.shape[1]
        for index in range(scales.shape[1]):
            values[:, index * group : (index + 1) * group] *= scales[:, index, None]
        rows = like(self.tokens, values.astype(self._dtype, copy=False))
        return rows if self._stand_in is None else rows + self._stand_in
