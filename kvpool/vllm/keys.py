"""The keys of a vLLM instance's blocks, which follow its weights.

vLLM resets a connector before an update of the weights, or after it, or not at all. So the
scheduler asks the workers for their identities at the one moment that is always right: when a
request is about to enter an empty KV cache. Until the cache is empty again, the workers report any
update, and the instance then shares nothing.
"""

import logging
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Any

from hixl.errors import UsageError
from kvpool.keys import digest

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
    """

    def __init__(self, num_workers: int, version: str, version_file: str | None) -> None:
        self._num_workers, self._given_version, self._file = num_workers, version, version_file
        self.version, self.num_resets = self._read_version(), 0
        self._query = _Query.NEEDED
        self._identities: list[str] = []
        self._root = b""  # the start of every key. While it is empty, nothing is shared

    def of_request(self, request: Any, start: int, stop: int) -> list[bytes]:
        """vLLM's hashes cover the tokens so far, the salt, any images and an adapter's name."""
        # No identity covers an adapter's weights, so only the user's version can tell them apart.
        has_version = self.version and (self._file or not self.num_resets)
        if not self._root or (request.lora_request and not has_version):
            return []
        return [self._root + each for each in request.block_hashes[start:stop]]

    def must_wait(self, is_cache_empty: bool) -> bool:
        """Call before a lookup. If it returns True, try again in a later step."""
        if is_cache_empty and self._query is _Query.NEEDED:
            self._query = _Query.QUEUED
        return self._query in (_Query.QUEUED, _Query.SENT)

    def take_query(self) -> bool:
        """Return whether this step must ask the workers for their identities."""
        if is_queued := self._query is _Query.QUEUED:
            self._query = _Query.SENT
        return is_queued

    def on_identities(self, num_resets: int, by_worker: Mapping[int, str]) -> None:
        """Take an answer, or a report of an update. An empty identity is an unknown one."""
        if num_resets != self.num_resets:
            return
        if self._query is _Query.SENT:
            self._query = _Query.ANSWERED
        identities = [by_worker.get(worker, "") for worker in range(self._num_workers)]
        if identities == self._identities:
            return
        self._identities, self._root = identities, b""
        if not all(identities):
            _log.warning(
                "hixl: no KV is shared until vLLM's cache is empty, since the weights that its "
                "blocks come from are not known. Reset the prefix cache at each update"
            )
            return
        try:
            self.version = self._read_version()
        except UsageError as error:
            self._identities = []  # so the next answer reads the file again
            _log.warning("hixl: no KV is shared: %s", error)
            return
        self._root = digest(repr([self.version, identities]).encode(), b"vllm")

    def on_allocation(self) -> None:
        if self._query is _Query.ANSWERED:
            self._query = _Query.NEEDED

    def reset(self) -> None:
        self.num_resets += 1
        self._query, self._identities, self._root = _Query.NEEDED, [], b""

    def _read_version(self) -> str:
        try:
            return (self._file and Path(self._file).read_text().strip()) or self._given_version
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error)
            raise UsageError(f"cannot read the weight version in {self._file}: {cause}") from None


def of_worker(worker: int, keys: list[bytes]) -> list[bytes]:
    """Each worker holds another part of a block, so it has keys of its own."""
    return [digest(key + worker.to_bytes(4), b"worker") for key in keys]
