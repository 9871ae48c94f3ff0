"""Ten times the input must cost about ten times the CPU time. Quadratic code would cost 100 times.

Each case builds an input of size n, and returns the call that handles it. Some inputs are ordinary,
and some are designed to make a parser backtrack.
"""

import gc
import json
import pickle
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest

import hixl
from benchmarks.simulated import simulate
from collectives import Communicator, ranktable
from collectives.api.joining import JobConnection
from collectives.diagnosis import diagnose
from collectives.diagnosis.sources import load
from hixl.base.settings import Settings
from hixl.memory.allocator import Allocator
from hixl.streams.event import state_of
from hixl.trace.faults import parse_faults
from hixl.weights.checkpoint import find_tensors
from hixl.weights.manifest import _CODEC, Manifest
from kvpool import prefix_keys
from kvpool.mooncake import TransferEngine
from kvpool.paged.blocks import BlockAllocator
from kvpool.pool.replay import read_trace, replay
from kvpool.serving.bodies import Chat
from tests.collectives.diagnosis import test_job_logs
from tests.collectives.diagnosis import test_sources as sources
from tests.fuzz import forms
from tests.fuzz.budget import budget
from tests.kvpool.kv import SPEC
from tests.support import caught

MAX_RATIO = 30
NOISE_S = 1e-3


def file(read, make):
    def prepare(n, folder):
        data = make(n)
        (folder / "rank0").write_bytes(data if isinstance(data, bytes) else data.encode())
        return partial(read, folder / "rank0")

    return prepare


def call(function, make):
    return lambda n, folder: partial(function, make(n))


def refusal(function):
    def read(value):
        with pytest.raises(hixl.UsageError):
            function(value)

    return read


def foreign(make, dump=json.dumps):
    return file(diagnose, lambda n: dump(make(0, [*range(n)], [i + 0.5 for i in range(n)])))


def own_dumps(size, num_operations, folder):
    simulate(folder, size, num_operations)
    return partial(diagnose, folder)


def ascend_ranks(n, folder):
    for rank in range(n):
        (folder / f"rank{rank}.json").write_text(json.dumps(sources.ascend(rank, [1], [2])))
    return partial(load, [folder])


def raw_trace(document):
    return json.dumps(document).replace("nccl:all_reduce", 'a"b')


def ascend_name(n):
    times = {"Start Timestamp(us)": 1, "Elapse Time(ms)": 1}
    return json.dumps({"step": {"collective": {"_" * n: {"Communication Time Info": times}}}})


def tensors(n):
    header = {f"t{i}": {"dtype": "U8", "shape": [1], "data_offsets": [i, i + 1]} for i in range(n)}
    return forms.with_length(forms.JSON).dump([header, bytes(n)])


def index_of_one_shard(n, folder):
    """The index spells the shard's path differently for each tensor."""
    (folder / "shard").write_bytes(tensors(n))
    shards = {f"t{i}": f"{i:b}".replace("0", "./").replace("1", ".//") + "shard" for i in range(n)}
    (folder / "index.json").write_text(json.dumps({"weight_map": shards}))
    return partial(find_tensors, [folder / "index.json"])


def manifest(n):
    return _CODEC.encode(Manifest("", 1, 1, 1, ("a",) * n, ("f4",) * n, ((1,),) * n, (0,) * n))


