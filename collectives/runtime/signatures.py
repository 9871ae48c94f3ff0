"""What all ranks must agree on in a call, and the error that says how they differ.

Only a digest of it crosses with each call. The ranks compare the rest once the digests differ.
"""

import hashlib
from functools import lru_cache
from typing import Any, NamedTuple

from collectives.runtime.group import Group
from hixl._native import CollectiveCall, ElementType
from hixl.base.arrays import DType, dtype_name, never_compiled
from hixl.base.codec import Codec
from hixl.base.phrases import name_difference
from hixl.errors import MismatchError, UsageError
from hixl.streams.kernel import Kernel, kernel_name
from hixl.streams.reductions import Op, Stage, find_kernel

_MAX_DTYPE_CHARACTERS = 24  # in a message's envelope; a longer name ends in its digest
_ROOTED = {"broadcast", "reduce", "gather", "scatter", "broadcast_value", "gather_values"}
_OF_ROWS = {"all_gather_v", "all_to_all_v"}


class Signature(NamedTuple):
    """A field that the operation lacks is empty."""

    operation: str
    dtype: str = ""
    count: str = ""  # type: ignore[assignment]
    op: str = ""
    root: str = ""
    row_shape: str = ""


class Report(NamedTuple):
    signature: tuple[str, ...]
    misfit: str  # if the rank's `out` has turned out to be of the wrong size


_CODEC = Codec(Report)


@never_compiled
def element_type(dtype: DType, op: Op | None) -> ElementType:
    """With no `op`, for data that is only moved."""
    if not (op is None or isinstance(op, str | Kernel) or callable(op)):
        raise UsageError(
            f"op must be a name or a kernel, not {type(op).__name__}; an output goes in out="
        )
    return _element_type(dtype, op)


def explain_mismatch(group: Group, call: CollectiveCall) -> MismatchError:
    """Every rank of the group must call this."""
    own = _signature_of(call, group.steps.operation)
    reports = group.exchange("calls", _CODEC.encode(Report(own, _misfit(call, group.rank))))
    signatures, misfits = zip(*map(_CODEC.decode, reports), strict=True)
    lines = []
    for index, field in enumerate(Signature._fields):
        values = {rank: each[index] for rank, each in enumerate(signatures) if each[index]}
        if listed := name_difference(values):
            lines.append(f"  {field}: {listed}")
    if not lines and any(misfits):
        return MismatchError(next(filter(None, misfits)))
    given = list(own._asdict().items())[1:]
    group.journal.describe_call(", ".join(f"{field} {value}" for field, value in given if value))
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
    if call.name in _OF_ROWS:
        return Signature(operation, dtype, row_shape=str(array.shape[1:]))
    count = str(tuple(call.counts) or call.count)
    return Signature(operation, dtype, count, _op_name(call.op), root)


def _misfit(call: CollectiveCall, rank: int) -> str:
    out = call.target
    if call.name not in _OF_ROWS or out is None or out.nbytes == call.result_bytes:
        return ""
    needed = call.result_bytes // out.itemsize
    return f"{call.name}: rank {rank}'s out has {out.size} elements, but its result has {needed}"
