"""Many small operations with no faults, and a census of each process before and after."""

import itertools
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import launcher
from hixl.base.units import KiB
from soak import census, payloads
from soak.tables import table
from soak.workloads import WORKLOADS

# Allocators and caches settle by so much, however many operations there are.
TOLERANCES = {"heap bytes": 128 * KiB, "private bytes": 1024 * KiB, "Python objects": 1000}

_LEAST_WARM_UP = 300
_LINGERING_S = 0.8  # some things are released by a thread, at its next round


def run(names, num_operations, num_at_once):
    """Prints a report, and returns the violations."""
    total_share = sum(WORKLOADS[name].share for name in names)
    counts = [-(-num_operations * WORKLOADS[name].share // total_share) for name in names]
    with ThreadPoolExecutor(num_at_once) as threads:
        results = list(threads.map(_spawn, names, counts))

    rows, violations = [], []
    for name, count, ranks in zip(names, counts, results, strict=True):
        if errors := [rank for rank in ranks if isinstance(rank, Exception)]:
            violations.append(f"{name}\n{''.join(traceback.format_exception(errors[0]))}")
            continue
        growths = [census.growth(*rank) for rank in ranks]
        rows.append([name, count, *(max(each[what] for each in growths) for what in growths[0])])
        excesses = filter(None, (census.excess(*rank, TOLERANCES) for rank in ranks))
        violations += [f"{name}\nleak: {excess}" for excess in excesses]
    if rows:
        print(table(["growth over", "operations", *growths[0]], rows), end="\n\n", flush=True)
    return violations


def _spawn(name, count):
    """For each rank, its two censuses or its error."""
    workload, since = WORKLOADS[name], time.monotonic()
    env = {"HIXL_TRANSPORT": workload.transport, "HIXL_TIMEOUT": "60"}
    ranks = launcher.spawn(
        measure, workload.num_ranks, args=[name, count], env=env, keep_going=True
    )
    print(f"{name}: {count:,} operations in {time.monotonic() - since:.0f} s", file=sys.stderr)
    return ranks


def measure(name, count):
    operations = WORKLOADS[name].operations()

    def census_after(count):
        for found, expected in itertools.islice(operations, count):
            if difference := payloads.difference(found, expected):
                raise AssertionError(f"wrong bytes: {name}: {difference}")
        time.sleep(_LINGERING_S)
        return census.take()

    return census_after(max(count // 10, _LEAST_WARM_UP)), census_after(count)
