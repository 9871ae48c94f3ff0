"""What a capture needs to know about one call of a PyTorch operator, without running it."""

from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch._library._out_variant import to_out_variant
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
COPIES = aten.copy_.default, aten._to_copy.default

# These return views, although their schemas do not say so.
_UNDECLARED_VIEWS = aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes


class OperatorCall:
    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.tensors = tensors_in((args, kwargs))
        names = [each.name for each in op._schema.arguments]
        self.arguments = dict(zip(names, args, strict=False)) | kwargs

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def mapped(self, function: Any) -> "OperatorCall":
        return OperatorCall(self.op, *tree_map(function, (self.args, self.kwargs)))

    def frozen(self) -> "OperatorCall":
        """A copy with the present values of the CPU scalars, which a card passes as numbers."""

        def freeze(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            is_number = value.is_cpu and value.dim() == 0 and self.op not in COPIES
            is_written = any(value is each for each in self.written)
            return value.clone() if is_number and not is_written else value.detach()

        return self.mapped(freeze)

    @cached_property
    def written(self) -> list[Any]:
        parameters = self.op._schema.arguments
        given = [self.arguments.get(each.name) for each in parameters if each.is_write]
        return [each for each in tree_leaves(given) if each is not None]

    @cached_property
    def device(self) -> Any:
        """The NPU that the call uses, or None."""
        devices = [self.kwargs.get("device"), *(each.device for each in self.tensors)]
        return next((each for each in devices if each is not None and each.type == "npu"), None)

    def run_on_meta(self) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
        """Returns results that have no data, and each NPU tensor with what stood in for it."""
        if "embedding_bag" in self.op.name():
            raise NotImplementedError("its meta kernel gives the shapes that it has on a GPU")
        pairs = []

        def to_meta(value: Any) -> Any:
            if isinstance(value, torch.device):
                return torch.device("meta")
            if isinstance(value, torch.Generator):
                return None
            if not isinstance(value, Tensor) or (value.is_cpu and value.dim() == 0):
                return value
            meta = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
            pairs.append((value, meta))
            return meta

        return self.mapped(to_meta).run(), pairs

    def run_on_copies(self) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
        """Like `run_on_meta`, for an operator that can tell its shapes only by running."""
        copies = {id(each): each.clone() for each in self.written}
        results = self.mapped(lambda value: copies.get(id(value), value)).run()
        return results, [(each, copies[id(each)]) for each in self.written]


def tensors_in(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


@cache
def is_composite(op: Any) -> bool:
    """A capture sees such operators only in inference mode. Otherwise autograd has split them."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(has_kernel(op.name(), COMPOSITE) and not has_kernel(op.name(), "CPU"))


def changes_no_data(op: Any) -> bool:
    is_view = op.is_view or op.overloadpacket in _UNDECLARED_VIEWS
    results = [str(each.type) for each in op._schema.returns]
    is_query = op.namespace == "aten" and results and "Tensor" not in "".join(results)
    is_layout = torch.Tag.inplace_view in op.tags or op.overloadpacket is aten.record_stream
    return bool(is_view or is_layout or is_query)


def is_random(op: Any) -> bool:
    """PyTorch tags attention as random too, but its CPU kernels have no dropout."""
    return torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()


def is_of_the_program(op: Any) -> bool:
    """Such an operator can contain any code."""
    return op.namespace not in ("aten", "prims", "npu")


@cache
def out_variant(op: Any) -> Any:
    """The overload that writes the operator's one result to a given tensor, or None."""
    returns = op._schema.returns
    if op._schema.is_mutable or [str(each.type) for each in returns] != ["Tensor"]:
        return None
    # A loss first writes all its terms to `out`, which then has to grow.
    if op.overloadpacket.__name__.endswith("_") or "reduction" in str(op._schema):
        return None
    found = to_out_variant(op)
    return None if found is None or torch.Tag.generated in found.tags else found
