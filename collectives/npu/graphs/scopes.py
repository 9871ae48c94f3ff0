"""TorchAir's operators that put a graph's nodes on other streams: `torch.ops.air`.

Only a capture acts on them. Without one, all nodes run in the program's order anyway.
"""

import operator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

from collectives.npu.coverage import not_covered
from collectives.npu.graphs.operators import OperatorCall
from collectives.npu.graphs.recording import Recording
from collectives.npu.graphs.state import CaptureError

STREAM_LABEL = "_user_stream_label"

# These attributes of a scope tune the card: its stream's priority, its cores and its fused kernels.
_TUNING = ("_user_stream_priority", "_op_aicore_num", "_op_vectorcore_num", "_super_kernel_")

_library = torch.library.Library("air", "FRAGMENT")


def stream_of(keys: list[str] | None = None, values: list[str] | None = None) -> str | None:
    """The stream that the arguments of `scope_enter` name, if they name one."""
    attributes = dict(zip(keys or [], values or [], strict=True))
    for key in attributes:
        if key != STREAM_LABEL and not key.startswith(_TUNING):
            raise not_covered(f"A scope with the attribute {key!r}")
    return attributes.get(STREAM_LABEL)


def record_scope_operator(recording: Recording, call: OperatorCall) -> Tensor | None:
    """An event is a step that does nothing, but writes a resource. A wait for it reads that."""
    op, air, streams = call.op, torch.ops.air, recording.streams
    if op is air.scope_enter.default:
        streams.append(stream_of(*call.args) or streams[-1])
    elif op is air.scope_exit.default:
        if len(streams) == 1:
            raise CaptureError("the graph has a scope_exit without a scope_enter")
        streams.pop()
    elif op is air.record.default:
        marker = recording.memory.allocate(model := call.run(), model.device, streams[-1])
        recording.add(op, lambda: None, [], [marker])
        return marker
    elif op is air.tagged_event_record.default:
        recording.add(op, lambda: None, [], [("event", *call.args)])
    elif op is air.tagged_event_wait.default:
        recording.add(op, lambda: None, [("event", *call.args)], [])
    else:
        recording.add(op, lambda: None, call.tensors, [])
    return None


def add_scopes_for_streams(graph: Any) -> None:
    """Put a scope around the nodes that Dynamo has traced within `torch.npu.stream(...)`."""
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        # Dynamo passes tensors through the node of an event, which would hide their origin.
        event, index = node.args
        if str(event.target) == "control_deps" and index > 0:
            node.replace_all_uses_with(event.args[index + 1])
            graph.erase_node(node)
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    for stream, run in groupby(nodes, lambda node: node.meta.get("custom", {}).get("stream")):
        if stream:  # 0 is the caller's stream
            inside, label = list(run), f"torch.npu.Stream {stream}"
            with graph.inserting_before(inside[0]):
                graph.call_function(torch.ops.air.scope_enter.default, ([STREAM_LABEL], [label]))
            with graph.inserting_after(inside[-1]):
                graph.call_function(torch.ops.air.scope_exit.default)


def _enter(*attributes: Any) -> None:
    stream_of(*attributes)


def _record(device: Any = None) -> Tensor:
    """PyTorch passes a device when it traces an operator that takes no tensor."""
    return torch.empty(1, dtype=torch.uint8, device=device or "npu")


for _schema, _kernel in {
    "scope_enter(str[]? keys=None, str[]? values=None) -> ()": _enter,
    "scope_exit() -> ()": lambda: None,
    "record(*, Device? device=None) -> Tensor": _record,
    "wait(Tensor[] tensors) -> ()": lambda tensors: None,
    "tagged_event_record(str tag) -> ()": lambda tag: None,
    "tagged_event_wait(str tag) -> ()": lambda tag: None,
}.items():
    _name = _library.define(_schema)
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    has_side_effect(getattr(torch.ops.air, _name).default)  # or it would be removed as dead code
