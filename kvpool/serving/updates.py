"""Follows a publisher of weights for a worker."""

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import xxhash

from hixl.base.work import Promise, Work, join
from hixl.errors import HixlError, UsageError, WaitTimeoutError
from hixl.weights import Weights, attach
from kvpool.serving.model import Model

_POLL_S = 0.5

_log = logging.getLogger("hixl")


class WeightUpdates:
    """A thread attaches and hashes each new version, and `apply` loads it between two steps.

    KV is identified by that hash, because a restarted publisher may use a version number again.
    Each loaded version is acknowledged to the publisher, under the name `reader`.

    Attributes:
        version: The number of the loaded version, or None while the model has its own weights.
    """

    def __init__(self, model: Model, name: str, reader: str) -> None:
        if (load := getattr(model, "load_weights", None)) is None:
            raise UsageError("the model cannot follow a publisher: it has no method load_weights")
        self._load, self._name, self._reader, self._digest = load, name, reader, ""
        self.version: int | None = None
        self._latest: Weights | None = None
        self._pending: queue.SimpleQueue[tuple[Weights, str]] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._follower: Work | None = None
        self._acknowledgement: Work | None = None
        self._fetch(0)
        if not self._pending.empty():
            self._load_next()  # a worker that starts with weights that do not fit must fail

    def follow(self, wake: Callable[[], object]) -> None:
        """Start the thread. It calls `wake` when there is a version to apply."""
        self._follower = Promise().run_in_thread(partial(self._follow, wake), "hixl-weights")

    def apply(self) -> str:
        """Load any new version. Returns the hash of the loaded one, or "" if there is none."""
        while not self._pending.empty():
            try:
                self._load_next()
            except UsageError as error:
                _log.warning("hixl: %s; the previous weights stay in use", error)
        return self._digest

    def close(self) -> None:
        self._closed.set()
        if self._follower is not None:
            join(self._follower, 2 * _POLL_S)

    def _load_next(self) -> None:
        weights, digest = self._pending.get()
        try:
            self._load(weights)
        except Exception as error:
            which = f"version {weights.version} of the weights {self._name!r}"
            raise UsageError(f"cannot load {which}: {error}") from None
        self.version, self._digest = weights.version, digest
        acknowledge = partial(self._acknowledge, weights, self._acknowledgement)
        self._acknowledgement = Promise().run_in_thread(acknowledge, "hixl-weights")

    def _acknowledge(self, weights: Weights, previous: Work | None) -> None:
        """It runs on a thread, so that a stalled publisher holds up no step."""
        if previous is not None:
            join(previous)
        weights.acknowledge(self._reader)

    def _follow(self, wake: Callable[[], object]) -> None:
        while not self._closed.is_set():
            try:
                self._fetch(_POLL_S)
                if not self._pending.empty():
                    wake()
            except (HixlError, OSError) as error:  # such as a lack of file descriptors
                _log.warning("hixl: cannot attach the weights %r: %s", self._name, error)
                self._closed.wait(10 * _POLL_S)

    def _fetch(self, timeout_s: float) -> None:
        with suppress(WaitTimeoutError):
            if self._latest is None:
                self._latest = attach(self._name, timeout_s=timeout_s)
            else:
                self._latest = self._latest.wait_for_newer(timeout_s)
            self._pending.put((self._latest, _digest(self._latest)))


def _digest(weights: Weights) -> str:
    state = xxhash.xxh3_128()
    for name, array in weights.items():
        state.update(repr((name, str(array.dtype), array.shape)).encode())
        state.update(array.reshape(-1).view(np.uint8).data)
    return state.hexdigest()
