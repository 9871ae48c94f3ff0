"""One step of a job's ranks.

All ranks draw the same random numbers from `seed`, so each can compute every rank's input.
"""

from itertools import product

import numpy as np

import hixl
from collectives import ExpertParallel, Recv, Send
from collectives.api.communicator import runtime_of
from collectives.runtime import tuning
from hixl._native import NUM_SIZE_CLASSES
from soak.payloads import floats, words
from soak.worker import DEADLINE_S

_STEP_S = DEADLINE_S + 0.5  # after a timeout, a rank asks the others for their position
_COUNTS = 1, 1, 300, 300, 6000, 6000, 20_000, 100_000  # per piece; the last needs several passes
_HIDDEN, _TOP_K, _NUM_EXPERTS = 256, 2, 6
_NUM_TOKENS = 0, 1, 8, 30, 30, 100, 300, 1100

# One table for each implementation, which also runs at sizes where it would never be chosen.
_TABLES = [
    tuning.to_native(dict.fromkeys(tuning.OPERATIONS, [tuning.Choice(*choice)] * NUM_SIZE_CLASSES))
    for choice in product(("bandwidth", "latency"), *[(False, True)] * 3)
]


def collective(worker, comm, seed):
    random, me, size = np.random.default_rng(seed), comm.rank, comm.size
    count, root = int(random.choice(_COUNTS)), int(random.integers(size))
    inputs = np.stack([words(size * count, seed, rank) for rank in range(size)])
    pieces, total = inputs.reshape(size, size, count), inputs.sum(axis=0, dtype=np.uint32)
    right, left = (me + 1) % size, (me - 1) % size
    mine = _in_either_memory(worker, inputs[me])
    runtime_of(comm).core.use_table(_TABLES[random.integers(len(_TABLES))])
    # Each rank decides by itself whether to make a blocking or a non-blocking call.
    calls = comm.nonblocking if worker.random.random() < 0.25 else comm

    def send_in_a_ring():
        arrived = np.empty_like(mine)
        _result(calls.batch([Send(mine, right), Recv(arrived, left)]))
        return arrived

    def all_gather_v():
        return calls.all_gather_v(mine[: me * count])

    operations = {
        "all_reduce": (lambda: calls.all_reduce(mine), total),
        "reduce": (lambda: calls.reduce(mine, root=root), total if me == root else None),
        "broadcast": (lambda: calls.broadcast(mine, root), inputs[root]),
        "all_gather": (lambda: calls.all_gather(mine), inputs),
        "all_gather_v": (all_gather_v, np.concatenate([pieces[r, :r] for r in range(size)])),
        "reduce_scatter": (lambda: calls.reduce_scatter(mine), total.reshape(size, count)[me]),
        "all_to_all": (lambda: calls.all_to_all(mine), pieces[:, me]),
        "send and recv": (send_in_a_ring, inputs[left]),
    }
    name = str(random.choice(list(operations)))
    call, expected = operations[name]
    with worker.calling(name, _STEP_S):
        found = _result(call())
    if expected is not None:
        worker.verify(name, np.ravel(found), expected.ravel())


def dispatch_and_combine(worker, comm, seed):
    random, me = np.random.default_rng(seed), comm.rank
    counts = random.choice(_NUM_TOKENS, comm.size).tolist()
    tokens = [floats((count, _HIDDEN), seed, rank) for rank, count in enumerate(counts)]
    experts = [random.random((count, _NUM_EXPERTS)).argsort()[:, :_TOP_K] for count in counts]
    moe = ExpertParallel(comm, _NUM_EXPERTS)

    with worker.calling("dispatch", _STEP_S):
        routed = moe.dispatch(_in_either_memory(worker, tokens[me]), experts[me])
    all_tokens, all_experts = np.concatenate(tokens), np.concatenate(experts)
    expected = [all_tokens[(all_experts == expert).any(axis=1)] for expert in moe.local_experts]
    worker.verify("dispatch", routed.tokens, np.concatenate(expected))

    outputs = (
        routed.empty_output() if worker.random.random() < 0.5 else np.empty_like(routed.tokens)
    )
    factors = np.repeat(moe.local_experts, routed.tokens_per_expert)
    outputs[:] = routed.tokens * factors[:, None].astype(np.float32)
    with worker.calling("combine", _STEP_S):
        combined = moe.combine(outputs, routed)
    worker.verify("combine", combined, tokens[me] * experts[me].sum(axis=1, keepdims=True))


def _in_either_memory(worker, array):
    on_device = worker.random.random() < 0.5
    return hixl.current_device().array(array).numpy() if on_device else array.copy()


def _result(returned):
    return returned.wait() if isinstance(returned, hixl.Work) else returned
