"""The keys of a vLLM instance's blocks, which follow its weights.

vLLM resets a connector before an update of the weights, or after it, or not at all. So the
scheduler asks the workers for their identities at the one moment that is always right: when a
request is about to enter an empty KV cache. Until the cache is empty again, the workers report any
update, and the instance then shares nothing.
"""

import logging
from collections.abc import Mapping
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

from hixl.errors import UsageError
from kvpool.keys import digest
from kvpool.pool.client import Client
from kvpool.vllm.background import BackgroundPool, result_of
from kvpool.vllm.options import Options
from kvpool.vllm.plan import WorkerInfo

_log = logging.getLogger("hixl")


class _Query(Enum):
    """The state of the scheduler's question to the workers."""

    NEEDED = auto()  # the next time that the cache is empty
    QUEUED = auto()
    SENT = auto()
    ANSWERED = auto()


class InstanceKeys:
    """Lives in vLLM's scheduler.

    Attributes:
        version: The user's weight version, with which blocks are saved.
        num_resets: How often the connector was reset. An answer from before a reset is ignored.
        workers: The workers' latest answers.
        parts: By group, the parts that all workers together hold of a block.
    """

    def __init__(self, num_workers: int, options: Options, pool: BackgroundPool) -> None:
        self._num_workers, self._options, self._pool = num_workers, options, pool
        self.version, self.num_resets = self._read_version(), 0
        self._query = _Query.NEEDED
        self.workers: list[WorkerInfo] = []
        self.parts: list[list[bytes]] = []
        self._roots: list[bytes] = []  # names of the weights. The pool's keys begin with the first

    def roots_for(self, request: Any) -> list[bytes]:
        """Return the names of the request's weights. If there is none, it shares no KV."""
        # No identity covers an adapter's weights, so only the user's version can tell them apart.
        has_version = self.version and (self._options.weight_version_file or not self.num_resets)
        is_unknown = self._is_asking() or (request.lora_request and not has_version)
        return [] if is_unknown else self._roots

    def must_wait(self, is_cache_empty: bool) -> bool:
        """Call before a lookup. If it returns True, try again in a later step."""
        if is_cache_empty and self._query is _Query.NEEDED:
            self._query = _Query.QUEUED
        return self._is_asking()

    def take_query(self) -> bool:
        """Return whether this step must ask the workers for their identities."""
        if is_queued := self._query is _Query.QUEUED:
            self._query = _Query.SENT
        return is_queued

    def on_identities(self, num_resets: int, by_worker: Mapping[int, WorkerInfo]) -> None:
        """Take an answer, or a report of an update."""
        if num_resets != self.num_resets:
            return
        if self._query is _Query.SENT:
            self._query = _Query.ANSWERED
        if (workers := [info for _, info in sorted(by_worker.items())]) == self.workers:
            return
        self.workers, self._roots = workers, []
        if len(workers) < self._num_workers or not all(each.weights for each in workers):
            _log.warning(
                "hixl: no KV is shared until vLLM's cache is empty, since the weights that its "
                "blocks come from are not known. Reset the prefix cache at each update"
            )
            return
        try:
            self.version = self._read_version()
        except UsageError as error:
            self.workers = []  # so the next answer reads the file again
            _log.warning("hixl: no KV is shared: %s", error)
            return
        by_group = zip(*(each.parts for each in workers), strict=True)
        self.parts = [sorted(set().union(*parts)) for parts in by_group]
        self._roots = self._name_weights()

    def on_allocation(self) -> None:
        if self._query is _Query.ANSWERED:
            self._query = _Query.NEEDED

    def reset(self) -> None:
        self.num_resets += 1
        self._query, self.workers, self._roots = _Query.NEEDED, [], []

    def _is_asking(self) -> bool:
        return self._query in (_Query.QUEUED, _Query.SENT)

    def _name_weights(self) -> list[bytes]:
        """Name them by their checkpoint, which is the same at every tensor-parallel size.

        Weights that were updated in memory have no checkpoint. So the pool records the name that
        was first given to the weights in memory, and later instances use that.
        """

        def name(*hashes: str) -> bytes:
            return digest(repr([self.version, self.parts, hashes]).encode(), b"vllm")

        own = name(*(each.weights for each in self.workers))
        checkpoint, *others = {each.checkpoint for each in self.workers}
        proposed = name(checkpoint) if checkpoint and not others else own
        agree = partial(_put_unless_present, own, proposed, self.version)
        return [result_of(self._pool.start("lookup", agree)) or proposed, proposed, own]

    def _read_version(self) -> str:
        file = self._options.weight_version_file
        try:
            return (file and Path(file).read_text().strip()) or str(self._options.weight_version)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error)
            raise UsageError(f"cannot read the weight version in {file}: {cause}") from None


def _put_unless_present(key: bytes, value: bytes, version: str, client: Client) -> bytes:
    client.put([key], [value], version=version, wait_s=0)
    client.get([key], [stored := bytearray(value)])
    return bytes(stored)


def prefix_hash(request: Any, num_tokens: int, hash_block_size: int) -> bytes:
    """Hash the request's first tokens, with their salt, images and adapter's name."""
    num_blocks, num_left = divmod(num_tokens, hash_block_size)
    whole: bytes = request.block_hashes[num_blocks - 1] if num_blocks else b""
    if not num_left:
        return whole
    start = num_tokens - num_left
    extra, _ = generate_block_hash_extra_keys(request, start, num_tokens, 0)
    return digest(repr([whole, request.all_token_ids[start:num_tokens], extra]).encode(), b"tail")


def of_part(part: bytes, keys: list[bytes]) -> list[bytes]:
    """Each part of a block is a value of its own in the pool."""
    return [digest(key + part, b"part") for key in keys]
