"""Runs a worker's KV transfers on threads, so that none holds up a step."""

from collections.abc import Callable, Sequence
from typing import Any

from hixl.base.work import Promise, Work, when_done
from kvpool.paged.cache import PagedCache


class Background:
    """Thread-safe. It calls `wake` whenever an action has ended."""

    def __init__(self, cache: PagedCache, wake: Callable[[], object]) -> None:
        self.wake, self._cache = wake, cache
        self._running: dict[Work, list[int]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._running

    def run(self, action: Callable[[], Any], blocks: Sequence[int] = ()) -> Work:
        """Start an action. Its `blocks` stay allocated until it ends, even if its task does not."""
        work = Promise()
        self._cache.retain(blocks)
        self._running[work] = list(blocks)
        when_done(work, lambda: self._end(work))
        return work.run_in_thread(action, "hixl-kv")

    def _end(self, work: Work) -> None:
        work.error()  # a failed transfer only causes a recomputation, so it is not logged
        self._cache.release(self._running.pop(work, ()))
        self.wake()