def requests(n):
    return "".join(json.dumps({"hash_ids": [0, i // 4, -i]}) + "\n" for i in range(n))


def evict(n):
    replay([[(3 * i + j).to_bytes(16) for j in range(3)] for i in range(n)], n)


def fragment(n):
    allocator = Allocator(2 * n)
    offsets = [allocator.take(2) for _ in range(n)]
    for offset in offsets[::-2] + offsets[-2::-2]:
        allocator.give_back(offset, 2)


def cycle_blocks(n):
    allocator = BlockAllocator(n)
    for block in allocator.allocate(n):
        allocator.change([block], -1)


def cancel_sends(n):
    """Cancel in reverse order, which searches the sender's queue and the unmatched sends."""
    settings = Settings(world_size=1)
    with closing(world := JobConnection.for_world(settings)):
        comm, data = Communicator(world.session, settings, "world", [0]), bytes(20_000)
        sends = [comm.nonblocking.send(data, 0) for _ in range(n)]
        assert all(send._task.cancel() for send in reversed(sends))
        assert all(caught(send.wait) for send in sends)
        comm.send(b"next", 0)
        assert comm.recv(bytearray(4), 0) == b"next"


def complete_records(n):
    """Reach the records on this thread, whose time is measured."""
    event = state_of(hixl.Event())
    records = [(event.begin_record(), event.completion()) for _ in range(n)]
    for number, completion in records:
        assert not completion.done()
        event.reach(number)
        assert completion.done()


def use_mooncake_regions(n):
    memory, target = np.arange(n), np.zeros(1, int)
    starts = (memory.ctypes.data + 8 * memory).tolist()
    with closing(TransferEngine()) as engine:
        engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        name = f"127.0.0.1:{engine.get_rpc_port()}"
        assert not any(engine.register_memory(start, 8) for start in starts[::-1])
        for value, start in enumerate(starts):
            assert engine.transfer_sync_read(name, target.ctypes.data, start, 8) == 0
            assert target[0] == value
        assert not any(map(engine.unregister_memory, starts))


def chat(n):
    return json.dumps({"model": "toy", "messages": [{"role": "user", "content": "hi"}] * n})


def nodes(n):
    return {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "[1" * n}


CASES = {
    "rank table": (20, call(ranktable.parse, lambda n: ranktable.generate([8] * n))),
    "rank table of quotes": (3000, call(refusal(ranktable.parse), lambda n: '/*"\\' * n)),
    "rank table with comments": (
        20,
        call(ranktable.parse, lambda n: ranktable.generate([8] * n).replace("\n", " # x\n")),
    ),
    "rank table of hashes": (3000, call(refusal(ranktable.parse), lambda n: '#\n"\\"/*' * n)),
    "dumps, by operations": (400, lambda n, folder: own_dumps(8, n, folder)),
    "dumps, by ranks": (8, lambda n, folder: own_dumps(n, 48, folder)),
    "flight recorder": (300, foreign(sources.flight_recorder)),
    "flight recorder pickle": (100, foreign(sources.flight_recorder, pickle.dumps)),
    "profiler": (300, foreign(sources.profiler)),
    "ascend": (300, foreign(sources.ascend)),
    "ascend, by ranks": (60, ascend_ranks),
    "ascend name of underscores": (1000, file(diagnose, ascend_name)),
    "job log": (100, file(diagnose, lambda n: "".join(map(test_job_logs.timeout, range(n))))),
    "job log's line": (1000, file(refusal(diagnose), lambda n: "[rank0]: a.b" * n + "rank " * n)),
    "raw trace": (300, foreign(sources.profiler, raw_trace)),
    "matrix log": (20, file(diagnose, lambda n: sources.log("Dispatch", sources.MATRIX) * n)),
    "matrix npy": (20, file(diagnose, lambda n: sources.npy([sources.MATRIX] * n))),
    "matrix row of digits": (1000, file(refusal(diagnose), lambda n: "[" + "1" * n)),
    "matrix cell of digits": (1000, file(refusal(diagnose), lambda n: "1" * n + "x,1\n")),
    "checkpoint": (300, file(lambda path: find_tensors([path]), tensors)),
    "checkpoint index": (30, index_of_one_shard),
    "manifest": (1000, call(_CODEC.decode, manifest)),
    "trace": (500, file(read_trace, requests)),
    "eviction": (60, call(evict, int)),
    "allocator": (1000, call(fragment, int)),
    "blocks": (200, call(cycle_blocks, int)),
    "cancelled sends": (400, call(cancel_sends, int)),
    "completions of an event": (500, call(complete_records, int)),
    "mooncake regions": (100, call(use_mooncake_regions, int)),
    "prefix keys": (20_000, call(partial(prefix_keys, spec=SPEC), np.arange)),
    "chat": (1000, call(Chat.model_validate_json, chat)),
    "faults": (300, call(partial(parse_faults, world_size=8), lambda n: "hang=0-7:1 " * n)),
    "node list": (2000, call(Settings.from_environment, nodes)),
}


def cpu_s(action):
    gc.disable()  # the cost of a collection depends on what earlier tests left in the process
    try:
        started = time.thread_time()
        with budget():
            action()
        return time.thread_time() - started
    finally:
        gc.enable()


@pytest.mark.parametrize("name", CASES)
def test_the_cost_grows_no_faster_than_the_input(name, tmp_path_factory):
    n, prepare = CASES[name]
    small, large = (prepare(size, tmp_path_factory.mktemp("input")) for size in (n, 10 * n))
    allowed_s = MAX_RATIO * max(NOISE_S, min(cpu_s(small), cpu_s(small)))
    assert any(cpu_s(large) < allowed_s for _ in range(3))  # noise can only add time
