"""What a process group does apart from its ordinary operations.

The compiled backend and the Python group both use it. The first calls it by name, from `native/`.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist

from collectives.api.communicator import Communicator, runtime_of
from collectives.torch import flight_recorder, futures
from collectives.torch.connect import Membership, join_group
from hixl.base.arrays import DType, as_dtype
from hixl.base.work import Work
from hixl.errors import UsageError, WaitTimeoutError

Tensor = Any

OPS = {
    getattr(dist.ReduceOp.RedOpType, theirs): ours
    for theirs, ours in {
        **{name: name.lower() for name in ("SUM", "AVG", "MIN", "MAX", "BAND", "BOR", "BXOR")},
        "PRODUCT": "prod",
        "PREMUL_SUM": "sum",  # the caller multiplies
    }.items()
}


class GroupControl:
    """A subclass gives the backend another name. The compiled backend has its attributes."""

    backend_name = "hixl"

    def __init__(self, comm: Communicator, group_name: str, leave: Callable[[], None]) -> None:
        """`leave` is called after the communicator has been closed."""
        self.comm, self.group_name, self._runtime = comm, group_name, runtime_of(comm)
        self.core = self._runtime.core
        self._flight_log = flight_recorder.log_for(comm, group_name)
        self.is_recorded = self._flight_log is not None
        futures.watch(self._runtime.group.steps)
        self.shutdown = weakref.finalize(self, _close, comm, leave)
        self.shutdown.atexit = False

    @classmethod
    def join(cls, membership: Membership) -> Self:
        comm, leave = join_group(membership)
        return cls(comm, membership.name, leave)

    def split(self, ranks: Sequence[int], name: str, timeout_s: float) -> Self | None:
        if (comm := self.comm.subgroup(ranks)) is None:
            return None
        comm.timeout_s = timeout_s
        return type(self)(comm, name, lambda: None)

    def merge(self, store: Any, rank: int, size: int, name: str, timeout_s: float) -> Self:
        return self.join(Membership(store, rank, size, name, timeout_s))

    def abort(self) -> None:
        self.comm.abort("PyTorch aborted its process group")

    def synchronize(self) -> None:
        """Wait for the pending collectives and their futures' callbacks, unless called in one."""
        self._runtime.supervisor.wait_for_collectives()
        if self._runtime.is_open():
            self._runtime.group.raise_if_failed()

    def element_type(self, dtype_name: str, op: Any) -> tuple[DType, str | None]:
        """Translate a dtype and a reduction. A dtype that NumPy lacks can still be moved."""
        dtype = getattr(torch, dtype_name)
        if op is not None:
            return as_dtype(dtype), OPS[op]
        with suppress(UsageError):
            return as_dtype(dtype), None
        return np.dtype([(dtype_name, f"V{dtype.itemsize}")]), None

    def record(
        self, operation: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], peer: int
    ) -> Callable[[bool], None]:
        """Begin an entry of the Flight Recorder. The result ends it, given whether it succeeded."""
        assert self._flight_log is not None
        return self._flight_log.record(operation, inputs, outputs, peer)

    def run(self, action: Callable[[], Any], is_async: bool) -> Work | None:
        """Run blocking calls of the communicator, now or on the thread of its backlog."""
        if is_async:
            return self._runtime.supervisor.backlog.add(action)
        action()
        return None

    def barrier(self, timeout_s: float, is_async: bool) -> Work | None:
        def within_timeout() -> None:
            self._runtime.group.step_timeout_s = timeout_s
            try:
                self.comm.barrier()
            finally:
                self._runtime.group.step_timeout_s = None

        return self.run(within_timeout, is_async)

    def monitored_barrier(self, timeout_s: float) -> None:
        """A negative timeout is the group's. Programs match the start of Gloo's errors."""
        if timeout_s == 0:
            raise WaitTimeoutError(
                f"Rank {self.comm.rank} timed out in monitoredBarrier: the timeout is 0"
            )
        try:
            self.barrier(timeout_s if timeout_s > 0 else self.comm.timeout_s, False)
        except WaitTimeoutError as error:
            late = f"Rank{'s' * (len(error.ranks) > 1)} {', '.join(map(str, error.ranks))}"
            message = f"{late} failed to pass monitoredBarrier: {error}"
            raise WaitTimeoutError(message, error.ranks) from None

    def all_reduce_sparse(self, tensors: Sequence[Tensor], op: Any, is_async: bool) -> Work | None:
        if op != dist.ReduceOp.RedOpType.SUM:
            raise UsageError(f"sparse tensors can only be reduced with SUM, not {op.name}")
        if not all(tensor.is_sparse for tensor in tensors):
            raise UsageError("one list has both sparse and dense tensors")
        return self.run(partial(self._sum_sparse, tensors), is_async)

    @torch.no_grad()
    def _sum_sparse(self, tensors: Sequence[Tensor]) -> None:
        """All ranks add the same entries in the same order, so they get the same bits."""
        for tensor in tensors:
            own = tensor.detach().coalesce()
            # The ranks compare the shapes of rows, so this checks that the tensors' shapes agree.
            self.comm.all_gather_v(np.empty((0, *tensor.shape), np.uint8))
            indices = self.comm.all_gather_v(own.indices().T).T
            values = self.comm.all_gather_v(own.values())
            total = torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False)
            tensor.copy_(total.coalesce())


def _close(comm: Communicator, leave: Callable[[], None]) -> None:
    comm.close()
    futures.forget(runtime_of(comm).group.steps)
    leave()


def control_of(group: Any) -> GroupControl | None:
    """The control of a process group, or None if it has no backend of hixl's."""
    backends = [group]
    if isinstance(group, dist.ProcessGroup):
        backends += map(group._get_backend, group._device_types)  # noqa: SLF001  (no public name)
    for backend in backends:
        control = getattr(getattr(backend, "wrapped_pg", backend), "control", None)
        if isinstance(control, GroupControl):
            return control
    return None
