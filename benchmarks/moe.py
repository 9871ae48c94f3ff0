"""Compares MoE dispatch and combine with two baselines and a plain copy."""

import statistics
from contextlib import ExitStack, closing

from benchmarks.jobs import LibraryJob
from benchmarks.turns import in_turns

JOBS = {"hixl": "hixl", "device": "hixl", "gloo": "gloo", "openmpi": "openmpi", "copy": "hixl"}
ITERATIONS = {128: 50, 2048: 4}  # by the number of tokens on a rank


def measure(repeats):
    """By ranks and tokens: each way's milliseconds, and hixl's memory over its arrays' size."""
    results = {}
    for ranks in (2, 4):
        with ExitStack() as stack:
            jobs = {n: stack.enter_context(closing(LibraryJob(n, ranks))) for n in {*JOBS.values()}}
            for num_tokens in ITERATIONS:
                results[ranks, num_tokens] = _time_in_turns(jobs, num_tokens, repeats)
                print(ranks, num_tokens, results[ranks, num_tokens], flush=True)
    return results


def _time_in_turns(jobs, num_tokens, repeats):
    ways, samples = list(JOBS), {way: [] for way in JOBS}
    case = {"num_tokens": num_tokens, "iterations": ITERATIONS[num_tokens]}
    for way in in_turns(ways, repeats):
        samples[way].append(jobs[JOBS[way]].run(way=way, **case))
    times = {w: 1e3 * statistics.median(s["seconds"] for s in each) for w, each in samples.items()}
    return {**times, "memory": max(sample["memory"] for sample in samples["hixl"])}
