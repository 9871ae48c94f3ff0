"""Samples the next token. The noise depends only on the seed and position, not on the worker."""

import numpy as np

from hixl.base.arrays import Array
from kvpool.serving.messages import Job


def choose(logits: Array, job: Job, position: int) -> int:
    if job.temperature < 1e-6:
        return int(logits.argmax())
    scaled = (logits.astype(np.float64) - logits.max()) / job.temperature
    if job.top_p < 1:
        order = np.argsort(-scaled, kind="stable")
        mass = np.cumsum(np.exp(scaled[order]))
        scaled[order[np.searchsorted(mass, job.top_p * mass[-1]) + 1 :]] = -np.inf
    noise = np.random.default_rng([job.seed, position]).gumbel(size=len(scaled))
    return int((scaled + noise).argmax())
