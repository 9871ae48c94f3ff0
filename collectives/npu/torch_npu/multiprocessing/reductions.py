"""Sends an NPU tensor to another process as a handle of its memory, as PyTorch does on a GPU."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from collectives.npu.torch_npu.multiprocessing.exports import export
from collectives.npu.torch_npu.views import as_npu
from hixl.base.arrays import to_tensor
from hixl.errors import StaleHandleError
from hixl.memory.importer import open_buffer

_reduce_other_tensor, _reduce_other_storage = reductions.reduce_tensor, reductions.reduce_storage


def register_reductions() -> None:
    reductions.reduce_tensor = reduce_tensor
    for kind in torch.Tensor, torch.nn.Parameter:
        ForkingPickler.register(kind, reduce_tensor)
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
    for kind in torch.UntypedStorage, torch.TypedStorage:
        kind._share_npu_ = _share_storage
        kind._new_shared_npu = staticmethod(_open_storage)  # noqa: SLF001


def reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A function and its arguments, which give a tensor on the same memory in another process."""
    if tensor.device.type != "npu" or (tensor.requires_grad and not tensor.is_leaf):
        return tuple(_reduce_other_tensor(tensor))  # which refuses a tensor that is not a leaf
    if tensor.is_conj() or tensor.is_neg():
        raise RuntimeError("call resolve_conj() and resolve_neg() before sending this tensor")
    layout = tensor.size(), tensor.stride(), tensor.storage_offset()
    shared = _share_storage(tensor.untyped_storage())
    kinds = torch.storage.TypedStorage, tensor.dtype
    arguments = type(tensor), *layout, *kinds, *shared[:4], tensor.requires_grad, *shared[4:]
    return rebuild_npu_tensor, arguments


def rebuild_npu_tensor(
    tensor_cls: type,
    tensor_size: torch.Size,
    tensor_stride: tuple[int, ...],
    tensor_offset: int,
    storage_cls: type,
    dtype: torch.dtype,
    storage_device: int,
    storage_handle: bytes | None,
    storage_size_bytes: int,
    storage_offset_bytes: int,
    requires_grad: bool,
    ref_counter_handle: bytes | None,
    *_offset_and_event: object,
) -> torch.Tensor:
    """The arguments are in torch_npu's order, because frameworks change `storage_device`."""
    extent = storage_size_bytes, storage_offset_bytes
    storage = _open_storage(storage_device, storage_handle, *extent, ref_counter_handle)
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    tensor.set_(storage, tensor_offset, tensor_size, tensor_stride)
    if tensor_cls is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _share_storage(storage: Any) -> tuple[Any, ...]:
    """The values in torch_npu's order. A handle that opens only once replaces its counter."""
    storage = storage.untyped()
    handle, single_use = export(storage) if storage.nbytes() else (None, None)
    return storage.device.index, handle, storage.nbytes(), 0, single_use, 0, None, False


def _open_storage(
    index: int, handle: bytes | None, _size: int, _offset: int, single_use: bytes | None, *_: object
) -> torch.UntypedStorage:
    if handle is None or single_use is None:
        return torch.UntypedStorage(device=torch.device("npu", index))
    try:
        buffer = open_buffer(single_use)
    except StaleHandleError:  # this is not its first receiver
        buffer = open_buffer(handle)
    return as_npu(to_tensor(buffer.numpy()), index).untyped_storage()


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type == "npu":
        raise RuntimeError("Cannot pickle an NPU storage; send an NPU tensor instead")
    return _reduce_other_storage(storage)
