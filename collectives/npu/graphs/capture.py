"""Captures the operators that a program calls on NPU tensors. As on a card, none of them runs."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from collectives.npu.graphs import operators
from collectives.npu.graphs.communication import Transfers
from collectives.npu.graphs.operators import OperatorCall, aten
from collectives.npu.graphs.recording import Recording
from collectives.npu.graphs.scopes import record_scope_operator
from collectives.npu.graphs.state import CaptureError, capture_state
from collectives.npu.graphs.synchronization import (
    refuse_counting_on_the_host,
    refuse_synchronization,
    refusing_to_print,
)

# The higher-order operators that only call others. The rest choose their work by a tensor's value.
_WRAPPERS = "auto_functionalized", "auto_functionalized_v2", "control_deps"


class Capture(TorchDispatchMode):
    """A context manager. After it has ended without an error, `replay` runs the graph."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._recording = Recording()
        self._transfers, self._checks = Transfers(self._recording), ExitStack()
        self.memory = self._recording.memory
        self.replay: Callable[[], object] | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Self:
        if capture_state.is_active:
            capture_state.refuse("A second capture", "would begin inside the first")
        capture_state.is_active, capture_state.error = True, None
        self._checks.enter_context(refusing_to_print())
        self._checks.enter_context(register_optimizer_step_pre_hook(refuse_counting_on_the_host))
        super().__enter__()
        return self

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)
        self._checks.close()
        capture_state.is_active = False
        if kind is None:
            if capture_state.error is not None:
                raise CaptureError(f"an earlier error has ended the capture: {capture_state.error}")
            self._transfers.finish()
            self.replay = self._recording.finish()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(each not in (Tensor, torch.nn.Parameter) for each in types):
            return NotImplemented  # such as a DTensor, which calls operators on plain tensors
        if isinstance(op, torch._ops.HigherOrderOperator):
            if op.name() not in _WRAPPERS:
                capture_state.refuse(f"torch.{op.name()}")
            dense = op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]
            return self._look_inside(partial(dense, *args, **kwargs))
        call = OperatorCall(op, args, kwargs or {})
        if op.namespace == "air":
            return record_scope_operator(self._recording, call)
        if op.namespace == "c10d" and "barrier" in op.name():
            capture_state.refuse("A barrier")
        if call.device is None or op.namespace == "streams":  # Dynamo's events add no order
            return call.run()
        if operators.is_composite(op):
            return self._look_inside(partial(op._op_dk, operators.COMPOSITE, *args, **call.kwargs))
        refuse_synchronization(call)
        if op.namespace == "c10d" or op.namespace.startswith("_c10d_functional"):
            return self._transfers.add(call)
        if op is aten.lift_fresh.default:  # a number that the program gave, as in `x[0] = 1`
            self.memory.keep(args[0].untyped_storage())
            return self._recording.add_operator(OperatorCall(aten.clone.default, args, {}))
        return call.run() if operators.changes_no_data(op) else self._recording.add_operator(call)

    def _look_inside(self, function: Callable[[], Any]) -> Any:
        TorchDispatchMode.__enter__(self)
        try:
            return function()
        finally:
            TorchDispatchMode.__exit__(self, None, None, None)
