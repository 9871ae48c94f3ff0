"""`npu_moe_distribute_dispatch` and `npu_moe_distribute_combine`, and their second versions.

As on the card, the shapes of the results depend only on the arguments' shapes, so a graph can
contain the operators. The tensor that dispatch hands to combine holds the number of the dispatch.
"""

import dataclasses
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from collectives.npu.coverage import not_covered
from collectives.npu.torch_npu.operators.library import (
    opaque,
    require,
    require_dtype,
    require_shape,
)
from collectives.npu.torch_npu.operators.moe_exchange import experts_of
from collectives.npu.torch_npu.operators.moe_layout import Layout
from collectives.npu.torch_npu.views import as_cpu
from hixl.base.arrays import Array, as_array, to_tensor

_NO_QUANTIZATION, _DYNAMIC_INT8 = 0, 2  # quant_mode
_ASSIST_PER_ROW = 128


def _allocate_dispatched(
    version: int, layout: Layout, x: Tensor, expert_ids: Tensor, quant_mode: int, **_: Any
) -> tuple[Tensor, ...]:
    capacity, num_local = layout.capacity(*expert_ids.shape), len(layout.local_experts())
    assist_size = expert_ids.numel() if version == 1 else capacity * _ASSIST_PER_ROW
    return (
        x.new_zeros((capacity, x.size(1)), dtype=torch.int8 if quant_mode else x.dtype),
        x.new_zeros(capacity, dtype=torch.float32),  # the scales of quantized rows
        x.new_zeros(assist_size, dtype=torch.int32),
        x.new_zeros(num_local, dtype=torch.int64),  # the rows of each expert
        x.new_zeros(num_local * layout.ep_world_size, dtype=torch.int32),
        x.new_zeros(1, dtype=torch.int32),  # this and the next are only passed on to combine
        x.new_zeros(capacity, dtype=torch.float32),
    )


