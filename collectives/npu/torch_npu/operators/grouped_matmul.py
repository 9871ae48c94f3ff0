"""`npu_grouped_matmul`: one matrix product for each group of rows, such as an expert's tokens."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from collectives.npu.coverage import not_covered
from collectives.npu.torch_npu.operators.elementwise import FLOATS
from collectives.npu.torch_npu.operators.library import opaque, require, require_dtype

Tensors = list[Tensor]


def _allocate(
    x: Tensors,
    weight: Tensors,
    scale: Tensors | None,
    group_list: Any,
    split_item: int | None,
    group_type: int | None,
    group_list_type: int | None,
    output_dtype: Any,
    **_: Any,
) -> Tensors:
    """Check all that needs no data, and return the outputs, filled with zeros."""
    if group_type not in (None, -1, 0):
        raise not_covered(f"npu_grouped_matmul with group_type={group_type}")
    if group_list_type not in (None, 0, 1):
        raise not_covered(f"npu_grouped_matmul with group_list_type={group_list_type}")
    require(split_item in (None, 0, 1, 2, 3), f"split_item is {split_item}, but must be 0 to 3")
    require(bool(x and weight), "x and weight are lists of at least one tensor")
    is_quantized = x[0].dtype == torch.int8
    if is_quantized and not (scale and scale[0].is_floating_point() and output_dtype in FLOATS):
        raise not_covered("npu_grouped_matmul of int8 without a float scale and output_dtype")
    require(is_quantized or not scale, "scale is only for int8 inputs")
    require_dtype("x", x[0], *FLOATS, torch.int8)
    for each in (*x, *weight):
        require_dtype("each tensor of x and weight", each, x[0].dtype)
    if isinstance(group_list, Tensor):
        require_dtype("group_list", group_list, torch.int64)

    num_groups = weight[0].size(0) if weight[0].dim() == 3 else len(weight)
    if group_list is None:
        require(len(x) == num_groups, f"without a group_list, x needs {num_groups} tensors")
    else:
        require(len(group_list) == num_groups, f"group_list needs {num_groups} entries")
        require(len(x) in (1, num_groups), f"x needs one tensor, or {num_groups}")
    if split_item in (2, 3):
        shapes = [(sum(each.size(0) for each in x), weight[0].size(-1))]
    else:
        require(
            len(x) == num_groups or not isinstance(group_list, Tensor),
            "with one x and a tensor as group_list, split_item must be 2 or 3",
        )
        pairs = zip(
            _split(x, group_list, group_list_type, num_groups), _each(weight, 2), strict=True
        )
        shapes = [(*rows.shape[:-1], matrix.size(-1)) for rows, matrix in pairs]
    return [x[0].new_zeros(shape, dtype=output_dtype) for shape in shapes]


def _multiply(
    x: Tensors,
    weight: Tensors,
    bias: Tensors | None,
    scale: Tensors | None,
    per_token_scale: Tensors | None,
    group_list: Any,
    split_item: int | None,
    group_type: int | None,
    group_list_type: int | None,
    output_dtype: Any,
) -> Tensors:
    """Rows after the last group, such as the unused rows of a dispatch, give zeros."""
    outputs = _allocate(
        x, weight, scale, group_list, split_item, group_type, group_list_type, output_dtype
    )
    matrices = _each(weight, 2)
    groups = _split(x, group_list, group_list_type, len(matrices))
    sizes = [len(each) for each in groups]

    def by_group(tensors: Tensors) -> Tensors:
        return tensors if len(tensors) > 1 else list(tensors[0][: sum(sizes)].split(sizes))

    biases, scales = _each(bias or [], 1), _each(scale or [], 1)
    token_scales = by_group(per_token_scale) if per_token_scale else []
    for name, given in {"bias": biases, "scale": scales, "per_token_scale": token_scales}.items():
        require(len(given) in (0, len(groups)), f"{name} needs one entry for each group")
    exact = torch.float64 if scales else torch.float32  # float64 holds sums of int8 products
    for index, output in enumerate(by_group(outputs)):
        result = groups[index].to(exact) @ matrices[index].to(exact)
        if biases and not biases[index].is_floating_point():
            result += biases[index]
        if scales:
            result *= scales[index]
        if token_scales:
            result *= token_scales[index][:, None]
        if biases and biases[index].is_floating_point():
            result += biases[index]
        output.copy_(result)
    return outputs


def _each(tensors: Tensors, num_axes: int) -> Tensors:
    """One tensor for each group, whether they were given stacked or one by one."""
    is_stacked = len(tensors) == 1 and tensors[0].dim() > num_axes
    return list(tensors[0].unbind()) if is_stacked else tensors


def _split(x: Tensors, group_list: Any, group_list_type: int | None, num_groups: int) -> Tensors:
    if len(x) == num_groups and (num_groups > 1 or group_list is None):
        return x
    listed = group_list.tolist() if isinstance(group_list, Tensor) else group_list
    bounds = list(pairwise([0, *(accumulate(listed) if group_list_type == 1 else listed)]))
    if not all(start <= stop <= len(x[0]) for start, stop in bounds):
        kind = "counts" if group_list_type == 1 else "running totals"
        raise RuntimeError(f"group_list must be {kind} within {len(x[0])} rows, not {listed}")
    return [x[0][start:stop] for start, stop in bounds]


def _define(overload: str, group_list_kind: str) -> Any:
    return opaque(
        f"npu_grouped_matmul{overload}(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, "
        "Tensor[]? scale=None, Tensor[]? offset=None, Tensor[]? antiquant_scale=None, "
        "Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None, "
        f"{group_list_kind}? group_list=None, Tensor[]? activation_input=None, "
        "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, "
        "int? split_item=0, int? group_type=None, int? group_list_type=0, int? act_type=0, "
        "ScalarType? output_dtype=None, int[]? tuning_config=None) -> Tensor[]",
        _multiply,
        _allocate,
        tuning=("tuning_config",),
    )


npu_grouped_matmul = _define("", "Tensor")
_define(".List", "int[]")
