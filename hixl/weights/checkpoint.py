"""Finds the tensors in safetensors files, so that they can be read straight into shared memory.

The safetensors library parses and validates each header. The data is read here, because the library
cannot read into existing memory, and so would need a second copy of each tensor.
"""

import json
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from hixl.base.arrays import Array, DType, as_dtype, bytes_of
from hixl.errors import UsageError
from hixl.weights.manifest import Source

MAX_INDEX_BYTES = 100_000_000  # the format has the same limit for a header
MAX_DIMENSIONS = 64  # NumPy's limit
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
        # Hidden files do not count: macOS keeps a file's attributes in "._NAME" beside it.
        files = sorted(path.glob(f"[!.]*{_INDEX_SUFFIX}")) or sorted(path.glob("[!.]*.safetensors"))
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
    shards: dict[Path, dict[str, Source]] = {}
    for name, shard in _read_weight_map(index).items():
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
    from safetensors import SafetensorError, safe_open  # not at start-up, in every rank

    with path.open("rb") as file:  # the library reports every failure to open as "no such file"
        status = os.fstat(file.fileno())
        try:
            os.close(os.dup(file.fileno()))  # it needs a descriptor of its own
            with safe_open(path, "numpy") as reader:
                slices = {name: reader.get_slice(name) for name in reader.offset_keys()}
        except (OSError, MemoryError) as error:  # the library maps the file, but reads no data
            raise UsageError(f"cannot map {path}: {error}") from None
        except SafetensorError as error:
            cause = "it is a Git LFS pointer" if file.read(8) == b"version " else str(error)
            if "header too large" in cause:
                cause = f"{cause} (the limit is {MAX_INDEX_BYTES:,} bytes)"
            raise UsageError(f"{path} is truncated or not a safetensors file: {cause}") from None

    # The library gives no offsets. But it has checked that the tensors follow each other without
    # gaps, and that the last one ends with the file.
    sources, offset = [], status.st_size
    for name, tensor in reversed(slices.items()):
        shape = tuple(tensor.get_shape())
        dtype = _check_tensor(f"in {path}, tensor {name!r}", tensor.get_dtype(), shape)
        offset -= math.prod(shape) * dtype.itemsize
        fill = partial(_read_into, path, _fingerprint(status), offset, name)
        sources.append(Source(name, dtype, shape, fill, name))
    return {source.name: source for source in reversed(sources)}


def _check_tensor(where: str, dtype: str, shape: tuple[int, ...]) -> DType:
    """Refuse what the format allows but NumPy cannot represent."""
    if dtype not in _DTYPES:
        raise UsageError(f"{where} has dtype {dtype!r}; supported are {', '.join(_DTYPES)}")
    if len(shape) > MAX_DIMENSIONS:
        raise UsageError(f"{where} has more than {MAX_DIMENSIONS} dimensions")
    if math.prod(filter(None, shape)) >= 2**56:  # only an empty tensor gets here
        raise UsageError(f"{where} has the shape {list(shape)}, which is too large")
    return as_dtype(_DTYPES[dtype])


def _read_weight_map(index: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        parsed: dict[str, Any] = {}
        for key, value in pairs:
            if parsed.setdefault(key, value) is not value:
                raise ValueError(f"{key!r} appears twice")
        return parsed

    refusal = f"{index} is not a checkpoint's index"
    if index.stat().st_size > MAX_INDEX_BYTES:
        raise UsageError(f"{refusal}: it is over {MAX_INDEX_BYTES:,} bytes")
    try:
        parsed = json.loads(index.read_bytes(), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the JSON in {index} is damaged: {error}") from None
    match parsed:
        case {"weight_map": dict(weight_map)}:
            return weight_map
    raise UsageError(f"{refusal}: it has no weight_map")


def _read_into(path: Path, fingerprint: object, offset: int, name: str, target: Array) -> None:
    remaining = bytes_of(target)
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(offset)
            while remaining and (count := file.readinto(remaining)):
                remaining = remaining[count:]
            is_same = _fingerprint(os.fstat(file.fileno())) == fingerprint
    except OSError as error:
        raise UsageError(f"cannot read tensor {name!r} from {path}: {error.strerror}") from None
    if remaining or not is_same:
        raise UsageError(f"{path} changed while tensor {name!r} was being read")


def _fingerprint(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
