"""For each collective: its buffers, its call, and the result it must give.

A *piece* is the number of elements that one rank contributes or receives. The reported size is the
size of the larger buffer, as in nccl-tests.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

import hixl
from collectives import Communicator, Recv, Send
from hixl.base.arrays import Array, DType

WIDE_INPUT = ("reduce_scatter", "scatter", "all_to_all")
WIDE_OUTPUT = ("all_gather", "gather", "all_to_all")
REDUCING = ("all_reduce", "reduce", "reduce_scatter")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
COLLECTIVES = (
    *("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all"),
    *("reduce", "gather", "scatter", "sendrecv", "barrier"),
)

_PERIOD = 251  # a prime, so that a piece at the wrong offset is detected
_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def num_pieces(collective: str, size: int) -> int:
    return size if collective in WIDE_INPUT + WIDE_OUTPUT else 1


def bus_factor(collective: str, size: int) -> float:
    """The share of the reported size that crosses each rank's link."""
    if collective == "all_reduce":
        return 2 * (size - 1) / size
    return (size - 1) / size if collective in WIDE_INPUT + WIDE_OUTPUT else 1.0


def on_device(count: int, dtype: DType) -> Array:
    return hixl.current_device().empty(count, dtype).numpy()


class Workload:
    def __init__(
        self,
        collective: str,
        rank: int,
        size: int,
        piece: int,
        dtype: DType,
        in_place: bool,
        op: str = "sum",
        root: int = 0,
        allocate: Callable[[int, DType], Array] = np.empty,
    ) -> None:
        self.collective, self.rank, self.size, self.op, self.root = collective, rank, size, op, root
        self._piece, self._dtype = piece, dtype
        counts = [piece * (size if collective in wide else 1) for wide in (WIDE_INPUT, WIDE_OUTPUT)]
        if in_place:
            whole = allocate(max(counts), dtype)
            mine = whole[rank * piece : (rank + 1) * piece]
            self.input, self.output = (whole if n == len(whole) else mine for n in counts)
        else:
            self.input, self.output = (allocate(n, dtype) for n in counts)

    def call(self, comm: Communicator) -> Callable[[], Any]:
        source, target, name = self.input, self.output, self.collective
        if name == "barrier":
            return comm.barrier
        if name == "broadcast":
            return partial(comm.broadcast, source if self.rank == self.root else target, self.root)
        if name == "sendrecv":
            right, left = (self.rank + 1) % self.size, (self.rank - 1) % self.size
            return partial(comm.batch, [Send(source, right), Recv(target, left)])
        arguments = (source, self.op) if name in REDUCING else (source,)
        options: dict[str, Any] = {"root": self.root} if name in ROOTED else {}
        if name != "all_reduce" or target is not source:
            options["out"] = target
        return partial(getattr(comm, name), *arguments, **options)

    def reset(self) -> None:
        self.output.view(np.uint8).fill(0xA5)
        self.input[:] = np.resize(self._pattern(self.rank), len(self.input))

    def count_wrong(self) -> int:
        """Count the wrong elements of the output, after `reset` and exactly one call."""
        wrong = 0
        for index, expected in enumerate(self._expected()):
            got = self.output[index * self._piece : (index + 1) * self._piece]
            wrong += int(np.count_nonzero(got != np.resize(expected, len(got))))
        return wrong

    def _pattern(self, rank: int, piece: int = 0) -> Array:
        """One period of a rank's input, from the start of one of its pieces."""
        low, high = (1, 3) if self.op == "prod" else (0, 100)
        values = np.random.default_rng(rank).integers(low, high, _PERIOD).astype(self._dtype)
        return np.roll(values, -piece * self._piece)

    def _expected(self) -> list[Array]:
        """One period of each piece of the output."""
        name, ranks = self.collective, range(self.size)
        piece = self.rank if name in WIDE_INPUT else 0
        unwritten = (name in ("reduce", "gather")) != (self.rank == self.root)
        if name == "barrier" or (name in ("reduce", "gather", "broadcast") and unwritten):
            return []
        if name in REDUCING:
            return [self._reduce([self._pattern(rank, piece) for rank in ranks])]
        sender = (self.rank - 1) % self.size if name == "sendrecv" else self.root
        return [self._pattern(rank, piece) for rank in (ranks if name in WIDE_OUTPUT else [sender])]

    def _reduce(self, patterns: list[Array]) -> Array:
        dtype = self._dtype
        if dtype.kind not in "biu":
            patterns = [each.astype(np.promote_types(dtype, np.float32)) for each in patterns]
        elif self.op == "avg":
            return np.asarray(np.sum(patterns, axis=0, dtype=np.int64) // self.size, dtype)
        with np.errstate(over="ignore"):
            total = reduce(_COMBINE[self.op], patterns)
            return np.asarray(total / self.size if self.op == "avg" else total).astype(dtype)
