"""Times one collective over a range of sizes."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from collectives import Communicator
from collectives.api.arguments import as_rank
from hixl.base import host
from hixl.base.arrays import DType, as_dtype
from hixl.errors import UsageError
from hixl.streams.reductions import find_kernel
from launcher.bench.workloads import REDUCING, ROOTED, Workload, bus_factor, num_pieces, on_device

_MAX_SIZES = 10_000


@dataclass(frozen=True)
class Sweep:
    collective: str
    min_bytes: int
    max_bytes: int
    factor: int
    step_bytes: int | None
    iterations: int
    warmups: int
    dtype: str
    op: str
    root: int
    memory: str
    as_json: bool

    def check(self, size: int) -> None:
        if self.min_bytes > self.max_bytes:
            raise UsageError(
                f"-b is {self.min_bytes} bytes, which is more than -e ({self.max_bytes})"
            )
        if self.step_bytes and (self.max_bytes - self.min_bytes) // self.step_bytes >= _MAX_SIZES:
            raise UsageError(f"-i gives more than {_MAX_SIZES} sizes")
        if self.step_bytes == 0:
            raise UsageError("-i must be at least 1")
        if self.collective != "barrier" and self.max_bytes > host.available_bytes() // 2:
            raise UsageError(f"two buffers of {self.max_bytes} bytes do not fit this host's memory")
        as_rank("the root", self.root, size)
        if self.collective in REDUCING:
            find_kernel(as_dtype(self.dtype), self.op)

    def sizes(self) -> Iterator[int]:
        nbytes, largest = (
            (0, 0) if self.collective == "barrier" else (self.min_bytes, self.max_bytes)
        )
        while nbytes <= largest:
            yield nbytes
            nbytes = nbytes + self.step_bytes if self.step_bytes else max(1, nbytes * self.factor)

    def measure(self, comm: Communicator, nbytes: int) -> dict[str, Any]:
        """Measure one row of the table. Each time is the mean on the slowest rank."""
        dtype, pieces = as_dtype(self.dtype), num_pieces(self.collective, comm.size)
        piece = nbytes // (dtype.itemsize * pieces)
        row: dict[str, Any] = {
            "size": piece * pieces * dtype.itemsize,
            "count": piece,
            "type": self.dtype,
            "redop": self.op if self.collective in REDUCING else "none",
            "root": self.root if self.collective in ROOTED else -1,
        }
        for mode in ("out_of_place", "in_place"):
            row[mode] = self._time(comm, piece, dtype, mode == "in_place", row["size"])
        return row

    def _time(
        self, comm: Communicator, piece: int, dtype: DType, in_place: bool, nbytes: int
    ) -> dict[str, float] | None:
        name = self.collective
        if in_place and name in ("sendrecv", "barrier"):
            return None
        op = self.op if name in REDUCING else "sum"
        allocate = on_device if self.memory == "device" else np.empty
        work = Workload(name, comm.rank, comm.size, piece, dtype, in_place, op, self.root, allocate)
        call = work.call(comm)
        work.reset()
        for _ in range(self.warmups):
            call()
        comm.barrier()
        start = time.perf_counter()
        for _ in range(self.iterations):
            call()
        seconds = (time.perf_counter() - start) / self.iterations
        seconds = float(comm.all_reduce(np.array(seconds), "max"))
        work.reset()
        call()
        wrong = int(comm.all_reduce(np.array(work.count_wrong())))
        rate = nbytes / seconds / 1e9
        bus_rate = rate * bus_factor(name, comm.size)
        return {"time_us": seconds * 1e6, "algbw": rate, "busbw": bus_rate, "wrong": wrong}
