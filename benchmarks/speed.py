"""Times the same collectives on several libraries in turn, and takes medians."""

import statistics
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

from benchmarks.jobs import LibraryJob
from benchmarks.turns import in_turns
from hixl.base.arrays import as_dtype
from hixl.base.units import KiB, MiB, format_bytes
from launcher.bench.workloads import num_pieces

SIZES = (8, 64, 512, 4 * KiB, 16 * KiB, 64 * KiB, 256 * KiB, MiB, 4 * MiB, 16 * MiB, 64 * MiB)
SAMPLE_S = 0.03
MIN_ITERATIONS = 3


class Entry(NamedTuple):
    library: str
    memory: str = "host"
    dtype: str = "float32"


_VERSUS_MPI = {
    "hixl": Entry("hixl"),
    "device": Entry("hixl", "device"),
    "openmpi": Entry("openmpi"),
}
MPIS = ("openmpi", "openmpi-coll-sm", "mpich", "intel")
_OTHER_ALL_REDUCES = {
    "release": Entry("hixl-release"),
    **{name: Entry(name) for name in MPIS},
}
_HALVES = {
    f"{dtype}{suffix}": Entry("hixl", memory, dtype)
    for memory, suffix in (("host", ""), ("device", "-device"))
    for dtype in ("float32", "bfloat16", "float16")
}
SUITES = {
    "all_reduce": ("all_reduce", {**_VERSUS_MPI, **_OTHER_ALL_REDUCES}),
    "all_gather": ("all_gather", _VERSUS_MPI),
    "reduce_scatter": ("reduce_scatter", _VERSUS_MPI),
    "broadcast": ("broadcast", _VERSUS_MPI),
    "all_to_all": ("all_to_all", _VERSUS_MPI),
    "halves": ("all_reduce", _HALVES),
    "zmq": ("all_reduce", {name: Entry(name) for name in ("hixl-zmq", "hixl-curve", "gloo")}),
}


def measure(suite, ranks, repeats, sizes=SIZES):
    """Microseconds for one call, by entry and then by size."""
    collective, entries = SUITES[suite]
    times = {label: [] for label in entries}
    with ExitStack() as stack:
        names = sorted({entry.library for entry in entries.values()})
        jobs = {name: stack.enter_context(closing(LibraryJob(name, ranks))) for name in names}
        print(f"\n{suite}, {ranks} ranks, us\n{'':>9}" + "".join(f"{e:>16}" for e in entries))
        for nbytes in sizes:
            timers = {
                label: _timer(jobs[entry.library], collective, entry, ranks, nbytes)
                for label, entry in entries.items()
            }
            for label, seconds in time_in_turns(timers, nbytes, repeats).items():
                times[label].append(float(f"{seconds * 1e6:.4g}"))
            row = "".join(f"{each[-1]:>16.2f}" for each in times.values())
            print(f"{format_bytes(nbytes):>9}{row}", flush=True)
    return times


def time_in_turns(timers, nbytes, repeats):
    """The median of each timer. A timer takes `iterations`, and returns the seconds for one."""
    pilot = 20 if nbytes <= 64 * KiB else MIN_ITERATIONS
    iterations = {
        label: max(MIN_ITERATIONS, int(SAMPLE_S / timer(iterations=pilot)))
        for label, timer in timers.items()
    }
    samples = {label: [] for label in timers}
    for label in in_turns(list(timers), repeats):
        samples[label].append(timers[label](iterations=iterations[label]))
    return {label: statistics.median(each) for label, each in samples.items()}


def _timer(job, collective, entry, ranks, nbytes):
    piece = max(1, nbytes // (as_dtype(entry.dtype).itemsize * num_pieces(collective, ranks)))
    case = {"collective": collective, "piece": piece, "dtype": entry.dtype, "memory": entry.memory}
    return partial(job.time, **case)
