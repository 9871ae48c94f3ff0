"""A connector that lets vLLM instances share KV through the pool. See docs/vllm.md.

Loads are reported as asynchronous, so vLLM uses a block only when every worker has loaded it. So a
failed load never produces wrong KV, which would then be saved for other instances.
"""

import json
import logging
import platform
import secrets
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import vllm
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.kv_cache_interface import FullAttentionSpec

from hixl.base.arrays import as_array
from hixl.errors import HixlError, UsageError
from kvpool.keys import digest
from kvpool.pool.client import connect
from kvpool.pool.strided import StridedBlocks

__all__ = ["HixlConnector"]

_TIMEOUT_S = 10.0  # for each request to the pool. vLLM's step is blocked meanwhile

_log = logging.getLogger("hixl")


class _Copy(NamedTuple):
    request_id: str
    keys: list[bytes]  # each worker derives its own keys from these
    blocks: list[int]


@dataclass
class _Plan(base.KVConnectorMetadata):
    version: str = ""
    loads: list[_Copy] = field(default_factory=list)
    saves: list[_Copy] = field(default_factory=list)


@dataclass
class _Progress:
    request: Any
    first_missing: int = 0  # the first block that vLLM lacked at the last lookup
    num_saved: int = 0
    has_loaded: bool = False  # also after a failed load, because retries might fail forever


