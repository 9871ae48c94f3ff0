"""Fills a reader's shards from a version that has another layout, by following a plan."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hixl.base.arrays import Array
from hixl.errors import UsageError
from hixl.weights.copying import copy_values
from hixl.weights.manifest import Manifest
from hixl.weights.mapping import Rules
from hixl.weights.modules import Skipped, is_module, use_memory
from hixl.weights.plan import Target, plan_load
from hixl.weights.slices import Local, as_local, is_dtensor, local_tensor


class _Tensor(NamedTuple):
    names: list[str]
    value: Any
    local: Local


def is_sharded(model: Any) -> bool:
    """Whether `model` is a mapping of tensors, or a module with DTensors or under FSDP2."""
    if not is_module(model):
        return isinstance(model, Mapping)
    return _uses_fsdp(model) or any(map(is_dtensor, (*model.parameters(), *model.buffers())))


def load(
    model: Any,
    manifest: Manifest,
    rules: Rules,
    strict: bool,
    read: Callable[[Sequence[range]], tuple[Array, Array]],
) -> Skipped:
    """Do the work of `Weights.load_into` and `Weights.load_matching`.

    `read` makes chunks available. It returns the version's tensors as bytes: once read-only, and
    once copy-on-write. The model changes only after every check has passed.
    """
    tensors = _tensors_of(model)
    targets = tuple(Target(tuple(x.names), x.local.array.dtype, *x.local[1:]) for x in tensors)
    plan = plan_load(manifest.layout, targets, rules, strict)
    for number, blocks in plan.blocks.items():
        if blocks and not tensors[number].local.array.flags.writeable:
            raise UsageError(f"tensor {tensors[number].names[0]!r} is read-only")
    data, private = read(plan.chunks)
    may_share, shared = is_module(model), set[int]()
    for number, blocks in plan.blocks.items():
        _, value, local = tensors[number]
        # Two tensors must not get the same memory, or a write to one would change the other.
        is_free = may_share and len(blocks) == 1 and blocks[0].offset not in shared
        if is_free and _share(local_tensor(value), local.array, blocks[0].view(private)):
            shared.add(blocks[0].offset)
        else:
            for block in blocks:
                copy_values(block.box.of(local.array), block.view(data))
    if may_share and _uses_fsdp(model):  # its hooks renew its own views of the shards
        model.load_state_dict({}, strict=False)
    return Skipped(*map(list, plan.skipped))


def _tensors_of(model: Any) -> list[_Tensor]:
    if not isinstance(model, Mapping) and not is_module(model):
        kind = type(model).__name__
        raise UsageError(f"expected a torch.nn.Module or a mapping of arrays, not {kind}")
    tensors: dict[Any, _Tensor] = {}
    for name, value in (_state_of(model) if is_module(model) else model).items():
        if not isinstance(name, str):
            raise UsageError(f"a tensor's name is text, unlike {name!r}")
        local = as_local(name, value)
        key = local.identity if local.parts and isinstance(model, Mapping) else id(value)
        tensors.setdefault(key, _Tensor([], value, local)).names.append(name)
    return list(tensors.values())


def _state_of(module: Any) -> dict[str, Any]:
    state: dict[str, Any] = module.state_dict(keep_vars=True)  # FSDP2 returns to its shards here
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    for name, tensor in state.items():
        if id(tensor) not in own:
            raise UsageError(f"{name!r} is no parameter or buffer; pass a mapping of the tensors")
        if tensor.is_meta:
            raise UsageError(f"{name!r} is on the meta device; call to_empty() on the module first")
    return state


def _share(tensor: Any, array: Array, view: Array) -> bool:
    """Make `tensor`, which `array` views, use the memory of `view` if it has the same layout."""
    is_dense = view.flags.c_contiguous and array.flags.c_contiguous
    if not (tensor.is_cpu and is_dense and view.dtype == array.dtype):
        return False
    use_memory(tensor, view.reshape(-1).reshape(view.shape))  # with the usual strides
    return True


def _uses_fsdp(module: Any) -> bool:
    """Between a forward and a backward pass, the parameters of such a module are not DTensors."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and any(isinstance(each, fsdp.FSDPModule) for each in module.modules())
