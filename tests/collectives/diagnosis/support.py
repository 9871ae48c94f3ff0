import numpy as np

from collectives.diagnosis import diagnose
from hixl.trace.dumps import decode


def culprits(*paths):
    return {
        (each.kind, each.src, each.dst) if each.kind == "slow_link" else (each.kind, each.rank)
        for each in diagnose(*paths).findings
    }


def load(path):
    return decode(path.read_bytes())


def lockstep(size=4, num_rounds=40, late=(), delay_s=0.02, seed=0):
    """Return arrival and end times in seconds, by rank and round: 10 ms of work, a 1 ms call."""
    work_s = np.random.default_rng(seed).normal(0.01, 1e-4, (size, num_rounds))
    work_s[list(late)] += delay_s
    ends_s = np.cumsum(work_s.max(axis=0) + 1e-3)
    return np.append(0, ends_s[:-1]) + work_s, np.tile(ends_s, (size, 1))
