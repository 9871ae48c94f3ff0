"""One rank of `hixl tune`. It times each operation's implementations in each size class."""

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, product
from pathlib import Path

import numpy as np

import collectives
from collectives import Communicator
from collectives.api.communicator import runtime_of
from collectives.runtime import tuning
from collectives.runtime.tuning import Choice
from hixl.base.units import KiB, format_bytes
from hixl.errors import HixlError
from launcher.bench.printer import Printer
from launcher.bench.workloads import Workload, num_pieces, on_device
from launcher.statuses import exit_after

_SMALLEST_CLASS = 10  # below 1 KiB, the default is always the best choice
_SAMPLE_S = 0.004
_MARGIN = 1.1  # the speed-up needed in three of four samples; less may be noise


@dataclass(frozen=True)
class Tuning:
    max_bytes: int
    repeats: int
    path: str


class Tuner:
    def __init__(self, comm: Communicator, repeats: int) -> None:
        self._comm, self._links, self._repeats = comm, runtime_of(comm).links, repeats
        self.table = tuning.default_table(self._links.topology)
        self._native = tuning.to_native(self.table)

    def tune(self, operation: str, size_class: int) -> float:
        """Put the fastest choice into `table`, and return its speed-up over the default.

        Ordinary and device memory use the same algorithm, which is measured on ordinary memory.
        """
        topology, default = self._links.topology, self.table[operation][size_class]
        copied_up_to = 16 * KiB if operation == "send" else 4 * KiB  # whatever the table says
        may_lend = len(topology.servers) < topology.size and 1 << size_class > copied_up_to
        is_relayable = not topology.is_one_server and topology.size > 2 and operation != "send"
        has_algorithms = operation == "all_reduce" or is_relayable
        algorithms = ("bandwidth", "latency") if has_algorithms else (default.algorithm,)
        copying = default._replace(lends_ordinary=False)
        variants = [
            copying._replace(past_cache=False),
            copying._replace(past_cache=True),
            default._replace(lends_ordinary=True),
        ]
        choices = [
            variant._replace(algorithm=algorithm)
            for algorithm, variant in product(algorithms, variants if may_lend else [default])
        ]
        best, gain = self._find_fastest(operation, size_class, default, choices, is_on_device=False)
        choices = [best._replace(lends_device=not best.lends_device)] * may_lend
        best, device_gain = self._find_fastest(
            operation, size_class, best, choices, is_on_device=True
        )
        self.table[operation][size_class] = best
        self._use(operation, size_class, best)
        return max(gain, device_gain)

    def _find_fastest(
        self,
        operation: str,
        size_class: int,
        baseline: Choice,
        candidates: Sequence[Choice],
        is_on_device: bool,
    ) -> tuple[Choice, float]:
        samples: dict[Choice, list[float]] = {each: [] for each in (baseline, *candidates)}
        if len(samples) == 1:
            return baseline, 1.0
        work = self._workload(operation, 3 << size_class - 2, is_on_device)
        for choice in samples:
            self._use(operation, size_class, choice)
            self._verify(work, choice)
        iterations = max(2, int(_SAMPLE_S / self._time(work, 2)))
        for _, choice in product(range(self._repeats), samples):
            self._use(operation, size_class, choice)
            samples[choice].append(self._time(work, iterations))
        # A machine's speed drifts, so samples of the same repetition are compared.
        gains = {
            choice: float(np.quantile(np.divide(samples[baseline], seconds), 0.25))
            for choice, seconds in samples.items()
        }
        best, gain = max(gains.items(), key=lambda each: each[1])
        return (best, gain) if gain >= _MARGIN else (baseline, 1.0)

    def _workload(self, operation: str, nbytes: int, is_on_device: bool) -> Workload:
        comm, dtype = self._comm, np.dtype("float32")
        name = "sendrecv" if operation == "send" else operation
        piece = max(1, nbytes // (dtype.itemsize * num_pieces(name, comm.size)))
        allocate = on_device if is_on_device else np.empty
        in_place = name == "all_reduce"
        return Workload(name, comm.rank, comm.size, piece, dtype, in_place, "max", 0, allocate)

    def _use(self, operation: str, size_class: int, choice: Choice) -> None:
        tuning.set_choice(self._native, operation, size_class, choice)
        self._links.core.use_table(self._native)

    def _verify(self, work: Workload, choice: Choice) -> None:
        work.reset()
        work.call(self._comm)()
        if self._comm.all_reduce(np.array(work.count_wrong())):
            raise HixlError(f"{work.collective} gave a wrong result with {choice}")

    def _time(self, work: Workload, iterations: int) -> float:
        """Seconds per call on the slowest rank, so that all ranks make the same choice.

        As in a real program, the input is written before each call. Otherwise a peer that reads it
        in place would still have it in its own CPU cache.
        """
        call, write = work.call(self._comm), work.input.view(np.uint8).fill
        call()
        self._comm.barrier()
        start = time.perf_counter()
        for _ in range(iterations):
            write(1)
            call()
        seconds = np.array((time.perf_counter() - start) / iterations)
        return float(self._comm.all_reduce(seconds, "max"))


def _describe(choice: Choice) -> str:
    return ", ".join([choice.algorithm, *compress(Choice._fields[1:], choice[1:])])


def main(options: Tuning) -> None:
    comm = collectives.init()
    tuner, printer = Tuner(comm, options.repeats), Printer(comm.rank, as_json=False)
    shape, num_changes = tuning.shape_of(runtime_of(comm).links.topology), 0
    classes = range(_SMALLEST_CLASS, (options.max_bytes - 1).bit_length() + 1)
    printer.line(f"Tuning groups of shape {shape}, up to {format_bytes(1 << classes[-1])}")
    for operation, size_class in product(tuning.OPERATIONS, classes):
        if (gain := tuner.tune(operation, size_class)) > 1:
            size, choice = format_bytes(1 << size_class), tuner.table[operation][size_class]
            printer.line(f"{operation:>14} up to {size:>7}: {gain:.2f}x with {_describe(choice)}")
            num_changes += 1
    if comm.rank == 0:
        tuning.store_table(Path(options.path), shape, tuner.table)
    printer.line(f"Stored in {options.path}, with {num_changes} changes to the default table")


if __name__ == "__main__":
    exit_after(lambda: main(Tuning(**json.loads(sys.argv[1]))))
