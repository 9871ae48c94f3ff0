"""Defines operators in `torch.ops.npu`, with torch_npu's schemas.

The function behind an operator gets its arguments by name, and declares only those that it covers.
Any other argument must have its default value, unless it is listed as a tuning switch.
"""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from collectives.npu.coverage import not_covered

Function = Callable[..., Any]

_library = torch.library.Library("npu", "FRAGMENT")


def composite(schema: str, *, tuning: Collection[str] = ()) -> Callable[[Function], Any]:
    """Define an operator that consists of others. Autograd and graphs see only those others."""

    def define(function: Function) -> Any:
        packet, overload = _define(schema)
        kernel = _by_name(overload, function, inspect.signature(function).parameters, tuning)
        _library.impl(overload, kernel, "CompositeImplicitAutograd")
        return packet

    return define


def opaque(
    schema: str,
    run: Function,
    shapes: Function,
    covered: Collection[str] = (),
    *,
    tuning: Collection[str] = (),
) -> Any:
    """Define an operator that stays one node in a graph, and has no gradient.

    `shapes` takes the same arguments as `run`, and returns empty results without reading any data.
    `covered` names the arguments, if the signature of `run` does not.
    """
    packet, overload = _define(schema)
    covered = covered or inspect.signature(run).parameters
    _library.impl(overload, _by_name(overload, run, covered, tuning), "CompositeExplicitAutograd")
    _library.impl(overload, _by_name(overload, shapes, covered, tuning), "Meta")
    _library.impl(overload, partial(_call_without_gradient, overload), "Autograd")
    return packet


def require(condition: bool, message: str) -> None:
    """Refuse what the card refuses, with the class of error that torch_npu raises."""
    if not condition:
        raise RuntimeError(message)


def require_dtype(name: str, tensor: Tensor, *dtypes: Any) -> None:
    if tensor.dtype not in dtypes:
        raise RuntimeError(f"{name} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")


def require_shape(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    if tensor.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, but must have {wanted}")


def _define(schema: str) -> tuple[Any, Any]:
    _library.define(schema)
    name, _, overload = schema.partition("(")[0].partition(".")
    packet = getattr(torch.ops.npu, name)
    return packet, getattr(packet, overload or "default")


def _by_name(
    overload: Any, function: Function, covered: Collection[str], tuning: Collection[str]
) -> Function:
    parameters, operator = overload._schema.arguments, overload.overloadpacket.__name__
    defaults = {each.name: each.default_value for each in parameters}
    covered = [name for name in covered if name in defaults]

    def call(*positional: Any, **named: Any) -> Any:
        given = dict(zip(defaults, positional, strict=False)) | named
        for name, value in given.items():
            tensors = [each for each in tree_leaves(value) if isinstance(each, Tensor)]
            if any(each.is_cpu for each in tensors):
                raise RuntimeError(f"{operator} takes NPU tensors, and {name} is on the CPU")
            is_default = not tensors and value in (defaults[name], None, [])
            if not is_default and name not in covered and name not in tuning:
                raise not_covered(f"{operator} with {name}{'' if tensors else f'={value!r}'}")
        with torch._C._DisableAutocast():
            return function(**{name: given.get(name, defaults[name]) for name in covered})

    return call


def _call_without_gradient(overload: Any, *positional: Any, **named: Any) -> Any:
    """By default, PyTorch would only warn in the backward pass, and then leave out the gradient."""
    with torch._C._AutoDispatchBelowAutograd():
        results = overload(*positional, **named)
    leaves = tree_leaves((positional, named)) if torch.is_grad_enabled() else []
    if not (inputs := [each for each in leaves if isinstance(each, Tensor) and each.requires_grad]):
        return results
    name = overload.overloadpacket.__name__
    return tree_map_only(Tensor, lambda each: _NoGradient.apply(name, [each], *inputs), results)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, result: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.operator, ctx.layouts = name, [(each.shape, each.dtype) for each in inputs]
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        refused = torch.ops.npu.refuse_gradient(gradient, ctx.operator)
        return None, None, *(refused.to(dtype).expand(shape) for shape, dtype in ctx.layouts)


def _refuse_gradient(gradient: Tensor, operator: str) -> Tensor:
    raise not_covered(f"The gradient of {operator}")


# As an operator, it raises when the backward pass runs, and not when `torch.compile` traces it.
opaque(
    "refuse_gradient(Tensor gradient, str operator) -> Tensor",
    _refuse_gradient,
    lambda gradient, operator: gradient.new_empty(()),
)
