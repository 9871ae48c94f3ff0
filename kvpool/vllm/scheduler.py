"""The connector's part in vLLM's scheduler: it follows the requests, and plans each step."""

import logging
from typing import Any, NamedTuple

from vllm.v1.request import RequestStatus

from kvpool.vllm.background import BackgroundPool
from kvpool.vllm.groups import Groups
from kvpool.vllm.keys import InstanceKeys
from kvpool.vllm.offers import IncomingOffers, OutgoingOffers
from kvpool.vllm.options import Options
from kvpool.vllm.plan import Plan, Report
from kvpool.vllm.prefixes import Prefixes

_SUCCESSES = RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED

_log = logging.getLogger("hixl")


class _Match(NamedTuple):
    start: int  # how many tokens vLLM's own cache has
    is_offer: bool  # whether the further tokens come from a prefill instance, or from the pool


class Scheduler:
    def __init__(self, config: Any, options: Options, pool: BackgroundPool, manager: Any) -> None:
        tp_size = config.parallel_config.tensor_parallel_size
        num_workers = tp_size * config.parallel_config.pipeline_parallel_size
        self._saves = config.kv_transfer_config.kv_role != "kv_consumer"
        groups = self._groups = Groups(manager)
        # vLLM's V2 runner prepares a step's new blocks before a worker can wait for their saves.
        self._waits_for_saves = config.use_v2_model_runner and groups.prepares_blocks
        keys = self._keys = InstanceKeys(num_workers, options, pool)
        self._prefixes = Prefixes(groups, keys, pool)
        self._outgoing = OutgoingOffers(groups, keys, tp_size)
        self._incoming = IncomingOffers(groups, keys)
        self._running: dict[str, Any] = {}  # the requests that were admitted since the last reset
        self._matches: dict[str, _Match] = {}
        self._plan = Plan()  # of the next step

    def add(self, request: Any) -> None:
        self._outgoing.add(request)
        self._incoming.add(request, self._plan)

    def match(self, request: Any, start: int) -> int | None:
        """Return how many tokens from `start` on can be loaded, or None if not known yet."""
        self._matches[request.request_id] = _Match(start, False)
        if request.skip_reading_prefix_cache:  # vLLM admits it whatever the answer is
            self._keys.must_wait(self._groups.is_empty())
            return 0
        if self._keys.must_wait(self._groups.is_empty()):
            return None
        if count := self._incoming.match(request, start, self._plan):
            self._matches[request.request_id] = _Match(start, True)
            return count
        return self._prefixes.match(request, start)

    def is_pulled(self, request: Any) -> bool:
        return self._matches[request.request_id].is_offer

    def admit(self, request: Any, num_loaded: int) -> None:
        """vLLM has allocated blocks. After a load it does so again, for the other tokens."""
        start, is_offer = self._matches[request.request_id]
        self._running[request.request_id] = request
        self._keys.on_allocation()
        for table, size in zip(self._groups.tables(request), self._groups.block_sizes, strict=True):
            self._plan.allocated.update(table[start // size :])
        if is_offer and num_loaded:
            self._incoming.pull(request, start, self._plan)
        self._incoming.decline(request, self._plan)
        self._prefixes.admit(request, start, 0 if is_offer else num_loaded, self._plan)

    def plan_step(self, step: Any) -> Plan:
        plan, self._plan = self._plan, Plan()
        plan.version, plan.num_resets = self._keys.version, self._keys.num_resets
        plan.asks_identity, plan.is_idle = self._keys.take_query(), not step.num_scheduled_tokens
        plan.has_no_requests, plan.waits_for_saves = not self._matches, self._waits_for_saves
        for by_group in filter(None, step.scheduled_cached_reqs.new_block_ids):
            plan.allocated.update(*by_group)
        plan.allocated.update(copy.dst_block_id for copy in step.kv_cache_block_copies or ())
        states = step.kv_connector_block_state.boundary_state_offloads
        for request_id, num_tokens in step.num_scheduled_tokens.items():
            if not (request := self._running.get(request_id)):
                continue
            stop = min(request.num_computed_tokens + num_tokens, request.num_tokens)
            if self._saves:
                self._prefixes.save(request, stop, states.get(request_id, []), plan)
            if stop >= request.num_prompt_tokens:
                if self._outgoing.is_wanted(request):
                    self._outgoing.make(request, plan)
                elif request.max_tokens == 1:  # its sender may be about to look for the KV
                    plan.waits_for_saves = True
        return plan

    def on_report(self, report: Report) -> None:
        if report.workers:
            self._keys.on_identities(report.num_resets, report.workers)
        self._outgoing.on_released(report.released)

    def has_work(self) -> bool:
        """Return whether vLLM must run steps even without requests."""
        return self._outgoing.holds_blocks() or bool(self._plan.declined)

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Return the `kv_transfer_params` of the request's reply."""
        self._running.pop(request.request_id, None)
        self._matches.pop(request.request_id, None)
        self._prefixes.forget(request.request_id)
        self._incoming.finish(request, self._plan)
        return self._outgoing.finish(request, request.status in _SUCCESSES, self._plan)

    def reset(self) -> bool:
        self._keys.reset()
        self._running.clear()  # their KV may come from the old weights
        self._prefixes.forget_all()
        if not (is_empty := self._groups.is_empty()):
            _log.warning("hixl: after this reset no KV is shared until vLLM's cache is empty")
        return is_empty
