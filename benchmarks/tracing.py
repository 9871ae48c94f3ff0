"""Measures the overhead of trace recording, and the time and memory of a diagnosis."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import collectives
import launcher
from benchmarks.simulated import SimulatedFault, simulate
from benchmarks.turns import in_turns
from hixl.base.units import KiB
from hixl.trace.recorder import current_recorder

CALLS = [(1, 8), (2, 8), (2, 64 * KiB)]  # ranks, and bytes of all_reduce
SCALES = [(256, 2000), (1024, 500), (1024, 2000), (1024, 4000)]  # ranks, and operations of each
_BATCH = 200

# Runs `hixl` and prints its peak memory. Its `ru_maxrss` would include this process's memory.
_COMMAND = """
import atexit, sys, launcher.cli
atexit.register(lambda: sys.stderr.write(open("/proc/self/status").read()))
launcher.cli.main()
"""


def sampler_cpu_s():
    threads = Path("/proc/self/task").iterdir()
    (sampler,) = (x for x in threads if (x / "comm").read_text() == "hixl-sampler\n")
    return int((sampler / "schedstat").read_text().split()[0]) * 1e-9


def recording_cost(nbytes, rounds):
    """Seconds for a call with recording off, and what recording adds. Batches take turns."""
    comm, ring = collectives.init(), current_recorder().ring
    values, times = np.zeros(nbytes // 4, np.float32), {False: [], True: []}
    before_s = sampler_cpu_s()
    for ring.is_on in in_turns([False, True], rounds):
        comm.barrier()
        since = time.perf_counter()
        for _ in range(_BATCH):
            comm.all_reduce(values)
        times[ring.is_on].append((time.perf_counter() - since) / _BATCH)
    ring.is_on = True
    if (recorded := current_recorder().reader().head()["counts"][0]) < rounds * _BATCH:
        raise SystemExit(f"only {recorded} calls were recorded")
    sampling_s = (sampler_cpu_s() - before_s) / (rounds * _BATCH)
    return median(times[False]), median(np.subtract(times[True], times[False])) + sampling_s


def diagnose_at(size, num_operations):
    """The command's seconds and peak bytes."""
    with tempfile.TemporaryDirectory() as folder:
        simulate(Path(folder), size, num_operations, SimulatedFault(0.2, (77,)))
        command = [sys.executable, "-c", _COMMAND, "diagnose", "--json", folder]
        since = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        seconds, findings = time.perf_counter() - since, json.loads(done.stdout)["findings"]
        if [each["rank"] for each in findings] != [77]:
            raise SystemExit(f"the diagnosis was wrong: {findings}")
        return seconds, int(re.search(r"VmHWM:\s*(\d+)", done.stderr)[1]) * KiB


def measure(repeats):
    costs = {
        call: np.median(
            [
                launcher.spawn(recording_cost, call[0], args=[call[1], 2000])[0]
                for _ in range(repeats)
            ],
            axis=0,
        )
        for call in CALLS
    }
    scales = {
        scale: np.median([diagnose_at(*scale) for _ in range(min(repeats, 3))], axis=0)
        for scale in SCALES
    }
    return costs, scales
