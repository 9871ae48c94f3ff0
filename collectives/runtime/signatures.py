"""A call's signature: the arguments that must be equal on all ranks, and the error if they differ.

Each call sends only a digest of its signature. The ranks exchange their full signatures only after
they have found that the digests differ.
"""

import hashlib
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from collectives.runtime.group import Group
from hixl._native import CollectiveCall, ElementType
from hixl.base.arrays import DType, dtype_name, never_compiled
from hixl.base.codec import Codec
from hixl.base.phrases import name_difference
from hixl.errors import MismatchError, UsageError
from hixl.streams.kernel import Kernel, kernel_name
from hixl.streams.reductions import Op, Stage, find_kernel

_MAX_DTYPE_CHARACTERS = 24  # in a message's header; a longer name is cut and gets a digest
_ROOTED = {"broadcast", "reduce", "gather", "scatter", "broadcast_value", "gather_values"}
_UNEVEN = {"all_gather_v", "all_to_all_v"}


class Signature(NamedTuple):
    """A field is empty if the operation has no such argument."""

    operation: str
    dtype: str = ""
    count: str = ""  # type: ignore[assignment]
    op: str = ""
    root: str = ""
    row_shape: str = ""


class Report(NamedTuple):
    signature: tuple[str, ...]
    out_error: str  # not empty if the rank's `out` does not have the size of the result


_CODEC = Codec(Report)


@never_compiled
def element_type(dtype: DType, op: Op | None) -> ElementType:
    """`op` is None for an operation that only moves data."""
    if not (op is None or isinstance(op, str | Kernel) or callable(op)):
        raise UsageError(
            f"op must be a name or a kernel, not {type(op).__name__}; an output goes in out="
        )
    return _element_type(dtype, op)


def explain_mismatch(group: Group, call: CollectiveCall) -> MismatchError:
    """Exchange the signatures and list their differences. Every rank must call this."""
    own = _signature_of(call, group.steps.operation)
    reports = group.exchange("calls", _CODEC.encode(Report(own, _out_error(call, group.rank))))
    signatures, out_errors = zip(*map(_CODEC.decode, reports), strict=True)
    lines = []
    for index, field in enumerate(Signature._fields):
        values = {rank: each[index] for rank, each in enumerate(signatures) if each[index]}
        if listed := name_difference(values):
            lines.append(f"  {field}: {listed}")
    if not lines and any(out_errors):
        return MismatchError(next(filter(None, out_errors)))
    given = list(own._asdict().items())[1:]
    group.trace.describe_call(", ".join(f"{field} {value}" for field, value in given if value))
    step = group.steps.begun
    title = f"the ranks of group {group.name!r} made different calls at step {step}"
    return MismatchError("\n".join([title, *lines]))


@lru_cache(512)
def _element_type(dtype: DType, op: Op | None) -> ElementType:
    name = dtype_name(dtype)
    kernels = () if op is None else tuple(find_kernel(dtype, op, stage) for stage in Stage)
    digest = hashlib.blake2b(f"{name} {_op_name(op)}".encode(), digest_size=8).digest()
    if len(name) > _MAX_DTYPE_CHARACTERS:
        name = f"{name[:_MAX_DTYPE_CHARACTERS]}... ({digest.hex()})"
    return ElementType(name, int.from_bytes(digest), kernels)


def _op_name(op: Op | None) -> str:
    return "" if op is None else op if isinstance(op, str) else kernel_name(op)


def _signature_of(call: CollectiveCall, operation: str) -> Signature:
    root = str(call.root) if call.name in _ROOTED else ""
    array: Any = call.target if call.source is None else call.source
    if array is None:
        return Signature(operation, root=root)
    dtype = dtype_name(array.dtype)
    if call.name in _UNEVEN:
        return Signature(operation, dtype, row_shape=str(array.shape[1:]))
    count = str(tuple(call.counts) or call.count)
    return Signature(operation, dtype, count, _op_name(call.op), root)


def _out_error(call: CollectiveCall, rank: int) -> str:
    out = call.target
    if call.name not in _UNEVEN or out is None:
        return ""
    sent = [(stop - start) // out.itemsize for start, stop in pairwise(call.out_starts)]
    for peer, (expected, count) in enumerate(zip(call.expected_rows, sent, strict=False)):
        if expected != count:
            cause = f"rank {rank} expects {expected} elements from rank {peer}, which sends {count}"
            return f"{call.name}: {cause}"
    if out.nbytes == call.result_bytes:
        return ""
    needed = call.result_bytes // out.itemsize
    return f"{call.name}: rank {rank}'s out has {out.size} elements, but its result has {needed}"
