"""Makes the parameters and buffers of a `torch.nn.Module` use shared memory.

The module's own `load_state_dict` matches the names, so its hooks and wrappers apply. Each copy
that it would make into a parameter or buffer is replaced by a change of that tensor's memory.
"""

import re
import sys
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from hixl.base.arrays import Array, as_array, to_tensor
from hixl.errors import UsageError

_MAX_PROBLEMS_SHOWN = 10
_WRAPPER = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class Skipped(NamedTuple):
    """The names that `Weights.load_matching` did not load, as `load_state_dict` reports them.

    Attributes:
        missing_keys: The module's tensors that the weights lack. They keep their old values.
        unexpected_keys: The weights for which the module has no tensor.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_into(module: Any, arrays: Mapping[str, Array], strict: bool) -> Skipped:
    """Do the work of `Weights.load_into` and `Weights.load_matching`.

    Returns:
        The names that only one side has.

    Raises:
        UsageError: The arrays do not fit the module, which is then unchanged.
    """
    if not is_module(module):
        raise UsageError(f"expected a torch.nn.Module or a mapping, not {type(module).__name__}")
    with ExitStack() as undo:
        loader = _Loader(sys.modules["torch"], module, arrays, undo)
        skipped, problems = loader.load(), loader.problems
        if strict:
            missing, unexpected = skipped
            problems += [f"{n!r} is in the module, but not in the weights" for n in missing]
            problems += [f"{n!r} is in the weights, but not in the module" for n in unexpected]
            problems += [
                f"{name!r} is in no state dict, so it cannot be left on meta"
                for name, tensor in loader.unsaved.items()
                if tensor.is_meta and not problems
            ]
        if len(skipped.unexpected_keys) == len(arrays) and not problems:
            problems.append("they have no name in common")
        refuse(problems, "module")
        undo.pop_all()
    return skipped


def is_module(value: Any) -> bool:
    """Whether `value` is a `torch.nn.Module`."""
    torch = sys.modules.get("torch")  # if there is a module, PyTorch is already imported
    return torch is not None and isinstance(value, torch.nn.Module)


def use_memory(tensor: Any, array: Array) -> None:
    """Make a tensor view an array. It stays an inference tensor, or a normal one, in any mode."""
    with sys.modules["torch"].inference_mode(tensor.is_inference()):
        tensor.data = to_tensor(array)


def refuse(problems: list[str], what: str) -> None:
    """Raise an error that lists the problems, if there are any."""
    if (more := len(problems) - _MAX_PROBLEMS_SHOWN) > 0:
        problems = [*problems[:_MAX_PROBLEMS_SHOWN], f"and {more} more"]
    if problems:
        raise UsageError(f"the weights do not fit the {what}:\n  " + "\n  ".join(problems))


class _Loader:
    """One load of a module. Closing `undo` gives its tensors their old memory back."""

    def __init__(self, torch: Any, module: Any, arrays: Mapping[str, Array], undo: ExitStack):
        self._torch, self._module, self._arrays, self._undo = torch, module, arrays, undo
        state = module.state_dict(keep_vars=True)
        self._keys, self._metadata = set(state), getattr(state, "__dict__", {})
        # Wrappers override these two methods. `load_state_dict` reports the base class's names.
        buffers = dict(torch.nn.Module.named_buffers(module, remove_duplicate=False))
        parameters = dict(torch.nn.Module.named_parameters(module, remove_duplicate=False))
        self._tensors = parameters | buffers
        self._paths: dict[int, list[str]] = {}  # a tied tensor has several
        for path, tensor in self._tensors.items():
            self._paths.setdefault(id(tensor), []).append(path)
        saved = {id(tensor): name for name, tensor in reversed(state.items())}
        self._names = {id(x): saved.get(id(x), name) for name, x in self._tensors.items()}
        self.unsaved = {name: x for name, x in buffers.items() if id(x) not in saved}
        self._weights = {name: to_tensor(array) for name, array in arrays.items()}
        self._weight_names = {id(tensor): name for name, tensor in self._weights.items()}
        self._sources: dict[int, str | None] = {}  # the weight of each loaded tensor, by its id
        self.problems: list[str] = []

    def load(self) -> Skipped:
        given: dict[str, Any] = OrderedDict()
        vars(given).update(self._metadata)  # the versions of the submodules
        for name, target in _match_wrappers(self._weights, {*self._keys, *self.unsaved}).items():
            weight, buffer = self._weights[name], self.unsaved.get(target)
            if target not in self._keys and buffer is not None and buffer.shape == weight.shape:
                self._assign(buffer, weight)
            else:
                given[target] = weight
        try:
            missing, unexpected = self._load_state_dict(given)
        except RuntimeError as error:
            heading, *causes = str(error).split("\n\t")
            self.problems += causes or [heading]
            return Skipped([], [])
        tensors = {name: id(self._tensors.get(name)) for name in missing}
        own_names = {plain: name for name, plain in plain_names(self._weights).items()}
        return Skipped(
            list({self._names.get(x, n): 0 for n, x in tensors.items() if x not in self._sources}),
            [
                name if name in self._weights else own_names.get(plain, name)
                for name, plain in plain_names(unexpected).items()
            ],
        )

    def _load_state_dict(self, given: Mapping[str, Any]) -> Any:
        torch, names = self._torch, self._names
        # Only the garbage collector frees a class, so this one must not keep the weights alive.
        assign: Any = weakref.WeakMethod(self._assign)

        class AssignInsteadOfCopying(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined,misc]
            def __torch_function__(self, function: Any, _: Any, args: Any, kw: Any = None) -> Any:
                is_load = function is torch.Tensor.copy_ and id(args[0]) in names and args[1:]
                if is_load and getattr(args[1], "shape", None) == args[0].shape:
                    assign()(*args[:2])
                    return args[0]
                return function(*args, **(kw or {}))

        swaps = torch.__future__.get_swap_module_params_on_conversion()  # then it would not copy
        torch.__future__.set_swap_module_params_on_conversion(False)
        try:
            with warnings.catch_warnings(), AssignInsteadOfCopying():
                warnings.filterwarnings("ignore", ".* to a meta parameter")
                return torch.nn.Module.load_state_dict(self._module, given, strict=False)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(swaps)

    def _assign(self, old: Any, new: Any) -> None:
        """Make the module's tensor `old` use the memory of `new`, or record why it cannot."""
        source = self._weight_names.get(id(new))  # None if a hook has computed the value
        tied, self._sources[id(old)] = self._sources.get(id(old)), source
        name = source or self._names[id(old)]
        if tied and source:
            if not _are_same(self._arrays[tied], self._arrays[source]):
                pair = f"{tied!r} and {source!r}"
                self.problems.append(f"{pair} are tied in the module, but differ in the weights")
        elif problem := self._mismatch(old, new):
            self.problems.append(f"{name!r} {problem}")
        elif old.is_meta:
            self._replace(old, new if source else new.clone())
        else:
            self._undo.callback(setattr, old, "data", old.data)
            use_memory(old, self._arrays[source] if source else as_array(new).copy())

    def _replace(self, old: Any, new: Any) -> None:
        """A meta tensor cannot be given memory, so `new` takes its place under all its names."""
        new = new.detach()
        if isinstance(old, self._torch.nn.Parameter):
            new = self._torch.nn.Parameter(new, old.requires_grad)
        self._names[id(new)], self._sources[id(new)] = self._names[id(old)], self._sources[id(old)]
        for path in self._paths[id(old)]:
            parent, _, attribute = path.rpartition(".")
            owner = self._module.get_submodule(parent)
            self._undo.callback(setattr, owner, attribute, old)
            setattr(owner, attribute, new)
            self.unsaved.pop(path, None)

    def _mismatch(self, old: Any, new: Any) -> str | None:
        if old.dtype != new.dtype and not (old.is_floating_point() and new.is_floating_point()):
            return f"is {new.dtype}, but the module's is {old.dtype}"
        if old.device.type not in ("cpu", "meta"):
            return f"is on {old.device} in the module, but the weights are in host memory"
        if type(old).__torch_dispatch__ is not self._torch.Tensor.__torch_dispatch__:
            return f"is a {type(old).__name__} in the module, which cannot use shared memory"
        return None


def _match_wrappers(weights: Collection[str], own: Collection[str]) -> dict[str, str]:
    """Return the module's name for each weight, where the two differ only in their wrappers."""
    free = {plain: name for name, plain in plain_names(own).items() if name not in weights}
    return {
        name: name if name in own else free.pop(plain, name)
        for name, plain in plain_names(weights).items()
    }


def plain_names(names: Collection[str]) -> dict[str, str]:
    """Remove what torch.compile, activation checkpointing, FSDP and DDP add to each name."""
    plain = [_WRAPPER.sub("", name) for name in names]
    while plain and all(name.startswith("module.") for name in plain):
        plain = [name.removeprefix("module.") for name in plain]
    return dict(zip(names, plain, strict=True))


def _are_same(first: Array, second: Array) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return first.ctypes.data == second.ctypes.data or first.tobytes() == second.tobytes()
