"""PyTorch's process group on a communicator. Each method is one or more of its blocking calls."""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from collectives.api.communicator import Communicator
from collectives.runtime.supervisor import Messages
from collectives.torch.forming import WORLD, form, hang_up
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
            self._comm = form(options)
        except HixlError as error:
            raise for_torch(error) from None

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
        self._comm.close()
        if self._comm._group.name == WORLD:
            hang_up()

    def abort(self) -> None:
        self._comm.abort("PyTorch aborted its process group")

    def set_timeout(self, timeout: timedelta) -> None:
        self._comm.timeout_s = timeout.total_seconds()

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Like any wait of ours that times out, it names all who are late, on every rank."""
        opts = dist.BarrierOptions()
        opts.timeout = timeout or opts.timeout
        self.barrier(opts).wait()

    def barrier(self, opts: Any = None) -> TorchWork:
        comm, limit_s = self._comm, opts.timeout.total_seconds() if opts else 0

        def within_limit() -> None:
            usual_s, comm.timeout_s = comm.timeout_s, limit_s
            try:
                comm.barrier()
            finally:
                comm.timeout_s = usual_s

        return self._run(opts, [], within_limit if limit_s > 0 else comm.barrier)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = 0) -> TorchWork:
        tensors, root = _listed(tensors), getattr(opts, "rootRank", opts)
        return self._each(opts, tensors, lambda each: self._comm.broadcast(each, root), tensors)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> TorchWork:
        def run() -> None:
            for tensor in tensors:
                source, op = _reducing(array := _array(tensor), opts)
                self._comm.all_reduce(source, op, out=array)

        if len(tensors := _listed(tensors)) == 1 and _is_plain_and_async(opts):
            start = self._comm.nonblocking.all_reduce
            return _started(tensors, lambda array: start(*_reducing(array, opts)))
        return self._run(opts, tensors, run)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> TorchWork:
        def run(array: Array) -> None:
            self._comm.reduce(*_reducing(array, opts), root=opts.rootRank, out=array)

        return self._each(opts, tensors, run, tensors)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        def run(target: Array, source: Array) -> None:
            self._comm.all_gather(source, out=target)

        return self._each(opts, outputs, run, outputs, inputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> TorchWork:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        def run(target: Array, source: Array) -> None:
            self._comm.reduce_scatter(*_reducing(source.reshape(-1), opts), out=target)

        return self._each(opts, outputs, run, outputs, inputs)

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
                self._comm.all_to_all(source, out=target)
            else:
                rows = input_splits or [len(source) // self._comm.size] * self._comm.size
                counts = [count * math.prod(source.shape[1:]) for count in rows]
                self._comm.all_to_all_v(source.reshape(-1), counts, out=target)

        return self._each(opts, [output], run, [output], [input])

    # Lists of tensors, one for each rank, cross as one array.

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> TorchWork:
        def run() -> None:
            for targets, source in zip(outputs, map(_array, inputs), strict=True):
                is_even = len({each.numel() for each in targets}) == 1
                gather = self._comm.all_gather if is_even else self._comm.all_gather_v
                _deal(gather(source.reshape(-1)), targets)

        return self._run(opts, [each for targets in outputs for each in targets], run)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> TorchWork:
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> TorchWork:
        targets = [each for listed in outputs for each in listed]

        def run() -> None:
            if (gathered := self._comm.gather(_array(inputs[0]), opts.rootRank)) is not None:
                _deal(gathered, targets)

        return self._run(opts, targets, run)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> TorchWork:
        def run(target: Array) -> None:
            whole = _joined(inputs[0]) if self._comm.rank == opts.rootRank else None
            self._comm.scatter(whole, opts.rootRank, out=target)

        return self._each(opts, outputs, run, outputs)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None
    ) -> TorchWork:
        def run() -> None:
            for target, sources in zip(map(_array, outputs), inputs, strict=True):
                source, op = _reducing(_joined(sources), opts)
                counts = [each.numel() for each in sources]
                self._comm.reduce_scatter_v(source, counts, op, out=target)

        return self._run(opts, outputs, run)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> TorchWork:
        def run() -> None:
            counts = [each.numel() for each in inputs]
            _deal(self._comm.all_to_all_v(_joined(inputs), counts), outputs)

        return self._run(opts, outputs, run)

    # Never blocking, since batch_isend_irecv issues them one by one.

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> TorchWork:
        return _started(tensors, lambda array: self._comm.nonblocking.send(array, peer, tag))

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> TorchWork:
        return _started(tensors, lambda array: self._comm.nonblocking.recv(array, peer, tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> TorchWork:
        return _started(tensors, lambda array: self._comm.nonblocking.recv_any(array, tag))

    def _each(
        self, opts: Any, results: Tensors, action: Callable[..., Any], *lists: Tensors
    ) -> TorchWork:
        """Call `action` on the arrays of the first of each list, then of the second, and so on."""

        def run() -> None:
            for tensors in zip(*lists, strict=True):
                action(*map(_array, tensors))

        return self._run(opts, results, run)

    def _run(self, opts: Any, results: Tensors, action: Callable[[], Any]) -> TorchWork:
        try:
            if getattr(opts, "asyncOp", True):
                return TorchWork(self._comm._supervisor.backlog.add(action), list(results))
            action()
        except HixlError as error:
            raise for_torch(error) from None
        return TorchWork(None, list(results))


def communicator_of(group: Any = None) -> Communicator:
    """The one beneath a process group, by default the world, as for `ExpertParallel`."""
    if not isinstance(group := group or dist.group.WORLD, HixlGroup):
        raise UsageError("that is no process group of the backend 'hixl'")
    return group._comm


def _started(tensors: Tensors, start: Callable[[Array], Work]) -> TorchWork:
    try:
        if isinstance(work := start(_array(tensors[0])), Messages):
            work.hold_deadline()  # as with Gloo, only a wait can time out
        return TorchWork(work, list(tensors))
    except HixlError as error:
        raise for_torch(error) from None


def _array(tensor: Tensor) -> Array:
    if tensor.layout is not torch.strided:
        raise UsageError(f"only dense tensors can be sent, and this is {tensor.layout}")
    return as_array(tensor)


def _listed(tensors: Tensors | Tensor) -> Tensors:
    """DDP's `join` passes a bare one."""
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def _is_plain_and_async(opts: Any) -> bool:
    """A premultiplied sum is not plain: it must read its input only when its turn has come."""
    return getattr(opts, "asyncOp", True) and _op_of(opts) != "premultiplied sum"


def _op_of(opts: Any) -> str:
    """`opts` may also be a bare reduction, or None for a sum."""
    reduction = getattr(opts, "reduceOp", opts)
    return "sum" if reduction is None else _OPS[getattr(reduction, "op", reduction)]


def _reducing(source: Array, opts: Any) -> tuple[Array, str]:
    """What to reduce, and how."""
    if (op := _op_of(opts)) != "premultiplied sum":
        return source, op
    factor = float(getattr(opts, "reduceOp", opts).factor)
    return np.asarray(source * factor).astype(source.dtype), "sum"


def _joined(tensors: Tensors) -> Array:
    return np.concatenate([_array(each).reshape(-1) for each in tensors], casting="no")


def _deal(joined: Array, tensors: Tensors) -> None:
    flat, targets, start = joined.reshape(-1), [_array(each) for each in tensors], 0
    if sum(each.size for each in targets) != flat.size or targets[0].dtype != flat.dtype:
        raise UsageError(f"the output tensors do not fit the {flat.size} x {flat.dtype} that came")
    for target in targets:
        target[...] = flat[start : start + target.size].reshape(target.shape)
        start += target.size
