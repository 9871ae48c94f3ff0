"""Measures a job's start-up time, memory, idle CPU use, and the time to detect a dead rank."""

import statistics
import subprocess
import sys
import time

from benchmarks.jobs import BIN, ENV, torchrun
from benchmarks.probes import failure_detection_time, memory_and_idle_cpu
from hixl.base.units import MiB
from launcher import spawn

_PATHS = {
    "shm": {"nprocs": 8},
    "zmq": {"nprocs": 8, "env": {"HIXL_TRANSPORT": "zmq"}},
    "both": {"nprocs": [4, 4]},
}
_FIRST_ALL_REDUCE = {
    "hixl": "import collectives as c, numpy as n; x = c.init().all_reduce(n.ones(1))",
    "torchrun": "import torch, torch.distributed as d; d.init_process_group('gloo'); "
    "d.all_reduce(x := torch.ones(1))",
}


def measure(repeats):
    results = {"startup_s": startup(repeats)}
    for path, options in _PATHS.items():
        ranks = spawn(memory_and_idle_cpu, **options)
        delays = [
            delay
            for _ in range(repeats)
            for delay in spawn(failure_detection_time, **options, keep_going=True)[:-1]
        ]
        results[path] = {
            "memory_mib": round(max(memory for memory, _ in ranks) / MiB, 1),
            "idle_cpu_percent": round(max(cpu for _, cpu in ranks[1:]) * 100, 2),
            "failure_detection_s": round(max(delays), 3),
        }
    print(results)
    return results


def startup(repeats):
    """Seconds from the command until the last of 4 ranks has its first sum."""

    def once(name):
        launcher = [BIN / "hixl", "run", "-n4", "--no-prefix"]
        if name == "torchrun":
            launcher = [*torchrun(4), "--no-python"]
        report = "import os, time; os.write(1, b'%d %f\\n' % (x[0], time.monotonic())); "
        code = f"{_FIRST_ALL_REDUCE[name]}; {report}" + "d.barrier(); os._exit(0)" * (
            name != "hixl"
        )
        start = time.monotonic()
        words = subprocess.check_output([*launcher, sys.executable, "-c", code], env=ENV).split()
        if words[::2] != [b"4"] * 4:
            raise SystemExit(f"{name} gave a wrong result: {words}")
        return max(map(float, words[1::2])) - start

    samples = [{name: once(name) for name in _FIRST_ALL_REDUCE} for _ in range(repeats)]
    return {name: round(statistics.median(s[name] for s in samples), 2) for name in samples[0]}
