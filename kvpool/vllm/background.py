"""Calls the pool off vLLM's thread, and passes it over while it does not reply."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from hixl.base.work import Promise, Work, join
from hixl.errors import HixlError, WaitTimeoutError
from kvpool.pool.client import Client, connect
from kvpool.vllm.options import Options

_THREAD = "hixl-vllm"
_RETRY_S = 0.1

_log = logging.getLogger("hixl")


class BackgroundPool:
    """The result of a call is None if the pool fails or is passed over.

    A client runs one call at a time, and a save may wait for a disk. So saves have their own.
    """

    def __init__(self, options: Options) -> None:
        self._clients: list[Client] = []  # the first for lookups and loads, the second for saves
        if options.pool is not None:
            new = partial(connect, options.pool, timeout_s=options.timeout_s, tenant=options.tenant)
            self._clients = [new(), new()]
        self._probe: Work = _nothing()  # after a timeout, it runs until the pool replies
        self._last_save: Work = _nothing()

    def close(self) -> None:
        clients, self._clients = self._clients, []
        for client in clients:
            client.close()

    def is_usable(self) -> bool:
        return bool(self._clients) and self._probe.done()

    def start(self, what: str, action: Callable[[Client], Any]) -> Work:
        if not self.is_usable():
            return _nothing()
        return Promise().run_in_thread(partial(self._run, what, action, self._clients[0]), _THREAD)

    def start_save(self, action: Callable[[Client], Any]) -> Work:
        """Saves run one after another, so that the wait for its turn is no part of a timeout."""
        if not self.is_usable():
            return _nothing()
        previous, client = self._last_save, self._clients[1]

        def save() -> None:
            join(previous)
            self._run("save", action, client)

        self._last_save = Promise().run_in_thread(save, _THREAD)
        return self._last_save

    def _run(self, what: str, action: Callable[[Client], Any], client: Client) -> Any:
        try:
            return action(client) if self.is_usable() else None
        except WaitTimeoutError as error:
            if self.is_usable():
                _log.warning("hixl: the pool is passed over until it replies again: %s", error)
                probe = partial(self._wait_for_reply, client)
                self._probe = Promise().run_in_thread(probe, _THREAD)
        except HixlError as error:
            _log.warning("hixl: a %s failed: %s", what, error)
        return None

    def _wait_for_reply(self, client: Client) -> None:
        while self._clients:
            with suppress(HixlError):
                client.stats()
                return
            time.sleep(_RETRY_S)


def _nothing() -> Work:
    return Promise().run(lambda: None)


def result_of(work: Work) -> Any:
    """Wait for the result. It is None after any of hixl's errors, such as a lack of threads."""
    try:
        return work.wait()
    except HixlError:
        return None
