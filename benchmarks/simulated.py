"""Write simulated dumps of a tensor- and data-parallel job that is too large for one machine.

Each server has 8 ranks. The servers' clocks differ by hours and drift. Each step has three
all_reduces within a tensor-parallel group of 4 ranks, and then a ring all_reduce across servers.
"""

from dataclasses import dataclass

import numpy as np

from hixl.trace.dumps import Dump, file_name
from hixl.trace.records import OPERATION, PATHS, WAIT, Group, Process, Status

STEP_S = 0.1
OPERATIONS_PER_STEP = 4
_TENSOR, _SERVER = 4, 8
_EPOCH_NS = 1_700_000_000 * 10**9
_WITHIN_S, _ACROSS_S = 2e-4, 3e-3


@dataclass(frozen=True)
class SimulatedFault:
    """The simulated fault: `ranks` are late, or the link into `receiver` is slow.

    The delay is `share` of a step, in every `every`-th step from step `start` on.
    """

    share: float = 0
    ranks: tuple[int, ...] = ()
    receiver: int | None = None
    start: int = 0
    every: int = 1


def sender_to(receiver, size):
    return (receiver - _TENSOR) % size


def simulate(folder, size, num_operations, trouble=SimulatedFault(), jitter=0.02, seed=0):
    rng, ranks = np.random.default_rng(seed), np.arange(size)
    arrivals, ends, transits = np.zeros((3, num_operations, size))
    now_s = rng.uniform(0, 20, size)  # start-up takes much longer on some ranks
    bias = rng.normal(1, jitter / 4, size)  # devices differ slightly in speed
    is_far = sender_to(ranks, size) // _SERVER != ranks // _SERVER
    for index in range(num_operations):
        step, phase = divmod(index, OPERATIONS_PER_STEP)
        is_delayed = step >= trouble.start and (step - trouble.start) % trouble.every == 0
        delay_s = is_delayed * trouble.share * STEP_S
        own_s = STEP_S / OPERATIONS_PER_STEP * bias * rng.lognormal(0, 2 * jitter, size)
        own_s += (rng.random(size) < 2e-4) * rng.uniform(0, STEP_S, size)  # a rare pause, as for GC
        own_s[list(trouble.ranks)] += delay_s / OPERATIONS_PER_STEP
        arrivals[index] = now_s + own_s
        if phase < OPERATIONS_PER_STEP - 1:
            now_s = arrivals[index].reshape(-1, _TENSOR).max(axis=1).repeat(_TENSOR) + _WITHIN_S
        else:
            transits[index] = np.where(is_far, _ACROSS_S, _WITHIN_S) * rng.lognormal(0, 0.2, size)
            if trouble.receiver is not None:
                transits[index, trouble.receiver] += delay_s
            last_s = sum(
                each[index].reshape(-1, _TENSOR).max(axis=0) for each in (arrivals, transits)
            )
            now_s = np.tile(last_s, size // _TENSOR)
        ends[index] = now_s = now_s + rng.exponential(2e-5, size)

    clocks = rng.uniform(-1e4, 1e4, size), 1 + rng.normal(0, 3e-5, size)
    for rank in range(size):
        offset_s, rate = (each[rank // _SERVER] for each in clocks)
        dump = _dump(rank, size, arrivals, ends, transits, offset_s, rate)
        dump.save(folder / file_name(dump.process))


def _dump(rank, size, arrivals, ends, transits, offset_s, rate):
    indices, zero_ns = np.arange(len(arrivals)), _EPOCH_NS + int(offset_s * 1e9)
    steps, phases = np.divmod(indices, OPERATIONS_PER_STEP)
    is_data, first = phases == OPERATIONS_PER_STEP - 1, rank // _TENSOR * _TENSOR
    operations = np.zeros(len(indices), OPERATION)
    operations["arrival"], operations["end"] = (
        zero_ns + (each[:, rank] * rate * 1e9).astype(np.int64) for each in (arrivals, ends)
    )
    operations["sequence"] = 1 + np.where(is_data, steps, indices - steps)
    operations["nbytes"] = np.where(is_data, 4 << 20, 1 << 20)
    operations["path"] = np.where(is_data, PATHS.index("shm+zmq"), PATHS.index("shm"))
    operations["group"], operations["name"], operations["status"] = is_data, 1, Status.SUCCEEDED
    operations["step"] = operations["peer"] = -1

    # A rank waits for each late member of its tensor group, and for the previous rank in the ring.
    members = tuple(range(first, first + _TENSOR))
    late_s = arrivals[:, members] - arrivals[:, [rank]]
    at, member = np.nonzero((late_s > 5e-5) & ~is_data[:, None])
    within, across = np.zeros(len(at), WAIT), np.zeros(is_data.sum(), WAIT)
    within["operation"], within["peer"], within["waited_s"] = at, first + member, late_s[at, member]
    across["operation"], across["peer"] = indices[is_data], sender_to(rank, size)
    across["waited_s"] = ends[is_data, rank] - arrivals[is_data, rank]
    across["transit_s"], across["nbytes"] = transits[is_data, rank], 4 << 20

    replicas = tuple(range(rank % _TENSOR, size, _TENSOR))
    near = tuple(peer for peer in replicas if peer // _SERVER == rank // _SERVER)
    groups = Group("tensor", members, 0, members, members), Group("data", replicas, 0, near, near)
    server = f"server{rank // _SERVER}"
    process = Process(rank, size, "simulated", 0, server, host=server, started_ns=zero_ns)
    waits = np.concatenate([within, across])
    return Dump(
        process, operations, waits, ("", "all_reduce"), groups, exit_reason="exited with status 0"
    )
