"""Strict mode: the backend `hccl` refuses the tensors and reductions that it refuses on a card.

The rules are those of torch_npu on an Atlas A2 or A3. The check is a kernel of PyTorch's `c10d`
operators, so it also sees the calls that DDP and functional collectives make from C++.
"""

from functools import cache, partial
from typing import Any

import torch
from torch.distributed import ReduceOp
from torch.utils._pytree import tree_leaves

from hixl.errors import HixlError

_REDUCED = {
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32),
}
_WIDENED = {torch.bool, torch.uint8}  # torch_npu reduces them as int32 in all_reduce and reduce
_MOVED = {*_REDUCED, *_WIDENED, torch.uint16, torch.uint32, torch.uint64, torch.float64}
_WITHOUT_PRODUCT = {torch.int16, torch.bfloat16}
_REDUCTIONS = {"SUM", "AVG", "PRODUCT", "MIN", "MAX"}  # torch_npu divides a sum for AVG

# Each operator's dtypes, and whether its tensors must be contiguous.
_RULES = {
    "allreduce_": (_REDUCED | _WIDENED, True),
    "allreduce_coalesced_": (_REDUCED | _WIDENED, True),
    "reduce_": (_REDUCED | _WIDENED, True),
    "_reduce_scatter_base_": (_REDUCED, True),
    "reduce_scatter_": (_REDUCED, False),
    "reduce_scatter_tensor_coalesced_": (_REDUCED, False),
    **dict.fromkeys(
        ("broadcast_", "send", "recv_", "_allgather_base_", "alltoall_base_"), (_MOVED, True)
    ),
    **dict.fromkeys(
        ("allgather_", "allgather_into_tensor_coalesced_", "alltoall_", "gather_", "scatter_"),
        (_MOVED, False),
    ),
}

_library = torch.library.Library("c10d", "IMPL")
_BELOW = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)  # noqa: SLF001


class HcclRefusalError(HixlError, RuntimeError):
    """HCCL would refuse this call. torch_npu raises a `RuntimeError` too."""


@cache
def enable_strict_mode() -> None:
    for name in _RULES:
        _library.impl(name, partial(_check_and_call, name), "BackendSelect", with_keyset=True)


def _check_and_call(name: str, keys: Any, *arguments: Any) -> Any:
    operator = getattr(torch.ops.c10d, name).default
    parameters = [each.name for each in operator._schema.arguments]  # noqa: SLF001
    reduction = None
    if "reduce_op" in parameters:
        reduction = ReduceOp.RedOpType(arguments[parameters.index("reduce_op")].op()).name
    for tensor in filter(torch.is_tensor, tree_leaves(arguments)):
        if tensor.is_npu and (why := _fault(name, tensor, reduction)):
            raise HcclRefusalError(f"HCCL {name.strip('_')}: {why} (HIXL_HCCL_STRICT is set)")
    return operator.redispatch(keys & _BELOW, *arguments)


def _fault(name: str, tensor: torch.Tensor, reduction: str | None) -> str | None:
    dtypes, needs_contiguous = _RULES[name]
    if tensor.dtype not in dtypes:
        return f"Unsupported data type {tensor.dtype}"
    if reduction is not None and reduction not in _REDUCTIONS:
        return f"Cannot use ReduceOp.{reduction} with HCCL"
    if reduction == "PRODUCT" and tensor.dtype in _WITHOUT_PRODUCT:
        return f"Cannot use ReduceOp.PRODUCT with {tensor.dtype}"
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    if needs_contiguous and not any(tensor.is_contiguous(memory_format=each) for each in formats):
        return "Tensors must be contiguous"
    return None
