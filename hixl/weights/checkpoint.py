"""Finding the tensors in safetensors files, so that they can be read straight into shared memory.

A file holds its header's length in 8 bytes, the header as JSON, and then the data. The safetensors
package would copy each tensor once more, and cannot say which one a truncated file lacks.
"""

import json
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from hixl.base.arrays import Array, as_dtype, bytes_of
from hixl.errors import UsageError
from hixl.weights.manifest import Source

MAX_JSON_BYTES = 100_000_000  # the format's own limit
MAX_DIMENSIONS = 64  # NumPy's
_INDEX_SUFFIX = ".safetensors.index.json"
_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}


def find_tensors(paths: Sequence[Path]) -> list[Source]:
    """Each path is a file, the index of a sharded checkpoint, or a folder with either."""
    found: dict[str, tuple[Source, Path]] = {}
    try:
        for file, source in (pair for path in paths for pair in _in_path(path)):
            if source.name in found:
                first = found[source.name][1]
                raise UsageError(f"tensor {source.name!r} is in both {first} and {file}")
            found[source.name] = source, file
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    return [source for source, _ in found.values()]


def _in_path(path: Path) -> Iterator[tuple[Path, Source]]:
    if path.is_dir():
        files = sorted(path.glob(f"*{_INDEX_SUFFIX}")) or sorted(path.glob("*.safetensors"))
        if not files:
            raise UsageError(f"{path} holds no .safetensors file")
        for file in files:
            yield from _in_path(file)
    elif path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file")
    elif path.suffix == ".json":
        yield from _in_shards(path)
    else:
        yield from ((path, source) for source in _in_file(path).values())


def _in_shards(index: Path) -> Iterator[tuple[Path, Source]]:
    if index.stat().st_size > MAX_JSON_BYTES:
        raise UsageError(
            f"{index} is not a checkpoint's index: it is over {MAX_JSON_BYTES:,} bytes"
        )
    weight_map = _parse_object(index.read_bytes(), index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UsageError(f"{index} is not a checkpoint's index: it has no weight_map")
    shards: dict[Path, dict[str, Source]] = {}
    for name, shard in weight_map.items():
        is_text = isinstance(shard, str) and shard.isprintable()
        if not is_text or shard.startswith("/") or ".." in PurePosixPath(shard).parts:
            raise UsageError(f"{index} puts tensor {name!r} in {shard!r}, not in a file beside it")
        path = index.parent / shard
        if path not in shards:
            if not path.is_file():
                raise UsageError(f"tensor {name!r} should be in {path}, which is missing")
            shards[path] = _in_file(path)
        if name not in shards[path]:
            raise UsageError(f"tensor {name!r} should be in {path}, but is not")
        yield path, shards[path][name]


def _in_file(path: Path) -> dict[str, Source]:
    with path.open("rb") as file:
        status, opening = os.fstat(file.fileno()), file.read(8)
        length = int.from_bytes(opening, "little")
        if len(opening) < 8 or length > MAX_JSON_BYTES:
            why = f"it does not begin with a header of up to {MAX_JSON_BYTES:,} bytes"
            why = "it is a Git LFS pointer" if opening == b"version " else why
            raise UsageError(f"{path} is not a safetensors file; {why}")
        if 8 + length > status.st_size:
            raise UsageError(f"{path} is truncated: it ends within its header")
        header = _parse_object(file.read(length), path)
    header.pop("__metadata__", None)

    sources, start, end_so_far = {}, 8 + length, 0
    entries = sorted(_parse_entry(name, entry, path) for name, entry in header.items())
    for begin, end, name, dtype, shape in entries:
        if start + end > status.st_size:
            raise UsageError(
                f"{path} is truncated: tensor {name!r} ends at byte {start + end}, "
                f"but the file has {status.st_size}"
            )
        if begin < end_so_far:
            raise UsageError(f"in {path}, tensor {name!r} overlaps the one before it")
        fill = partial(_read_into, path, _fingerprint(status), start + begin, name)
        sources[name], end_so_far = Source(name, as_dtype(dtype), shape, fill, name), end
    return sources


def _parse_object(text: bytes, path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        parsed: dict[str, Any] = {}
        for key, value in pairs:
            if parsed.setdefault(key, value) is not value:
                raise ValueError(f"{key!r} appears twice")
        return parsed

    try:
        parsed = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the JSON in {path} is damaged: {error}") from None
    if not isinstance(parsed, dict):
        raise UsageError(f"the JSON in {path} is not an object")
    return parsed


def _parse_entry(name: str, entry: Any, path: Path) -> tuple[int, int, str, str, tuple[int, ...]]:
    where = f"in {path}, tensor {name!r}"
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]}:
            if len(shape) > MAX_DIMENSIONS:
                raise UsageError(f"{where} has more than {MAX_DIMENSIONS} dimensions")
            if not all(type(n) is int and n >= 0 for n in (*shape, begin, end)):
                raise UsageError(f"{where} has an impossible shape or data_offsets")
        case _:
            raise UsageError(f"{where} lacks a dtype, a shape or two data_offsets")
    if dtype not in _DTYPES:
        raise UsageError(f"{where} has dtype {dtype!r}; these work: {', '.join(_DTYPES)}")
    nbytes = math.prod(shape) * as_dtype(_DTYPES[dtype]).itemsize
    if nbytes != end - begin or math.prod(filter(None, shape)) >= 2**56:
        raise UsageError(f"{where} is {dtype}{shape}, which does not fill its {end - begin} bytes")
    return begin, end, name, _DTYPES[dtype], tuple(shape)


def _read_into(path: Path, fingerprint: object, offset: int, name: str, target: Array) -> None:
    room = bytes_of(target)
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(offset)
            while room and (count := file.readinto(room)):
                room = room[count:]
            is_same = _fingerprint(os.fstat(file.fileno())) == fingerprint
    except OSError as error:
        raise UsageError(f"cannot read tensor {name!r} from {path}: {error.strerror}") from None
    if room or not is_same:
        raise UsageError(f"{path} changed while tensor {name!r} was being read")


def _fingerprint(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
