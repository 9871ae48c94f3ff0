"""An owner that registers and withdraws its memory, and two initiators that read and write it."""

import time
from contextlib import suppress
from functools import partial

import numpy as np

import hixl
from soak.actor import DEADLINE_S, NothingToDoError
from soak.payloads import words

_INITIATORS = "initiator 0", "initiator 1"
_NUM_WORDS, _BLOCK_BYTES = 5 << 16, 1 << 14


def cast(path):
    return {"owner": partial(_owner, path), **dict.fromkeys(_INITIATORS, partial(_initiator, path))}


def _owner(path, actor):
    def allocate():
        memory = np.zeros(_NUM_WORDS, np.uint32)
        return hixl.current_device().array(memory).numpy() if path == "mapped" else memory

    # Two sets of targets take turns, so that a write after `close` has a whole round to show in.
    source, sets = allocate(), [{role: allocate() for role in _INITIATORS} for _ in range(2)]

    def offer():
        serial, (targets, closed) = int(actor.random.integers(1 << 62)), sets
        source[:] = words(_NUM_WORDS, serial)
        regions = {role: engine.register(memory) for role, memory in targets.items()}
        regions["source"] = engine.register(source, writable=False)
        actor.board.post("offer", [serial, {name: it.descriptor for name, it in regions.items()}])
        # Often too short, so that it closes under the initiators' hands.
        patience_s = actor.random.uniform(0, 0.02) if actor.random.random() < 0.3 else DEADLINE_S
        awaited, until = set(_INITIATORS), time.monotonic() + patience_s
        while awaited and (left_s := until - time.monotonic()) > 0:
            with actor.calling("receive", left_s), suppress(hixl.WaitTimeoutError):
                writer, message, _ = engine.receive(left_s)
                if int(message) == serial:
                    actor.verify("write", targets[writer], words(_NUM_WORDS, serial, writer))
                    awaited.discard(writer)
        for region in regions.values():
            _close(actor, region)
        for role in _INITIATORS:
            actor.verify("closed region", closed[role].any(), False)
            targets[role].fill(0)
        sets.reverse()
        if awaited:
            raise NothingToDoError

    with hixl.Engine("owner", transport="zmq" if path == "zmq" else "auto") as engine:
        actor.repeat(offer)


def _close(actor, region):
    """A writer that is stopped in mid-copy holds it up for as long."""
    while True:
        with suppress(hixl.WaitTimeoutError), actor.calling("close"):
            return region.close()


def _initiator(path, actor):
    local = np.zeros(_NUM_WORDS, np.uint32)

    def transfer(move, descriptor, **options):
        offsets = actor.random.permutation(np.arange(0, local.nbytes, _BLOCK_BYTES))
        with actor.calling("open"):
            remote = engine.open(descriptor)
        # Where the kernel forbids `process_vm`, that scenario runs over ZeroMQ.
        assert remote.path == path or path == "process_vm", remote.path
        with actor.calling(move.__name__, 2 * DEADLINE_S if options else DEADLINE_S), remote:
            move(local, offsets, remote, offsets, _BLOCK_BYTES, **options).wait()

    def visit():
        serial, descriptors = actor.news("offer")
        transfer(engine.read, descriptors["source"])
        actor.verify("read", local, words(_NUM_WORDS, serial))
        local[:] = words(_NUM_WORDS, serial, actor.role)
        transfer(engine.write, descriptors[actor.role], notify=str(serial))

    with hixl.Engine(actor.role) as engine:
        actor.repeat(visit)
