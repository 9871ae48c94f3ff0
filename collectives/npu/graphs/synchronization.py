"""Refuses the calls that make the host wait for the device, as a card does during a capture."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from collectives.npu.graphs.operators import COPIES, OperatorCall, aten
from collectives.npu.graphs.state import capture_state


def refuse_synchronization(call: OperatorCall) -> None:
    op, target = call.op, call.kwargs.get("device")
    if op is aten._local_scalar_dense.default:
        capture_state.refuse("Reading a tensor's value, as `item()` or `if tensor:` does,")
    if torch.Tag.data_dependent_output in op.tags:
        capture_state.refuse(str(op))
    on_host = [each for each in call.tensors if each.is_cpu]
    if op in COPIES:
        crosses = on_host or (target is not None and target.type == "cpu")
        is_asynchronous = call.arguments.get("non_blocking") and on_host and on_host[0].is_pinned()
        if crosses and not is_asynchronous:
            capture_state.refuse("A copy between the device and the host, such as `cpu()`,")
    # PyTorch shows `torch.tensor(values, device="npu")` only after the copy, as `lift_fresh`.
    elif any(each.dim() for each in (call.args if op is aten.lift_fresh.default else on_host)):
        capture_state.refuse(str(op), "takes data from the host")


def refuse_counting_on_the_host(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A hook before an optimizer's step. PyTorch checks this only for its own accelerators."""
    for group in optimizer.param_groups:
        is_on_device = any(each.device.type == "npu" for each in group["params"])
        if is_on_device and not group.get("capturable", True) and not group.get("fused"):
            what = f"{type(optimizer).__name__} without capturable=True"
            capture_state.refuse(what, "counts its steps on the host")


@contextmanager
def refusing_to_print() -> Iterator[None]:
    """A capture cannot see that a tensor is printed, because PyTorch turns dispatch modes off."""
    original = Tensor.__repr__

    def checked(tensor: Tensor, **options: Any) -> Any:
        if tensor.device.type == "npu":
            capture_state.refuse("Printing a tensor")
        return original(tensor, **options)

    Tensor.__repr__ = checked
    try:
        yield
    finally:
        Tensor.__repr__ = original
