"""Every parser, with valid samples. To fuzz a new one, add a function here, and a row at the end.

A function is given an empty folder, and yields a `Parser`. Its `read` goes on to use what was
parsed, since a value is valid only if its users can cope. Descriptors and tickets are only
decoded, so the fuzzer never connects to a randomly generated address.
"""

import asyncio
import gzip
import importlib
import json
import logging
import os
import re
import secrets
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

import hixl
import kvpool
from benchmarks.simulated import SimulatedFault, simulate
from collectives import ranktable
from collectives.bootstrap import messages as control
from collectives.bootstrap import session as control_session
from collectives.bootstrap.coordinator import Coordinator
from collectives.diagnosis import diagnose, export_timeline
from collectives.runtime import tuning
from collectives.runtime.topology import Topology
from hixl import rpc
from hixl.base.codec import DecodeError, decode, encode
from hixl.base.settings import Settings
from hixl.base.units import KiB, parse_bytes
from hixl.engine.messages import Descriptor
from hixl.trace import dumps
from hixl.trace.faults import parse_faults
from hixl.trace.records import FRAME, SAMPLE, ExpertLoad, Frame, NonFinite, Raised, Status
from hixl.transport.addresses import LOOPBACK, Address
from hixl.transport.network import Network
from hixl.weights import Publisher
from hixl.weights.layout import describe, lay_out
from hixl.weights.manifest import Manifest, Source
from kvpool.handover import messages as handover
from kvpool.handover.messages import Ticket
from kvpool.paged.cache import memory_of
from kvpool.paged.reshard import plan
from kvpool.paged.spec import check_compatible
from kvpool.pool import messages as pool_messages
from kvpool.pool.addresses import socket_name
from kvpool.pool.disk import Disk
from kvpool.pool.index import Entry
from kvpool.pool.pins import PinKind
from kvpool.pool.replay import read_trace, replay
from kvpool.serving import Cluster
from kvpool.serving.text import Bytes
from tests.collectives import test_ranktable as tables
from tests.collectives.diagnosis import nccl_job, test_job_logs, test_profiler_files
from tests.collectives.diagnosis import test_sources as sources
from tests.collectives.diagnosis.pipelines import Pipeline
from tests.fuzz import forms, links
from tests.fuzz.forms import Parser
from tests.kvpool.kv import SPEC, scattered
from tests.support import ROOT, eventually


def _text(data):
    return data.decode(errors="surrogateescape")  # as Python decodes arguments and variables


# Messages.


def _codecs():
    """Find the module and name of each `Codec`, by searching the source."""
    found = [
        (".".join(path.relative_to(ROOT).with_suffix("").parts), name)
        for package in ("hixl", "collectives", "kvpool", "launcher")
        for path in sorted((ROOT / package).rglob("*.py"))
        for name in re.findall(r"^(\w+) = Codec\(", path.read_text(), re.MULTILINE)
    ]
    assert found, "the search found no codec, so none would be fuzzed"
    return found


def _item_types(annotation, length):
    """The types of the items of a tuple, which has `length` items if the annotation allows any."""
    parameters = get_args(annotation)
    return parameters[:1] * length if ... in parameters else parameters


def _example(annotation):
    if get_args(annotation):
        return tuple(map(_example, _item_types(annotation, 2)))
    if hasattr(annotation, "_fields"):
        return annotation(*map(_example, annotation.__annotations__.values()))
    return {bool: True, int: 300, float: 1.5, str: "text", bytes: b"bytes"}[annotation]


def encoded_values(module, name, folder):
    codec = getattr(importlib.import_module(module), name)

    def has_type(value, annotation):
        if get_args(annotation):
            return type(value) is tuple and all(
                has_type(*pair)
                for pair in zip(value, _item_types(annotation, len(value)), strict=True)
            )
        return type(value) is annotation

    def read(data):
        value = codec.decode(data)
        assert all(map(has_type, value, type(value).__annotations__.values()))

    values = [cls(*map(_example, cls.__annotations__.values())) for cls in codec._types.values()]
    yield Parser(list(map(codec.encode, values)), read, forms.MSGPACK, DecodeError)


def _frames(*messages):
    return [encode((type(each).__name__, 1000, each)) for each in messages]


@contextmanager
def _no_handler_bug():
    """The RPC layer logs an error if a handler raises what is not one of hixl's errors."""
    records, log = [], logging.getLogger("hixl")
    log.addFilter(keep := lambda record: record.levelno >= logging.ERROR and records.append(record))
    try:
        yield
    finally:
        log.removeFilter(keep)
    assert not [record.exc_info for record in records]


