"""Attaches each version of a publisher's weights."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from hixl.base.work import Promise, join
from hixl.errors import HixlError, WaitTimeoutError
from hixl.weights import Weights, attach

_POLL_S = 0.5

_log = logging.getLogger("hixl")


class Follower:
    """It holds the latest version, which others can therefore attach after the publisher has ended.

    The constructor calls `on_version` if there is a version already. A thread does for later ones.
    """

    def __init__(self, name: str, on_version: Callable[[Weights], object] = lambda _: None) -> None:
        self._name, self._on_version = name, on_version
        self._latest: Weights | None = None
        self._closed = threading.Event()
        self._fetch(0)
        self._thread = Promise().run_in_thread(self._follow, "hixl-weights")

    def close(self) -> None:
        self._closed.set()
        join(self._thread, 2 * _POLL_S)
        self._latest = None

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                self._fetch(_POLL_S)
            except (HixlError, OSError) as error:  # such as a lack of file descriptors
                _log.warning("hixl: cannot attach the weights %r: %s", self._name, error)
                self._closed.wait(10 * _POLL_S)

    def _fetch(self, timeout_s: float) -> None:
        with suppress(WaitTimeoutError):
            if (latest := self._latest) is None:
                self._latest = attach(self._name, timeout_s=timeout_s)
            else:
                self._latest = latest.wait_for_newer(timeout_s)
            self._on_version(self._latest)
