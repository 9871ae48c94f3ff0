"""A PyTorch process group on top of a communicator.

Each collective makes one or more blocking calls of the communicator. An asynchronous collective
makes them on the thread of the communicator's backlog.
"""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from collectives.api.communicator import runtime_of
from collectives.runtime.handles import MessagesWork
from collectives.torch.connect import WORLD, create_communicator, disconnect_all
from collectives.torch.work import TorchWork, for_torch
from hixl.base.arrays import Array, as_array
from hixl.base.work import Work
from hixl.errors import HixlError, UsageError

Tensor = Any
Tensors = Sequence[Tensor]

_OPS = {
    getattr(dist.ReduceOp.RedOpType, theirs): ours
    for theirs, ours in {
        **{name: name.lower() for name in ("SUM", "AVG", "MIN", "MAX", "BAND", "BOR", "BXOR")},
        "PRODUCT": "prod",
        "PREMUL_SUM": "premultiplied sum",
    }.items()
}


class HixlGroup(dist.ProcessGroup):
    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._name, self._description = options.group_id, ""
        try:
            self.comm = create_communicator(options)
        except HixlError as error:
            raise for_torch(error) from None
        self._runtime = runtime_of(self.comm)

    def getBackendName(self) -> str:
        return "hixl"

    def getGroupName(self) -> Any:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def shutdown(self) -> None:
        self.comm.close()
        if self._runtime.group.name == WORLD:
            disconnect_all()

    def abort(self) -> None:
        self.comm.abort("PyTorch aborted its process group")

    def set_timeout(self, timeout: timedelta) -> None:
        self.comm.timeout_s = timeout.total_seconds()

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """`wait_all_ranks` is ignored: a timeout always names all late ranks, on every rank."""
        opts = dist.BarrierOptions()
        opts.timeout = timeout or opts.timeout
        self.barrier(opts).wait()

    def barrier(self, opts: Any = None) -> TorchWork:
        comm, limit_s = self.comm, opts.timeout.total_seconds() if opts else 0

        def within_limit() -> None:
            usual_s, comm.timeout_s = comm.timeout_s, limit_s
            try:
                comm.barrier()
            finally:
                comm.timeout_s = usual_s

        return self._run(opts, [], within_limit if limit_s > 0 else comm.barrier)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = 0) -> TorchWork:
        tensors, root = _as_list(tensors), getattr(opts, "rootRank", opts)
        return self._run_each(opts, tensors, lambda each: self.comm.broadcast(each, root), tensors)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> TorchWork:
        def run() -> None:
            for tensor in tensors:
                source, op = _reduction_arguments(array := _array(tensor), opts)
                self.comm.all_reduce(source, op, out=array)

        if len(tensors := _as_list(tensors)) == 1 and _is_plain_and_async(opts):
            start = self.comm.nonblocking.all_reduce
            return _start(tensors, lambda array: start(*_reduction_arguments(array, opts)))
        return self._run(opts, tensors, run)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> TorchWork:
        def run(array: Array) -> None:
            self.comm.reduce(*_reduction_arguments(array, opts), root=opts.rootRank, out=array)

        return self._run_each(opts, tensors, run, tensors)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        def run(target: Array, source: Array) -> None:
            self.comm.all_gather(source, out=target)

        return self._run_each(opts, outputs, run, outputs, inputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> TorchWork:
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
    ) -> TorchWork:
        def run(target: Array, source: Array) -> None:
            if not output_splits and not input_splits:
                self.comm.all_to_all(source, out=target)
            else:
                rows = input_splits or [len(source) // self.comm.size] * self.comm.size
                counts = [count * math.prod(source.shape[1:]) for count in rows]
                self.comm.all_to_all_v(source.reshape(-1), counts, out=target)

        return self._run_each(opts, [output], run, [output], [input])

    # A list with one tensor for each rank is sent as one array.

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> TorchWork:
        def run() -> None:
            for targets, source in zip(outputs, map(_array, inputs), strict=True):
                is_even = len({each.numel() for each in targets}) == 1
                gather = self.comm.all_gather if is_even else self.comm.all_gather_v
                _copy_into(gather(source.reshape(-1)), targets)

        return self._run(opts, [each for targets in outputs for each in targets], run)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> TorchWork:
        targets = [each for listed in outputs for each in listed]

        def run() -> None:
            if (gathered := self.comm.gather(_array(inputs[0]), opts.rootRank)) is not None:
                _copy_into(gathered, targets)

        return self._run(opts, targets, run)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> TorchWork:
        def run(target: Array) -> None:
            whole = _concatenate(inputs[0]) if self.comm.rank == opts.rootRank else None
            self.comm.scatter(whole, opts.rootRank, out=target)

        return self._run_each(opts, outputs, run, outputs)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None
    ) -> TorchWork:
        def run() -> None:
            for target, sources in zip(map(_array, outputs), inputs, strict=True):
                source, op = _reduction_arguments(_concatenate(sources), opts)
                counts = [each.numel() for each in sources]
                self.comm.reduce_scatter_v(source, counts, op, out=target)

        return self._run(opts, outputs, run)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> TorchWork:
        def run() -> None:
            counts = [each.numel() for each in inputs]
            _copy_into(self.comm.all_to_all_v(_concatenate(inputs), counts), outputs)

        return self._run(opts, outputs, run)

    # These never block, because batch_isend_irecv calls them one after another.

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> TorchWork:
        return _start(tensors, lambda array: self.comm.nonblocking.send(array, peer, tag))

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> TorchWork:
        return _start(tensors, lambda array: self.comm.nonblocking.recv(array, peer, tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> TorchWork:
        return _start(tensors, lambda array: self.comm.nonblocking.recv_any(array, tag))

    def _run_each(
        self, opts: Any, results: Tensors, action: Callable[..., Any], *lists: Tensors
    ) -> TorchWork:
        """Call `action` on the first tensor of each list (as arrays), then the second, etc."""

        def run() -> None:
            for tensors in zip(*lists, strict=True):
                action(*map(_array, tensors))

        return self._run(opts, results, run)

    def _run(self, opts: Any, results: Tensors, action: Callable[[], Any]) -> TorchWork:
        try:
            if getattr(opts, "asyncOp", True):
                return TorchWork(self._runtime.supervisor.backlog.add(action), list(results))
            action()
        except HixlError as error:
            raise for_torch(error) from None
        return TorchWork(None, list(results))


def _start(tensors: Tensors, start: Callable[[Array], Work]) -> TorchWork:
    try:
        if isinstance(work := start(_array(tensors[0])), MessagesWork):
            work.suspend_timeout()  # as with Gloo, the timeout starts at `wait`
        return TorchWork(work, list(tensors))
    except HixlError as error:
        raise for_torch(error) from None


def _array(tensor: Tensor) -> Array:
    if tensor.layout is not torch.strided:
        raise UsageError(f"only dense tensors can be sent, and this is {tensor.layout}")
    return as_array(tensor)


def _as_list(tensors: Tensors | Tensor) -> Tensors:
    """DDP's `join` passes a tensor in place of a list."""
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def _is_plain_and_async(opts: Any) -> bool:
    """A premultiplied sum is not plain: it may read its input only after earlier calls end."""
    return getattr(opts, "asyncOp", True) and _op_of(opts) != "premultiplied sum"


def _op_of(opts: Any) -> str:
    """`opts` is an options object, a `ReduceOp`, or None for a sum."""
    reduction = getattr(opts, "reduceOp", opts)
    return "sum" if reduction is None else _OPS[getattr(reduction, "op", reduction)]


def _reduction_arguments(source: Array, opts: Any) -> tuple[Array, str]:
    """The array to reduce, and the name of the reduction."""
    if (op := _op_of(opts)) != "premultiplied sum":
        return source, op
    factor = float(getattr(opts, "reduceOp", opts).factor)
    return np.asarray(source * factor).astype(source.dtype), "sum"


def _concatenate(tensors: Tensors) -> Array:
    return np.concatenate([_array(each).reshape(-1) for each in tensors], casting="no")


def _copy_into(joined: Array, tensors: Tensors) -> None:
    flat, targets, start = joined.reshape(-1), [_array(each) for each in tensors], 0
    if sum(each.size for each in targets) != flat.size or targets[0].dtype != flat.dtype:
        raise UsageError(f"the output tensors do not fit the received {flat.size} x {flat.dtype}")
    for target in targets:
        target[...] = flat[start : start + target.size].reshape(target.shape)
        start += target.size
