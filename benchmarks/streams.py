"""Measures the overhead of a stream operation, enqueued directly and replayed from a graph."""

from functools import partial

import numpy as np

import collectives
import hixl
from benchmarks.weights import time_in_turns

NUM_OPERATIONS = 1000
_BUMP = "void bump(int64_t block, int64_t num_blocks, int64_t* count) { ++*count; }"


def measure(repeats):
    """Microseconds for each operation until the stream is idle, by kind and then way."""
    comm, kernel, results = collectives.init(), hixl.Kernel(_BUMP, "bump"), {}
    count, copy = np.zeros((2, 1), np.int64)
    with hixl.Stream() as stream:

        def run(enqueue, times):
            for _ in range(times):
                enqueue()
            stream.synchronize()

        kinds = {
            "C kernel": partial(stream.launch, kernel, 1, count),
            "Copy": partial(stream.copy, copy, count),
            "all_reduce, one rank": partial(comm.on(stream).all_reduce, count),
        }
        for kind, enqueue in kinds.items():
            with stream.capture() as graph:
                for _ in range(NUM_OPERATIONS):
                    enqueue()
            ways = {
                "eager": partial(run, enqueue, NUM_OPERATIONS),
                "replayed": partial(run, partial(stream.replay, graph), 1),
            }
            results[kind] = [
                s / NUM_OPERATIONS * 1e6 for s in time_in_turns(ways, repeats).values()
            ]
    if not count[0] == copy[0] == 2 * repeats * NUM_OPERATIONS:
        raise SystemExit("the stream lost or repeated an operation")
    return results
