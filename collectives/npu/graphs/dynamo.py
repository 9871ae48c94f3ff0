"""Tells Dynamo about the backend "npugraph_ex", and about the streams and events of `torch.npu`."""

import torch
from torch._dynamo import allow_in_graph, register_backend, substitute_in_graph
from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device
from torch._dynamo.variables import UserDefinedClassVariable

from collectives.npu.graphs.compiled import npugraph_ex


class _Interface(DeviceInterface):
    device, Stream, Event = torch.npu.device, torch.npu.Stream, torch.npu.Event
    stream = staticmethod(torch.npu.stream)
    current_device = staticmethod(torch.npu.current_device)
    current_stream = staticmethod(torch.npu.current_stream)
    device_count = staticmethod(torch.npu.device_count)
    is_available = staticmethod(torch.npu.is_available)
    synchronize = staticmethod(torch.npu.synchronize)


register_backend(npugraph_ex, name="npugraph_ex")
register_interface_for_device("npu", _Interface)
UserDefinedClassVariable._in_graph_classes().update([torch.npu.Stream, torch.npu.Event])
allow_in_graph(torch.npu.stream)
substitute_in_graph(torch.npu.current_stream)(
    lambda device=None: torch.accelerator.current_stream("npu" if device is None else device)
)
