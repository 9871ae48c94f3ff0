"""Captures the operators that a program calls on NPU tensors. As on a card, none of them runs."""

from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from collectives.npu.graphs import operators, scopes
from collectives.npu.graphs.communication import COMMUNICATION, CapturedWork, Transfer
from collectives.npu.graphs.memory import GraphMemory
from collectives.npu.graphs.operators import OperatorCall, aten, tensors_in
from collectives.npu.graphs.schedule import DEFAULT_STREAM, Schedule
from collectives.npu.graphs.state import CaptureError, capture_state
from collectives.npu.graphs.synchronization import refuse_synchronization, refusing_to_print

_functional = torch.ops._c10d_functional


class Capture(TorchDispatchMode):
    """A context manager. After it has ended without an error, `replay` runs the graph."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.memory, self._schedule = GraphMemory(), Schedule()
        self.replay: Callable[[], object] | None = None
        self._no_printing = refusing_to_print()
        self._streams = [DEFAULT_STREAM]  # one for each open scope
        self._unfinished: dict[Transfer, CapturedWork | list[int]] = {}  # with its outputs
        self._works: list[CapturedWork] = []  # PyTorch does not keep their Python objects alive

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Self:
        if capture_state.is_active:
            capture_state.refuse("A second capture", "would begin inside the first")
        capture_state.is_active, capture_state.error = True, None
        self._no_printing.__enter__()
        super().__enter__()
        return self

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)
        self._no_printing.__exit__(None, None, None)
        capture_state.is_active = False
        if kind is None:
            if capture_state.error is not None:
                raise CaptureError(f"an earlier error has ended the capture: {capture_state.error}")
            for transfer in list(self._unfinished):
                self._add_wait(transfer)
            self._works.clear()
            self.replay = self._schedule.finish()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(each not in (Tensor, torch.nn.Parameter) for each in types):
            return NotImplemented  # such as a DTensor, which calls operators on plain tensors
        if isinstance(op, torch._ops.HigherOrderOperator):
            if not op.name().startswith(("auto_functionalized", "control_deps")):
                capture_state.refuse(f"torch.{op.name()}")
            dense = op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]
            return self._look_inside(partial(dense, *args, **kwargs))
        call = OperatorCall(op, args, kwargs or {})
        if op.namespace == "air":
            return self._add_scope_operator(call)
        if op.namespace == "c10d" and "barrier" in op.name():
            capture_state.refuse("A barrier")
        if call.device is None or op.namespace == "streams":
            return call.run()
        if operators.is_composite(op):
            return self._look_inside(partial(op._op_dk, operators.COMPOSITE, *args, **call.kwargs))
        refuse_synchronization(call)
        if op.namespace == "c10d" or op.namespace.startswith("_c10d_functional"):
            return self._add_communication(call)
        if op is aten.lift_fresh.default:  # a number that the program gave, as in `x[0] = 1`
            self.memory.keep(args[0])
            return self._add_operator(OperatorCall(aten.clone.default, args, {}))
        return call.run() if operators.changes_no_data(op) else self._add_operator(call)

    def _look_inside(self, function: Callable[[], Any]) -> Any:
        TorchDispatchMode.__enter__(self)
        try:
            return function()
        finally:
            TorchDispatchMode.__exit__(self, None, None, None)

    def _allocate_results(self, call: OperatorCall) -> tuple[Any, list[Tensor | None]]:
        """Returns the results, and a flat list of them with None for all but the new tensors."""
        try:
            models, pairs = call.run_on_meta()
        except Exception as error:
            if torch.Tag.dynamic_output_shape in call.op.tags:
                capture_state.refuse(str(call.op), "has a result whose shape depends on the data")
            if not isinstance(error, NotImplementedError):
                raise
            models, pairs = call.run_on_copies()
        for tensor, model in pairs:
            if tensor.shape != model.shape:  # an `out` argument
                tensor.resize_(model.shape)
        given = {id(model): tensor for tensor, model in pairs}

        def allocate(model: Tensor) -> Tensor:
            if id(model) in given:
                return given[id(model)]
            return self.memory.allocate(model, call.device, self._streams[-1])

        results = tree_map_only(Tensor, allocate, models)
        is_new = [isinstance(x, Tensor) and id(x) not in given for x in tree_leaves(models)]
        leaves = zip(tree_leaves(results), is_new, strict=True)
        return results, [result if new else None for result, new in leaves]

    def _add_operator(self, call: OperatorCall) -> Any:
        results, outputs = self._allocate_results(call)
        op, written = call.op, [*call.written, *tensors_in(outputs)]
        if op.namespace == "aten" and "empty" in op.name():
            return results
        call = call.frozen()
        work: int | Callable[[], None]
        if op.namespace != "aten" or operators.is_random(op):
            # These run as the program called them: they may need the device, or its generator.
            work = partial(_run_and_copy, call, tree_map_only(Tensor, Tensor.detach, outputs))
        elif op in (aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default):
            work = self._native(aten.copy_.default, (results, call.args[0]), {})
        elif (variant := operators.out_variant(op)) is not None:
            name = variant._schema.arguments[-1].name
            work = self._native(variant, call.args, call.kwargs | {name: results})
        else:
            work = self._native(op, call.args, call.kwargs, outputs if tensors_in(outputs) else ())
        is_collective = "group_ep" in call.arguments
        self._add(op, work, call.tensors, [*written, *([COMMUNICATION] if is_collective else [])])
        return results

    def _native(self, op: Any, args: Any, kwargs: Any, outputs: Any = ()) -> int:
        schema = op._schema
        index: int = self._schedule.native_calls.add(
            schema.name, schema.overload_name, args, kwargs, list(outputs)
        )
        return index

    def _add(self, op: Any, work: Any, reads: Collection[Any], writes: Collection[Any]) -> None:
        """A resource is a tensor, which stands for its storage, or any other hashable value."""

        def resources(values: Collection[Any]) -> set[Hashable]:
            on_device = [x for x in values if not (isinstance(x, Tensor) and x.is_cpu)]
            return {
                self.memory.address_of(x, op) if isinstance(x, Tensor) else x for x in on_device
            }

        self._schedule.add(self._streams[-1], work, resources(reads), resources(writes))

    def _add_communication(self, call: OperatorCall) -> Any:
        if call.op is _functional.wait_tensor.default:
            address = call.args[0].untyped_storage().data_ptr()
            for transfer, addresses in list(self._unfinished.items()):
                if isinstance(addresses, list) and address in addresses:
                    self._add_wait(transfer)
            return call.args[0]
        if call.op.namespace == "c10d":
            transfer = Transfer(call, [])
            work = self._unfinished[transfer] = CapturedWork(
                partial(self._add_wait, transfer), call.args[0]
            )
            self._works.append(work)
            has_tensors = len(call.op._schema.returns) == 2
            results = (call.args[0], work.boxed()) if has_tensors else work.boxed()
        elif "group_name" in call.arguments:
            results, _ = self._allocate_results(call)
            transfer = Transfer(call, outputs := tensors_in(results))
            self._unfinished[transfer] = [each.untyped_storage().data_ptr() for each in outputs]
        else:  # it only wraps a tensor
            return call.run()
        self._add(call.op, transfer.start, [], [*transfer.tensors, COMMUNICATION])
        return results

    def _add_wait(self, transfer: Transfer) -> None:
        if self._unfinished.pop(transfer, None) is not None:
            self._add(transfer.op, transfer.wait, [], transfer.tensors)

    def _add_scope_operator(self, call: OperatorCall) -> Any:
        op, air = call.op, torch.ops.air
        if op is air.scope_enter.default:
            self._streams.append(scopes.stream_of(*call.args) or self._streams[-1])
        elif op is air.scope_exit.default:
            if len(self._streams) == 1:
                raise CaptureError("the graph has a scope_exit without a scope_enter")
            self._streams.pop()
        elif op is air.record.default:
            marker = self.memory.allocate(result := call.run(), result.device, self._streams[-1])
            self._add(op, _do_nothing, [], [marker])
            return marker
        elif op is air.tagged_event_record.default:
            self._add(op, _do_nothing, [], [("event", *call.args)])
        elif op is air.tagged_event_wait.default:
            self._add(op, _do_nothing, [("event", *call.args)], [])
        else:
            self._add(op, _do_nothing, call.tensors, [])
        return None


def _run_and_copy(call: OperatorCall, outputs: list[Tensor | None]) -> None:
    for output, result in zip(outputs, tree_leaves(call.run()), strict=True):
        if output is not None:
            output.copy_(result)


def _do_nothing() -> None:
    """The step of an event. It exists only so that the streams wait for each other."""
