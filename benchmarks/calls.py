"""Every kind of call, beside Open MPI's: through shared memory, and over TCP."""

import statistics
import time
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import numpy as np

import collectives
from benchmarks.contenders import Contender
from benchmarks.speed import race
from hixl import _native


class Case(NamedTuple):
    kind: str  # a function of call_kinds.py
    count: int  # of float32
    is_core: bool = True  # in the mean that has a target
    may_run_ahead: bool = False  # MPI's sender returns before the receivers have called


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
    Case("tagged_round_trip", 100, False),
    Case("any_source", 100, False),
    Case("subgroup_all_reduce", 1200, False),
    Case("all_to_all_v", 50_000, False),
    *(Case("reduce_scatter_v", count, False) for count in (500, 50_000)),
    Case("gather", 3, False, may_run_ahead=True),
    Case("gather", 100_000, False),
)
PATHS = {"shm": ("hixl", "openmpi"), "tcp": ("hixl-zmq", "openmpi-tcp", "hixl-curve")}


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
    slowest = {}
    for title, per_server in layouts.items():
        labels = [rank // per_server for rank in range(size)]
        slowest[title] = max(
            (1e6 * statistics.median(time_plan(100) for _ in range(repeats)), operation.name)
            for rank in (0, size // 2 + 1)
            for operation in _native.Operation
            for algorithm in _native.Algorithm
            if operation is not _native.Operation.send
            for time_plan in [
                partial(_native.time_planning, _native.Topology(rank, labels), operation, algorithm)
            ]
        )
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
