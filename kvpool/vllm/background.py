"""Calls the pool off vLLM's thread, and passes it over while it does not reply."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from hixl.base.work import Promise, Work
from hixl.errors import HixlError, WaitTimeoutError
from kvpool.pool.client import Client, connect
from kvpool.vllm.options import Options

_log = logging.getLogger("hixl")


class BackgroundPool:
    def __init__(self, options: Options) -> None:
        self._client = None
        if options.pool is not None:
            self._client = connect(options.pool, timeout_s=options.timeout_s, tenant=options.tenant)
        self._probe: Work | None = None  # after a timeout, the call that tries the pool again

    def close(self) -> None:
        if self._client:
            self._client.close()

    def is_usable(self) -> bool:
        if self._client and self._probe and self._probe.done():
            self._probe = None if result_of(self._probe) else _in_thread(self._client.stats)
        return self._client is not None and self._probe is None

    def start(self, what: str, action: Callable[[Client], Any]) -> Work:
        """Run `action` on a thread. The result is None if the pool fails or is passed over."""
        if self._client is None or not self.is_usable():
            return Promise().run(lambda: None)
        return _in_thread(partial(self._run, what, action, self._client))

    def _run(self, what: str, action: Callable[[Client], Any], client: Client) -> Any:
        try:
            return action(client)
        except WaitTimeoutError as error:
            if self._probe is None:
                _log.warning("hixl: the pool is passed over until it replies again: %s", error)
                self._probe = _in_thread(client.stats)
        except HixlError as error:
            _log.warning("hixl: a %s failed: %s", what, error)
        return None


def _in_thread(action: Callable[[], Any]) -> Work:
    return Promise().run_in_thread(action, "hixl-vllm")


def result_of(work: Work) -> Any:
    """Wait for the result. It is None after any of hixl's errors, such as a lack of threads."""
    try:
        return work.wait()
    except HixlError:
        return None
