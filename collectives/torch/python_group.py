"""A process group in Python, for hosts on which the C++ backend cannot be compiled.

It must make the same calls of the core as `native/operations.cpp`, since a group may have ranks of
both kinds. An asynchronous collective makes them on the thread of the communicator's backlog.
"""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from collectives.runtime.handles import MessagesWork
from collectives.torch.control import OPS, GroupControl
from collectives.torch.work import PythonWork, for_torch
from hixl._native import all_gather_v, all_to_all_v
from hixl.base.arrays import Array, as_array
from hixl.base.work import Work
from hixl.errors import HixlError, UsageError

Tensor = Any
Tensors = Sequence[Tensor]

_Op = dist.ReduceOp.RedOpType


class PythonGroup(dist.ProcessGroup):
    def __init__(self, control: GroupControl) -> None:
        super().__init__(control.comm.rank, control.comm.size)
        self.control, self.comm = control, control.comm
        self._name, self._description = control.group_name, ""

    def getBackendName(self) -> str:
        return self.control.backend_name

    def getGroupName(self) -> Any:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def shutdown(self) -> None:
        self.control.shutdown()

    def abort(self) -> None:
        self.control.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        self.comm.timeout_s = timeout.total_seconds()

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """`wait_all_ranks` is ignored: a timeout always names all late ranks, on every rank."""
        timeout_s = -1 if timeout is None else timeout.total_seconds()
        self._issue([], partial(self.control.monitored_barrier, timeout_s))

    def barrier(self, opts: Any = None) -> PythonWork:
        if opts and (timeout_s := opts.timeout.total_seconds()) > 0:
            return self._issue([], partial(self.control.barrier, timeout_s, opts.asyncOp))
        return self._run(opts, [], self.comm.barrier)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = 0) -> PythonWork:
        tensors, root = _as_list(tensors), getattr(opts, "rootRank", opts)
        return self._run_each(opts, tensors, lambda each: self.comm.broadcast(each, root), tensors)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> PythonWork:
        def run() -> None:
            for tensor in tensors:
                source, op = _reduction_arguments(array := _array(tensor), opts)
                self.comm.all_reduce(source, op, out=array)

        if (tensors := _as_list(tensors)) and tensors[0].is_sparse:
            arguments = tensors, _op_of(opts), _is_async(opts)
            return self._issue(tensors, partial(self.control.all_reduce_sparse, *arguments))
        # A premultiplied sum may read its input only after earlier calls have ended.
        if len(tensors) == 1 and _is_async(opts) and _op_of(opts) != _Op.PREMUL_SUM:
            start = self.comm.nonblocking.all_reduce
            return self._start(tensors, lambda array: start(*_reduction_arguments(array, opts)))
        return self._run(opts, tensors, run)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> PythonWork:
        def run(array: Array) -> None:
            self.comm.reduce(*_reduction_arguments(array, opts), root=opts.rootRank, out=array)

        return self._run_each(opts, tensors, run, tensors)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> PythonWork:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> PythonWork:
        def run(target: Array, source: Array) -> None:
            self.comm.all_gather(source, out=target)

        return self._run_each(opts, outputs, run, outputs, inputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> PythonWork:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> PythonWork:
        def run(target: Array, source: Array) -> None:
            self.comm.reduce_scatter(*_reduction_arguments(source.reshape(-1), opts), out=target)

        return self._run_each(opts, outputs, run, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> PythonWork:
        def split(array: Array, splits: Sequence[int]) -> list[int]:
            rows = splits or [len(array) // self.comm.size] * self.comm.size
            return [count * math.prod(array.shape[1:]) for count in rows]

        def run(target: Array, source: Array) -> None:
            if not output_splits and not input_splits:
                self.comm.all_to_all(source, out=target)
            else:
                counts, expected = split(source, input_splits), split(target, output_splits)
                flat = target.reshape(-1)  # a copy, unless the target is contiguous
                all_to_all_v(self.control.core, source.reshape(-1), counts, expected, flat, None)
                if not target.flags.c_contiguous:
                    target[...] = flat.reshape(target.shape)

        return self._run_each(opts, [output], run, [output], [input])

    # A list with one tensor for each rank is sent as one array.

    def allgather(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> PythonWork:
        def run() -> None:
            for targets, source in zip(outputs, map(_array, inputs), strict=True):
                counts, flat = _counts(targets), source.reshape(-1)
                if len(set(counts)) == 1:
                    joined = self.comm.all_gather(flat)
                else:
                    joined = np.empty(sum(counts), source.dtype)
                    all_gather_v(self.control.core, flat, None, counts, joined, None)
                _copy_into(joined, targets)

        return self._run(opts, [each for targets in outputs for each in targets], run)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> PythonWork:
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> PythonWork:
        targets = [each for listed in outputs for each in listed]

        def run() -> None:
            if (gathered := self.comm.gather(_array(inputs[0]), opts.rootRank)) is not None:
                _copy_into(gathered, targets)

        return self._run(opts, targets, run)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> PythonWork:
        def run(target: Array) -> None:
            whole = _concatenate(inputs[0]) if self.comm.rank == opts.rootRank else None
            self.comm.scatter(whole, opts.rootRank, out=target)

        return self._run_each(opts, outputs, run, outputs)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None
    ) -> PythonWork:
        def run() -> None:
            for target, sources in zip(map(_array, outputs), inputs, strict=True):
                source, op = _reduction_arguments(_concatenate(sources), opts)
                self.comm.reduce_scatter_v(source, _counts(sources), op, out=target)

        return self._run(opts, outputs, run)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> PythonWork:
        def run() -> None:
            source, expected = _concatenate(inputs), _counts(outputs)
            joined = np.empty(sum(expected), source.dtype)
            all_to_all_v(self.control.core, source, _counts(inputs), expected, joined, None)
            _copy_into(joined, outputs)

        return self._run(opts, outputs, run)

    # These never block, because batch_isend_irecv calls them one after another.

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> PythonWork:
        return self._start(tensors, lambda array: self.comm.nonblocking.send(array, peer, tag))

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> PythonWork:
        return self._start(tensors, lambda array: self.comm.nonblocking.recv(array, peer, tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> PythonWork:
        return self._start(tensors, lambda array: self.comm.nonblocking.recv_any(array, tag))

    def _run_each(
        self, opts: Any, results: Tensors, action: Callable[..., Any], *lists: Tensors
    ) -> PythonWork:
        """Call `action` on the first tensor of each list (as arrays), then the second, etc."""

        def run() -> None:
            for tensors in zip(*lists, strict=True):
                action(*map(_array, tensors))

        return self._run(opts, results, run)

    def _run(self, opts: Any, results: Tensors, action: Callable[[], Any]) -> PythonWork:
        return self._issue(results, partial(self.control.run, action, _is_async(opts)))

    def _start(self, tensors: Tensors, start: Callable[[Array], Work]) -> PythonWork:
        def issue() -> Work:
            if isinstance(work := start(_array(tensors[0])), MessagesWork):
                work.suspend_timeout()  # as with Gloo, the timeout starts at `wait`
            return work

        return self._issue(tensors, issue)

    def _issue(self, results: Tensors, issue: Callable[[], Work | None]) -> PythonWork:
        try:
            return PythonWork(self.control.core, issue(), list(results))
        except HixlError as error:
            raise for_torch(error) from None


def _array(tensor: Tensor) -> Array:
    if tensor.layout is not torch.strided:
        raise UsageError(f"only dense tensors can be sent, and this is {tensor.layout}")
    return as_array(tensor)


def _as_list(tensors: Tensors | Tensor) -> Tensors:
    """DDP's `join` passes a tensor in place of a list."""
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _op_of(opts: Any) -> Any:
    """`opts` is an options object, a `ReduceOp`, or None for a sum."""
    reduction = getattr(opts, "reduceOp", opts)
    return _Op.SUM if reduction is None else getattr(reduction, "op", reduction)


def _reduction_arguments(source: Array, opts: Any) -> tuple[Array, str]:
    """The array to reduce, and the name of the reduction."""
    if (op := _op_of(opts)) == _Op.PREMUL_SUM:
        factor = float(getattr(opts, "reduceOp", opts).factor)
        source = np.asarray(source * factor).astype(source.dtype)
    return source, OPS[op]


def _counts(tensors: Tensors) -> list[int]:
    return [each.numel() for each in tensors]


def _concatenate(tensors: Tensors) -> Array:
    return np.concatenate([_array(each).reshape(-1) for each in tensors], casting="no")


def _copy_into(joined: Array, tensors: Tensors) -> None:
    flat, targets, start = joined.reshape(-1), [_array(each) for each in tensors], 0
    if sum(each.size for each in targets) != flat.size or targets[0].dtype != flat.dtype:
        raise UsageError(f"the output tensors do not fit the received {flat.size} x {flat.dtype}")
    for target in targets:
        target[...] = flat[start : start + target.size].reshape(target.shape)
        start += target.size
