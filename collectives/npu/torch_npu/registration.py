"""Adds the device `npu` to PyTorch."""

import sys
from typing import Any

import torch

from collectives.npu.coverage import not_covered
from collectives.npu.graphs.autoload import register_with_dynamo
from collectives.npu.torch_npu import npu
from collectives.npu.torch_npu.dispatch import register_kernels
from collectives.npu.torch_npu.distributed import register_hccl
from collectives.npu.torch_npu.multiprocessing.reductions import register_reductions
from collectives.npu.torch_npu.runtime import host, native
from collectives.npu.torch_npu.views import as_cpu, as_npu
from hixl.base.arrays import DeviceViews, simulated_devices


def register_device() -> None:
    torch.utils.rename_privateuse1_backend("npu")
    native.register_backend(host)
    native.set_device_count(npu.device_count())
    register_kernels()
    torch._register_device_module("npu", npu)  # noqa: SLF001
    for submodule in "amp", "memory", "random", "streams":
        sys.modules[f"torch.npu.{submodule}"] = getattr(npu, submodule)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    simulated_devices["npu"] = DeviceViews(as_cpu, as_npu)
    register_hccl()
    register_reductions()
    _refuse_inductor()
    register_with_dynamo()
    # A lazy module's parameters allow only the methods in this list.
    torch.nn.UninitializedParameter._allowed_methods.append(torch.Tensor.npu)  # noqa: SLF001
    # A device's own thread for backward passes would start a second set of OpenMP threads.
    torch.autograd.set_multithreading_enabled(False)


def _refuse_inductor() -> None:
    """Inductor has no code generator for the device, and would fail with a `KeyError`."""
    inductor = torch._TorchCompileInductorWrapper  # noqa: SLF001
    compile_graph = inductor.__call__

    def compile_unless_npu(self: Any, graph: Any, inputs: list[Any], **options: Any) -> Any:
        if any(isinstance(each, torch.Tensor) and each.is_npu for each in inputs):
            raise not_covered('torch.compile with the backend "inductor" (use "npugraph_ex")')
        return compile_graph(self, graph, inputs, **options)

    inductor.__call__ = compile_unless_npu
