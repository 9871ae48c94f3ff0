"""The leak test's workloads: endless generators that yield (found, expected) for each operation.

A workload without ranks runs both ends in one process, so that one measurement covers both.
"""

import itertools
import secrets
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import collectives
import hixl
import kvpool
from hixl.weights import Publisher, attach
from soak.payloads import floats, words

_NUM_WORDS = 16


def _collectives():
    comm = collectives.init()
    for step in itertools.count():
        inputs = [words(_NUM_WORDS, step, rank) for rank in range(comm.size)]
        mine = inputs[comm.rank]
        yield comm.all_reduce(mine.copy()), sum(inputs)
        yield comm.all_gather(mine), inputs
        yield comm.broadcast(mine.copy(), root=step % comm.size), inputs[step % comm.size]
        if step % 64 == 0:
            yield comm.nonblocking.all_reduce(mine.copy()).wait(), sum(inputs)


def _messages():
    comm, arrived = collectives.init(), words(_NUM_WORDS)
    for step in itertools.count():  # also the tag, since a program may use each tag only once
        comm.send(words(_NUM_WORDS, step, comm.rank), 1 - comm.rank, tag=step)
        comm.recv(arrived, 1 - comm.rank, tag=step)
        yield arrived, words(_NUM_WORDS, step, 1 - comm.rank)


def _moe():
    comm = collectives.init()
    moe, experts = collectives.ExpertParallel(comm, num_experts=4), np.array([[0, 3], [1, 2]])
    for step in itertools.count():
        tokens = floats((2, _NUM_WORDS), step, comm.rank)
        routed = moe.dispatch(tokens, experts)
        yield moe.combine(routed.tokens, routed), 2 * tokens


def _transfers(on_device):
    memory, local = words(_NUM_WORDS), words(_NUM_WORDS)
    memory = hixl.current_device().array(memory).numpy() if on_device else memory
    with hixl.Engine() as owner, hixl.Engine() as engine:
        remote = engine.open(owner.register(memory).descriptor)
        for step in itertools.count():
            sent, notify = words(_NUM_WORDS, step), None if step % 256 else "written"
            engine.write(sent, 0, remote, 0, sent.nbytes, notify=notify).wait()
            if notify:
                owner.receive()
            yield memory, sent
            engine.read(local, 0, remote, 0, local.nbytes).wait()
            yield local, sent


def _pool():
    """Every key is new, so that the pool keeps evicting."""
    with kvpool.Pool(4096) as pool, kvpool.connect(pool.address) as client:
        for step in itertools.count():
            value, place = words(_NUM_WORDS, step), np.zeros(_NUM_WORDS, np.uint32)
            yield client.put([str(step)], [value]), [True]
            client.get([str(step)], [place])
            yield place, value


def _handovers():
    spec = kvpool.CacheSpec(num_layers=1, num_heads=1, head_size=_NUM_WORDS)
    here, there = kvpool.PagedCache(spec, 1), kvpool.PagedCache(spec, 1)
    source, target = here.allocate(1), there.allocate(1)
    with kvpool.Courier(here) as sender, kvpool.Courier(there) as receiver:
        for step in itertools.count():
            here.write(0, source, 0, *(kv := floats((2, 1, 1, _NUM_WORDS), step)))
            if step % 2:
                with receiver.claim((lease := sender.lend(source, 1)).ticket) as claim:
                    claim.pull(target)
            else:
                with sender.claim((lease := receiver.expect(target, 1)).ticket) as claim:
                    claim.push(source)
            lease.wait()
            yield there.read(0, target, 1), kv


def _weights():
    with Publisher(name := f"soak-{secrets.token_hex(8)}", spare_s=0.1) as publisher:
        for step in itertools.count():
            publisher.publish({"bias": words(_NUM_WORDS, step)})
            with attach(name) as weights:
                yield weights["bias"], words(_NUM_WORDS, step)


class Workload(NamedTuple):
    operations: Callable
    share: int  # its part of every 1,000 operations
    num_ranks: int = 1
    transport: str = "auto"


WORKLOADS = {
    "collectives-shm": Workload(_collectives, 200, 2),
    "collectives-zmq": Workload(_collectives, 10, 2, "zmq"),
    "messages-shm": Workload(_messages, 10, 2),
    "messages-zmq": Workload(_messages, 10, 2, "zmq"),
    "moe-shm": Workload(_moe, 4, 2),
    "transfers-mapped": Workload(partial(_transfers, on_device=True), 400),
    "transfers-process_vm": Workload(partial(_transfers, on_device=False), 330),
    "transfers-zmq": Workload(partial(_transfers, on_device=False), 12, 1, "zmq"),
    "pool": Workload(_pool, 20),
    "pull-and-push": Workload(_handovers, 2),
    "weights-local": Workload(_weights, 2),
}
