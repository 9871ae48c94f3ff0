"""Compares every kind of call with Open MPI, through shared memory and over TCP."""

import statistics
import time
from contextlib import ExitStack, closing
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

import collectives
from benchmarks.jobs import LibraryJob
from benchmarks.speed import time_in_turns
from benchmarks.tables import microseconds, table
from hixl import _native


class Case(NamedTuple):
    kind: str  # a function of call_kinds.py
    count: int  # of float32
    is_core: bool = True  # the core cases' mean has its own target
    may_run_ahead: bool = False  # MPI's sender returns before the receivers have called

    @property
    def floor(self):
        """The lowest speed relative to Open MPI that meets the target."""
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
    """Microseconds for one call, by case and then by library."""
    times = {}
    with ExitStack() as stack:
        jobs = {name: stack.enter_context(closing(LibraryJob(name, ranks))) for name in PATHS[path]}
        print(f"\n{path}, {ranks} ranks, us\n{'':>36}" + "".join(f"{name:>14}" for name in jobs))
        for case in cases:
            timers = {
                name: partial(job.time, kind=case.kind, count=case.count)
                for name, job in jobs.items()
            }
            seconds = time_in_turns(timers, 4 * case.count, repeats)
            times[case] = {name: 1e6 * each for name, each in seconds.items()}
            row = "".join(f"{each:>14.2f}" for each in times[case].values())
            print(f"{case.kind:>24}{4 * case.count:>12,}{row}", flush=True)
    return times


def planning(repeats, size=512):
    """Microseconds to compute the slowest plan of each layout, as a rank's first call does."""
    layouts = {"1 server": size, f"{size // 8} servers of 8": 8, f"{size} servers": 1}
    slowest = dict.fromkeys(layouts, 0)
    operations = [each for each in _native.Operation if each is not _native.Operation.send]
    for title, rank, *plan in product(layouts, (0, size // 2 + 1), operations, _native.Algorithm):
        topology = _native.Topology(rank, [peer // layouts[title] for peer in range(size)])
        samples = (_native.time_planning(topology, *plan, 100) for _ in range(repeats))
        slowest[title] = max(slowest[title], 1e6 * statistics.median(samples))
    return slowest


def background_all_reduce():
    """On a rank: seconds for a non-blocking 16 MiB all_reduce while Python computes, or None."""
    comm, array = collectives.init(), np.ones(4 << 20, "float32")
    comm.all_reduce(array)
    comm.barrier()
    start, work = time.perf_counter(), comm.nonblocking.all_reduce(array)
    while not work.done() and time.perf_counter() - start < 10:
        sum(range(20_000))  # one bytecode, which never releases the GIL
    seconds = time.perf_counter() - start
    return seconds if work.done() and (array == comm.size**2).all() else None


def report(results, planning_us, background_s, targets):
    """`results` maps each path and number of ranks to the result of `measure`."""
    sections = []
    for path, (ours, theirs, *encrypted) in PATHS.items():
        title, target = _TARGETS[path]
        heading, columns = [title], []
        for ranks, times in results[path].items():
            where = f"{title}, {ranks} ranks"
            gains = {case: each[theirs] / each[ours] for case, each in times.items()}
            ratios = [targets.at_least(f"{where}, {c}", gain, c.floor) for c, gain in gains.items()]
            core = statistics.geometric_mean(gain for case, gain in gains.items() if case.is_core)
            targets.at_least(f"{where}, mean of the core cases", core, target)
            mean = statistics.geometric_mean(gains.values())
            ratios.append(targets.at_least(f"{where}, mean", mean, target))
            heading += [f"{ranks} ranks: hixl / Open MPI, us", "Times as fast"]
            heading += ["Encrypted, us"] * len(encrypted)
            columns += [_time_column(times, ours, theirs), ratios]
            columns += [_time_column(times, name) for name in encrypted]
        sections.append(table(heading, zip([*map(str, CASES), "Mean"], *columns, strict=True)))
    plans = ", ".join(
        f"{targets.under(f'Planning on {layout}', us, 20, '{:.0f} us')} on {layout}"
        for layout, us in planning_us.items()
    )
    ends = ", and ".join(
        targets.check("Background all_reduce", f"{when} {path}", "ends", when != "never")
        for path, seconds in background_s.items()
        for when in [f"after {seconds * 1e3:.0f} ms" if seconds else "never"]
    )
    return "\n\n".join([
        *sections,
        f"The slowest plan for 512 ranks takes {plans}. A plan is computed once for each kind of "
        "call, and is used for every size.",
        "While 2 ranks compute in Python and do not call `wait`, a non-blocking all_reduce of "
        f"16 MiB ends {ends}.",
    ])  # fmt: skip


def _time_column(times, *names):
    return [*(" / ".join(microseconds(each[x]) for x in names) for each in times.values()), ""]
