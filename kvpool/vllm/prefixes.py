"""The scheduler's decisions about the pool: which prefix to load, and which blocks to save."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from hixl.base.work import Work, join
from kvpool.pool.client import Client
from kvpool.pool.lease import PrefixLease
from kvpool.pool.options import BlockInfo
from kvpool.vllm.background import BackgroundPool, result_of
from kvpool.vllm.groups import Groups
from kvpool.vllm.keys import InstanceKeys, of_part
from kvpool.vllm.plan import Chain, Plan

_LEASE_S = 30.0
_LOOKUP_WAIT_S = 0.005  # a lookup that takes longer goes on while vLLM runs its other requests


class _Found(NamedTuple):
    num_tokens: int
    lease: PrefixLease  # it ends with its last reference


@dataclass
class _Progress:
    lookup: Work | None = None
    asked: tuple[int, int] = 0, 0  # the tokens that the lookup is for
    lease: PrefixLease | None = None  # keeps what is being loaded in the pool
    num_saved: int = 0  # in tokens
    has_loaded: bool = False  # also after a failed load, because retries might fail forever


class Prefixes:
    def __init__(self, groups: Groups, keys: InstanceKeys, pool: BackgroundPool) -> None:
        self._groups, self._keys, self._pool = groups, keys, pool
        self._requests: dict[str, _Progress] = {}

    def forget(self, request_id: str) -> None:
        self._requests.pop(request_id, None)

    def forget_all(self) -> None:
        self._requests.clear()

    def match(self, request: Any, start: int) -> int | None:
        """Return how many tokens from `start` on the pool has, or None while it is being asked."""
        progress = self._requests.setdefault(request.request_id, _Progress())
        stop = request.num_tokens - 1  # vLLM must compute a token to sample the next one
        if self._groups.recurrent:
            stop -= stop % self._groups.alignment
        if progress.has_loaded or stop <= start or not self._can_share(request):
            return 0
        if progress.lookup is None or progress.asked != (start, stop):
            keys = [
                self._keys_of(request, group, range(start // size, -(-stop // size)), stop)
                for group, size in enumerate(self._groups.block_sizes)
            ]
            find = partial(self._find, keys, self._keys.parts, start, stop)
            progress.lookup, progress.asked = self._pool.start("lookup", find), (start, stop)
            join(progress.lookup, _LOOKUP_WAIT_S)
        if not progress.lookup.done():
            return None
        found: _Found | None = result_of(progress.lookup)
        return found.num_tokens if found else 0

    def admit(self, request: Any, start: int, num_loaded: int, plan: Plan) -> None:
        """Note that the request has blocks, and plan the load of `num_loaded` tokens."""
        progress = self._requests.setdefault(request.request_id, _Progress())
        lookup, progress.lookup, progress.lease = progress.lookup, None, None
        if lookup and num_loaded:
            progress.lease = lookup.wait().lease
            stop = progress.num_saved = start + num_loaded
            progress.has_loaded = True
            places = self._groups.needed(start, stop)
            plan.loads[request.request_id] = [
                Chain(self._keys_of(request, group, places[group], stop), blocks)
                for group, blocks in enumerate(self._groups.blocks(request, start, stop))
            ]

    def save(self, request: Any, stop: int, states: list[tuple[int, int, int]], plan: Plan) -> None:
        """Plan to save what is new once `stop` tokens are computed.

        `states` are the recurrent states that vLLM keeps: each a group, a block and a token count.
        """
        groups, progress = self._groups, self._requests.get(request.request_id)
        if progress is None or not self._can_share(request):
            return
        # The end of a prompt is saved although its block is not full. A later request with the same
        # prompt computes the last token itself.
        tail = request.num_prompt_tokens - 1
        has_tail = progress.num_saved < tail < stop and not groups.recurrent
        is_new = any(stop // size > progress.num_saved // size for size in groups.block_sizes)
        progress.num_saved = max(stop, progress.num_saved)
        if not (is_new or has_tail or states):
            return
        chains, null = [], groups.block_pool.null_block.block_id
        for group, table in enumerate(groups.tables(request)):
            size = groups.block_sizes[group]
            if group in groups.recurrent:
                ends = {n: block for its, block, n in states if its == group and not n % size}
            else:
                # The earlier blocks are put again, so that the pool evicts them last.
                ends = {(place + 1) * size: table[place] for place in range(stop // size)}
                ends |= {tail: table[(tail - 1) // size]} if has_tail else {}
            ends = {end: block for end, block in ends.items() if block != null}
            root = self._keys.roots_for(request)[0]
            chains.append(Chain([root + groups.hash(request, n) for n in ends], [*ends.values()]))
        if groups.has_only_full_attention:
            chains = [chains[0]._replace(info=self._describe(request, stop))]
        plan.saves.append(chains)

    def _can_share(self, request: Any) -> bool:
        return bool(self._keys.roots_for(request)) and self._pool.is_usable()

    def _keys_of(self, request: Any, group: int, places: range, stop: int) -> list[bytes]:
        """A block's key covers the tokens up to its end, or up to `stop` if that is earlier."""
        root, size = self._keys.roots_for(request)[0], self._groups.block_sizes[group]
        return [root + self._groups.hash(request, min((p + 1) * size, stop)) for p in places]

    def _find(
        self, keys: list[list[bytes]], parts: list[list[bytes]], start: int, stop: int, pool: Client
    ) -> _Found | None:
        """Find the last token at which the pool has all parts of all blocks that are needed."""
        by_group = [_by_block(*pair) for pair in zip(parts, keys, strict=True)]
        found = iter(pool.contains(key for blocks in by_group for each in blocks for key in each))
        num_missing = []  # by group, how many blocks are missing before each one
        for blocks in by_group:
            are_missing = [False in [next(found) for _ in block] for block in blocks]
            num_missing.append(list(accumulate(are_missing, initial=0)))
        alignment, sizes = self._groups.alignment, self._groups.block_sizes
        for end in stop, *range(stop - stop % alignment, start, -alignment):
            needed = [
                slice(places.start - start // size, places.stop - start // size)
                for places, size in zip(self._groups.needed(start, end), sizes, strict=True)
            ]
            if all(n[at.start] == n[at.stop] for n, at in zip(num_missing, needed, strict=True)):
                pairs = zip(by_group, needed, strict=True)
                wanted = [key for blocks, at in pairs for each in blocks[at] for key in each]
                lease = pool.lease(wanted, ttl_s=_LEASE_S)
                return _Found(end - start, lease) if lease.count == len(wanted) else None
        return None

    def _describe(self, request: Any, stop: int) -> BlockInfo | None:
        """Name the full blocks in the pool's KV events as vLLM does in its own, if it has any."""
        pool, size = self._groups.block_pool, self._groups.alignment
        if not pool.enable_kv_cache_events or size != pool.hash_block_size:
            return None
        hashes = [maybe_convert_block_hash(each) for each in request.block_hashes[: stop // size]]
        adapter = request.lora_request and request.lora_request.lora_name
        return BlockInfo(request.all_token_ids[:stop], size, hashes, lora_name=adapter)


def _by_block(parts: list[bytes], keys: list[bytes]) -> list[tuple[bytes, ...]]:
    """Return for each block the keys of its parts."""
    return list(zip(*(of_part(part, keys) for part in parts), strict=True))