def pool_requests(folder):
    """Whatever a client sends between a reservation and its commit, it leaves nothing pinned."""
    kinds, keys = pool_messages, bytes(range(32))
    reserve = partial(kinds.Reserve, keys=keys, sizes=kinds.pack([100, 1000]), version=bytes(8))

    def read(data):
        with _no_handler_bug():
            client = rpc.BlockingConnection(socket_name(pool.address), "the pool", 60)
            client.call(kinds.Contains(b""), 60)
            client.notify(reserve(1))
            client._socket.send(data[: 100 * KiB], ())
            with suppress(hixl.HixlError):
                client.call(kinds.Commit(1), 60)
            del client
            eventually(lambda: not pool._parts[0].store._holds)
        store = pool._parts[0].store
        entries = store.index.entries
        sizes = [max(entry.nbytes, 1) for entry in entries.get_each(entries)]
        pinned = {entry for kind in PinKind for entry in store.with_pin(kind)}
        assert store.index.pinned_bytes == sum(entry.nbytes for entry in pinned)
        assert store.space.used_bytes == sum(-(-size // 64) * 64 for size in sizes)

    frames = _frames(
        *(kind(keys) for kind in (kinds.Lookup, kinds.Contains, kinds.Remove)),
        *(kinds.Pin(2, keys), reserve(2), kinds.Commit(1), kinds.Release(1)),
        *(kinds.Invalidate(bytes(8)), kinds.LeasePrefix(2, keys, 1.0), kinds.Touch(keys)),
        *(kinds.Describe(1, 0, 7, None, bytes(8), None), kinds.SetPins(keys, False)),
    )
    frames += [encode((kind, 1, ("UsageError", ""))) for kind in ("cancel", "error", "close")]
    with kvpool.Pool(4 * KiB) as pool:
        yield Parser(frames, read, forms.MSGPACK, error=())


def coordinator_requests(folder):
    """Whatever one client sends, the coordinator still serves the next."""
    kinds, settings = control, Settings(secret="a secret for the fuzzer")

    def read(data):
        with (
            _no_handler_bug(),
            closing(Coordinator(Address(LOOPBACK, 0), settings)) as coordinator,
            closing(Network(coordinator.address, settings)) as network,
        ):
            with closing(control_session.Session(network, -1, 60, local_ranks=[0, 1])) as sender:
                sender.send(kinds.Gather("key", (-1, 0), b""))
                sender._coordinator._socket.send(data, ())
            with closing(control_session.Session(network, -2, 60)) as other:
                assert other.gather(kinds.Gather("own", (-2,), b"!"), 60).values == (b"!",)

    frames = _frames(
        *(
            kinds.Gather("key", (-1, 0), b"value"),
            kinds.Withdraw("key"),
            kinds.Pause(True),
            kinds.FailureCauses((0, 1)),
        ),
        *(kinds.Forward((-1, 0), kinds.NOTICES.encode(kinds.Probe(1))), kinds.GetTime()),
        *(kinds.Exited(0, 1, 3, "exited", "output", True), kinds.Leave("OSError")),
    )
    yield Parser(frames, read, forms.MSGPACK, error=())


def end_of_a_claim(folder):
    """A push counts as done only if its message names every layer and head."""
    cache, blocks = scattered(SPEC, 40)
    whole = handover.Finish(0, 1, tuple(SPEC.heads), tuple(range(SPEC.num_layers)))

    def read(data):
        lease = courier.expect(blocks, 40)
        try:
            lease.finish_claim(finish := decode(data, handover.Finish))
            if lease.done() and lease.error() is None:
                assert {*finish.heads} == {*whole.heads} and {*finish.layers} == {*whole.layers}
        finally:
            lease.abort()

    with kvpool.Courier(cache) as courier:
        yield Parser([encode(whole)], read, forms.MSGPACK, DecodeError)


def http_bodies(route, body, folder):
    from kvpool.serving.api import create_app

    async def post(data):
        arrivals, sent = asyncio.Queue(), asyncio.Queue()
        arrivals.put_nowait({"type": "http.request", "body": data})
        scope = {"type": "http", "method": "POST", "path": route, "headers": []}
        await asyncio.wait_for(app({**scope, "query_string": b""}, arrivals.get, sent.put), 60)
        return sent.get_nowait()["status"], sent.get_nowait()["body"]

    def read(data):
        status, answer = runner.run(post(data))
        if 400 <= status < 500:
            raise hixl.UsageError(json.loads(answer)["error"]["message"])
        assert status == 200

    options = {"model": "toy", "max_tokens": 2, "temperature": 0.5, "top_p": 0.9, "seed": 1}
    extras = {"stream": True, "stream_options": {"include_usage": True}, "stop": ["x"], "n": 2}
    extras |= {"top_k": 3, "presence_penalty": 0.5, "logit_bias": {"7": 1.5}, "logprobs": True}
    samples = [forms.JSON.dump(options | body | more) for more in ({"cache_salt": "s"}, extras)]
    with Cluster("toy", both=1, cache_bytes=256 * KiB) as cluster, asyncio.Runner() as runner:
        app = create_app(cluster.router, Bytes(), "toy")
        yield Parser(samples, read, forms.JSON)


# What users carry from one process to another.

_STALE = hixl.UsageError, hixl.StaleHandleError


def buffer_handle(folder):
    def read(data):
        array = hixl.open_buffer(data).numpy()
        return array.dtype, array.shape, array.tobytes()

    buffers = [hixl.current_device().zeros(shape, "f4") for shape in ((2, 3), (0, 4), ())]
    yield Parser([each.export() for each in buffers], read, forms.with_checksum(), _STALE, True)


def event_handle(folder):
    def read(data):
        return hixl.open_event(data).done()

    event = hixl.Event()
    yield Parser([event.export()], read, forms.with_checksum(b"event"), _STALE, True)


def descriptor(folder):
    def read(data):
        found = Descriptor.decode(data)
        return found, str(found.address), found.address.is_loopback

    samples = [Descriptor(ip, 4000, bytes(16), 7).encode() for ip in ("127.0.0.1", "::1")]
    yield Parser(samples, read, forms.with_checksum(), has_checksum=True)


def ticket(folder):
    def read(data):
        found = Ticket.decode(data)
        check_compatible(SPEC, (there := found.side()).spec)
        here, tokens = memory_of(cache).side(blocks, found.stop), range(found.start, found.stop)
        moves = plan(here, there, tokens, there.spec.heads, range(SPEC.num_layers))
        return found, [found.regions[move.there_span] for move in moves]

    cache, blocks = scattered(SPEC, 40)
    with kvpool.Courier(cache) as courier:
        samples = [courier.lend(blocks, 40).ticket, courier.expect(blocks, 40, start=3).ticket]
    yield Parser(samples, read, forms.with_checksum(), has_checksum=True)


# Files.


def manifest(folder):
    def read(data):
        (folder / "version").write_bytes(data)
        with (folder / "version").open("rb") as file:
            found, start = Manifest.read(file.fileno())
        views = found.views(data, start)
        assert [view.shape for view in views.values()] == [
            dict(zip(found.names, found.shapes, strict=True))[name] for name in views
        ]

    shapes = {"a": (2, 3), "b": (), "c": (0, 5)}
    tensors = [Source(name, np.dtype("f4"), shape, print, name) for name, shape in shapes.items()]
    laid_out = lay_out("weights", [describe(tensors)], [0], [""])[0]
    header = laid_out.heading().rstrip(b"\0")
    sample = header.ljust(2 * len(laid_out.heading()), b"\0")
    yield Parser([sample], read, forms.with_length(forms.MSGPACK), hixl.HixlError)


def checkpoint(name, folder):
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        "b": {"dtype": "BF16", "shape": [], "data_offsets": [24, 26]},
        "c": {"dtype": "I8", "shape": [0, 2], "data_offsets": [26, 26]},
    }
    form, tree = forms.with_length(forms.JSON), [header, bytes(26)]
    (folder / "shard.safetensors").write_bytes(form.dump(tree))
    if name.endswith(".json"):
        form, tree = forms.JSON, {"weight_map": dict.fromkeys("abc", "shard.safetensors")}

    def read(data):
        (folder / name).write_bytes(data)
        publisher.publish(folder / name)

    with Publisher(f"fuzz/{secrets.token_hex(6)}") as publisher:
        yield Parser([form.dump(tree)], read, form)


def disk_block(folder):
    entry, out = Entry(bytes(16), 100, 0, bytes(8), ""), np.arange(100, dtype="u1")
    disk = Disk(folder, 1 << 20, lambda _: None)
    disk.write(entry, out, lambda _: False)
    disk.close()
    (path,) = folder.glob("00/*")

    def read(data):
        path.write_bytes(data)
        disk = Disk(folder, 1 << 20, lambda _: None)
        try:
            stored = disk.index.entries.get(entry.key)
            if stored and disk.read(stored, out := np.empty(stored.nbytes, "u1")):
                return out.tobytes()
        finally:
            disk.close()
        raise KeyError("a miss")

    yield Parser([path.read_bytes()], read, error=KeyError, has_checksum=True)


def replay_trace(is_zipped, folder):
    def read(data):
        (folder / "trace").write_bytes(data)
        _, hit_blocks, total_blocks = replay(read_trace(folder / "trace"), 3, "lru")
        assert 0 <= hit_blocks < total_blocks

    sample = forms.JSON_LINES.dump([{"timestamp": n, "hash_ids": [0, 1, n]} for n in range(2, 6)])
    if is_zipped:
        yield Parser([gzip.compress(sample, mtime=0)], read)
    else:
        yield Parser([sample], read, forms.JSON_LINES)


def rank_table(folder):
    def read(data):
        ranks = ranktable.parse(data).ranks
        assert ranks and [each.rank for each in ranks] == list(range(len(ranks)))

    makers = *tables.DIALECTS.values(), tables.global_table
    yield Parser([forms.JSON.dump(make()) for make in makers], read, forms.JSON)


def _diagnose_with(victim, folder, data):
    """The victim is named, so that a fault in it is an error and not a note."""
    victim.write_bytes(data)
    found = diagnose(victim, folder)
    json.dumps(found.to_dict(), allow_nan=False), found.to_html().encode(), found.verdict.encode()
    if "matrix" not in found.sources[0] and "DeepXTrace" not in found.sources[0]:
        export_timeline(victim, output=os.devnull)


def own_dump(fault, folder):
    """Of a job that ends in a hang, with a sample of each optional part."""
    simulate(folder, 8, 48, fault)
    for path in sorted(folder.iterdir())[1:]:
        dump = dumps.decode(path.read_bytes())
        dump.operations = dump.operations.copy()
        dump.operations["status"][-1] = Status.TIMED_OUT
        dump.operations["sequence"][-1] += 1
        dump.samples, dump.frames = np.ones(48, SAMPLE), np.array([(0, 1, 7)], FRAME)
        dump.samples["time"], dump.symbols = dump.operations["arrival"][-48:] - 1, ("f", "f.py")
        dump.save(path)
    dump.exception = Raised("ValueError", 10**18, (Frame("f", "f.py", 7),))
    dump.expert_loads = (ExpertLoad(0, (0, 1), (10, 900)),)
    replace(dump, non_finite=NonFinite("all_reduce", 0, 3, 1, 10**18, 1, 8)).save(path)
    yield Parser([path.read_bytes()], partial(_diagnose_with, path, folder), forms.TRACE)


def foreign_dump(make, form, folder):
    victim = sources.write_job(folder, make, encode=form.dump)[2]
    yield Parser([victim.read_bytes()], partial(_diagnose_with, victim, folder), form)


def hung_nccl_job(folder):
    job = nccl_job.Job(stages=2, replicas=1, num_steps=1).run({1: 3})
    victim = job.write(folder, is_batched=True) / "trace_0"
    yield Parser([victim.read_bytes()], partial(_diagnose_with, victim, folder), forms.JSON)


def job_log(folder):
    logs = test_job_logs
    nccl = logs.timeout(0) + logs.timeout(3, 1, "PG 2", sizes=(1, 2)) + logs.signal(1, 9, 6)
    samples = [nccl.encode(), (logs.hccl(0) + logs.hccl(2)).encode()]
    yield Parser(samples, partial(_diagnose_with, folder / "job.log", folder))


def inspector_log(folder):
    victim = test_profiler_files.write_inspector_logs(folder) / "host-pid50.log"
    sample = b"".join(victim.read_bytes().splitlines(keepends=True)[:20])
    yield Parser([sample], partial(_diagnose_with, victim, folder), forms.JSON_LINES)


def ascend_database(folder):
    test_profiler_files.framework_database(victim := folder / "rank0.db", 0, range(9), range(1, 10))
    yield Parser([victim.read_bytes()], partial(_diagnose_with, victim, folder))


def operation_table(folder):
    path = Pipeline(stages=2, num_steps=2).save_table(folder) / "job.parquet"
    yield Parser([path.read_bytes()], partial(_diagnose_with, path, folder))


def wait_matrix(names, form, folder):
    samples = [sources.FORMS[name] for name in names]
    yield Parser(samples, partial(_diagnose_with, folder / "waits", folder), form)


# What users type.


def faults(folder):
    def read(data):
        for fault in parse_faults(_text(data), 8):
            assert set(fault.ranks) <= set(range(8)) and fault.bytes_per_s > 0
            fault.acts_at(5)

    link = b"slow-link=2-3:5ms:1.5MB/s hang=3:5 kill=0:from=2 nan=1"
    yield Parser([b"slow-rank=1,4-7:2.5ms:from=3:until=90:every=2", link], read)


def size(folder):
    def read(data):
        assert parse_bytes(_text(data)) >= 0

    yield Parser([b"4096", b"64K", b"1.5 GiB"], read)


def tuning_file(folder):
    path, chosen = folder / "tuning.json", Settings(tuning=str(folder / "tuning.json"))
    tuning.store_table(path, "2", tuning.default_table(Topology([0, 0])))

    def read(data):
        path.write_bytes(data)
        if text := tuning.stored_table(chosen, "2"):
            tuning.to_native(tuning.parse_table(text))

    yield Parser([path.read_bytes()], read, forms.JSON)


def settings(folder):
    def read(data):
        found = Settings.from_environment(dict(re.findall(r"(?m)^(\w+)=(.*)", _text(data))))
        passed_on = {**found.to_environment(), "HIXL_LAUNCHER": "hixl"}
        assert Settings.from_environment(passed_on).to_environment() == passed_on

    samples = [
        "HIXL_DEVICE_MEMORY=2G HIXL_TIMEOUT=1.5 HIXL_TRACE_RECORDS=64 HIXL_IP=::1 HIXL_ENCRYPT=0",
        "HCCL_EXEC_TIMEOUT=0 HCCL_DETERMINISTIC=strict HCCL_IF_IP=127.0.0.1 HIXL_TRANSPORT=zmq",
        "WORLD_SIZE=4 RANK=1 LOCAL_WORLD_SIZE=2 LOCAL_RANK=1 MASTER_ADDR=node1 MASTER_PORT=29500",
        "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=1 SLURM_JOB_ID=9 SLURM_STEP_NODELIST=gpu[07-12],login",
    ]
    yield Parser([each.replace(" ", "\n").encode() for each in samples], read)


_MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
_TABLES = [name for name in sources.FORMS if name not in ("json", "phases", "log")]

# Each parser with its number of mutants in the tests. Slow parsers get fewer.
PARSERS = {
    **{".".join(each): (200, partial(encoded_values, *each)) for each in _codecs()},
    "ZMTP frames": (500, links.zmtp_frames),
    "engine controls": (300, links.engine_controls),
    "engine transfers": (300, links.engine_transfers),
    "pool requests": (300, pool_requests),
    "coordinator requests": (60, coordinator_requests),
    "frames of a peer": (60, links.messages_of_a_peer),
    "tuning file": (300, tuning_file),
    "end of a claim": (200, end_of_a_claim),
    "completion": (100, partial(http_bodies, "/v1/completions", {"prompt": [1, 2]})),
    "chat": (100, partial(http_bodies, "/v1/chat/completions", {"messages": _MESSAGES})),
    "buffer handle": (500, buffer_handle),
    "event handle": (300, event_handle),
    "descriptor": (500, descriptor),
    "ticket": (500, ticket),
    "manifest": (500, manifest),
    "checkpoint": (300, partial(checkpoint, "model.safetensors")),
    "checkpoint index": (200, partial(checkpoint, "index.json")),
    "disk block": (200, disk_block),
    "replay trace": (200, partial(replay_trace, False)),
    "zipped replay trace": (100, partial(replay_trace, True)),
    "rank table": (500, rank_table),
    "dump, late rank": (25, partial(own_dump, SimulatedFault(0.5, ranks=(7,)))),
    "dump, slow link": (25, partial(own_dump, SimulatedFault(0.5, receiver=7))),
    "flight recorder": (30, partial(foreign_dump, sources.flight_recorder, forms.JSON)),
    "flight recorder pickle": (30, partial(foreign_dump, sources.flight_recorder, forms.PICKLE)),
    "profiler": (30, partial(foreign_dump, sources.profiler, forms.JSON)),
    "ascend": (30, partial(foreign_dump, sources.ascend, forms.JSON)),
    "hung NCCL job": (30, hung_nccl_job),
    "job log": (60, job_log),
    "inspector log": (20, inspector_log),
    "ascend database": (30, ascend_database),
    "operation table": (200, operation_table),
    "matrix table": (200, partial(wait_matrix, _TABLES, None)),
    "matrix json": (100, partial(wait_matrix, ["json", "phases"], forms.JSON)),
    "matrix log": (60, partial(wait_matrix, ["log"], None)),
    "faults": (500, faults),
    "size": (500, size),
    "settings": (500, settings),
}
