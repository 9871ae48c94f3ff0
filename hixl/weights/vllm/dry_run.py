"""Finds which parts of the published tensors a vLLM worker reads, and whether they fill its model.

vLLM's own `load_weights` renames, fuses and shards the tensors, in a different way for each model.
So it is first run on tensors without memory, and its operations are recorded.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS, to_meta_tensor
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.model_executor.model_loader.reload.utils import get_tensor_load_numel

from hixl.base.arrays import as_dtype, to_tensor
from hixl.weights.manifest import Manifest
from hixl.weights.modules import plain_names, refuse
from hixl.weights.slices import Box, Shape

_WRITES = torch.ops.aten.copy_, torch.ops.aten.fill_, torch.ops.aten.zero_


class Plan(NamedTuple):
    reads: Mapping[str, set[Box]]  # by published name
    tied_layers: list[Any]  # those that get their values only through another layer
    skipped: set[str]  # the published tensors of those layers


class _Parameter(NamedTuple):
    name: str
    layer: Any
    own: Any  # what the model computes with. None if vLLM has removed it after loading
    stand_in: Any


def dry_run(model: Any, layout: Manifest) -> Plan:
    """Leaves the model unchanged. Raises a `UsageError` if the weights do not fit it."""
    recorder = _Recorder(layout)
    with ExitStack() as undo, torch.no_grad():
        parameters = list(_replace_parameters(model, undo))
        try:
            with recorder:  # the KV connector takes a call of `model.load_weights` for an update
                type(model).load_weights(model, recorder.sources())
        except Exception as error:  # vLLM's loaders raise many kinds
            refuse([f"at {recorder.latest!r}, vLLM raises {error!r}"], "model")
    filled = [each for each in parameters if recorder.has_filled(each.stand_in)]
    first = {id(each.own): each for each in reversed(filled) if each.own is not None}
    num_parameters = Counter(each.layer for each in parameters)
    lacking, tied_layers, skipped = [], [], set[str]()
    for each in parameters:
        # vLLM's start loads only the first of tied parameters. It can skip only a whole layer.
        if first.get(id(each.own), each) is not each and num_parameters[each.layer] == 1:
            tied_layers.append(each.layer)
            skipped |= recorder.sources_of(each.stand_in)
            skipped -= recorder.sources_of(first[id(each.own)].stand_in)
        elif not recorder.has_filled(each.stand_in):
            lacking.append(each.name)
    refuse([f"they lack all or a part of {name!r}" for name in lacking], "model")
    reads = {name: boxes for name, boxes in recorder.reads.items() if name not in skipped}
    return Plan(reads, tied_layers, skipped)


def _replace_parameters(model: Any, undo: ExitStack) -> Iterator[_Parameter]:
    """Give each layer parameters without memory, in the form that it had before its first load."""
    for prefix, layer in model.named_modules():
        own = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
        unrecorded = {name: own[name] for name in own.keys() & SKIP_TENSORS}
        for name, first in (get_layerwise_info(layer).restore_metadata[0] | unrecorded).items():
            stand_in = restore_layer_refs(to_meta_tensor(first), layer)
            if hasattr(stand_in, "weight_loader"):  # an earlier update has left its wrapper
                stand_in.weight_loader = inspect.unwrap(stand_in.weight_loader, stop=_is_own_loader)
            layer.register_parameter(name, stand_in)
            if name in own:
                undo.callback(layer.register_parameter, name, own[name])
            else:
                undo.callback(delattr, layer, name)
            if not is_deferred_attention_layer(layer):  # its scales have defaults
                yield _Parameter(f"{prefix}.{name}".lstrip("."), layer, own.get(name), stand_in)


def _is_own_loader(loader: Any) -> bool:
    return bool(loader.__name__ != "online_process_loader")


class _Recorder(TorchDispatchMode):
    """Sees every operation of the loaders. A view is known by the storage that it shares."""

    def __init__(self, layout: Manifest) -> None:
        super().__init__()
        self.reads: defaultdict[str, set[Box]] = defaultdict(set)
        self.latest = ""  # the tensor that vLLM has taken last
        self._tensors = {
            name: torch.empty(shape, dtype=_torch_dtype(dtype), device="meta")
            for name, dtype, shape in zip(layout.names, layout.dtypes, layout.shapes, strict=True)
        }
        self._names = {tensor.untyped_storage(): name for name, tensor in self._tensors.items()}
        self._num_written: Counter[Any] = Counter()  # by storage
        self._sources: defaultdict[Any, set[str]] = defaultdict(set)  # likewise

    def sources(self) -> Iterator[tuple[str, Any]]:
        for name, plain in plain_names(self._tensors).items():
            self.latest = name
            yield plain, self._tensors[name]

    def sources_of(self, parameter: Any) -> set[str]:
        return self._sources[parameter.untyped_storage()]

    def has_filled(self, parameter: Any) -> bool:
        num_written = self._num_written[parameter.untyped_storage()]
        return bool(num_written >= get_tensor_load_numel(parameter))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _WRITES:  # not run, because a buffer of the model has memory
            result = args[0]
            if func.overloadpacket is torch.ops.aten.copy_:
                args[1].expand(result.shape)  # checks the shapes
            self._num_written[result.untyped_storage()] += result.numel()
            self._sources[result.untyped_storage()].add(self.latest)
        elif func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:  # noqa: SLF001
            result = 0  # of `item()`
        else:
            result = func(*args, **kwargs or {})
        viewed = {each.untyped_storage() for each in _tensors_in(result)}
        for each in _tensors_in([args, kwargs]):
            name = self._names.get(storage := each.untyped_storage())
            if name is not None and storage not in viewed and each.numel():
                self.reads[name].add(_box_around(each, self._tensors[name]))
        return result


def _torch_dtype(name: str) -> Any:
    return to_tensor(np.empty(1, as_dtype(name))).dtype


def _tensors_in(values: Any) -> list[Any]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _box_around(view: Any, whole: Any) -> Box:
    """The smallest box of `whole` that has every byte from the first of `view` to its last."""
    shape: Shape = tuple(whole.shape)
    start, steps = view.storage_offset(), zip(view.shape, view.stride(), strict=True)
    stop = start + sum((n - 1) * step for n, step in steps) + 1
    ends = start * view.itemsize, stop * view.itemsize - 1
    first, last = (np.unravel_index(byte // whole.itemsize, shape) for byte in ends)
    starts, lengths = [0] * len(shape), list(shape)
    for dim in range(len(shape)):
        starts[dim], lengths[dim] = int(first[dim]), int(last[dim] - first[dim]) + 1
        if lengths[dim] > 1:
            break
    return Box(tuple(starts), tuple(lengths))
