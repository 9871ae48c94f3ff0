"""Measure how often `hixl diagnose` finds the faults of real PyTorch jobs, and their causes."""

import json
import random
import subprocess
import sys
import tempfile
from typing import NamedTuple

import numpy as np

from benchmarks.tables import table
from benchmarks.torch_faults import CORES, NUM_STEPS, Run
from benchmarks.torch_jobs import JOBS, PIPELINES
from collectives.diagnosis import diagnose

# The kind of finding and the cause that each fault should give.
FAULTS = {
    "slow storage": ("slow_rank", "data_loader"),
    "slow decoding": ("slow_rank", "data_loader"),
    "busy process": ("slow_rank", "cpu_contention"),
    "busy thread": ("slow_rank", "other_thread"),
    "garbage": ("pauses", "garbage_collection"),
    "uneven lengths": ("uneven_work", "computing"),
    "held lock": ("slow_rank", "waiting"),
    "deadlock": ("missing_rank", "waiting"),
    "exception": ("missing_rank", "exception"),
}
_NUM_HEALTHY = 5  # runs of each job in a round


class Score(NamedTuple):
    run: Run
    num_findings: int
    is_found: bool
    has_right_cause: bool


def plan(folder, seed, num_rounds):
    """In each round, run each job with each fault, and several times without one."""
    rng, runs = random.Random(seed), []
    for job in [*JOBS] * num_rounds:
        for fault in [*FAULTS, *["healthy"] * _NUM_HEALTHY]:
            if fault == "uneven lengths" and job in PIPELINES:
                continue  # PyTorch's stages have fixed shapes
            size = rng.choice([2, 2, 3, 4])
            if job == "interleaved":
                size += size % 2  # the number of micro-batches must be a multiple of it
            is_loaded = rng.random() < (0.5 if fault == "healthy" else 0.25)
            if fault == "busy process":  # each rank has a core of its own
                size, is_loaded = 2 if len(CORES) < size else size, False
            crowding = max(1, size / len(CORES) + is_loaded)
            run = Run(
                folder=f"{folder}/{len(runs)}",
                job=job,
                size=size,
                fault=fault,
                rank=rng.randrange(size),
                delay_s=rng.choice([0.01, 0.02, 0.04]) * crowding,
                step=rng.randrange(NUM_STEPS // 4, NUM_STEPS // 2),
                is_loaded=is_loaded,
                has_marks=rng.random() < 0.5,
                seed=rng.getrandbits(32),
            )
            runs.append(run)
    return runs


def record(runs):
    subprocess.run([sys.executable, "-m", "benchmarks.torch_faults", json.dumps(runs)], check=True)


def judge(run):
    found = diagnose(run.folder)
    kind, cause = FAULTS.get(run.fault, (None, None))
    right = [x for x in found.findings if x.kind == kind and x.rank in (run.rank, None)]
    score = Score(run, len(found.findings), bool(right), any(x.cause == cause for x in right))
    if score.num_findings != score.is_found or score.has_right_cause != bool(kind):
        print(run, [(x.kind, x.rank, x.cause) for x in found.findings], flush=True)
    return score


def measure(seed=0, num_rounds=2):
    with tempfile.TemporaryDirectory() as folder:
        record(runs := plan(folder, seed, num_rounds))
        return [judge(run) for run in runs]


def report(scores, targets):
    def share(name, flags, least):
        text = f"{sum(flags)} of {len(flags)}"
        return targets.check(name, text, f"at least {least:.0%}", np.mean(flags) >= least)

    rows = []
    for fault in ["healthy", *FAULTS]:
        own = [each for each in scores if each.run.fault == fault]
        counts = [sum(x.is_found for x in own), sum(x.has_right_cause for x in own)]
        rows.append([
            fault.capitalize(),
            str(len(own)),
            *(str(count) if fault in FAULTS else "" for count in counts),
            str(sum(x.num_findings > x.is_found for x in own)),
        ])  # fmt: skip
    faulty = [each for each in scores if each.run.fault in FAULTS]
    precision = np.mean([x.is_found / x.num_findings for x in scores if x.num_findings])
    quiet = [not each.num_findings for each in scores if each.run.fault not in FAULTS]
    totals = [
        f"The precision is {targets.at_least('Precision', precision, 0.95)}.",
        f"The fault was found in {share('Recall', [x.is_found for x in faulty], 0.95)} runs, and",
        f"its cause in {share('Right cause', [x.has_right_cause for x in faulty], 0.9)}.",
        f"{share('Healthy runs with no finding', quiet, 0.98)} healthy runs had no finding.",
    ]
    heading = ["Fault", "Runs", "Found", "With the right cause", "Runs with a wrong finding"]
    return table(heading, rows), " ".join(totals)
