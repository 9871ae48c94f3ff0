"""A call: one collective with its sizes fixed, checked and compiled once, then run many times."""

import hashlib
import sys
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from collectives.arguments import as_rank
from collectives.executors.composite import NativePlan
from collectives.executors.elements import Elements
from collectives.group import Group
from collectives.links import Links
from collectives.phrases import name_difference
from collectives.plans import algorithms
from collectives.plans.model import Link, Plan
from hixl._native import Repeater, overlap
from hixl.arrays import Array, DType, as_dtype, never_compiled
from hixl.errors import MismatchError, UsageError
from hixl.reductions import Op
from hixl.streams.kernel import Kernel, kernel_name
from hixl.wire import Protocol

_MAX_CACHED_CALLS = 512
_BYTE = np.dtype(np.uint8)
_REDUCING = {"all_reduce", "reduce", "reduce_scatter", "reduce_scatter_v", "barrier"}
_ROOTED = {"broadcast", "reduce", "gather", "scatter"}
_REPEATED = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "barrier"}


class Signature(NamedTuple):
    """What all ranks must agree on. A field that the operation lacks is empty."""

    operation: str
    dtype: str = ""
    count: str = ""  # type: ignore[assignment]
    op: str = ""
    root: str = ""
    row_shape: str = ""


_PROTOCOL = Protocol(Signature)


class Call:
    def __init__(
        self,
        group: Group,
        links: Links,
        repeater: Repeater,
        signature: Signature,
        plan: Plan,
        elements: Elements,
        in_place_offset: int | None,
    ) -> None:
        """The plan is safe with the input `in_place_offset` bytes into the output."""
        self._group, self._in_place_offset = group, in_place_offset
        self._repeater, self._journal = repeater, group.journal
        self._shared_bytes = (
            _shared_bytes(plan, elements, group.rank) if self._journal.drill else []
        )
        self._elements = elements  # keeps a user's kernel alive for the native program
        self._name = (
            sys.intern(signature.operation),
            int(signature.root) if signature.root else signature.op,
        )
        self._signature = _PROTOCOL.encode(signature)
        digest = int.from_bytes(hashlib.blake2b(self._signature, digest_size=8).digest()) | 1
        self._execute = run = links.executor.compile(plan, elements, digest)
        shortcut = (run.program, run.digest, run.length) if isinstance(run, NativePlan) else None
        self._for_repeating = never_compiled(run), shortcut

    def run(self, source: Array | None, target: Array | None, result: Any = None) -> Any:
        """Returns `result`. An array that the plan cannot use in place is copied."""
        if source is not None and not source.flags.c_contiguous:
            source = source.copy()
        if target is not None and not target.flags.c_contiguous:
            staged = np.empty(target.shape, target.dtype)
            self.run(source, staged)
            target[...] = staged
            return result
        offset = 0 if source is target else overlap(source, target)
        if offset is not None and offset != self._in_place_offset and source is not None:
            source = source.copy()
        entry, is_drilled = self._group.steps.entry, self._journal.drill is not None
        entry.nbytes = max(
            0 if source is None else source.nbytes, 0 if target is None else target.nbytes
        )
        if is_drilled:
            source = None if source is None else self._journal.inspect(source)
            self._journal.expect(self._shared_bytes)
        if not self._execute(source, target):
            self.raise_mismatch()
        if self._name[0] in _REPEATED and not is_drilled:
            self._repeater.remember(*self._name, source, target, self, *self._for_repeating)
        return result

    def raise_mismatch(self) -> NoReturn:
        """Only digests have crossed so far. Every rank is here, so they can compare in full."""
        group = self._group
        signatures = [_PROTOCOL.decode(each) for each in group.exchange("calls", self._signature)]
        own = signatures[group.rank]._asdict().items()
        group.journal.describe_call(", ".join(f"{k} {v}" for k, v in list(own)[1:] if v))
        lines = [
            f"the ranks of group {group.name!r} made different calls at step {group.steps.begun}"
        ]
        for index, field in enumerate(Signature._fields):
            values = {rank: each[index] for rank, each in enumerate(signatures) if each[index]}
            if listed := name_difference(values):
                lines.append(f"  {field}: {listed}")
        raise MismatchError("\n".join(lines))


