"""The calls that vLLM's scheduler and workers make to a KV connector.

Loads are reported as asynchronous, so vLLM uses a block only when every worker has loaded it. So a
failed load never produces wrong KV, which would then be saved for other instances.
"""

import sys
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvpool.vllm.background import BackgroundPool
from kvpool.vllm.options import check_supported, has_only_full_attention, read_options
from kvpool.vllm.plan import Plan, Report
from kvpool.vllm.scheduler import Scheduler
from kvpool.vllm.worker import Worker


class HixlConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """A vLLM KV connector that shares prefixes through a pool, and hands prompts to decode.

    vLLM creates one in its scheduler and one in each worker, and calls all the methods. If the pool
    or a hand-over fails later, the connector logs a warning and vLLM computes the KV.

    Args:
        vllm_config: vLLM's configuration. Its `kv_connector_extra_config` holds the options.
        role: Whether this object is in the scheduler or in a worker.
        kv_cache_config: The description of vLLM's KV cache.

    Raises:
        UsageError: An option is wrong, the version file cannot be read, or the model or its
            parallelism is not supported.
        PeerLostError: No pool is running at the address.
    """

    requires_kv_delivery = False  # an offer keeps its blocks even if its request is preempted

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = read_options(self._kv_transfer_config)
        check_supported(vllm_config, kv_cache_config)
        self._pool = BackgroundPool(self._options)
        # Only with full attention can vLLM keep the blocks before a failed one.
        self._fails_by_block = has_only_full_attention(kv_cache_config)
        self._failed: dict[str, set[int]] = {}  # by request, of the loads that have just ended

    def shutdown(self) -> None:
        """Wait for running saves, end all hand-overs, and disconnect from the pool."""
        if hasattr(self, "_worker"):
            self._worker.close()
        self._pool.close()

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        """Begin to follow vLLM's block tables.

        Args:
            kv_cache_manager: The scheduler's manager of the KV cache.
        """
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler = Scheduler(self._vllm_config, self._options, self._pool, kv_cache_manager)

    def on_new_request(self, request: Any) -> None:
        """Read a request's `kv_transfer_params`.

        Args:
            request: vLLM's request.
        """
        self._scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """Find how much of a request's prefix a prefill instance offers, or else the pool has.

        Args:
            request: vLLM's request.
            num_computed_tokens: How many of its tokens vLLM's own cache has.

        Returns:
            How many further tokens can be loaded, and whether an asynchronous load will follow.
            The number is None until the workers and the pool have replied, and vLLM asks again.
        """
        count = self._scheduler.match(request, num_computed_tokens)
        return count, bool(count)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        """Queue the load of the tokens that were found.

        Args:
            request: vLLM's request.
            blocks: Ignored.
            num_external_tokens: How many tokens to load.
        """
        self._scheduler.admit(request, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        """Label a hit for vLLM's metrics.

        Args:
            request: vLLM's request.
            num_external_tokens: How many tokens it loads.

        Returns:
            That number, under `p2p` for a hand-over and under `host` for the pool.
        """
        is_pulled = self._scheduler.is_pulled(request)
        return {CacheHitSource.P2P if is_pulled else CacheHitSource.HOST: num_external_tokens}

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        """Plan the loads, saves and hand-overs of one step.

        Args:
            scheduler_output: What vLLM has scheduled for the step.

        Returns:
            The plan, which vLLM sends to the workers.
        """
        return self._scheduler.plan_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        """Take what the workers have reported about their weights and their offers.

        Args:
            connector_output: The output of the workers' connectors in one step.
        """
        if report := connector_output.kv_connector_worker_meta:
            self._scheduler.on_report(report)

    def has_pending_push_work(self) -> bool:
        """Tell vLLM whether to run steps although it has no request.

        Returns:
            True while an offer holds blocks, or is still to be declined.
        """
        return self._scheduler.has_work()

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        """Drop the state of a request that has ended.

        Args:
            request: vLLM's request.
            block_ids: Ignored.

        Returns:
            False, since vLLM may release the request's blocks at once, and the reply's
            `kv_transfer_params` if it is to be decoded elsewhere.
        """
        return False, self._scheduler.finish(request)

    request_finished_all_groups = request_finished

    def reset_cache(self) -> bool:
        """Forget which weights are loaded, because they have changed or are about to.

        Nothing is shared until a request enters an empty cache. The weights are then hashed again,
        and `weight_version_file` is read again.

        Returns:
            Whether vLLM's own cache was empty.
        """
        return self._scheduler.reset()

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        """Record where this worker's KV cache is in memory.

        Args:
            kv_caches: The tensor of each layer by name.

        Raises:
            UsageError: A tensor is not in host memory, or its first axis does not count blocks, or
                the loaded model cannot be found.
        """
        config, caches = self._vllm_config, self._kv_cache_config
        self._worker = Worker(config, self._options, self._pool, caches, kv_caches)

    def handle_preemptions(self, kv_connector_metadata: Plan) -> None:
        """Wait for the saves of blocks that this step may overwrite.

        Args:
            kv_connector_metadata: The step's plan.
        """
        self._worker.before_step(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Start the planned loads and pulls in the background.

        Args:
            forward_context: Ignored.
            **kwargs: Ignored.
        """
        self._worker.start_loads(self._get_connector_metadata())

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
        """Start the planned saves and offers, unless the step has failed or the weights changed."""
        # vLLM calls this also when the step has failed half-way.
        self._worker.after_step(self._get_connector_metadata(), sys.exception() is not None)

    def build_connector_worker_meta(self) -> Report | None:
        """Report the offers that have ended, and this worker's weights if asked or if they changed.

        Returns:
            The report, or None.
        """
        return self._worker.report(self._get_connector_metadata())

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        """Report the loads that have ended since the last call.

        Args:
            finished_req_ids: Ignored.

        Returns:
            None, because no request waits for a save, and the ids of the requests whose loads have
            ended.
        """
        ended = self._worker.take_ended_loads()
        self._failed = {request_id: blocks for request_id, blocks in ended.items() if blocks}
        return None, set(ended)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        """Like `get_finished`, and also report the loads of which vLLM can keep nothing.

        Args:
            finished_req_ids: Ignored.

        Returns:
            vLLM's `KVConnectorTransferResults`.
        """
        results = super().get_transfer_results(finished_req_ids)
        results.failed_recving = set(() if self._fails_by_block else self._failed)
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        """Report which blocks of the loads that have just ended lack their KV.

        Returns:
            Those blocks, if all of the model's layers have full attention.
        """
        return set().union(*self._failed.values()) if self._fails_by_block else set()
