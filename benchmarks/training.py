"""A rank of a small training or serving loop, in several patterns, for testing diagnosis."""

import random
import time

import numpy as np

import collectives
from hixl import trace

NUM_MICROBATCHES = 4


class Work:
    """Simulated computation: it sleeps, as if a device did the work, or keeps a core busy."""

    def __init__(self, rounds_per_s, jitter, seed):
        self._rounds_per_s, self._jitter, self._random = rounds_per_s, jitter, random.Random(seed)
        self._matrix = np.ones((96, 96), np.float32)

    def __call__(self, seconds):
        seconds *= self._random.uniform(1 - self._jitter, 1 + self._jitter)
        if not self._rounds_per_s:
            return time.sleep(seconds)
        for _ in range(round(seconds * self._rounds_per_s)):
            self._matrix @ self._matrix
        return None

    @classmethod
    def rounds_per_s(cls):
        work, since = cls(1, 0, 0), time.perf_counter()
        work(5000)
        return 5000 / (time.perf_counter() - since)


def data_parallel(comm, work, step_s, _):
    gradient = np.zeros(16_384, np.float32)
    while True:
        work(step_s)
        yield comm.all_reduce(gradient)


def buckets(comm, work, step_s, _):
    gradients, loss = np.zeros((3, 65_536), np.float32), np.zeros(1, np.float32)
    while True:
        for gradient in gradients:
            work(step_s / 3)
            comm.all_reduce(gradient)
        yield comm.all_reduce(loss)


def tensor_by_data(comm, work, step_s, _):
    tensor, data = comm.split(comm.rank // 2), comm.split(comm.rank % 2)
    activations, gradient = np.zeros(4096, np.float32), np.zeros(65_536, np.float32)
    while True:
        for _ in range(2):
            work(step_s / 2)
            tensor.all_reduce(activations)
        yield data.all_reduce(gradient)


def pipeline(comm, work, step_s, _):
    activations = np.zeros(2048, np.float32)
    while True:
        for _ in range(NUM_MICROBATCHES):
            if comm.rank > 0:
                comm.recv(activations, comm.rank - 1)
            work(step_s / NUM_MICROBATCHES)
            if comm.rank < comm.size - 1:
                comm.send(activations, comm.rank + 1)
        yield comm.barrier()


def experts(comm, work, step_s, hot):
    """`hot` is an expert, and the extra share of all tokens that is routed to it."""
    moe, rng = collectives.ExpertParallel(comm, 4 * comm.size), np.random.default_rng(comm.rank)
    tokens = np.zeros((256, 64), np.float32)
    while True:
        work(step_s / 2)
        ids = rng.integers(moe.num_experts, size=(len(tokens), 1))
        if hot:
            ids[rng.random(len(ids)) < hot[1]] = hot[0]
        routed = moe.dispatch(tokens, ids)
        work(step_s / 2 * len(routed.tokens) / len(tokens))
        yield moe.combine(routed.tokens, routed)


SHAPES = {
    each.__name__: each for each in (data_parallel, buckets, tensor_by_data, pipeline, experts)
}


def train(shape, num_steps, step_s, rounds_per_s=0, jitter=0.0, marks=True, hot=None, seed=0):
    """Returns how long a step took. The ranks start at different times, as real ones do."""
    comm = collectives.init()
    work = Work(rounds_per_s, jitter, f"{seed} {comm.rank}")
    time.sleep(random.Random(f"{seed} {comm.rank}").uniform(0, 0.1))
    steps, times = SHAPES[shape](comm, work, step_s, hot), []
    for _ in range(num_steps):
        if marks:
            trace.step()
        next(steps)
        times.append(time.perf_counter())
    return float(np.median(np.diff(times)))
