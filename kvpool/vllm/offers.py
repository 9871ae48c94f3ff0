"""The scheduler's side of a hand-over from a prefill instance to a decode instance.

A proxy sends a request to the prefill instance with `do_remote_decode` in its `kv_transfer_params`.
The reply's parameters hold an *offer*, and the proxy passes them to the decode instance.
"""

import logging
import secrets
from collections import Counter
from typing import Any

import msgspec

from kvpool.keys import digest
from kvpool.vllm.groups import Groups
from kvpool.vllm.keys import InstanceKeys
from kvpool.vllm.plan import Offer, Plan, Pull

_log = logging.getLogger("hixl")


class OutgoingOffers:
    """On the prefill side. An offer has a reference to its blocks until all workers end it."""

    def __init__(self, groups: Groups, keys: InstanceKeys, tp_size: int) -> None:
        self._groups, self._keys, self._tp_size = groups, keys, tp_size
        self._num_wanted: dict[str, int] = {}  # by request, the tokens to offer
        self._made: dict[str, Offer] = {}  # by request
        self._held: dict[str, list[Any]] = {}  # by offer, vLLM's block objects
        self._num_holders: Counter[str] = Counter()

    def holds_blocks(self) -> bool:
        return bool(self._held)

    def add(self, request: Any) -> None:
        """The decode side computes the prompt's last token, so that it can sample the next one."""
        if _params(request).get("do_remote_decode") and (count := request.num_prompt_tokens - 1):
            if self._groups.recurrent:
                if request.prompt_embeds is not None or request.skip_reading_prefix_cache:
                    return
                _drop_last_token(request, self._groups.block_pool.hash_block_size)
            self._num_wanted[request.request_id] = count

    def is_wanted(self, request: Any) -> bool:
        return request.request_id in self._num_wanted

    def make(self, request: Any, plan: Plan) -> None:
        """Call for the step that ends the prompt. The workers then have the offer in time."""
        count = self._num_wanted.pop(request.request_id)
        if not (keys := _keys_of(request, count, self._groups, self._keys)):
            return
        descriptors, step = [each.descriptor for each in self._keys.workers], self._tp_size
        holders = [descriptors[first : first + step] for first in range(0, len(descriptors), step)]
        offer = self._made[request.request_id] = Offer(secrets.token_hex(16), count, keys, holders)
        tables = plan.offered[offer.id] = self._groups.blocks(request, 0, count)
        pool = self._groups.block_pool
        self._held[offer.id] = [pool.blocks[block] for table in tables for block in table]
        self._num_holders[offer.id] = len(descriptors)
        pool.touch(self._held[offer.id])

    def finish(self, request: Any, has_succeeded: bool, plan: Plan) -> dict[str, Any] | None:
        """Return the `kv_transfer_params` of the request's reply."""
        self._num_wanted.pop(request.request_id, None)
        if (offer := self._made.pop(request.request_id, None)) and offer.id in self._held:
            if has_succeeded:
                encoded = msgspec.to_builtins(offer)
                return {"do_remote_prefill": True, "do_remote_decode": False, "hixl": encoded}
            plan.withdrawn.append(offer.id)
        return None

    def on_released(self, released: Counter[str]) -> None:
        self._num_holders -= released
        for offer_id in released.keys() - self._num_holders.keys():
            self._groups.block_pool.free_blocks(reversed(self._held.pop(offer_id)))


class IncomingOffers:
    """On the decode side. An offer is claimed at once, so that it lasts while its request waits."""

    def __init__(self, groups: Groups, keys: InstanceKeys) -> None:
        self._groups, self._keys = groups, keys
        self._claimed: dict[str, Offer] = {}  # by request, until it is pulled or declined
        self._offer_ids: dict[str, str] = {}  # by request, until it has finished

    def add(self, request: Any, plan: Plan) -> None:
        if not (params := _params(request)).get("do_remote_prefill") or "hixl" not in params:
            return
        try:
            offer = msgspec.convert(params["hixl"], Offer)
        except msgspec.ValidationError as error:
            _log.warning("hixl: vLLM computes a prompt whose offer is damaged: %s", error)
            return
        if offer.id not in self._offer_ids.values():  # each of `n` samples comes with the same one
            self._offer_ids[request.request_id] = offer.id
            self._claimed[request.request_id] = plan.claims[request.request_id] = offer

    def match(self, request: Any, start: int, plan: Plan) -> int:
        """Return how many tokens from `start` on can be pulled."""
        if offer := self._claimed.get(request.request_id):
            count = offer.num_tokens
            is_prefix = 0 < count < request.num_prompt_tokens
            own = _keys_of(request, count, self._groups, self._keys) if is_prefix else []
            if not set(own).intersection(offer.keys):
                _log.warning(
                    "hixl: vLLM computes a prompt itself, since the prefill instance has other "
                    "tokens, weights or settings"
                )
            elif count > start:
                return count - start
            self.decline(request, plan)
        return 0

    def pull(self, request: Any, start: int, plan: Plan) -> None:
        stop = self._claimed.pop(request.request_id).num_tokens
        tables, lacking = self._groups.blocks(request, 0, stop), self._groups.needed(start, stop)
        plan.pulls[request.request_id] = [
            Pull(table, len(table) - len(places))
            for table, places in zip(tables, lacking, strict=True)
        ]

    def decline(self, request: Any, plan: Plan) -> None:
        if self._claimed.pop(request.request_id, None):
            plan.declined.append(request.request_id)

    def finish(self, request: Any, plan: Plan) -> None:
        self.decline(request, plan)
        self._offer_ids.pop(request.request_id, None)


def _params(request: Any) -> dict[str, Any]:
    return request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}


def _keys_of(request: Any, num_tokens: int, groups: Groups, keys: InstanceKeys) -> list[bytes]:
    prefix = groups.hash(request, num_tokens)
    return [digest(root + prefix, b"offer") for root in keys.roots_for(request)]


def _drop_last_token(request: Any, hash_block_size: int) -> None:
    """A recurrent state cannot go back by a token, so the prefill side stops before the last."""
    request.num_prompt_tokens, request.max_tokens = request.num_prompt_tokens - 1, 1
    request.prompt_token_ids = request.prompt_token_ids[:-1]
    del request._all_token_ids[-1]  # noqa: SLF001  (vLLM's own connectors have no other way either)
    del request.block_hashes[request.num_prompt_tokens // hash_block_size :]
