"""Every kind of call, beside Open MPI's: through shared memory, and over TCP."""

import statistics
import time
from contextlib import ExitStack, closing
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

import collectives
from benchmarks.contenders import Contender
from benchmarks.speed import race
from benchmarks.tables import judged, marked, microseconds, table
from hixl import _native


class Case(NamedTuple):
    kind: str  # a function of call_kinds.py
    count: int  # of float32
    is_core: bool = True  # in the mean that has a target
    may_run_ahead: bool = False  # MPI's sender returns before the receivers have called

    @property
    def floor(self):
        return 0.35 if self.may_run_ahead else 0.7

    def __str__(self):
        name = (
            self.kind
            if hasattr(collectives.Communicator, self.kind)
            else self.kind.replace("_", " ")
        )
        size = f", {4 * self.count:,} B" if self.count else ""
        return name.replace("all reduce", "all_reduce") + size


CASES = (
    *(Case("round_trip", count) for count in (3, 20_000, 300_000)),
    Case("halo", 1200),
    *(Case("nonblocking_all_reduce", count) for count in (1200, 300_000)),
    Case("all_reduce_of_new_sizes", 1200),
    Case("all_to_all_v", 500),
    Case("broadcast", 3, may_run_ahead=True),
    *(Case("broadcast", count) for count in (20_000, 5_000_000)),
    Case("broadcast_value", 0, may_run_ahead=True),
    *(Case("all_reduce", count) for count in (3, 17_000, 300_000, 5_000_000)),
    *(Case("round_trip", count, False) for count in (2000, 4_000_000)),
    Case("halo", 100_000, False),
    *(Case(kind, 100_000, False) for kind in ("round_trip_of_new_data", "halo_of_new_data")),
    Case("tagged_round_trip", 100, False),
    Case("any_source", 100, False),
    Case("subgroup_all_reduce", 1200, False),
    Case("all_to_all_v", 50_000, False),
    *(Case("reduce_scatter_v", count, False) for count in (500, 50_000)),
    Case("gather", 3, False, may_run_ahead=True),
    Case("gather", 100_000, False),
)
PATHS = {"shm": ("hixl", "openmpi"), "tcp": ("hixl-zmq", "openmpi-tcp", "hixl-curve")}
_TARGETS = {"shm": ("One server", 1.5), "tcp": ("Over TCP", 1.0)}


def measure(path, ranks, repeats, cases=CASES):
    """Microseconds for one call, by case and then by contender."""
    times = {}
    with ExitStack() as stack:
        jobs = {name: stack.enter_context(closing(Contender(name, ranks))) for name in PATHS[path]}
        print(f"\n{path}, {ranks} ranks, us\n{'':>36}" + "".join(f"{name:>14}" for name in jobs))
        for case in cases:
            timers = {
                name: partial(job.time, kind=case.kind, count=case.count)
                for name, job in jobs.items()
            }
            seconds = race(timers, 4 * case.count, repeats)
            times[case] = {name: 1e6 * each for name, each in seconds.items()}
            row = "".join(f"{each:>14.2f}" for each in times[case].values())
            print(f"{case.kind:>24}{4 * case.count:>12,}{row}", flush=True)
    return times


def planning(repeats, size=512):
    """Microseconds for the slowest plan of each layout: a rank's first call of its kind."""
    layouts = {"1 server": size, f"{size // 8} servers of 8": 8, f"{size} servers": 1}
    slowest = dict.fromkeys(layouts, 0)
    operations = [each for each in _native.Operation if each is not _native.Operation.send]
    for title, rank, *plan in product(layouts, (0, size // 2 + 1), operations, _native.Algorithm):
        topology = _native.Topology(rank, [peer // layouts[title] for peer in range(size)])
        samples = (_native.time_planning(topology, *plan, 100) for _ in range(repeats))
        slowest[title] = max(slowest[title], 1e6 * statistics.median(samples))
    return slowest


def beside_computation():
    """On a rank: seconds for a non-blocking 16 MiB all_reduce while Python computes, or None."""
    comm, array = collectives.init(), np.ones(4 << 20, "float32")
    comm.all_reduce(array)
    comm.barrier()
    start, work = time.perf_counter(), comm.nonblocking.all_reduce(array)
    while not work.done() and time.perf_counter() - start < 10:
        sum(range(20_000))  # one bytecode, which never lets go of the GIL
    seconds = time.perf_counter() - start
    return seconds if work.done() and (array == comm.size**2).all() else None


def report(results, planning_us, beside_s):
    """`results` has what `measure` gives, by path and then by number of ranks."""
    sections = []
    for path, (ours, theirs, *others) in PATHS.items():
        title, target = _TARGETS[path]
        heading, columns = [title], []
        for ranks, times in results[path].items():
            gains = {case: each[theirs] / each[ours] for case, each in times.items()}
            core = statistics.geometric_mean(gain for case, gain in gains.items() if case.is_core)
            heading += [f"{ranks} ranks: hixl / Open MPI, us", "Times as fast"]
            heading += ["Encrypted, us"] * len(others)
            for names in [(ours, theirs), None, *((name,) for name in others)]:
                if names:
                    cells = (" / ".join(microseconds(t[x]) for x in names) for t in times.values())
                    columns.append([*cells, "", ""])
                else:
                    cells = (judged(gain, case.floor) for case, gain in gains.items())
                    mean = statistics.geometric_mean(gains.values())
                    columns.append([*cells, judged(core, target), judged(mean, target)])
        num_core = sum(case.is_core for case in CASES)
        means = f"Mean of the first {num_core} (target: {target:g})", "Mean of all"
        sections.append(table(heading, zip([*map(str, CASES), *means], *columns, strict=True)))
    plans = ", ".join(
        f"{marked(f'{us:.0f} us', us < 20)} on {layout}" for layout, us in planning_us.items()
    )
    ends = ", and ".join(
        f"{f'after {s * 1e3:.0f} ms' if s else '**never** (missed)'} {path}"
        for path, s in beside_s.items()
    )
    return "\n\n".join([
        *sections,
        f"The slowest plan for 512 ranks takes {plans} (target: under 20 us). It is made once for "
        "each kind of call, and serves every size.",
        "While 2 ranks compute in Python, and nobody waits for it, a non-blocking all_reduce of "
        f"16 MiB ends {ends}.",
    ])  # fmt: skip
