"""A publisher that publishes continuously, and two readers that attach each new version."""

import time
from functools import partial

import numpy as np

from hixl.weights import Publisher, attach, holders, publisher
from soak.payloads import words
from soak.worker import DEADLINE_S, NothingToDoError

_TENSORS, _NUM_WORDS = ("first", "middle", "last"), 1 << 17
_SEARCH_S = DEADLINE_S + 1.0  # the last search waits 1 s for another host, or 0.5 s for a holder
_PIECE_S = 5.0  # the shortest timeout for one piece of a running pull


def roles(is_remote):
    readers = dict.fromkeys(["reader 0", "reader 1"], partial(_reader, is_remote))
    return {"publisher": partial(_publisher, is_remote), **readers}


def _publisher(is_remote, worker):
    def publish():
        serial = time.monotonic_ns()
        tensors = {name: words(_NUM_WORDS, serial, name) for name in _TENSORS}
        with worker.calling("publish"):
            publishing.publish({"serial": np.array(serial), **tensors})
        time.sleep(worker.random.exponential(0.04 if is_remote else 0.01))

    publisher.PULL_GRACE_S, publisher.SWEEP_S = DEADLINE_S / 2, DEADLINE_S / 8
    listen = "127.0.0.1:0" if is_remote else None
    with worker.calling("starting to publish", _SEARCH_S):
        publishing = Publisher(worker.store.folder.name, listen=listen, spare_s=DEADLINE_S / 4)
    with publishing:
        worker.store.post("source", publishing.address)
        worker.repeat(publish)


def _reader(is_remote, worker):
    held = held_source = held_serial = None  # the serial is copied, to detect an overwrite

    def verify(what, weights, serial):
        expected = [words(_NUM_WORDS, serial, name) for name in _TENSORS]
        worker.verify(what, [weights[name] for name in _TENSORS], expected)

    def on_progress(done_bytes, total_bytes):
        worker.restart_deadline(_PIECE_S if done_bytes < total_bytes else _SEARCH_S)

    def follow():
        nonlocal held, held_source, held_serial
        source = worker.store.latest("source")
        if is_remote and source is None:
            raise NothingToDoError
        if held is None or source != held_source:
            with worker.calling("attach", _SEARCH_S):
                held = attach(worker.store.folder.name, source=source, on_progress=on_progress)
            held_source, held_serial = source, int(held["serial"])
        with worker.calling("wait_for_newer", _SEARCH_S):
            newer = held.wait_for_newer()
        verify("a version after its successor came", held, held_serial)
        verify("a new version", newer, serial := int(newer["serial"]))
        assert serial > held_serial, "the versions came out of order"
        held, held_serial = newer, serial

    if is_remote:  # hide the publisher's local offers, so that the reader must pull
        holders._prefix = lambda: "hixl-weights/elsewhere/"  # noqa: SLF001  (a test's patch)
    worker.repeat(follow)
