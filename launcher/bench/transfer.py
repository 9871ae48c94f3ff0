"""One rank of `hixl bench transfer`: rank 0 reads and writes scattered blocks on rank 1."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np

import collectives
import hixl
from hixl.base import host
from hixl.base.arrays import Array
from hixl.base.units import MiB, format_bytes
from hixl.errors import UsageError
from launcher.bench.printer import Printer
from launcher.statuses import exit_after

REGION_BYTES = 256 * MiB  # several times larger than any CPU cache
_MAX_BATCHES = 64
_COLUMNS = "{:>12} {:>8} {:>9} {:>12} {:>8} {:>7}"


def contents(seed: int, nbytes: int) -> Array:
    return np.random.default_rng(seed).bit_generator.random_raw(nbytes // 8).view(np.uint8)


class Scatter:
    """Batches of blocks at random places in two regions. No two blocks share a byte."""

    def __init__(self, block_bytes: int, num_blocks: int, region_bytes: int = REGION_BYTES) -> None:
        self.block_bytes, num_places = block_bytes, region_bytes // block_bytes
        shape = min(_MAX_BATCHES, num_places // num_blocks), num_blocks
        rng = np.random.default_rng(0)
        self._local, self._remote = (rng.choice(num_places, shape, replace=False) for _ in range(2))
        self.batches = list(zip(self._local * block_bytes, self._remote * block_bytes, strict=True))
        if num_blocks == 1:
            self.batches = [(int(here[0]), int(there[0])) for here, there in self.batches]

    def time(self, move: Callable[[Any, Any, int], object], iterations: int) -> float:
        """Seconds for one batch. It cycles through the batches, so none comes from a cache."""
        batches, nbytes = list(islice(cycle(self.batches), iterations)), self.block_bytes
        start = time.perf_counter()
        for here, there in batches:
            move(here, there, nbytes)
        return (time.perf_counter() - start) / iterations

    def count_wrong(self, local: Array, remote: Array, iterations: int) -> int:
        """Count the blocks of the first `iterations` batches that differ between the regions."""
        here, there = (
            memory[: len(memory) - len(memory) % self.block_bytes].reshape(-1, self.block_bytes)
            for memory in (local, remote)
        )
        places = zip(self._local[:iterations], self._remote[:iterations], strict=True)
        return sum(int((here[a] != there[b]).any(axis=1).sum()) for a, b in places)


@dataclass(frozen=True)
class TransferSweep:
    min_bytes: int
    max_bytes: int
    factor: int
    num_blocks: int | None
    iterations: int
    warmups: int
    memory: str
    as_json: bool

    def check(self) -> None:
        if not 0 < self.min_bytes <= self.max_bytes:
            raise UsageError(
                f"-b is {self.min_bytes} bytes, but must be between 1 and -e ({self.max_bytes})"
            )
        if 6 * self.region_bytes > host.available_bytes():
            raise UsageError(
                f"batches of {format_bytes(self.region_bytes)} do not fit this host's memory"
            )

    @property
    def region_bytes(self) -> int:
        return max(REGION_BYTES, -(-self.max_bytes * (self.num_blocks or 1) // 8) * 8)

    def cases(self) -> list[tuple[int, int]]:
        sizes = [self.min_bytes]
        while sizes[-1] * self.factor <= self.max_bytes:
            sizes.append(sizes[-1] * self.factor)
        return [(n, self.num_blocks or min(max(1, 64 * MiB // n), 16_384)) for n in sizes]


def main(sweep: TransferSweep) -> int:
    comm, engine = collectives.init(), hixl.Engine()
    memory = contents(comm.rank, sweep.region_bytes)
    if sweep.memory == "device":
        memory = hixl.current_device().array(memory).numpy()
    local = engine.register(memory)
    remote = engine.open(comm.all_gather_values(local.descriptor)[1])
    printer = Printer(comm.rank, sweep.as_json)
    printer.line(f"# rank 0 to and from rank 1, by {remote.path}; set-up of each batch included\n#")
    printer.line(
        "#" + _COLUMNS.format("block (B)", "blocks", "direction", "time (us)", "GB/s", "#wrong")[1:]
    )

    rows: list[dict[str, Any]] = []
    for block_bytes, num_blocks in sweep.cases():
        scatter = Scatter(block_bytes, num_blocks, sweep.region_bytes)
        for direction, move in (("read", engine.read), ("write", engine.write)):

            def run(here: Any, there: Any, nbytes: int, move: Any = move) -> None:
                move(local, here, remote, there, nbytes).wait()

            seconds, sender = 0.0, int(direction == "read")
            if comm.rank == 0 and sweep.warmups:
                scatter.time(run, max(sweep.warmups, len(scatter.batches)))
            comm.barrier()
            sent = contents(sender, sweep.region_bytes)
            memory[:] = sent if comm.rank == sender else 0
            comm.barrier()
            if comm.rank == 0:
                seconds = scatter.time(run, sweep.iterations)
            seconds = float(comm.all_reduce(np.array(seconds), "max"))
            sides = (memory, sent) if comm.rank == 0 else (sent, memory)
            wrong = 0 if comm.rank == sender else scatter.count_wrong(*sides, sweep.iterations)
            wrong = int(comm.all_reduce(np.array(wrong)))
            rate = block_bytes * num_blocks / seconds / 1e9
            case = {"block_bytes": block_bytes, "num_blocks": num_blocks, "direction": direction}
            rows.append({**case, "time_us": seconds * 1e6, "gb_per_s": rate, "wrong": wrong})
            printer.line(
                _COLUMNS.format(*case.values(), f"{seconds * 1e6:.2f}", f"{rate:.2f}", wrong)
            )

    wrong = sum(row["wrong"] for row in rows)
    printer.error_count("Wrong blocks", wrong)
    printer.results(path=remote.path, rows=rows, wrong=wrong)
    return int(wrong > 0)


if __name__ == "__main__":
    exit_after(lambda: main(TransferSweep(**json.loads(sys.argv[1]))))
