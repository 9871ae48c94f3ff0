"""Captures collectives, sends and receives. Each becomes two steps: its start and its wait.

The operators of `c10d` write into their arguments and return a `Work`. Those of `_c10d_functional`
return tensors, which `wait_tensor` waits for.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from collectives.npu.graphs.operators import OperatorCall, tensors_in
from collectives.npu.graphs.recording import COMMUNICATION, Recording

_functional = torch.ops._c10d_functional


class Transfers:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._unfinished: list[_Transfer] = []
        self._works: list[_CapturedWork] = []  # PyTorch does not keep their Python objects alive

    def add(self, call: OperatorCall) -> Any:
        """Returns what the operator would return."""
        if call.op is _functional.wait_tensor.default:
            for transfer in list(self._unfinished):
                if transfer.returns(call.args[0]):
                    self._add_wait(transfer)
            return call.args[0]
        if call.op.namespace == "c10d":
            transfer = _Transfer(self._recording, call, [])
            self._works.append(_CapturedWork(partial(self._add_wait, transfer), call.args[0]))
            work = self._works[-1].boxed()
            results = (call.args[0], work) if len(call.op._schema.returns) == 2 else work
        elif "group_name" in call.arguments:
            results, _ = self._recording.allocate_results(call)
            transfer = _Transfer(self._recording, call, tensors_in(results))
        else:  # it only wraps a tensor
            return call.run()
        self._unfinished.append(transfer)
        self._recording.add(call.op, transfer.start, [], [*transfer.tensors, COMMUNICATION])
        return results

    def finish(self) -> None:
        """End the graph with the waits that the program has left out."""
        for transfer in list(self._unfinished):
            self._add_wait(transfer)
        self._works.clear()

    def _add_wait(self, transfer: "_Transfer") -> None:
        if transfer in self._unfinished:
            self._unfinished.remove(transfer)
            self._recording.add(transfer.op, transfer.wait, [], transfer.tensors)


class _Transfer:
    """One captured call. `outputs` get the tensors that a functional collective returns."""

    def __init__(self, recording: Recording, call: OperatorCall, outputs: list[Tensor]) -> None:
        fix = partial(recording.at_address, call.op)
        self._call, self._outputs = call.frozen().mapped(fix), list(map(fix, outputs))
        self.tensors = [*self._call.tensors, *self._outputs]
        self.op, self._results = call.op, None

    def returns(self, tensor: Tensor) -> bool:
        address = tensor.untyped_storage().data_ptr()
        return any(each.untyped_storage().data_ptr() == address for each in self._outputs)

    def start(self) -> None:
        self._results = self._call.run()

    def wait(self) -> None:
        results, self._results = self._results, None
        if self.op.namespace == "c10d":
            boxed = results[-1] if isinstance(results, tuple) else results
            if (work := dist.Work.unbox(boxed)) is not None:
                work.wait()
            return
        for output, result in zip(self._outputs, tensors_in(results), strict=True):
            output.copy_(_functional.wait_tensor(result))


class _CapturedWork(dist.Work):
    """What the program gets during the capture. Its `wait` adds a wait to the graph."""

    def __init__(self, add_wait: Callable[[], None], result: Any) -> None:
        super().__init__()
        self._add_wait, self._result = add_wait, result

    def wait(self, timeout: object = None) -> bool:
        self._add_wait()
        return True

    def get_future(self) -> Any:
        self.wait()
        future = torch.futures.Future()
        future.set_result(self._result)
        return future
