"""Starts a cluster's lost workers again, with a delay that doubles while they keep failing."""

import logging
import math
import threading
from dataclasses import dataclass

from hixl.base.clock import running_s
from hixl.base.work import Promise, join
from hixl.errors import HixlError, WaitTimeoutError
from kvpool.serving.dispatcher import Dispatcher
from kvpool.serving.processes import WorkerProcesses

_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.5, 30.0
_STABLE_S = 60.0  # a worker that has run for this long gets the first delay again
_MAX_FAILED_STARTS = 3
_POLL_S = 0.05

_log = logging.getLogger("hixl")


@dataclass
class _Restart:
    role: str
    delay_s: float = _FIRST_DELAY_S
    due_at: float = math.inf  # when to start the process
    started_at: float = math.inf
    is_joining: bool = False
    num_failed_starts: int = 0  # since it last joined


class Restarter:
    """It never stops trying, and `failure` only tells its owner that this seems hopeless.

    Attributes:
        failure: The latest error, while no worker is left and each has failed to start three times.
    """

    def __init__(
        self, dispatcher: Dispatcher, processes: WorkerProcesses, join_timeout_s: float
    ) -> None:
        self._dispatcher, self._processes = dispatcher, processes
        self._join_timeout_s = join_timeout_s
        self._restarts: dict[str, _Restart] = {}
        self.failure: HixlError | None = None
        self._closed = threading.Event()
        self._watcher = Promise().run_in_thread(self._watch, "hixl-restarts")
        if error := self._watcher.error():
            raise error

    def close(self) -> None:
        self._closed.set()
        join(self._watcher)

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_S):
            joined = {worker.join.name for worker, _ in self._dispatcher.workers()}
            if joined:
                self.failure = None
            for name, role in self._dispatcher.take_lost_workers():
                if self._processes.has(name):  # and not one from `hixl worker`
                    self._on_lost(name, role)
            for name, restart in self._restarts.items():
                try:
                    self._advance(name, restart, name in joined)
                except (HixlError, OSError) as error:
                    self._on_failed_start(name, restart, error)

    def _on_lost(self, name: str, role: str) -> None:
        restart = self._restarts.setdefault(name, _Restart(role))
        restart.role, restart.num_failed_starts = role, 0
        if running_s() > restart.started_at + _STABLE_S:
            restart.delay_s = _FIRST_DELAY_S
        self._schedule(name, restart)

    def _advance(self, name: str, restart: _Restart, has_joined: bool) -> None:
        now = running_s()
        if now >= restart.due_at:
            restart.due_at, restart.started_at, restart.is_joining = math.inf, now, True
            self._processes.start(name, restart.role)
        elif restart.is_joining and has_joined:
            restart.is_joining, restart.num_failed_starts = False, 0
        elif restart.is_joining and (failure := self._processes.failure(name)):
            raise failure
        elif restart.is_joining and now > restart.started_at + self._join_timeout_s:
            raise WaitTimeoutError(f"it did not join within {self._join_timeout_s:g} s")

    def _on_failed_start(self, name: str, restart: _Restart, error: Exception) -> None:
        _log.warning("hixl: worker %r did not start: %s", name, error)
        restart.num_failed_starts += 1
        self._schedule(name, restart)
        missing = [it for it in self._restarts.values() if it.is_joining or it.due_at < math.inf]
        is_hopeless = all(each.num_failed_starts >= _MAX_FAILED_STARTS for each in missing)
        if is_hopeless and not self._dispatcher.workers():
            self.failure = HixlError(f"no worker is left, and none can be started: {error}")

    def _schedule(self, name: str, restart: _Restart) -> None:
        self._processes.kill(name)  # it may be stopped, or its model may hang
        _log.warning("hixl: restarting worker %r in %g s", name, restart.delay_s)
        restart.due_at, restart.is_joining = running_s() + restart.delay_s, False
        restart.delay_s = min(2 * restart.delay_s, _LONGEST_DELAY_S)