def _shared_bytes(plan: Plan, elements: Elements, rank: int) -> list[tuple[int, int]]:
    """What the rank reads through shared memory: pairs of a peer and a number of bytes."""
    moves = [move for each in plan.rounds if each.link is Link.SHM for move in each.moves]
    return [
        (peer, move.length * elements.itemsize)
        for move in moves
        if rank in move.targets
        for peer in move.sources
    ]


class Calls:
    """Builds the calls of one group, and keeps the latest."""

    def __init__(self, group: Group, links: Links, repeater: Repeater, strict_order: bool) -> None:
        self._repeater = repeater
        self._group, self._links, self._strict = group, links, strict_order
        self._get = lru_cache(_MAX_CACHED_CALLS)(self._build)
        self.preamble = lru_cache(_MAX_CACHED_CALLS)(self._build_preamble)

    @never_compiled
    def get(
        self, operation: str, dtype: DType, count: Any, op: Op = "", root: int | None = None
    ) -> Call:
        """`count` is in elements. An uneven operation gives it by rank, or by pair of ranks."""
        if not isinstance(op, str | Kernel) and not callable(op):
            raise UsageError(
                f"op must be a name or a kernel, not {type(op).__name__}; an output goes in out="
            )
        if operation in _ROOTED:
            root = as_rank("root", root, self._group.size)
        return self._get(operation, dtype, count, op, root)

    def barrier(self) -> Call:
        return self.get("barrier", _BYTE, 0, "max")

    def close(self) -> None:
        self._repeater.forget()
        self._get.cache_clear()
        self.preamble.cache_clear()

    def _build(self, operation: str, dtype: DType, count: Any, op: Op, root: int | None) -> Call:
        self._group.raise_if_failed()
        dtype = as_dtype(dtype)
        elements = Elements.reduced_by(op, dtype) if operation in _REDUCING else Elements()
        # Data that is only moved is planned in bytes.
        lengths = (np.array(count, np.int64) * (dtype.itemsize // elements.itemsize)).tolist()
        plan, offset = self._plan(operation, lengths, elements.itemsize, root or 0)
        op_name = op if isinstance(op, str) else kernel_name(op)
        signature = Signature(
            operation, str(dtype), str(count), op_name, "" if root is None else str(root)
        )
        offset = None if offset is None else offset * elements.itemsize
        return Call(self._group, self._links, self._repeater, signature, plan, elements, offset)

    def _build_preamble(self, signature: Signature, count: int) -> Call:
        """Gathers `count` int64 from each rank: the sizes for the uneven call that follows."""
        plan, _ = self._plan("all_gather", 8 * count, 1, 0)
        return Call(self._group, self._links, self._repeater, signature, plan, Elements(), None)

    def _plan(self, operation: str, n: Any, itemsize: int, root: int) -> tuple[Plan, int | None]:
        """The plan, and how many elements into the output it allows this rank's input to lie."""
        topology, rank, strict = self._links.topology, self._group.rank, self._strict
        by_rank = [n] * topology.size if isinstance(n, int) else n
        match operation:
            case "barrier":
                return algorithms.barrier(topology), 0
            case "all_reduce":
                return algorithms.all_reduce(topology, n, itemsize, strict), 0
            case "reduce":
                return algorithms.reduce(topology, n, root, strict), 0
            case "reduce_scatter" | "reduce_scatter_v":
                return algorithms.reduce_scatter(topology, by_rank, strict), -sum(by_rank[:rank])
            case "all_gather" | "all_gather_v":
                return algorithms.all_gather(topology, by_rank), sum(by_rank[:rank])
            case "broadcast":
                return algorithms.broadcast(topology, n, root), 0
            case "gather":
                return algorithms.gather(topology, n, root), rank * n
            case "scatter":
                return algorithms.scatter(topology, n, root), -rank * n
            case "all_to_all":
                return algorithms.all_to_all(topology, [by_rank] * topology.size), 0
            case "all_to_all_v":
                return algorithms.all_to_all(topology, n), None
        raise AssertionError(operation)
