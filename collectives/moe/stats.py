"""What one rank has counted of its exchanges."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hixl.base.arrays import Array


@dataclass
class PhaseStats:
    """Totals for dispatch or for combine. Each array is by peer, this rank included."""

    calls: int
    waited_s: Array  # for that peer to make the call, and then for its data
    tokens: Array  # that came from it: in dispatch each token once, in combine each row
    zmq_bytes: Array  # of rows that it sent this rank over ZeroMQ, also to be passed on

    @classmethod
    def _zeros(cls, size: int) -> Self:
        return cls(0, np.zeros(size), np.zeros(size, np.int64), np.zeros(size, np.int64))


@dataclass(frozen=True)
class ExpertStats:
    dispatch: PhaseStats
    combine: PhaseStats
    expert_load: Array  # by expert: the rows that it got from all ranks, over all its copies
