"""The calls that vLLM's scheduler and workers make to a KV connector.

Loads are reported as asynchronous, so vLLM uses a block only when every worker has loaded it. So a
failed load never produces wrong KV, which would then be saved for other instances.
"""

import logging
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.kv_cache_interface import FullAttentionSpec

from hixl.base.arrays import as_array
from hixl.errors import HixlError, UsageError
from kvpool.pool.client import connect
from kvpool.pool.strided import StridedBlocks
from kvpool.vllm.identity import Identity
from kvpool.vllm.keys import InstanceKeys, of_worker

_TIMEOUT_S = 10.0  # for each request to the pool. vLLM's step is blocked meanwhile

_log = logging.getLogger("hixl")


class _Copy(NamedTuple):
    request_id: str
    keys: list[bytes]  # each worker derives its own keys from these
    blocks: list[int]


@dataclass
class _Plan(base.KVConnectorMetadata):
    version: str
    num_resets: int
    asks_identity: bool
    loads: list[_Copy]
    saves: list[_Copy] = field(default_factory=list)


@dataclass
class _Identities(base.KVConnectorWorkerMetadata):
    num_resets: int
    by_worker: dict[int, str]

    def aggregate(self, other: "_Identities") -> "_Identities":
        return _Identities(self.num_resets, self.by_worker | other.by_worker)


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
        options = dict(self._kv_transfer_config.kv_connector_extra_config)
        _check(vllm_config, kv_cache_config, options)
        self._client = connect(options.get("pool", "default"), timeout_s=_TIMEOUT_S)
        self._block_size = kv_cache_config.kv_cache_groups[0].kv_cache_spec.block_size
        parallel = vllm_config.parallel_config
        self._tp_size = parallel.tensor_parallel_size
        self._num_workers = self._tp_size * parallel.pipeline_parallel_size
        # Used in the scheduler.
        self._requests: dict[str, _Progress] = {}
        self._loads: list[_Copy] = []
        version, file = str(options.get("weight_version", "")), options.get("weight_version_file")
        self._keys = InstanceKeys(self._num_workers, version, file)
        # Used in a worker.
        self._loaded: set[str] = set()
        self._failed: set[int] = set()

    def shutdown(self) -> None:
        """Disconnect from the pool."""
        self._client.close()

    # In the scheduler.

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """Look up how much of a request's prefix the pool has for every worker.

        Args:
            request: vLLM's request.
            num_computed_tokens: How many of its tokens vLLM's own cache has.

        Returns:
            How many further tokens can be loaded, and whether an asynchronous load will follow.
            The number is None while the workers check their weights, and vLLM then asks again.
        """
        if self._keys.must_wait(self._is_cache_empty()):
            return None, False
        progress = self._requests.setdefault(request.request_id, _Progress(request))
        start = num_computed_tokens // self._block_size
        stop = (request.num_tokens - 1) // self._block_size
        keys = [] if progress.has_loaded else self._keys.of_request(request, start, stop)
        try:
            found = min(self._client.lookup(of_worker(w, keys)) for w in range(self._num_workers))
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
        self._keys.on_allocation()
        if num_external_tokens > 0:
            start = progress.first_missing
            stop = (start * self._block_size + num_external_tokens - 1) // self._block_size + 1
            chosen = blocks.get_block_ids()[0][start:stop]
            keys = self._keys.of_request(request, start, stop)
            self._loads.append(_Copy(request.request_id, keys, chosen))
            progress.has_loaded = True

    def build_connector_meta(self, scheduler_output: Any) -> _Plan:
        """Plan the loads and saves of one step.

        Args:
            scheduler_output: What vLLM has scheduled for the step.

        Returns:
            The plan, which vLLM sends to the workers.
        """
        loads, self._loads = self._loads, []
        plan = _Plan(self._keys.version, self._keys.num_resets, self._keys.take_query(), loads)
        if self._kv_transfer_config.kv_role == "kv_consumer":
            return plan
        for request_id, num_tokens in scheduler_output.num_scheduled_tokens.items():
            if progress := self._requests.get(request_id):
                request = progress.request
                # Save only the prompt: later tokens may be speculative, or not yet known here.
                stop = min(request.num_computed_tokens + num_tokens, request.num_prompt_tokens)
                if (stop := stop // self._block_size) > progress.num_saved:
                    keys, progress.num_saved = self._keys.of_request(request, 0, stop), stop
                    (blocks,) = self._kv_cache_manager.get_block_ids(request_id)
                    plan.saves += [_Copy(request_id, keys, blocks[: len(keys)])] if keys else []
        return plan

    def update_connector_output(self, connector_output: Any) -> None:
        """Take what the workers have reported about their weights.

        Args:
            connector_output: The output of the workers' connectors in one step.
        """
        if report := connector_output.kv_connector_worker_meta:
            self._keys.on_identities(report.num_resets, report.by_worker)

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
        """Forget which weights are loaded, because they have changed or are about to.

        Nothing is shared until a request enters an empty cache. The weights are then hashed again,
        and `weight_version_file` is read again.

        Returns:
            Whether vLLM's own cache was empty.
        """
        self._keys.reset()
        self._requests.clear()  # their KV may come from the old weights
        if not (is_empty := self._is_cache_empty()):
            _log.warning("hixl: after this reset no KV is shared until vLLM's cache is empty")
        return is_empty

    def _is_cache_empty(self) -> bool:
        pool = self._kv_cache_manager.block_pool
        return pool.get_usage() == 0 and not len(pool.cached_block_hash_to_block)

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        """Record where this worker's KV cache is in memory.

        Args:
            kv_caches: The tensor, or the list of tensors, of each layer by name.

        Raises:
            UsageError: A tensor is not in host memory, or its first axis does not count blocks, or
                the loaded model cannot be found.
        """
        layers = [x if isinstance(x, list | tuple) else [x] for _, x in sorted(kv_caches.items())]
        if any(tensor.device.type != "cpu" for tensors in layers for tensor in tensors):
            raise UsageError("hixl's connector needs the KV cache in host memory")
        arrays = [as_array(tensor) for tensors in layers for tensor in tensors]
        self._blocks = StridedBlocks(arrays, self._kv_cache_config.num_blocks)
        stage = get_pp_group().rank_in_group
        self._worker = stage * self._tp_size + get_tensor_model_parallel_rank()
        self._identity = Identity(self._vllm_config, self._block_size)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Load the planned blocks from the pool, in all layers, before returning.

        Args:
            forward_context: Ignored.
            **kwargs: Ignored.
        """
        for request_id, keys, blocks in self._get_connector_metadata().loads:
            are_loaded = [False] * len(blocks)
            try:
                if self._identity.is_current:
                    keys = of_worker(self._worker, keys)
                    are_loaded = self._blocks.load(self._client, keys, blocks)
            except HixlError as error:
                _log.warning("hixl: a load failed, so vLLM recomputes the KV: %s", error)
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
        """Save the planned blocks, unless the step has failed or the weights have changed."""
        if sys.exception() is not None:  # vLLM calls this also when the step has failed half-way
            return
        plan = self._get_connector_metadata()
        for _, keys, blocks in plan.saves if self._identity.is_current else ():
            try:
                self._blocks.save(self._client, of_worker(self._worker, keys), blocks, plan.version)
            except HixlError as error:
                _log.warning("hixl: KV was not saved: %s", error)

    def build_connector_worker_meta(self) -> _Identities | None:
        """Report which weights this worker has, if the scheduler has asked or they have changed.

        Returns:
            The report, or None.
        """
        plan = self._get_connector_metadata()
        if plan.asks_identity:
            return _Identities(plan.num_resets, {self._worker: self._identity.get(plan.num_resets)})
        if (plan.loads or plan.saves) and not self._identity.is_current:
            return _Identities(plan.num_resets, {self._worker: ""})
        return None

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
