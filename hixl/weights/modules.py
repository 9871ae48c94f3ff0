"""Makes the parameters and buffers of a `torch.nn.Module` use shared memory."""

import sys
from collections.abc import Mapping
from typing import Any

from hixl.base.arrays import Array, to_tensor
from hixl.errors import UsageError

_MAX_PROBLEMS_SHOWN = 10


def load_into(module: Any, arrays: Mapping[str, Array], strict: bool) -> None:
    torch = sys.modules.get("torch")  # if there is a module, PyTorch is already imported
    if torch is None or not isinstance(module, torch.nn.Module):
        raise UsageError(f"expected a torch.nn.Module, not {type(module).__name__}")
    module = getattr(module, "_orig_mod", module)  # unwraps torch.compile
    state = module.state_dict(keep_vars=True)
    slots = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    tied: dict[int, list[str]] = {}  # the names of each of the module's tensors
    for name, tensor in slots:
        tied.setdefault(id(tensor), []).append(name)

    owned, changes, problems = dict(slots), [], []
    for names in tied.values():
        old, given = owned[names[0]], [name for name in names if name in arrays]
        if given:
            new = to_tensor(arrays[given[0]])
            problems += _mismatches(given, old, new, arrays)
            changes.append((names, old, new))
        elif strict and names[0] in state:
            problems.append(f"{names[0]!r} is in the module, but not in the weights")
        elif strict and old.is_meta:
            problems.append(f"{names[0]!r} is in no state dict, so it cannot be left on meta")
    if strict:
        problems += [
            f"{n!r} is in the weights, but not in the module" for n in arrays if n not in owned
        ]
    if not changes and not problems:
        problems.append("they have no name in common")
    if problems:
        if (more := len(problems) - _MAX_PROBLEMS_SHOWN) > 0:
            problems[_MAX_PROBLEMS_SHOWN:] = [f"and {more} more"]
        raise UsageError("the weights do not fit the module:\n  " + "\n  ".join(problems))

    for names, old, new in changes:
        if not old.is_meta:
            old.data = new  # the tensor keeps its identity, and so its ties and hooks
            continue
        if isinstance(old, torch.nn.Parameter):
            new = torch.nn.Parameter(new, old.requires_grad)
        for name in names:
            parent, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(parent), attribute, new)


def _mismatches(given: list[str], old: Any, new: Any, arrays: Mapping[str, Array]) -> list[str]:
    name = given[0]
    if old.shape != new.shape:
        return [f"{name!r} has shape {list(new.shape)}, but the module's is {list(old.shape)}"]
    if old.dtype != new.dtype and not (old.is_floating_point() and new.is_floating_point()):
        return [f"{name!r} is {new.dtype}, but the module's is {old.dtype}"]
    if old.device.type not in ("cpu", "meta"):
        return [f"{name!r} is on {old.device} in the module, but the weights are in host memory"]
    return [
        f"{name!r} and {other!r} are tied in the module, but differ in the weights"
        for other in given[1:]
        if not _are_same(arrays[name], arrays[other])
    ]


def _are_same(first: Array, second: Array) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return first.ctypes.data == second.ctypes.data or first.tobytes() == second.tobytes()
