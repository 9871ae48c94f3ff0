"""Loads a publisher's weights into a worker's model."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
import xxhash

from hixl.base.work import Promise, Work, join
from hixl.errors import UsageError
from hixl.weights import Weights
from kvpool.serving.follower import Follower
from kvpool.serving.model import Model

_log = logging.getLogger("hixl")


class WeightUpdates:
    """A thread attaches and hashes each new version, and `apply` loads the newest between steps.

    KV is identified by that hash, because a restarted publisher may use a version number again.
    The publisher is told, under the name `reader`, whether each version could be loaded.

    Attributes:
        version: The number of the loaded version, or None while the model has its own weights.
        wake: It is called when there is a version to apply.
    """

    def __init__(self, model: Model, name: str, reader: str) -> None:
        if (load := getattr(model, "load_weights", None)) is None:
            raise UsageError("the model cannot follow a publisher: it has no method load_weights")
        self._load, self._name, self._reader, self._digest = load, name, reader, ""
        self.version: int | None = None
        self.wake: Callable[[], object] = lambda: None
        self._pending: deque[tuple[Weights, str]] = deque(maxlen=1)
        self._has_seen_version = threading.Event()
        self._last_report: Work | None = None
        self._follower = Follower(name, self._on_version)

    def load_first(self, timeout_s: float) -> bool:
        """Wait for a version, and load it or raise `UsageError`. Returns whether there was one."""
        if has_version := self._has_seen_version.wait(timeout_s):
            self._load_pending()
        return has_version

    def apply(self) -> str:
        """Load any new version. Returns the hash of the loaded one, or "" if there is none."""
        if self._pending:
            try:
                self._load_pending()
            except UsageError as error:
                _log.warning("hixl: %s; the previous weights stay in use", error)
        return self._digest

    def close(self) -> None:
        self._follower.close()

    def _on_version(self, weights: Weights) -> None:
        self._pending.append((weights, _digest(weights)))
        self._has_seen_version.set()
        self.wake()

    def _load_pending(self) -> None:
        weights, digest = self._pending.pop()
        try:
            self._load(weights)
        except Exception as error:
            self._report(partial(weights.refuse, self._reader, str(error) or repr(error)))
            which = f"version {weights.version} of the weights {self._name!r}"
            raise UsageError(f"cannot load {which}: {error}") from None
        self.version, self._digest = weights.version, digest
        self._report(partial(weights.acknowledge, self._reader))

    def _report(self, send: Callable[[], object]) -> None:
        """Reports go in order, and on threads, so that a stalled publisher holds up no step."""

        def send_after(previous: Work | None) -> None:
            if previous is not None:
                join(previous)
            send()

        action = partial(send_after, self._last_report)
        self._last_report = Promise().run_in_thread(action, "hixl-weights")


def _digest(weights: Weights) -> str:
    state = xxhash.xxh3_128()
    for name, array in weights.items():
        state.update(repr((name, str(array.dtype), array.shape)).encode())
        state.update(array.reshape(-1).view(np.uint8).data)
    return state.hexdigest()
