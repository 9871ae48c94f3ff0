"""Timing the same cases on several libraries, in turn, and taking medians."""

import statistics
from contextlib import ExitStack, closing
from typing import NamedTuple

from benchmarks.contenders import Contender
from benchmarks.turns import in_turns
from hixl.arrays import as_dtype
from hixl.units import KiB, MiB, format_bytes
from launcher.bench.workloads import num_pieces

SIZES = (8, 64, 512, 4 * KiB, 16 * KiB, 64 * KiB, 256 * KiB, MiB, 4 * MiB, 16 * MiB, 64 * MiB)
SAMPLE_S = 0.03
MIN_ITERATIONS = 3


class Entry(NamedTuple):
    contender: str
    memory: str = "host"
    dtype: str = "float32"


_VERSUS_MPI = {
    "hixl": Entry("hixl"),
    "device": Entry("hixl", "device"),
    "openmpi": Entry("openmpi"),
}
_HALVES = {
    f"{dtype}{suffix}": Entry("hixl", memory, dtype)
    for memory, suffix in (("host", ""), ("device", "-device"))
    for dtype in ("float32", "bfloat16", "float16")
}
SUITES = {
    "all_reduce": ("all_reduce", _VERSUS_MPI),
    "all_gather": ("all_gather", _VERSUS_MPI),
    "reduce_scatter": ("reduce_scatter", _VERSUS_MPI),
    "broadcast": ("broadcast", _VERSUS_MPI),
    "all_to_all": ("all_to_all", _VERSUS_MPI),
    "halves": ("all_reduce", _HALVES),
    "zmq": ("all_reduce", {"hixl-zmq": Entry("hixl-zmq"), "gloo": Entry("gloo")}),
}


def measure(suite, ranks, repeats, sizes=SIZES):
    """Microseconds for one call, by entry and then by size."""
    collective, entries = SUITES[suite]
    times = {label: [] for label in entries}
    with ExitStack() as stack:
        names = sorted({entry.contender for entry in entries.values()})
        jobs = {name: stack.enter_context(closing(Contender(name, ranks))) for name in names}
        print(f"\n{suite}, {ranks} ranks, us\n{'':>9}" + "".join(f"{e:>16}" for e in entries))
        for nbytes in sizes:
            for label, seconds in _race(collective, entries, jobs, ranks, nbytes, repeats).items():
                times[label].append(float(f"{seconds * 1e6:.4g}"))
            row = "".join(f"{each[-1]:>16.1f}" for each in times.values())
            print(f"{format_bytes(nbytes):>9}{row}", flush=True)
    return times


def _race(collective, entries, jobs, ranks, nbytes, repeats):
    def sample(label, iterations):
        contender, memory, dtype = entries[label]
        piece = max(1, nbytes // (as_dtype(dtype).itemsize * num_pieces(collective, ranks)))
        case = {"collective": collective, "piece": piece, "dtype": dtype, "memory": memory}
        return jobs[contender].time(**case, iterations=iterations)

    labels = list(entries)
    pilot = 20 if nbytes <= 64 * KiB else MIN_ITERATIONS
    iterations = {each: max(MIN_ITERATIONS, int(SAMPLE_S / sample(each, pilot))) for each in labels}
    samples = {label: [] for label in labels}
    for label in in_turns(labels, repeats):
        samples[label].append(sample(label, iterations[label]))
    return {label: statistics.median(each) for label, each in samples.items()}
