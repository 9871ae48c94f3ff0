"""Input beyond a limit in docs/limits.md is refused quickly, with an error that names the limit."""

import gzip
import io
import json
import os
import pickle
import tracemalloc

import numpy as np
import pytest

import collectives
import hixl
import kvpool
import launcher
from collectives import ranktable
from collectives.diagnosis import diagnose
from collectives.diagnosis.sources.builder import DumpBuilder
from hixl.base.codec import DecodeError
from hixl.base.settings import Settings
from hixl.base.units import GiB, KiB, MiB
from hixl.engine.inbox import Inbox, Notification
from hixl.engine.messages import CODEC
from hixl.trace.faults import parse_faults
from hixl.weights.checkpoint import find_tensors
from kvpool.pool.replay import read_trace
from kvpool.serving.bodies import Chat, Completion
from tests.collectives.diagnosis.test_sources import flight_recorder
from tests.fuzz import forms
from tests.fuzz.budget import budget
from tests.kvpool.kv import SPEC


def refused(phrase, function, *arguments, error=hixl.UsageError, **options):
    with pytest.raises(error, match=phrase) as raised, budget():
        function(*arguments, **options)
    return raised.value


def npy_header(size):
    header = {"descr": "<f8", "fortran_order": False, "shape": (size, size)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def nested(depth, width=1):
    """Each level refers `width` times to the level below, which a pickle stores only once."""
    value = []
    for _ in range(depth):
        value = [value] * width
    return value


def dump_of(**changes):
    document = flight_recorder(0, [1.0], [2.0])
    return {**document, "entries": [document["entries"][0] | changes]}


def trace_of(dimensions):
    event = {"ph": "X", "name": "gloo:all_reduce", "ts": 1, "dur": 1}
    return {"traceEvents": [event | {"args": {"Input Dims": dimensions}}]}


def tensor_of(shape):
    entry = {"dtype": "U8", "shape": shape, "data_offsets": [0, 1]}
    return forms.with_length(forms.JSON).dump([{"a": entry}, b"x"])


def servers_of(devices):
    server = {"server_id": "a", "device": devices}
    return forms.JSON.dump({"version": "1.0", "status": "completed", "server_list": [server]})


def checkpoint(path):
    return find_tensors([path])


ROW = json.dumps([0] * 4096)

PICKLE = b"\x80\x04"

# The reader, the file's content, and a phrase of the error. A pair is the first bytes and the size
# of a sparse file.
FILES = {
    "table's size": (ranktable.load, lambda: (b"{", GiB), "larger than 256 MiB"),
    "table's ranks": (ranktable.load, lambda: servers_of([{}] * 65_537), "at most 65536"),
    "table's faults": (ranktable.load, lambda: servers_of([{}] * 65_536), "first 1,000 faults"),
    "table's device": (ranktable.load, lambda: servers_of([{"device_id": "1024"}]), "0 to 1023"),
    "table's text": (ranktable.load, lambda: servers_of([{"device_ip": "1" * 1025}]), "than 1024"),
    "table's depth": (ranktable.load, lambda: b"[" * MiB, "nesting"),
    "dump's size": (diagnose, lambda: (b"{", 3 * GiB), "more than 2 GiB"),
    "dump's depth": (diagnose, lambda: b"[" * MiB, "recursion limit"),
    "dump's ranks": (
        diagnose,
        lambda: forms.JSON.dump(dump_of() | {"pg_config": {"0": {"ranks": [1 << 20]}}}),
        "rank is out of range.* 1,048,575",
    ),
    "pickle's depth": (diagnose, lambda: pickle.dumps(trace_of(nested(250))), "200 deep"),
    "pickle's loop": (diagnose, lambda: b"\x80\x02]q\x00h\x00a.", "200 deep"),
    "pickle's repeats": (diagnose, lambda: pickle.dumps(trace_of(nested(40, 9))), "100 times"),
    "pickle's memo": (diagnose, lambda: PICKLE + b"Nr\xff\xff\xff\x0f.", "memo index"),
    "pickle's length": (diagnose, lambda: PICKLE + b"B\xff\xff\xff\xff", "damaged"),
    "pickle's integer": (diagnose, lambda: pickle.dumps({1 << 64: 0}), "64 bits"),
    "pickle's deep key": (diagnose, lambda: PICKLE + b"})" + b"\x85" * 300_000 + b"Ns.", "damaged"),
    "pickle's shared key": (
        diagnose,
        lambda: PICKLE + b"})" + b"q\x00h\x00\x86" * 60 + b"Ns.",
        "damaged",
    ),
    "pickle's persistent id": (diagnose, lambda: PICKLE + b")Q.", "more than plain data"),
    "matrix's size": (diagnose, lambda: forms.JSON.dump([[0] * 4097] * 2), "4,096 columns"),
    "matrix's holes": (diagnose, lambda: b"[" + f"[{ROW}],".encode() * 50, "1 rows of 4096"),
    "CSV's size": (diagnose, lambda: (b"15," * 4096 + b"15\n") * 4097, "4,096 columns, not 4097"),
    "large CSV's size": (diagnose, lambda: ((b"1.5;" * 20_000 + b"\n") * 20, GiB), "4,096 col"),
    "CSV's rows": (diagnose, lambda: b"1,2,3\n" * 5_000_000, "at most 4,096 rows"),
    "large JSON's size": (diagnose, lambda: (b'{"a": [[' + b"1.5, " * 20_000, GiB), "4,096 col"),
    "large log's size": (diagnose, lambda: (b"rank=0 [" + b"1 " * 20_000 + b"]\n", GiB), "4,096"),
    "large npy's size": (diagnose, lambda: (npy_header(11_000), GiB), "4,096 columns, not 11000"),
    "log's size": (diagnose, lambda: b"[" + b"1 " * 4097 + b"]", "4,096"),
    "header's size": (
        checkpoint,
        lambda: ((10**8 + 1).to_bytes(8, "little"), 10**8 + 9),
        "header too large",
    ),
    "tensor's axes": (checkpoint, lambda: tensor_of([1] * 65), "64 dimensions"),
    "trace's line": (read_trace, lambda: (b"{", GiB), "longer than 16777216"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit_is_refused(name, tmp_path):
    read, make, phrase = FILES[name]
    data, nbytes = made if isinstance(made := make(), tuple) else (made, len(made))
    (path := tmp_path / "rank0").write_bytes(data)
    os.truncate(path, nbytes)
    refused(phrase, read, path)


def test_a_checkpoints_index_has_the_limit_of_a_header(tmp_path):
    (path := tmp_path / "index.json").write_text("{}")
    os.truncate(path, GiB)
    refused("100,000,000", checkpoint, path)


@pytest.mark.parametrize(
    ("limit", "read"),
    [
        ("collectives.diagnosis.sources.files.MAX_FILE_BYTES", diagnose),
        ("kvpool.pool.replay.MAX_TRACE_LENGTH", read_trace),
    ],
)
def test_unzipping_stops_at_the_limit(limit, read, tmp_path, monkeypatch):
    """The limit is lowered, since reaching the real one takes gigabytes."""
    monkeypatch.setattr(limit, MiB)
    (tmp_path / "zipped").write_bytes(gzip.compress(b" " * MiB + b"\n") * 2048)
    refused("more than 1 MiB", read, tmp_path / "zipped")


@pytest.mark.slow
def test_a_zipped_dump_is_measured_before_it_is_kept(tmp_path):
    (tmp_path / "zipped").write_bytes(gzip.compress(b" " * 64 * MiB) * 33)
    with pytest.raises(hixl.UsageError, match="more than 2 GiB"), budget(cpu_s=30):
        diagnose(tmp_path / "zipped")


def test_a_folder_of_too_many_files_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("collectives.diagnosis.sources.files.MAX_FILES", 2)
    for name in "abc":
        (tmp_path / name).touch()
    refused("more than 2 files", diagnose, tmp_path)


def test_another_tools_dump_has_no_more_names_than_a_record_can_index():
    builder = DumpBuilder(0)
    for number in range(65_535):
        builder.add(str(number), 1, 2)
    refused("more than 65,536 names", builder.add, "one more", 1, 2)


def test_warnings_on_a_rank_table_are_listed_up_to_a_limit():
    table = ranktable.generate([8] * 130).replace('"device_id"', '"device_port": 0, "device_id"')
    *warnings, last = ranktable.parse(table).warnings
    assert len(warnings) == 1000 and "first 1,000 warnings" in last.message


def test_a_message_cannot_claim_more_memory_than_its_bytes_could_fill():
    """A thousand nested arrays, each of which claims to have 500,000 items."""
    frame = ((b"\xdd" + (500_000).to_bytes(4)) * 1000).ljust(512 * KiB, b"\0")
    tracemalloc.start()
    try:
        refused("not a hixl message", CODEC.decode, frame, error=DecodeError)
        assert tracemalloc.get_traced_memory()[1] < 4 * MiB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("body", "field"),
    [(Completion, {"prompt": ["x"] * 400_000}), (Chat, {"messages": [{}] * 400_000})],
)
def test_a_request_with_many_errors_is_refused_at_the_first(body, field):
    text = json.dumps({"model": "toy", **field})
    error = refused("validation error", body.model_validate_json, text, error=ValueError)
    assert error.error_count() < 10


@pytest.mark.parametrize(("stop", "phrase"), [(["x"] * 17, "16 items"), ("x" * 257, "256 char")])
def test_a_requests_stop_strings_are_bounded(stop, phrase):
    text = json.dumps({"model": "toy", "prompt": "x", "stop": stop})
    refused(phrase, Completion.model_validate_json, text, error=ValueError)


def test_settings_and_options_past_a_limit_are_refused():
    refused("4194304", Settings.from_environment, {"HIXL_TRACE_RECORDS": "4194305"})
    refused("RANK: .* 20 digits", Settings.from_environment, {"RANK": "9" * 5000})
    refused("no rank 9999999", parse_faults, "hang=" + ",".join(["0-9999999"] * 100), 8)
    refused("1024", launcher.spawn, print, 1025)
    refused("1 to 64 bytes", kvpool.Pool, KiB, address="x" * 65)
    refused(r"2\^20", kvpool.CacheSpec, 1 << 20, 1, 1)
    refused(r"2\^31", kvpool.prefix_keys, [1 << 31], SPEC)


def test_an_engines_limits():
    refused("256 printable", hixl.Engine, "x" * 257)
    with hixl.Engine() as engine:
        refused("256 printable", engine.register, bytes(1), name="x" * 257)
        refused("262144 bytes", engine.connect(engine.descriptor).notify, bytes(256 * KiB + 1))
    inbox, notification = Inbox(), Notification("", b"", b"")
    for _ in range(65_536):
        inbox.put(notification)
    refused("65536 unread", inbox.put, notification, error=hixl.QueueFullError)


def past_a_communicators_limits():
    comm = collectives.init()
    refused("over 16 MiB", comm.broadcast_value, bytes(16 * MiB))
    refused("to 1048576", collectives.ExpertParallel, comm, (1 << 20) + 1)
    dispatch = collectives.ExpertParallel(comm, 1).dispatch
    for phrase, hidden, top_k, alignment in [
        ("to 131072", 131_073, 1, 1),
        ("to 256", 1, 257, 1),
        ("to 16384", 16_385, 256, 1),
        ("to 4096", 1, 1, 4097),
    ]:
        tokens, ids = np.zeros((1, hidden), "f4"), np.zeros((1, top_k), int)
        refused(phrase, dispatch, tokens, ids, alignment=alignment)
    refused("more than 65536", comm.batch, [collectives.Recv(np.empty(1), 0)] * 65_537)


def test_a_communicators_limits():
    launcher.spawn(past_a_communicators_limits, 1)
