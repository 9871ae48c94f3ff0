"""Captures collectives, sends and receives. Each becomes two steps: its start and its wait.

The operators of `c10d` write into their arguments and return a `Work`. Those of `_c10d_functional`
return tensors, which `wait_tensor` waits for.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from collectives.npu.graphs.operators import OperatorCall, tensors_in

# Every start writes this resource. So all ranks communicate in the captured order, on any stream.
COMMUNICATION = "communication"


class Transfer:
    """One captured call. `outputs` get the tensors that a functional collective returns."""

    def __init__(self, call: OperatorCall, outputs: list[Tensor]) -> None:
        self._call, self._outputs = call.frozen(), [each.detach() for each in outputs]
        self.tensors = [*self._call.tensors, *self._outputs]
        self.op, self._results = call.op, None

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
            output.copy_(torch.ops._c10d_functional.wait_tensor(result))


class CapturedWork(dist.Work):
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
