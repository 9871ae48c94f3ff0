"""The connector's part in a vLLM worker: it carries out the plans, on background threads."""

import time
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank

from hixl.base.work import Promise, Work, join
from kvpool.pool.client import Client
from kvpool.vllm.background import BackgroundPool, result_of
from kvpool.vllm.exchange import Exchange
from kvpool.vllm.identity import Identity
from kvpool.vllm.options import Options
from kvpool.vllm.pages import Pages
from kvpool.vllm.plan import Chain, Plan, Report, WorkerInfo

_IDLE_WAIT_S = 0.01  # a step that computes nothing waits this long for a load, or for an offer


class _Copy(NamedTuple):
    work: Work
    blocks: set[int]


class Worker:
    def __init__(
        self,
        config: Any,
        options: Options,
        pool: BackgroundPool,
        caches: Any,
        tensors: dict[str, Any],
    ) -> None:
        stage, tp_rank = get_pp_group().rank_in_group, get_tensor_model_parallel_rank()
        tp_size = config.parallel_config.tensor_parallel_size
        self._pool, self._number = pool, stage * tp_size + tp_rank
        self._pages: dict[int, Pages] = {}
        self._parts: list[list[bytes]] = [[] for _ in caches.kv_cache_groups]
        for number, group in enumerate(caches.kv_cache_groups):
            if own := {name: tensors[name] for name in sorted(group.layer_names)}:
                pages = Pages(config, group.kv_cache_spec, own, caches.num_blocks, tp_rank)
                self._pages[number], self._parts[number] = pages, pages.parts
        block_sizes = [group.kv_cache_spec.block_size for group in caches.kv_cache_groups]
        self._identity = Identity(config, block_sizes)
        by_group = {group: pages.cache for group, pages in self._pages.items()}
        self._exchange = Exchange(by_group, options, stage, tp_size)
        self._loads: dict[str, _Copy] = {}  # by request
        self._saves: list[_Copy] = []

    def close(self) -> None:
        for each in *self._saves, *self._loads.values():
            result_of(each.work)
        self._exchange.close()

    def before_step(self, plan: Plan) -> None:
        """vLLM frees blocks without regard to saves, so a save must end before their reuse."""
        self._saves = [save for save in self._saves if not save.work.done()]
        for save in self._saves:
            if not save.blocks.isdisjoint(plan.allocated):
                result_of(save.work)

    def start_loads(self, plan: Plan) -> None:
        for request_id, offer in plan.claims.items():
            self._exchange.claim(request_id, offer)
        for request_id in plan.declined:
            self._exchange.decline(request_id)
        refused = Promise().run(set)  # the keys are those of the weights before an update
        for request_id, pulls in plan.pulls.items():
            if self._identity.is_current:
                work = self._exchange.pull(request_id, pulls)
            else:
                work = refused
                self._exchange.decline(request_id)
            blocks = {block for pull in pulls for block in pull.blocks[pull.num_present :]}
            self._loads[request_id] = _Copy(work, blocks)
        for request_id, chains in plan.loads.items():
            load = partial(self._load, chains)
            work = self._pool.start("load", load) if self._identity.is_current else refused
            self._loads[request_id] = _Copy(work, self._blocks_of(chains))

    def after_step(self, plan: Plan, has_failed: bool) -> None:
        is_valid = self._identity.is_current and not has_failed
        for chains in plan.saves if is_valid else ():
            save = partial(self._save, chains, plan.version or self._identity.version)
            self._saves.append(_Copy(self._pool.start_save(save), self._blocks_of(chains)))
        for offer_id, tables in plan.offered.items():
            self._exchange.offer(offer_id, tables)
        for offer_id in plan.withdrawn + ([] if is_valid else [*plan.offered]):
            self._exchange.withdraw(offer_id)
        for each in self._saves if plan.waits_for_saves else ():
            result_of(each.work)
        if plan.is_idle and self._loads:
            join(next(iter(self._loads.values())).work, _IDLE_WAIT_S)
        elif plan.has_no_requests and self._exchange.has_offers():
            time.sleep(_IDLE_WAIT_S)

    def take_ended_loads(self) -> dict[str, set[int]]:
        """Return the requests whose loads have ended, each with its blocks that lack their KV."""
        ended = {key: load for key, load in self._loads.items() if load.work.done()}
        for request_id in ended:
            del self._loads[request_id]
        return {key: blocks - (result_of(work) or set()) for key, (work, blocks) in ended.items()}

    def report(self, plan: Plan) -> Report | None:
        workers, uses_keys = {}, plan.loads or plan.saves or plan.pulls or plan.offered
        if plan.asks_identity or (uses_keys and not self._identity.is_current):
            hashes = self._identity.get(plan.num_resets) if plan.asks_identity else ("", "")
            workers[self._number] = WorkerInfo(*hashes, self._parts, self._exchange.descriptor)
        released = Counter(self._exchange.take_released())
        return Report(plan.num_resets, workers, released) if workers or released else None

    def _blocks_of(self, chains: list[Chain]) -> set[int]:
        return {block for group in self._pages for block in chains[group].blocks}

    def _load(self, chains: list[Chain], client: Client) -> set[int]:
        return set().union(*(each.load(client, chains[g]) for g, each in self._pages.items()))

    def _save(self, chains: list[Chain], version: str, client: Client) -> None:
        for group, pages in self._pages.items():
            pages.save(client, chains[group], version)
