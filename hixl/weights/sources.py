"""Turns what the user passes to `publish` into a list of sources."""

import os
from collections.abc import Generator, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hixl.base.arrays import Array, DType, as_dtype
from hixl.errors import UsageError
from hixl.weights.checkpoint import find_tensors
from hixl.weights.copying import can_cast, copy_values
from hixl.weights.manifest import Source
from hixl.weights.modules import is_module, plain_names
from hixl.weights.slices import Box, as_local

_SAMPLE_SIZE = 64


def as_sources(weights: Any, dtype: Any) -> list[Source]:
    buffers = set()  # they may differ between the replicas of a model, as running means do
    if hasattr(weights, "state_dict"):
        module = getattr(weights, "_orig_mod", weights)  # unwraps torch.compile
        weights = module.state_dict()
        if is_module(module):
            own = dict(module.named_buffers(remove_duplicate=False))
            plain = set(plain_names(own).values())
            buffers = {name for name, x in plain_names(weights).items() if x in plain}
    elif isinstance(weights, Generator):  # as from named_parameters()
        weights = dict(weights)
    paths = weights if isinstance(weights, list | tuple) else [weights]
    if isinstance(weights, Mapping):
        sources = [
            x for name, value in weights.items() for x in _from_value(name, value, name in buffers)
        ]
    elif all(isinstance(path, str | os.PathLike) for path in paths):
        sources = find_tensors([Path(path) for path in paths])
    else:
        kind = type(weights).__name__
        raise UsageError(f"weights are a module, a mapping of arrays or a path, not {kind}")
    for source in sources:
        if not isinstance(source.name, str) or not source.name.isprintable():
            raise UsageError(f"a tensor's name is printable text, unlike {source.name!r}")
    if dtype is None:
        return sources
    if not can_cast(as_dtype("float32"), dtype := as_dtype(dtype)):
        raise UsageError(f"dtype must be a floating-point type of at least 16 bits, not {dtype}")
    return [_cast(source, dtype) for source in sources]


def _from_value(name: str, value: Any, may_differ: bool) -> Iterator[Source]:
    array, shape, parts = local = as_local(name, value)
    try:
        if as_dtype(array.dtype).fields:
            raise UsageError("a structured dtype cannot be published")
    except UsageError as error:
        raise UsageError(f"tensor {name!r}: {error}") from None
    if not parts:  # the other ranks must still learn of the tensor
        yield Source(name, array.dtype, shape, len, name, Box((), (0,)))
    for box, in_array in parts:
        values = in_array.of(array)
        sample = None if may_differ else partial(_sample, values)
        fill = partial(copy_values, source=values)
        yield Source(name, array.dtype, shape, fill, (local.identity, box), box, sample)


def _sample(values: Array) -> int:
    positions = np.linspace(0, values.size - 1, _SAMPLE_SIZE).astype(np.int64)
    return xxhash.xxh3_64_intdigest(values.flat[positions].tobytes())


def _cast(source: Source, dtype: DType) -> Source:
    if source.dtype == dtype or not can_cast(source.dtype, dtype):
        return source
    if source.box is not None:  # it is copied from an array, which casts
        return source._replace(dtype=dtype)

    def read_and_cast(target: Array) -> None:
        source.fill(values := np.empty(source.shape, source.dtype))
        copy_values(target, values)

    return source._replace(dtype=dtype, fill=read_and_cast)