def _dispatch(
    version: int,
    layout: Layout,
    x: Tensor,
    expert_ids: Tensor,
    scales: Tensor | None,
    x_active_mask: Tensor | None,
    quant_mode: int,
    expert_token_nums_type: int,
    performance_info: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if quant_mode not in (_NO_QUANTIZATION, _DYNAMIC_INT8):
        raise not_covered(f"npu_moe_distribute_dispatch with quant_mode={quant_mode}")
    experts = experts_of(layout)
    with experts.checking("dispatch"):
        slots = _slots(layout, x, expert_ids, x_active_mask, performance_info)
        require(len(x) == len(slots) > 0, "x and expert_ids need as many rows, and at least one")
        require(expert_token_nums_type in (0, 1), "expert_token_nums_type must be 0 or 1")
        require(scales is None or quant_mode == _DYNAMIC_INT8, "scales need quant_mode=2")
        tokens = _view(x) if scales is None else _smooth(layout, x, scales, slots)
    received = experts.dispatch(layout, tokens, slots, bool(quant_mode), _view(performance_info))

    results = _allocate_dispatched(version, layout, x, expert_ids, quant_mode)
    rows, row_scales, assist, counts, row_ends = map(_view, results[:5])
    routed = received.routed
    rows[: len(routed.tokens)] = routed.tokens
    if quant_mode:
        row_scales[: len(routed.tokens)] = routed.scales[:, 0]
    assist[0], row_ends[:] = received.number, received.row_ends
    counts[:] = routed.tokens_per_expert if expert_token_nums_type else routed.offsets[1:]
    return results


def _smooth(layout: Layout, x: Tensor, scales: Tensor, slots: Array) -> Array:
    """One row for each slot: the token times its expert's scales. Shared experts come first."""
    shared, routed = layout.num_shared, layout.moe_expert_num
    require_dtype("scales", scales, torch.float32)
    require_shape("scales", scales, (shared + routed, x.size(1)))
    index = np.maximum(slots, 0) + shared
    index[:, slots.shape[1] - shared :] = np.arange(shared)
    rows: Array = _view(x).astype(np.float32)[:, None] * _view(scales)[index]
    return rows.reshape(-1, x.size(1))


def _allocate_combined(layout: Layout, expand_x: Tensor, expert_ids: Tensor, **_: Any) -> Tensor:
    return expand_x.new_empty((expert_ids.size(0), expand_x.size(1)))


def _combine(
    layout: Layout,
    expand_x: Tensor,
    expert_ids: Tensor,
    expert_scales: Tensor,
    x_active_mask: Tensor | None,
    shared_expert_x: Tensor | None,
    expand_idx: Tensor | None = None,  # its name in the first version
    assist_info_for_combine: Tensor | None = None,
    ori_x: Tensor | None = None,
    const_expert_alpha_1: Tensor | None = None,
    const_expert_alpha_2: Tensor | None = None,
    const_expert_v: Tensor | None = None,
    performance_info: Tensor | None = None,
) -> Tensor:
    experts = experts_of(layout)
    with experts.checking("combine"):
        slots = _slots(layout, expand_x, expert_ids, x_active_mask, performance_info)
        output = _allocate_combined(layout, expand_x, expert_ids)
        require_shape("expand_x", expand_x, (layout.capacity(*expert_ids.shape), output.size(1)))
        require_dtype("expert_scales", expert_scales, torch.float32)
        require_shape("expert_scales", expert_scales, tuple(expert_ids.shape))
        assist = _view(expand_idx if assist_info_for_combine is None else assist_info_for_combine)
        routing = experts.routing(int(assist.flat[0]) if assist.size else 0, slots)
        local_terms = [] if shared_expert_x is None else [shared_expert_x.reshape(output.shape)]
        if layout.copy_expert_num or layout.const_expert_num:
            weights = expert_scales
            if x_active_mask is not None:
                weights = weights * x_active_mask.reshape(len(weights), -1)
            constants = const_expert_alpha_1, const_expert_alpha_2, const_expert_v
            local_terms += _special_experts(layout, expert_ids, weights, ori_x, *constants)

    factors = np.ones(slots.shape, np.float32)  # a shared expert has the weight 1
    factors[:, : expert_ids.size(1)] = _view(expert_scales)
    parts = to_tensor(experts.combine(routing, _view(expand_x), factors, _view(performance_info)))
    total = sum(map(as_cpu, local_terms), parts.sum(1, dtype=torch.float32))
    as_cpu(output).copy_(total)
    return output


def _special_experts(
    layout: Layout, ids: Tensor, weights: Tensor, x: Any, alpha_1: Any, alpha_2: Any, v: Any
) -> list[Tensor]:
    """The weighted outputs of the copy experts together, and of each constant expert."""
    require(x is not None, "copy and constant experts need ori_x")
    is_copy = (ids >= layout.first_copy_id) & (ids < layout.first_const_id)
    terms = [(weights * is_copy).sum(1, keepdim=True) * x]
    for index in range(layout.const_expert_num):
        is_complete = all(each is not None for each in (alpha_1, alpha_2, v))
        require(is_complete, "constant experts need const_expert_alpha_1, _alpha_2 and _v")
        weight = (weights * (ids == layout.first_const_id + index)).sum(1, keepdim=True)
        terms.append(weight * (alpha_1[index] * x.float() + alpha_2[index] * v[index].float()))
    return terms


def _slots(
    layout: Layout, rows: Tensor, ids: Tensor, mask: Tensor | None, waits: Tensor | None
) -> Array:
    layout.check_tensors(rows, ids, mask)
    if waits is not None:
        require_dtype("performance_info", waits, torch.int64)
        require_shape("performance_info", waits, (layout.ep_world_size,))
    return layout.slots(_view(ids), _view(mask))


def _view(tensor: Tensor | None) -> Any:
    return None if tensor is None else as_array(as_cpu(tensor))


def _define(schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """`run` and `shapes` get one `Layout` in place of the arguments that it has."""
    fields = {field.name for field in dataclasses.fields(Layout)}

    def call(function: Callable[..., Any], tp_world_size: int, **arguments: Any) -> Any:
        if tp_world_size > 1:
            raise not_covered(f"{schema.partition('(')[0]} with tp_world_size={tp_world_size}")
        layout = Layout(**{name: arguments.pop(name) for name in fields & set(arguments)})
        return function(layout, **arguments)

    covered = {"tp_world_size", *fields, *inspect.signature(run).parameters}
    return opaque(schema, partial(call, run), partial(call, shapes), covered, tuning=_UNUSED)


# These choose among the card's algorithms, or describe what hixl keeps for itself. Dispatch takes
# `expert_scales` only to forward them to combine, which gets them anyway.
_UNUSED = (
    *("comm_alg", "group_tp", "tp_rank_id"),
    *("ep_send_counts", "tp_send_counts", "expand_scales", "expert_scales"),
)
_GROUP = "str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num, *"
_PLACEMENT = (
    'str group_tp="", int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, '
    "int shared_expert_num=1, int shared_expert_rank_num=0, int global_bs=0"
)
_SECOND_VERSION = (
    'Tensor? elastic_info=None, Tensor(a!)? performance_info=None, str comm_alg="", '
    "int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0"
)
_DISPATCH = (
    f"Tensor x, Tensor expert_ids, {_GROUP}, Tensor? scales=None, Tensor? x_active_mask=None, "
    f"Tensor? expert_scales=None, {_PLACEMENT}, int quant_mode=0, int expert_token_nums_type=1"
)
_DISPATCHED = f"({', '.join(['Tensor'] * 7)})"
_COMBINE = (
    f"Tensor ep_send_counts, Tensor expert_scales, {_GROUP}, Tensor? tp_send_counts=None, "
    "Tensor? x_active_mask=None, Tensor? expand_scales=None, Tensor? shared_expert_x=None, "
    f"{_PLACEMENT}, int comm_quant_mode=0"
)

npu_moe_distribute_dispatch = _define(
    f"npu_moe_distribute_dispatch({_DISPATCH}) -> {_DISPATCHED}",
    partial(_dispatch, 1),
    partial(_allocate_dispatched, 1),
)
npu_moe_distribute_dispatch_v2 = _define(
    f"npu_moe_distribute_dispatch_v2({_DISPATCH}, {_SECOND_VERSION}) -> {_DISPATCHED}",
    partial(_dispatch, 2),
    partial(_allocate_dispatched, 2),
)
npu_moe_distribute_combine = _define(
    "npu_moe_distribute_combine(Tensor expand_x, Tensor expert_ids, Tensor expand_idx, "
    f"{_COMBINE}, Tensor? activation_scale=None, Tensor? weight_scale=None, "
    "Tensor? group_list=None, int out_dtype=0, int group_list_type=0) -> Tensor",
    _combine,
    _allocate_combined,
)
npu_moe_distribute_combine_v2 = _define(
    "npu_moe_distribute_combine_v2(Tensor expand_x, Tensor expert_ids, "
    f"Tensor assist_info_for_combine, {_COMBINE}, {_SECOND_VERSION}, Tensor? ori_x=None, "
    "Tensor? const_expert_alpha_1=None, Tensor? const_expert_alpha_2=None, "
    "Tensor? const_expert_v=None) -> Tensor",
    _combine,
    _allocate_combined,
)
