"""The leak test: many small operations without faults, with resource usage before and after."""

import itertools
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import launcher
from hixl.base.units import KiB
from soak import payloads, usage
from soak.tables import table
from soak.workloads import WORKLOADS

# Allocators and caches may grow by this much, independent of the number of operations.
TOLERANCES = {"heap bytes": 128 * KiB, "private bytes": 1024 * KiB, "Python objects": 1000}

_MIN_WARM_UP = 300
_RELEASE_DELAY_S = 0.8  # a background thread releases some resources at its next check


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
        growths = [usage.growth(*rank) for rank in ranks]
        rows.append([name, count, *(max(each[what] for each in growths) for what in growths[0])])
        excesses = filter(None, (usage.excess(*rank, TOLERANCES) for rank in ranks))
        violations += [f"{name}\nleak: {excess}" for excess in excesses]
    if rows:
        print(table(["growth over", "operations", *growths[0]], rows), end="\n\n", flush=True)
    return violations


def _spawn(name, count):
    """Return each rank's usage before and after, or its error."""
    workload, since = WORKLOADS[name], time.monotonic()
    env = {"HIXL_TRANSPORT": workload.transport, "HIXL_TIMEOUT": "60"}
    ranks = launcher.spawn(
        measure, workload.num_ranks, args=[name, count], env=env, keep_going=True
    )
    print(f"{name}: {count:,} operations in {time.monotonic() - since:.0f} s", file=sys.stderr)
    return ranks


def measure(name, count):
    operations = WORKLOADS[name].operations()

    def usage_after(count):
        for found, expected in itertools.islice(operations, count):
            if difference := payloads.difference(found, expected):
                raise AssertionError(f"wrong bytes: {name}: {difference}")
        time.sleep(_RELEASE_DELAY_S)
        return usage.measure()

    return usage_after(max(count // 10, _MIN_WARM_UP)), usage_after(count)
