"""safetensors files, both valid and damaged."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import hixl
from hixl.weights import attach
from hixl.weights.checkpoint import find_tensors

DTYPES = [
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "complex64",
    "int64",
    "int8",
    "uint8",
    "bool",
]
TENSORS = {
    **{name: torch.arange(-6, 6).reshape(3, 4).to(getattr(torch, name)) for name in DTYPES},
    "scalar": torch.tensor(2.5),
    "empty": torch.zeros(0, 2),
}
INVALID = "model-0.safetensors is truncated or not a safetensors file: .*"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    shards = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(TENSORS)}
    for shard in set(shards.values()):
        save_file(
            {n: t for n, t in TENSORS.items() if shards[n] == shard}, tmp_path / shard, {"a": "b"}
        )
    (tmp_path / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return tmp_path


def is_whole(weights):
    return {n: (str(a.dtype), a.shape, a.tobytes()) for n, a in weights.items()} == {
        n: (str(t.dtype)[6:], t.shape, t.flatten().view(torch.uint8).numpy().tobytes())
        for n, t in TENSORS.items()
    }


def test_files_indexes_and_folders_give_the_saved_tensors(name, publisher, sharded):
    shards = sorted(sharded.glob("*.safetensors"))
    save_file(TENSORS, single := sharded / "consolidated.safetensors")
    (sharded / f"._{INDEX}").write_bytes(b"\0\5\26\7")  # as a copy from macOS leaves it
    for source in (str(single), sharded, sharded / INDEX, shards, TENSORS):
        publisher.publish(source)
        assert is_whole(attach(name))
    (sharded / INDEX).unlink()
    with pytest.raises(hixl.UsageError, match="is in both"):
        publisher.publish(sharded)


def rewrite(path, change):
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    change(header := json.loads(data[8 : 8 + length]))
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[8 + length :])


def edit(**fields):
    return lambda path: rewrite(path, lambda header: header["float64"].update(fields))


def add_empty(shape):
    entry = {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}
    return lambda path: rewrite(path, lambda header: header.update(extra=entry))


def index(text):
    return lambda path: path.with_name(INDEX).write_text(text)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda p: os.truncate(p, p.stat().st_size - 1), INVALID + "file not fully covered"),
        (lambda p: os.truncate(p, 20), INVALID + "invalid header length"),
        (lambda p: os.truncate(p, 0), INVALID + "header too small"),
        (
            lambda p: p.write_text("version https://example.invalid/spec"),
            INVALID + "Git LFS pointer",
        ),
        (
            lambda p: p.unlink(),
            "tensor 'float64' should be in .*model-0.safetensors, which is missing",
        ),
        (
            lambda p: rewrite(p, lambda h: h.update(other=h.pop("float64"))),
            "tensor 'float64' should be in .* but is not",
        ),
        (edit(shape=[3, 5]), INVALID + "invalid shape, data type, or offset"),
        (edit(shape=[-3, -4]), INVALID + "integer `-3`"),
        (add_empty([0, 2**70]), INVALID + "expected usize"),
        (add_empty([0, 2**60]), "tensor 'extra' has the shape .* too large"),
        (add_empty([0] * 65), "tensor 'extra' has more than 64 dimensions"),
        (lambda p: os.truncate(p, p.stat().st_size + 1), INVALID + "file not fully covered"),
        (edit(dtype="F4", shape=[192]), "tensor 'float64' has dtype 'F4'"),
        (edit(data_offsets=[8, 104]), INVALID + "invalid offset for tensor"),
        (edit(data_offsets=None), INVALID + "expected a tuple of size 2"),
        (index("[" * 100_000), "JSON in .* is damaged"),
        (index("{}"), "no weight_map"),
        (index("[]"), "no weight_map"),
        (index('{"weight_map": {"a": "x", "a": "y"}}'), "'a' appears twice"),
        (index('{"weight_map": {"a": "../x"}}'), "not in a file beside it"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_the_last_version_stays(
    name, publisher, sharded, damage, cause
):
    publisher.publish(sharded)
    damage(sharded / "model-0.safetensors")
    with pytest.raises(hixl.UsageError, match=cause):
        publisher.publish(sharded)
    assert is_whole(attach(name)) and publisher.version == 1


def test_paths_without_a_checkpoint_are_refused(publisher, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, cause in (("", "holds no"), ("absent", "No such file"), ("pipe", "not a regular")):
        with pytest.raises(hixl.UsageError, match=cause):
            publisher.publish(tmp_path / path)


def test_a_file_that_changes_after_its_header_was_read_is_refused(tmp_path):
    save_file({"a": torch.ones(4)}, path := tmp_path / "a.safetensors")
    (source,) = find_tensors([path])
    save_file({"a": torch.ones(5)}, path)
    with pytest.raises(hixl.UsageError, match="changed while tensor 'a' was being read"):
        source.fill(np.empty(4, "float32"))


def test_publishing_a_checkpoint_needs_no_pytorch(name, sharded, start_process):
    process = start_process()
    process.run(f"(publisher := hixl.weights.Publisher({name!r})).publish({str(sharded)!r})")
    assert is_whole(attach(name)) and process("'torch' in sys.modules") is False


def test_a_file_that_cannot_be_mapped_is_refused_by_name(name, start_process, tmp_path):
    (path := tmp_path / "huge.safetensors").touch()
    os.truncate(path, 1 << 40)
    process = start_process()
    process.run("import resource; resource.setrlimit(resource.RLIMIT_AS, (1 << 38, 1 << 38))")
    assert process(f"hixl.weights.Publisher({name!r}).publish({str(path)!r})") == "UsageError"
    assert f"cannot map {path}" in process("last_error")
