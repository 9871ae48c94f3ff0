"""Views of one memory as an NPU tensor and as a CPU tensor. Autograd does not follow them."""

import torch

from collectives.npu.torch_npu.runtime import native


def as_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor on the memory of `tensor`. It keeps that memory allocated."""
    return native.as_cpu(tensor)


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    """A CPU tensor of the storage's bytes. It keeps them allocated, even after a resize."""
    empty = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, [0])
    held = as_cpu(empty)
    return held.set_(held.untyped_storage())


def as_npu(tensor: torch.Tensor, index: int = -1) -> torch.Tensor:
    """An NPU tensor on the memory of `tensor`, by default on the current device."""
    torch.npu.init()
    return native.as_npu(tensor, index)
