"""An owner that registers and deregisters its memory, and two initiators that read and write it."""

import time
from contextlib import suppress
from functools import partial

import numpy as np

import hixl
from soak.payloads import words
from soak.worker import DEADLINE_S, NothingToDoError

_INITIATORS = "initiator 0", "initiator 1"
_NUM_WORDS, _BLOCK_BYTES = 5 << 16, 1 << 14


def roles(path):
    return {"owner": partial(_owner, path), **dict.fromkeys(_INITIATORS, partial(_initiator, path))}


def _owner(path, worker):
    def allocate():
        memory = np.zeros(_NUM_WORDS, np.uint32)
        return hixl.current_device().array(memory).numpy() if path == "mapped" else memory

    # Two sets of targets alternate, so that a write after `close` is detected in the next round.
    source, sets = allocate(), [{role: allocate() for role in _INITIATORS} for _ in range(2)]

    def offer():
        serial, (targets, closed) = int(worker.random.integers(1 << 62)), sets
        source[:] = words(_NUM_WORDS, serial)
        regions = {role: engine.register(memory) for role, memory in targets.items()}
        regions["source"] = engine.register(source, writable=False)
        worker.store.post("offer", [serial, {name: it.descriptor for name, it in regions.items()}])
        # Often too short, so that the regions close while the initiators are using them.
        timeout_s = worker.random.uniform(0, 0.02) if worker.random.random() < 0.3 else DEADLINE_S
        awaited, until = set(_INITIATORS), time.monotonic() + timeout_s
        while awaited and (left_s := until - time.monotonic()) > 0:
            with worker.calling("receive", left_s), suppress(hixl.WaitTimeoutError):
                writer, message, _ = engine.receive(left_s)
                if int(message) == serial:
                    worker.verify("write", targets[writer], words(_NUM_WORDS, serial, writer))
                    awaited.discard(writer)
        for region in regions.values():
            _close(worker, region)
        for role in _INITIATORS:
            worker.verify("closed region", closed[role].any(), False)
            targets[role].fill(0)
        sets.reverse()
        if awaited:
            raise NothingToDoError

    with hixl.Engine("owner", transport="zmq" if path == "zmq" else "auto") as engine:
        worker.repeat(offer)


def _close(worker, region):
    """Retry, since `close` blocks for as long as a writer is stopped in the middle of a copy."""
    while True:
        with suppress(hixl.WaitTimeoutError), worker.calling("close"):
            return region.close()


def _initiator(path, worker):
    local = np.zeros(_NUM_WORDS, np.uint32)

    def transfer(move, descriptor, **options):
        offsets = worker.random.permutation(np.arange(0, local.nbytes, _BLOCK_BYTES))
        with worker.calling("open"):
            remote = engine.open(descriptor)
        # Where the kernel forbids `process_vm`, that scenario runs over ZeroMQ.
        assert remote.path == path or path == "process_vm", remote.path
        with worker.calling(move.__name__, 2 * DEADLINE_S if options else DEADLINE_S), remote:
            move(local, offsets, remote, offsets, _BLOCK_BYTES, **options).wait()

    def read_and_write():
        serial, descriptors = worker.new_value("offer")
        transfer(engine.read, descriptors["source"])
        worker.verify("read", local, words(_NUM_WORDS, serial))
        local[:] = words(_NUM_WORDS, serial, worker.role)
        transfer(engine.write, descriptors[worker.role], notify=str(serial))

    with hixl.Engine(worker.role) as engine:
        worker.repeat(read_and_write)
