"""One rank's statistics of dispatch and combine."""

from dataclasses import dataclass

import numpy as np

from hixl.base.arrays import Array


@dataclass
class PhaseStats:
    """The totals of either dispatch or combine. Each array is indexed by rank, this one included.

    Attributes:
        calls: How many calls have finished.
        waited_s: Seconds spent waiting for that rank to make the call, and then for its data. A
            wait for forwarded data counts against the rank that forwards it.
        tokens: How many rows came from that rank. Dispatch counts a token once, even if it goes to
            several local experts. Combine counts every row.
        zmq_bytes: Bytes of rows that came from that rank over the network, including those that
            this rank forwarded.
    """

    calls: int
    waited_s: Array
    tokens: Array
    zmq_bytes: Array


@dataclass(frozen=True)
class ExpertStats:
    """What `ExpertParallel.stats` returns.

    Attributes:
        dispatch: The totals of dispatch, and of the backward pass of combine.
        combine: The totals of combine, and of the backward pass of dispatch.
        expert_load: By expert id, the rows that it got from all ranks, summed over its replicas.
    """

    dispatch: PhaseStats
    combine: PhaseStats
    expert_load: Array


def zero_stats(size: int) -> PhaseStats:
    """Empty totals for a group of `size` ranks."""
    return PhaseStats(0, np.zeros(size), np.zeros(size, np.int64), np.zeros(size, np.int64))
