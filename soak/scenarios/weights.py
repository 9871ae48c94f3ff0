"""A publisher of one or of three ranks that publishes continuously, and two readers that follow."""

import time
from functools import partial

import numpy as np

from hixl.weights import Concat, Publisher, Slice, attach, holders, versions
from soak.payloads import words
from soak.worker import DEADLINE_S, POLL_S, NothingToDoError

_TENSORS, _NUM_WORDS = ("first", "middle", "last"), 1 << 17
_SEARCH_S = DEADLINE_S + 1.0  # the last search waits 1 s for another host, or 0.5 s for a holder
_PIECE_S = 5.0  # the shortest timeout for one piece of a running pull
_STEP_S = DEADLINE_S + 2.0  # a rank waits this much longer than rank 0
_NUM_RANKS, _UPDATES_PER_GROUP, _MATRICES = 3, 10, ("by rows", "by columns")
_MAPPING = {"fused": Concat(*_MATRICES, interleave=2)}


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

    versions.PULL_GRACE_S, versions.SWEEP_S = DEADLINE_S / 2, DEADLINE_S / 8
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

    on_progress = partial(_on_progress, worker)

    def follow():
        nonlocal held, held_source, held_serial
        source = worker.store.latest("source")
        if is_remote and source is None:
            raise NothingToDoError
        if held is None or source != held_source:
            with worker.calling("attach", _SEARCH_S):
                name = worker.store.folder.name
                held = attach(name, source=source, on_progress=on_progress, reuse_memory=True)
            held_source, held_serial = source, int(held["serial"])
        with worker.calling("wait_for_newer", _SEARCH_S):
            newer = held.wait_for_newer()
        verify("a version after its successor came", held, held_serial)
        verify("a new version", newer, serial := int(newer["serial"]))
        assert serial > held_serial, "the versions came out of order"
        held, held_serial = newer, serial

    if is_remote:
        _move_to_host("elsewhere")
    worker.repeat(follow)


def _on_progress(worker, done_bytes, total_bytes):
    worker.restart_deadline(_PIECE_S if done_bytes < total_bytes else _SEARCH_S)


def sharded_roles():
    """Ranks 0 and 1 share a host with reader 0. Rank 2 and reader 1 each have their own."""
    ranks = {f"rank {rank}": partial(_rank, rank) for rank in range(_NUM_RANKS)}
    readers = {f"reader {number}": partial(_shard_reader, number) for number in range(2)}
    return ranks | readers


def _matrix(serial, name):
    """One element in 50 differs between versions, some of them in every shard."""
    matrix = words(_NUM_WORDS, name)
    matrix[::50] = words(len(matrix[::50]), serial, name)
    return matrix.reshape(256, 512)


def _move_to_host(host):
    """Hide the offers of other "hosts", so that this process must pull from them."""
    holders._prefix = lambda: f"hixl-weights/{host}/"  # noqa: SLF001  (a test's patch)


class _Group:
    """A new group of the ranks, formed through the store. Rank 0 gives it a number."""

    def __init__(self, rank, worker):
        self.rank, self._store = rank, worker.store
        self.number = worker.new_value("group") if rank else time.monotonic_ns()
        if not rank:
            self._store.post("group", self.number)

    def all_gather(self, row):
        self._store.post(f"row {self.rank}", [self.number, row.tobytes()])
        deadline = time.monotonic() + DEADLINE_S
        while time.monotonic() < deadline:
            rows = [self._store.latest(f"row {rank}") or [0] for rank in range(_NUM_RANKS)]
            if all(each[0] == self.number for each in rows):
                return np.array([np.frombuffer(each[1], np.uint8) for each in rows])
            time.sleep(POLL_S)
        raise NothingToDoError


def _rank(rank, worker):
    def shard(name, serial, dim):
        parts = np.array_split(matrix := _matrix(serial, name), _NUM_RANKS, dim)
        starts = [0, 0]
        starts[dim] = sum(part.shape[dim] for part in parts[:rank])
        return Slice(parts[rank], matrix.shape, starts)

    def train():
        group = _Group(rank, worker)
        with worker.calling("joining the group", DEADLINE_S + _SEARCH_S + _STEP_S):
            publisher = Publisher(worker.store.folder.name, listen="127.0.0.1:0", group=group)
        with publisher:
            worker.store.post("source", publisher.address)
            for serial in range(group.number, group.number + _UPDATES_PER_GROUP):
                state = {name: shard(name, serial, dim) for dim, name in enumerate(_MATRICES)}
                with worker.calling("publish", _STEP_S):
                    publisher.publish({"serial": np.array(serial), **state})
                time.sleep(worker.random.exponential(0.02))

    _move_to_host(f"trainer {rank // 2}")
    worker.repeat(train)


def _shard_reader(number, worker):
    def load(weights):
        serial = np.array(0)
        fused = Slice(np.empty((256, 512), np.uint32), (512, 512), (256 * number, 0))
        with worker.calling("load_into", _SEARCH_S):
            weights.load_into({"serial": serial, "fused": fused}, mapping=_MAPPING)
        halves = (np.split(_matrix(int(serial), name), 2)[number] for name in _MATRICES)
        worker.verify("a shard of a new version", fused.array, np.concatenate(list(halves)))

    on_progress = partial(_on_progress, worker)

    def follow():
        if (source := worker.store.latest("source")) is None:
            raise NothingToDoError
        options = {"source": source} if number else {"lazy": True}
        with worker.calling("attach", _SEARCH_S):
            weights = attach(worker.store.folder.name, on_progress=on_progress, **options)
        load(weights)
        with worker.calling("wait_for_newer", _SEARCH_S):
            newer = weights.wait_for_newer()
        load(newer), load(weights)

    _move_to_host("engine" if number else "trainer 0")
    worker.repeat(follow)
