"""The matrix products of tensor parallelism, each with its collective.

They use PyTorch's functional collectives, which a graph's overlap pass can move.
"""

from typing import Any

import torch
from torch import Tensor

from collectives.npu.torch_npu.operators.groups import communicator_named
from collectives.npu.torch_npu.operators.library import (
    composite,
    require,
    require_dtype,
    require_shape,
)

_collectives = torch.ops._c10d_functional


@composite(
    'npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op="sum", '
    "Tensor? bias=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, "
    "Tensor? x3=None, Tensor? dequant_scale=None, Tensor? pertoken_scale=None, "
    "Tensor? comm_quant_scale_1=None, Tensor? comm_quant_scale_2=None, int comm_turn=0, "
    "int antiquant_group_size=0) -> Tensor",
    tuning=("comm_turn",),
)
def npu_mm_all_reduce_base(
    x1: Tensor, x2: Tensor, hcom: str, bias: Tensor | None, x3: Tensor | None
) -> Tensor:
    """Each rank adds `bias` and `x3` before the sum."""
    communicator_named(hcom)
    product = _product(x1, x2, bias, num_axes=(2, 3))
    if x3 is not None:
        require_dtype("x3", x3, x1.dtype)
        require_shape("x3", x3, tuple(product.shape))
        product = product + x3
    return _wait(_collectives.all_reduce(product, "sum", hcom))


@composite(
    "npu_all_gather_base_mm(Tensor x1, Tensor x2, str hcom, int world_size, Tensor? bias=None, "
    "Tensor? x1_scale=None, Tensor? x2_scale=None, int gather_index=0, bool gather_output=True, "
    "int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None) -> (Tensor, Tensor)",
    tuning=("comm_turn", "comm_mode"),
)
def npu_all_gather_base_mm(
    x1: Tensor, x2: Tensor, hcom: str, world_size: int, bias: Tensor | None, gather_output: bool
) -> tuple[Tensor, Tensor]:
    """Returns the product, and the gathered `x1` or else an empty tensor."""
    communicator_named(hcom, world_size)
    gathered = _wait(_collectives.all_gather_into_tensor(x1.contiguous(), world_size, hcom))
    return _product(gathered, x2, bias), gathered if gather_output else x1.new_empty(0)


@composite(
    "npu_mm_reduce_scatter_base(Tensor input, Tensor x2, str hcom, int world_size, *, "
    'str reduce_op="sum", Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, '
    "int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None) -> Tensor",
    tuning=("comm_turn", "comm_mode"),
)
def npu_mm_reduce_scatter_base(
    input: Tensor, x2: Tensor, hcom: str, world_size: int, bias: Tensor | None
) -> Tensor:
    communicator_named(hcom, world_size)
    require(input.size(0) % world_size == 0, f"{world_size} ranks do not divide the input's rows")
    product = _product(input, x2, bias)
    return _wait(_collectives.reduce_scatter_tensor(product, "sum", world_size, hcom))


def _product(
    left: Tensor, right: Tensor, bias: Tensor | None, num_axes: tuple[int, ...] = (2,)
) -> Tensor:
    require_dtype("the left matrix", left, torch.float16, torch.bfloat16)
    require_dtype("x2", right, left.dtype)
    require(left.dim() in num_axes and right.dim() == 2, "a matrix has the wrong number of axes")
    product = left.float() @ right.float()  # most processors are far slower in 16 bits
    if bias is not None:
        require_shape("bias", bias, (right.size(1),))
        product = product + bias
    return product.to(left.dtype)


def _wait(result: Any) -> Tensor:
    return _collectives.wait_tensor(result)