class HixlConnector(base.KVConnectorBase_V1):
    """A vLLM KV connector that saves prompts' KV to a pool, and loads the prefixes found there.

    vLLM creates one in its scheduler and one in each worker, and calls all the methods. If the pool
    fails later, the connector logs a warning and vLLM computes the KV.

    Args:
        vllm_config: vLLM's configuration. Its `kv_connector_extra_config` may have `pool`,
            `weight_version` and `weight_version_file`.
        role: Whether this object is in the scheduler or in a worker.
        kv_cache_config: The description of vLLM's KV cache.

    Raises:
        UsageError: An option is unknown, the version file cannot be read, or the model or its
            parallelism is not supported.
        PeerLostError: No pool is running at the address.
    """

    requires_kv_delivery = False  # a lost save only causes a later miss

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = dict(self._kv_transfer_config.kv_connector_extra_config)
        _check(vllm_config, kv_cache_config, self._options)
        self._client = connect(self._options.get("pool", "default"), timeout_s=_TIMEOUT_S)
        self._block_size = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        parallel = vllm_config.parallel_config
        self._tp_size = parallel.tensor_parallel_size
        self._num_workers = self._tp_size * parallel.pipeline_parallel_size
        # Used in the scheduler.
        self._requests: dict[str, _Progress] = {}
        self._loads: list[_Copy] = []
        self._set_version(self._version_in_file() or str(self._options.get("weight_version", "")))
        # Used in a worker.
        self._loaded: set[str] = set()
        self._failed: set[int] = set()

    def shutdown(self) -> None:
        """Disconnect from the pool."""
        self._client.close()

    # In the scheduler.

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        """Look up how much of a request's prefix the pool has for every worker.

        Args:
            request: vLLM's request.
            num_computed_tokens: How many of its tokens vLLM's own cache has.

        Returns:
            How many further tokens can be loaded, and whether an asynchronous load will follow.
        """
        progress = self._requests.setdefault(request.request_id, _Progress(request))
        start = num_computed_tokens // self._block_size
        stop = (request.num_tokens - 1) // self._block_size
        keys = [] if progress.has_loaded else self._keys(request, start, stop)
        try:
            found = min(
                self._client.lookup(_keys_of_worker(w, keys)) for w in range(self._num_workers)
            )
        except HixlError as error:
            _log.warning("hixl: a lookup failed, so vLLM recomputes the KV: %s", error)
            found = 0
        progress.first_missing = start
        return found * self._block_size, found > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        """Queue the load of the tokens that the lookup has found.

        Args:
            request: vLLM's request.
            blocks: The blocks that vLLM has allocated for it.
            num_external_tokens: How many tokens to load from the pool.
        """
        progress = self._requests.setdefault(request.request_id, _Progress(request))
        if num_external_tokens > 0:
            start = progress.first_missing
            stop = (start * self._block_size + num_external_tokens - 1) // self._block_size + 1
            chosen = blocks.get_block_ids()[0][start:stop]
            self._loads.append(_Copy(request.request_id, self._keys(request, start, stop), chosen))
            progress.has_loaded = True

    def build_connector_meta(self, scheduler_output: Any) -> _Plan:
        """Plan the loads and saves of one step.

        Args:
            scheduler_output: What vLLM has scheduled for the step.

        Returns:
            The plan, which vLLM sends to the workers.
        """
        plan, self._loads = _Plan(self._version, self._loads), []
        if self._kv_transfer_config.kv_role == "kv_consumer":
            return plan
        for request_id, num_tokens in scheduler_output.num_scheduled_tokens.items():
            if progress := self._requests.get(request_id):
                request = progress.request
                # Save only the prompt: later tokens may be speculative, or not yet known here.
                stop = min(request.num_computed_tokens + num_tokens, request.num_prompt_tokens)
                if (stop := stop // self._block_size) > progress.num_saved:
                    keys, progress.num_saved = self._keys(request, 0, stop), stop
                    (blocks,) = self._kv_cache_manager.get_block_ids(request_id)
                    plan.saves.append(_Copy(request_id, keys, blocks[: len(keys)]))
        return plan

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        """Drop the state of a request that has ended.

        Args:
            request: vLLM's request.
            block_ids: Ignored.

        Returns:
            `(False, None)`: vLLM may free the blocks at once, and gets no transfer parameters.
        """
        self._requests.pop(request.request_id, None)
        return False, None

    def reset_cache(self) -> bool:
        """Switch to a new weight version, because the weights may have changed.

        The version is read from `weight_version_file`. Without that file, or if vLLM still has
        cached blocks, the version is random, so this instance shares no KV with others.

        Returns:
            Whether vLLM's own cache was empty.

        Raises:
            UsageError: The version file cannot be read.
        """
        pool = self._kv_cache_manager.block_pool
        is_empty = pool.get_usage() == 0 and not len(pool.cached_block_hash_to_block)
        self._set_version(
            (is_empty and self._version_in_file()) or f"unknown {secrets.token_hex(8)}"
        )
        if self._version.startswith("unknown "):
            why = "there is no weight_version_file" if is_empty else "vLLM has kept its own cache"
            _log.warning("hixl: after this reset no KV is shared, since %s", why)
        self._requests.clear()  # their KV may come from the old weights
        return is_empty

    def _version_in_file(self) -> str:
        if not (path := self._options.get("weight_version_file")):
            return ""
        try:
            return Path(path).read_text().strip()
        except OSError as error:
            raise UsageError(
                f"cannot read the weight version in {path}: {error.strerror}"
            ) from None

    def _set_version(self, version: str) -> None:
        self._version = version
        self._root = digest(_identity(self._vllm_config, version, self._block_size), b"vllm")

    def _keys(self, request: Any, start: int, stop: int) -> list[bytes]:
        """vLLM's hashes cover the tokens so far, the adapter, the salt and any images."""
        return [self._root + each for each in request.block_hashes[start:stop]]

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        """Record where this worker's KV cache is in memory.

        Args:
            kv_caches: The tensor, or the list of tensors, of each layer by name.

        Raises:
            UsageError: A tensor is not in host memory, or its first axis does not count blocks.
        """
        layers = [x if isinstance(x, list | tuple) else [x] for _, x in sorted(kv_caches.items())]
        if any(tensor.device.type != "cpu" for tensors in layers for tensor in tensors):
            raise UsageError("hixl's connector needs the KV cache in host memory")
        arrays = [as_array(tensor) for tensors in layers for tensor in tensors]
        self._blocks = StridedBlocks(arrays, self._kv_cache_config.num_blocks)
        stage = get_pp_group().rank_in_group
        self._worker = stage * self._tp_size + get_tensor_model_parallel_rank()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Load the planned blocks from the pool, in all layers, before returning.

        Args:
            forward_context: Ignored.
            **kwargs: Ignored.
        """
        for request_id, keys, blocks in self._get_connector_metadata().loads:
            try:
                are_loaded = self._blocks.load(
                    self._client, _keys_of_worker(self._worker, keys), blocks
                )
            except HixlError as error:
                _log.warning("hixl: a load failed, so vLLM recomputes the KV: %s", error)
                are_loaded = [False] * len(blocks)
            self._failed.update(
                b for b, is_loaded in zip(blocks, are_loaded, strict=True) if not is_loaded
            )
            self._loaded.add(request_id)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Do nothing. All layers are loaded together, before the request is scheduled.

        Args:
            layer_name: Ignored.
        """

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Do nothing. `wait_for_save` saves all layers together.

        Args:
            layer_name: Ignored.
            kv_layer: Ignored.
            attn_metadata: Ignored.
            **kwargs: Ignored.
        """

    def wait_for_save(self) -> None:
        """Save the planned blocks to the pool, unless the step has failed."""
        if sys.exception() is not None:  # vLLM calls this also when the step has failed half-way
            return
        plan = self._get_connector_metadata()
        for _, keys, blocks in plan.saves:
            try:
                self._blocks.save(
                    self._client, _keys_of_worker(self._worker, keys), blocks, plan.version
                )
            except HixlError as error:
                _log.warning("hixl: KV was not saved: %s", error)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        """Report the loads that have ended since the last call.

        Args:
            finished_req_ids: Ignored.

        Returns:
            None, because no save is asynchronous, and the ids of the requests whose loads have
            ended.
        """
        loaded, self._loaded = self._loaded, set()
        return None, loaded

    def get_block_ids_with_load_errors(self) -> set[int]:
        """Report the loads that have failed since the last call.

        Returns:
            The blocks that do not hold their KV.
        """
        failed, self._failed = self._failed, set()
        return failed


def _keys_of_worker(worker: int, keys: list[bytes]) -> list[bytes]:
    return [digest(key + worker.to_bytes(4), b"worker") for key in keys]


def _check(config: Any, caches: Any, options: dict[str, Any]) -> None:
    if unknown := options.keys() - {"pool", "weight_version", "weight_version_file"}:
        raise UsageError(f"hixl's connector has no option {min(unknown)!r}")
    specs = [group.kv_cache_spec for group in caches.kv_cache_groups]
    has_full_attention = len(specs) == 1 and isinstance(specs[0], FullAttentionSpec)
    if not has_full_attention or hasattr(specs[0], "rswa_window"):
        raise UsageError("hixl's connector needs a model whose layers all keep their whole KV")
    # vLLM switches its own prefix cache off for these, but would still take a connector's hits.
    if specs[0].non_causal or not config.model_config.is_prefix_caching_supported:
        raise UsageError("hixl's connector needs a model that supports prefix caching")
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        raise UsageError("hixl's connector does not support context parallelism")
    if config.speculative_config is not None:
        raise UsageError("hixl's connector does not support speculative decoding")
    if config.kv_transfer_config.kv_load_failure_policy != "recompute":
        _log.warning(
            "hixl: a block that is evicted just before its load will fail the request; "
            'set "kv_load_failure_policy": "recompute"'
        )


def _identity(config: Any, version: str, block_size: int) -> bytes:
    """Return all that determines a block's bytes, except its tokens.

    The CPU's type is included, because its kernels choose the layout within a block.
    """
    model, parallel = config.model_config, config.parallel_config
    return json.dumps(
        [
            *(model.model, model.revision, model.hf_config.to_json_string(), version),
            *(model.quantization, model.dtype, config.cache_config.cache_dtype, block_size),
            *(parallel.tensor_parallel_size, parallel.pipeline_parallel_size),
            *(vllm.__version__, platform.machine(), torch.backends.cpu.get_cpu_capability()),
        ],
        default=str,
    ).encode()
