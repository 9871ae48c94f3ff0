"""Turns calls of operators into the steps of a graph, and allocates their results."""

from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from collectives.npu.graphs import operators
from collectives.npu.graphs.memory import GraphMemory
from collectives.npu.graphs.operators import OperatorCall, aten, tensors_in
from collectives.npu.graphs.schedule import DEFAULT_STREAM, Schedule
from collectives.npu.graphs.state import capture_state

# Every collective writes this resource. So ranks communicate in the captured order, on any stream.
COMMUNICATION = "communication"
# Every random operator writes this one. So a seed gives the numbers that it gives without a graph.
_GENERATOR = "generator"


class Recording:
    def __init__(self) -> None:
        self.memory, self.schedule = GraphMemory(), Schedule()
        self.streams = [DEFAULT_STREAM]  # one for each open scope; new steps go to the last
        self._not_reusable: list[Tensor] = []  # code in Python may use them after its step

    def allocate_results(self, call: OperatorCall) -> tuple[Any, list[Tensor | None]]:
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
            return self.memory.allocate(model, call.device, self.streams[-1])

        results = tree_map_only(Tensor, allocate, models)
        is_new = [isinstance(x, Tensor) and id(x) not in given for x in tree_leaves(models)]
        leaves = zip(tree_leaves(results), is_new, strict=True)
        return results, [result if new else None for result, new in leaves]

    def add_operator(self, call: OperatorCall) -> Any:
        results, outputs = self.allocate_results(call)
        op, written = call.op, [*call.written, *tensors_in(outputs)]
        if op.namespace == "aten" and "empty" in op.name():
            return results
        call = call.frozen()
        work: int | Callable[[], None]
        if op.namespace != "aten" or operators.is_random(op):
            # These run as the program called them: they may need the device, or its generator.
            fix = partial(self.at_address, op)
            work = partial(_run_and_copy, call.mapped(fix), list(map(fix, outputs)))
        elif op in (aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default):
            work = self._native(aten.copy_.default, (results, call.args[0]), {})
        elif (variant := operators.out_variant(op)) is not None:
            name = variant._schema.arguments[-1].name
            work = self._native(variant, call.args, call.kwargs | {name: results})
        else:
            work = self._native(op, call.args, call.kwargs, outputs if tensors_in(outputs) else ())
        self.add(op, work, call.tensors, [*written, *_shared_state(call)])
        return results

    def _native(self, op: Any, args: Any, kwargs: Any, outputs: Any = ()) -> int:
        schema = op._schema
        index: int = self.schedule.native_calls.add(
            schema.name, schema.overload_name, args, kwargs, list(outputs)
        )
        return index

    def add(self, op: Any, work: Any, reads: Collection[Any], writes: Collection[Any]) -> None:
        """A resource is a tensor, which stands for its storage, or any other hashable value."""

        def resources(values: Collection[Any]) -> set[Hashable]:
            return {self._address_of(x, op) if isinstance(x, Tensor) else x for x in values}

        self.schedule.add(self.streams[-1], work, resources(reads), resources(writes))

    def at_address(self, op: Any, value: Any) -> Any:
        """For a step that runs in Python: an NPU tensor on the memory that `value` has now.

        Like a native call, it neither follows a resize nor keeps the program's memory allocated.
        """
        if not isinstance(value, Tensor) or value.is_cpu:
            return value
        storage, address = value.untyped_storage(), self._address_of(value, op)
        if storage in self.memory.own:
            self._not_reusable.append(value.detach())
        fixed = torch._C._construct_storage_from_data_pointer(
            address, value.device, storage.nbytes()
        )
        return value.new_empty(0).set_(fixed, value.storage_offset(), value.shape, value.stride())

    def finish(self) -> Callable[[], object]:
        """Return the function that replays the graph."""
        for storage in list(self.memory.own):
            self._follow_resize(storage)
        return self.schedule.finish()

    def _address_of(self, tensor: Tensor, op: Any) -> int:
        storage = tensor.untyped_storage()
        self._follow_resize(storage)
        address: int = storage.data_ptr() if tensor.is_cpu else self.memory.address_of(tensor, op)
        return address

    def _follow_resize(self, storage: Any) -> None:
        """If one of the graph's storages has moved, add a step that copies its bytes."""
        old = self.memory.own.get(storage)
        if old is None or old.data_ptr() == storage.data_ptr():
            return
        new = self.memory.keep(storage)
        if nbytes := min(len(old), len(new)):
            copy = partial(new[:nbytes].copy_, old[:nbytes])
            self.schedule.add(self.streams[-1], copy, [old.data_ptr()], [new.data_ptr()])


def _shared_state(call: OperatorCall) -> list[str]:
    """The resources that a call may change besides its tensors."""
    if operators.is_of_the_program(call.op):
        return [COMMUNICATION, _GENERATOR]
    if "group_ep" in call.arguments:
        return [COMMUNICATION]
    return [_GENERATOR] if operators.is_random(call.op) else []


def _run_and_copy(call: OperatorCall, outputs: list[Tensor | None]) -> None:
    for output, result in zip(outputs, tree_leaves(call.run()), strict=True):
        if output is not None:
            output.copy_(result)
