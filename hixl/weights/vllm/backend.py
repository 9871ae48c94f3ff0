"""The weight-transfer backend `hixl`. vLLM creates one in each worker.

All that can fail for a reason outside the worker happens in `init_transfer_engine`, which leaves
the model unchanged. So a version is either refused, or loaded by every worker.
"""

import logging
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
import torch
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader import reload
from vllm.platforms import current_platform

from hixl.base.arrays import as_dtype, to_tensor
from hixl.engine.messages import as_name
from hixl.errors import HixlError, UsageError
from hixl.weights import search
from hixl.weights.blocks import chunks_of, published_tensors
from hixl.weights.held import Hold, Options
from hixl.weights.manifest import Manifest
from hixl.weights.modules import plain_names
from hixl.weights.vllm.dry_run import Plan, dry_run

# By model, what to call with each version that it has loaded. The KV connector uses this.
LISTENERS: WeakKeyDictionary[Any, Callable[[Manifest], None]] = WeakKeyDictionary()

_FIND_S = 10.0  # the version is already published, and vLLM computes nothing meanwhile

_log = logging.getLogger("hixl")


class InitInfo(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    version: int
    source: str | None = None


@dataclass
class UpdateInfo:
    """Empty, since `InitInfo` has chosen the version."""


class Backend(WeightTransferEngine):
    update_info_cls, supports_draft_weight_update = UpdateInfo, False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._plan_for: Callable[[Manifest], Plan] = lru_cache(1)(partial(dry_run, self.model))
        self._next: Hold | None = None
        self._loaded: Hold | None = None  # other hosts then send only what has changed since

    def parse_init_info(self, init_dict: Any) -> Any:
        return init_dict  # `init_transfer_engine` checks it, so that only one worker raises

    def init_transfer_engine(self, init_info: Any) -> None:
        """Find a version, check that it fits the model, and pull this worker's parts of it."""
        self._next, hold, error = None, None, None
        try:
            hold = self._prepare(_read_init_info(init_info))
        except Exception as caught:  # the other workers are waiting for this one's outcome
            _log.error("hixl: this worker refuses the update: %s", caught)
            error = caught
        if _agree(hold.manifest.stamp if hold else 0):
            self._next = hold
        elif all(group.is_last_rank for group in _worker_groups()):
            # vLLM reads no reply after a failed one, and would take it for that of its next call.
            raise error or HixlError("another worker refuses the update, or found another version")

    def start_weight_update(self) -> None:
        self._prepared()

    def receive_weights(self, update_info: UpdateInfo) -> None:
        hold, self._next = self._prepared(), None
        plan = self._plan_for(hold.manifest.layout)
        _forget_cpu_expert_kernels(self.model)
        reload.initialize_layerwise_reload(self.model)
        self.model.load_weights(_tensors(hold, plan))
        reload.finalize_layerwise_reload(self.model, self.model_config)
        for layer in plan.tied_layers:  # on a CPU, each computes with a packed copy of its weight
            if method := getattr(layer, "quant_method", None):
                method.process_weights_after_loading(layer)
        self._loaded = hold
        if listener := LISTENERS.get(self.model):
            listener(hold.manifest)

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        self._next = self._loaded = None

    def _prepared(self) -> Hold:
        if self._next is None:
            raise UsageError("each update needs a successful init_weight_transfer_engine first")
        return self._next

    def _prepare(self, info: InitInfo) -> Hold:
        options = Options(as_name(info.name), info.source or "", None, is_lazy=True)
        hold = search.find(options, None, _FIND_S, info.version)
        manifest = hold.manifest
        tensors, reads = published_tensors(manifest), self._plan_for(manifest.layout).reads
        parts = (tensors[name].crop(box) for name, boxes in reads.items() for box in boxes)
        hold.fetch(chunks_of([x for part in parts for x in part.blocks], manifest.num_chunks))
        return hold


def _read_init_info(given: Any) -> InitInfo:
    try:
        return msgspec.convert(given, InitInfo)
    except msgspec.ValidationError as error:
        raise UsageError(f"hixl's weight transfer got a wrong init_info: {error}") from None


def _worker_groups() -> list[Any]:
    """Together they join the workers that get each of vLLM's calls at the same time."""
    return [get_tp_group(), get_pcp_group(), get_pp_group()]


def _agree(stamp: int) -> bool:
    """Return whether all workers have the same version. The stamp of one that has none is 0."""
    bounds = torch.tensor([stamp, -stamp], device="cpu")
    for group in _worker_groups():
        if group.world_size > 1:
            torch.distributed.all_reduce(bounds, torch.distributed.ReduceOp.MAX, group.cpu_group)
    return bool(bounds[0] == -bounds[1] != 0)


def _forget_cpu_expert_kernels(model: Any) -> None:
    """vLLM packs the experts' weights for a CPU only when it creates their kernel."""
    for layer in model.modules() if current_platform.is_cpu() else ():
        if isinstance(method := getattr(layer, "quant_method", None), UnquantizedFusedMoEMethod):
            method.moe_kernel = None


def _tensors(hold: Hold, plan: Plan) -> Iterator[tuple[str, Any]]:
    """Yield each tensor in its whole shape. Only the parts that the plan reads have values."""
    manifest, data = hold.manifest, hold.map(mmap.ACCESS_COPY)
    views, tensors = manifest.views(data, 0), published_tensors(manifest)
    for (name, plain), dtype in zip(plain_names(tensors).items(), manifest.dtypes, strict=True):
        if name in plan.skipped:
            continue
        if (array := views.get(name)) is None:  # the trainer's hosts have each stored a piece
            array = np.empty(tensors[name].shape, as_dtype(dtype))
            for box in plan.reads.get(name, ()):
                tensors[name].crop(box).copy_to(box.of(array), data)
        yield plain, to_tensor(array)
