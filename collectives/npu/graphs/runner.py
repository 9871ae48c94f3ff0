"""Runs a compiled FX graph: captures it for new sizes and addresses, and otherwise replays it."""

import logging
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from collectives.npu.graphs.capture import Capture
from collectives.npu.graphs.in_place import base_of
from collectives.npu.graphs.operators import OperatorCall, is_random, tensors_in
from collectives.npu.graphs.options import Options
from collectives.npu.graphs.state import CaptureError, capture_state

_log = logging.getLogger("hixl")
_capture_lock = threading.Lock()  # a process has one capture at a time


class _Inputs(NamedTuple):
    """The indexes of a graph's inputs, by how a replay gets them."""

    numbers: list[int]  # each value has its own capture
    scalars: list[int]  # CPU tensors with one value, for which the same holds
    fixed: list[int]  # used at their addresses: parameters, and what the graph writes or returns
    copied: list[int]  # to buffers, before each replay


class _Captured(NamedTuple):
    replay: Callable[[], object]
    buffers: list[tuple[int, Tensor]]  # each with the index of its input
    outputs: list[tuple[Callable[[Any], Any], Any]]  # each with the function that hands it out
    memory: object


class GraphRunner:
    """With `allows_synchronization`, a graph that cannot be captured runs operator by operator."""

    def __init__(self, module: Any, options: Options, allows_synchronization: bool) -> None:
        self._module, self._options = module, options
        self._allows_synchronization, self._may_capture = allows_synchronization, True
        self._captures: dict[tuple[Any, ...], _Captured] = {}
        metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
        self._parameters = set(metadata.static_input_indices if metadata else [])
        self._inputs: _Inputs | None = None
        self._lock = threading.Lock()  # all calls use the same buffers
        self._boxed_call = True  # tells PyTorch to pass the inputs as one list

    def __call__(self, inputs: list[Any]) -> Any:
        kinds = self._inputs or self._classify(inputs)
        if not self._may_capture or capture_state.is_active:
            return self._module(*inputs)
        with self._lock:
            return self._replay(inputs, kinds)

    def _replay(self, inputs: list[Any], kinds: _Inputs) -> Any:
        at = inputs.__getitem__
        key = (
            *map(at, kinds.numbers),
            *map(Tensor.item, map(at, kinds.scalars)),
            *map(Tensor.data_ptr, map(at, kinds.fixed)),
            *map(Tensor.size, map(at, kinds.copied)),
        )
        if (captured := self._captures.get(key)) is None:
            if (captured := self._capture(inputs, kinds)) is None:
                self._may_capture, self._captures = False, {}
                return self._module(*inputs)
            self._captures[key] = captured
        for index, buffer in captured.buffers:
            buffer.copy_(inputs[index])
        captured.replay()
        return [hand_out(output) for hand_out, output in captured.outputs]

    def _classify(self, inputs: list[Any]) -> _Inputs:
        graph, kinds = self._module.graph, _Inputs([], [], [], [])
        exposed = set(map(base_of, [*_written(graph), *graph.output_node().all_input_nodes]))
        for index, node in enumerate(graph.find_nodes(op="placeholder")):
            if not isinstance(value := inputs[index], Tensor):
                kinds.numbers.append(index)
            elif value.device.type != "npu":
                kinds.scalars.append(index)
                self._may_capture &= value.dim() == 0 and node not in exposed
            elif index in self._parameters or node in exposed or 0 in value.stride():
                kinds.fixed.append(index)
            else:
                kinds.copied.append(index)
        # A replay would not repeat what the graph does on the CPU, such as drawing random numbers.
        self._may_capture &= bool(kinds.fixed or kinds.copied) and not _is_random_on_cpu(graph)
        self._inputs = kinds
        return kinds

    def _capture(self, inputs: list[Any], kinds: _Inputs) -> _Captured | None:
        """Returns None if the graph must run operator by operator from now on."""
        options, arguments = self._options, list(inputs)
        if len(self._captures) > options.capture_limit:
            _log.warning("hixl: a graph has reached its capture_limit, and is no longer replayed")
            return None
        with torch.inference_mode(False), torch.no_grad():
            for index in kinds.copied if options.clone_input else []:
                model = inputs[index]
                arguments[index] = model.new_empty_strided(model.shape, model.stride())
        try:
            with _capture_lock, Capture() as capture:
                outputs = self._module(*arguments)
        except CaptureError:
            if self._allows_synchronization:
                return None
            raise
        assert capture.replay is not None
        shared = {inputs[index].untyped_storage().data_ptr() for index in kinds.fixed}

        def hand_out(output: Any) -> Any:
            if not isinstance(output, Tensor):
                return _unchanged
            is_own = output.untyped_storage().data_ptr() not in shared
            return Tensor.clone if is_own and options.clone_output else Tensor.detach

        buffers = [(index, arguments[index]) for index in kinds.copied]
        results = [(hand_out(each), each) for each in outputs]
        return _Captured(capture.replay, buffers, results, capture.memory)


def _operator_nodes(graph: Any) -> list[Any]:
    return [node for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]


def _written(graph: Any) -> list[Any]:
    """The nodes whose results other nodes change in place."""
    calls = [OperatorCall(node.target, node.args, node.kwargs) for node in _operator_nodes(graph)]
    return [node for call in calls for node in call.written]


def _is_random_on_cpu(graph: Any) -> bool:
    results = [node.meta.get("val") for node in _operator_nodes(graph) if is_random(node.target)]
    return any(each.is_cpu for each in tensors_in(results))


def _unchanged(value: Any) -> Any:
    return value
