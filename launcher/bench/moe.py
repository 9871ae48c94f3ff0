"""One rank of `hixl bench moe`: times dispatch and combine, and a plain copy for comparison."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import collectives
from hixl.base import host
from hixl.base.arrays import Array, as_dtype
from hixl.base.units import format_bytes
from hixl.errors import UsageError
from launcher.bench.printer import Printer
from launcher.statuses import exit_after

_COLUMNS = "{:>8} {:>14} {:>13} {:>10} {:>8} {:>7}"
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Shape:
    num_tokens: int
    hidden: int = 7168
    top_k: int = 8
    num_experts: int = 256
    dtype: str = "bfloat16"


class Layer:
    """One rank's tokens, routed uniformly at random. Each expert multiplies by a small integer.

    Values and weights have so few bits that float32 sums them exactly, in any order.
    """

    def __init__(self, shape: Shape, rank: int, size: int) -> None:
        self.shape, self.rank, self.size = shape, rank, size
        self._all_ids = [self._ids_of(source) for source in range(size)]
        self.tokens, self.expert_ids = self._tokens_of(rank), self._all_ids[rank]
        sixteenths = np.random.default_rng(rank).integers(1, 16, self.expert_ids.shape)
        self.weights = (sixteenths / 16).astype(np.float32)

    def expected_rows(self) -> tuple[Array, Array]:
        """The rows that dispatch must give this rank, and the expert of each row."""
        mine = np.array_split(np.arange(self.shape.num_experts), self.size)[self.rank]
        ids = np.concatenate(self._all_ids).ravel()
        entries = np.flatnonzero(np.isin(ids, mine))
        entries = entries[np.argsort(ids[entries], stable=True)]
        tokens = np.concatenate([self._tokens_of(source) for source in range(self.size)])
        return tokens[entries // self.shape.top_k], ids[entries]

    def expert_output(self) -> Array:
        rows, experts = self.expected_rows()
        for part in _parts(len(rows)):
            rows[part] = rows[part].astype(np.float32) * _factor(experts[part, None])
        return rows

    def count_wrong(self, rows: Array, output: Array, tolerance: float = 0) -> int:
        """Count the wrong rows of dispatch (beyond `tolerance`) and of combine."""
        expected, _ = self.expected_rows()
        if rows.shape != expected.shape:
            return len(expected) or 1
        wrong = 0
        for part in _parts(len(rows)):
            errors = np.abs(rows[part].astype(np.float32) - expected[part].astype(np.float32))
            wrong += int((~(errors <= tolerance)).any(axis=1).sum())
        gains = (self.weights * _factor(self.expert_ids)).sum(axis=1, keepdims=True)
        sums = self.tokens.astype(np.float32) * gains
        least = np.abs(sums.astype(self.tokens.dtype) - sums)  # a tie may be rounded either way
        return wrong + int((np.abs(output - sums) != least).any(axis=1).sum())

    def _ids_of(self, rank: int) -> Array:
        scores = np.random.default_rng([rank, 1]).random(
            (self.shape.num_tokens, self.shape.num_experts)
        )
        return np.ascontiguousarray(np.argsort(scores)[:, : self.shape.top_k])

    def _tokens_of(self, rank: int) -> Array:
        shape = self.shape.num_tokens, self.shape.hidden
        values = np.random.default_rng([rank, 2]).integers(-15, 16, shape, np.int8)
        return values.astype(as_dtype(self.shape.dtype))


def _factor(experts: Array) -> Array:
    return np.asarray(experts % 7 + 1, np.float32)


def _parts(count: int) -> list[slice]:
    return [slice(at, at + _ROWS_AT_ONCE) for at in range(0, count, _ROWS_AT_ONCE)]


def plain_copy(nbytes: int) -> Callable[[], None]:
    return partial(np.copyto, np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8))


@dataclass(frozen=True)
class MoeSweep:
    token_counts: list[int]
    hidden: int
    top_k: int
    num_experts: int
    dtype: str
    quantize: str | None
    memory: str
    iterations: int
    warmups: int
    as_json: bool

    def check(self, size: int) -> None:
        if self.top_k > self.num_experts:
            raise UsageError(f"--top-k is {self.top_k}, but there are {self.num_experts} experts")
        token_bytes = self.hidden * as_dtype(self.dtype).itemsize * (5 * self.top_k + 3 * size + 6)
        nbytes = size * max(self.token_counts) * (token_bytes + 16 * self.num_experts)
        if nbytes > host.available_bytes():
            raise UsageError(f"this needs {format_bytes(nbytes)} of memory, more than is available")

    def measure(self, comm: collectives.Communicator, num_tokens: int) -> dict[str, Any]:
        shape = Shape(num_tokens, self.hidden, self.top_k, self.num_experts, self.dtype)
        layer = Layer(shape, comm.rank, comm.size)
        moe, outputs = collectives.ExpertParallel(comm, self.num_experts), layer.expert_output()
        dispatch = partial(moe.dispatch, layer.tokens, layer.expert_ids, quantize=self.quantize)
        routed = dispatch()
        if self.memory == "device":
            outputs, computed = routed.empty_output(), outputs
            outputs[...] = computed
        combine = partial(moe.combine, outputs, routed, layer.weights)
        copy = plain_copy(routed.tokens.nbytes + layer.tokens.nbytes)

        def timed(call: Callable[[], Any]) -> float:
            comm.barrier()
            start = time.perf_counter()
            call()
            comm.barrier()
            return (time.perf_counter() - start) * 1e6

        calls: dict[str, Callable[[], Any]] = {
            "dispatch_us": dispatch,
            "combine_us": combine,
            "copy_us": copy,
        }
        rounds = [list(map(timed, calls.values())) for _ in range(self.warmups + self.iterations)]
        medians = map(statistics.median, zip(*rounds[self.warmups :], strict=True))
        tolerance = {None: 0, "int8": 15 / 254 + 15 / 256, "fp8": 15 / 16 + 15 / 256}[self.quantize]
        wrong = layer.count_wrong(dispatch().dequantize(), combine(), tolerance)
        total = int(comm.all_reduce(np.array(wrong)))
        return {"tokens": num_tokens, **dict(zip(calls, medians, strict=True)), "wrong": total}


def main(sweep: MoeSweep) -> int:
    comm, rows = collectives.init(), []
    printer = Printer(comm.rank, sweep.as_json)
    layer = f"hidden {sweep.hidden}, top-{sweep.top_k} of {sweep.num_experts}, {sweep.dtype}"
    sent = f" sent as {sweep.quantize}" if sweep.quantize else ""
    printer.line(f"# ranks {comm.size}, {layer}{sent}, experts' output in {sweep.memory} memory\n#")
    names = "tokens", "dispatch (us)", "combine (us)", "copy (us)", "/ copy", "#wrong"
    printer.line("#" + _COLUMNS.format(*names)[1:])
    for num_tokens in sweep.token_counts:
        rows.append(row := sweep.measure(comm, num_tokens))
        _, dispatch_us, combine_us, copy_us, wrong = row.values()
        times = (f"{us:.0f}" for us in (dispatch_us, combine_us, copy_us))
        ratio = (dispatch_us + combine_us) / copy_us
        printer.line(_COLUMNS.format(num_tokens, *times, f"{ratio:.2f}", wrong))
    wrong = sum(row["wrong"] for row in rows)
    printer.error_count("Wrong rows", wrong)
    printer.results(ranks=comm.size, rows=rows, wrong=wrong)
    return int(wrong > 0)


if __name__ == "__main__":
    exit_after(lambda: main(MoeSweep(**json.loads(sys.argv[1]))))
