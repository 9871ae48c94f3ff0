"""Importing this module makes a program for CUDA and NCCL run on `npu` and `hccl`."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.utils._device import DeviceContext, _device_constructors

from collectives.npu.torch_npu import npu
from collectives.npu.torch_npu.npu import amp, devices

# The calls that take a device or a backend, apart from the factories that PyTorch lists.
_FUNCTIONS = {
    torch: """
        empty_like full_like load normal ones_like rand_like randint_like randn_like
        set_default_device zeros_like get_device_module is_autocast_enabled get_autocast_dtype
    """,
    torch.Tensor: "new_empty new_empty_strided new_full new_ones new_tensor new_zeros to",
    torch.nn.Module: "to to_empty",
    torch.amp: "custom_bwd custom_fwd",
    dist: "init_process_group new_group",
    dist.device_mesh: "init_device_mesh",
}
_CLASSES = (
    DeviceContext,
    dist.DeviceMesh,
    torch.amp.GradScaler,
    torch.autocast,
    torch.nn.parallel.DistributedDataParallel,
)


def _translate(value: Any) -> Any:
    """Replace CUDA and NCCL in one argument, such as `"cuda:1"` or `"cpu:gloo,cuda:nccl"`."""
    if isinstance(value, torch.device):
        return torch.device("npu", value.index) if value.type == "cuda" else value
    if isinstance(value, str):
        return ",".join(_translate_name(each) for each in value.split(","))
    return value


def _translate_name(name: str) -> str:
    kind, colon, rest = name.partition(":")
    if kind == "cuda" and (not colon or rest.isdigit() or rest == "nccl"):
        return "npu" + colon + rest.replace("nccl", "hccl")
    return "hccl" if name.lower() == "nccl" else name


def _translating(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if isinstance(listed := kwargs.get("device_ids"), list):
            kwargs["device_ids"] = [_translate(each) for each in listed]
        kwargs = {name: _translate(value) for name, value in kwargs.items()}
        return function(*map(_translate, args), **kwargs)

    if defaults := getattr(function, "__defaults__", None):
        function.__defaults__ = tuple(map(_translate, defaults))
    if operator := _find_builtin(function):
        _register_builtin(call, operator)  # so that TorchScript still knows the function
    return call


class _GeneratorType(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        return _Generator(_translate(device))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _Generator)


_Generator = torch.Generator


def _redirect_torch_cuda() -> None:
    devices.device_types.add("cuda")
    for name, value in vars(npu).items():
        if name in vars(torch.cuda) and name[0] != "_" and not isinstance(value, ModuleType):
            setattr(torch.cuda, name, value)
    for name in "autocast", "custom_bwd", "custom_fwd", "GradScaler":
        setattr(torch.cuda.amp, name, getattr(amp, name))
    torch.cuda.CUDAGraph = npu.NPUGraph
    torch.Tensor.is_cuda, torch.Tensor.cuda = torch.Tensor.is_npu, _translating(torch.Tensor.npu)
    torch.nn.Module.cuda = _translating(torch.nn.Module.npu)
    dist.is_nccl_available = dist.is_available


def _translate_arguments() -> None:
    factories = [each.__name__ for each in _device_constructors()]
    _FUNCTIONS[torch] += " ".join(name for name in factories if hasattr(torch, name))
    for owner, names in _FUNCTIONS.items():
        for name in names.split():
            setattr(owner, name, _translating(getattr(owner, name)))
    # A lazy module's parameters allow only the methods in this list.
    torch.nn.UninitializedParameter._allowed_methods.append(torch.Tensor.to)  # noqa: SLF001
    for kind in _CLASSES:
        kind.__init__ = _translating(kind.__init__)
    torch.Generator = _GeneratorType("Generator", (), {})


def _load_on_npu(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    if location.startswith("cuda"):
        return storage.to(device=torch.device("npu", devices.index_of(location)))
    return None


_redirect_torch_cuda()
_translate_arguments()
torch.serialization.register_package(19, lambda _: None, _load_on_npu)  # CUDA's priority is 20
