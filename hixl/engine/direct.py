"""Transfers that this process copies by itself: from mapped memory, or through the kernel."""

import math
import threading
from collections import deque
from collections.abc import Callable

from hixl._native import CHECK_INTERVAL_S, DONE, MAX_WAITING, RUNNING, STOPPED, Copy
from hixl.base.clock import running_s
from hixl.base.locks import new_lock
from hixl.base.work import join
from hixl.engine.transfer import Transfer, cancelled
from hixl.errors import HixlError, QueueFullError, WaitTimeoutError


class DirectTransfer(Transfer):
    """A copy that the engine's `Copier` performs, together with every thread that waits for it."""

    __slots__ = ("_deadline", "_timeout_s", "_why_stopped", "job")

    def __init__(self, copy: Copy, timeout_s: float, explain: Callable[[int], HixlError]) -> None:
        super().__init__()
        self.job: tuple[Copy, Callable[[int], HixlError]] | None = copy, explain
        self._timeout_s, self._deadline = timeout_s, running_s() + timeout_s
        self._why_stopped: HixlError | None = None

    def make_progress(self, timeout_s: float | None) -> None:
        until = math.inf if timeout_s is None else running_s() + timeout_s
        while (job := self.job) is not None and (now := running_s()) < until:
            self._settle(job[0].run(min(CHECK_INTERVAL_S, until - now, self._deadline - now)))
            self.check_deadline()

    _help = make_progress

    def _halt(self, timeout_s: float | None) -> None:
        self._stop(cancelled())

    def check_deadline(self) -> None:
        if running_s() > self._deadline:
            self._stop(WaitTimeoutError(f"the transfer timed out after {self._timeout_s:g} s"))

    def _stop(self, why: HixlError) -> None:
        if (job := self.job) is not None:
            # Store the reason first, because any thread may see the stop and report it.
            self._why_stopped = self._why_stopped or why
            self._settle(job[0].stop())

    def _settle(self, outcome: int) -> None:
        if outcome != RUNNING and (job := self.job) is not None:
            _, explain = job
            if outcome == DONE:
                self._complete(None, None)
            else:
                self._complete(None, self._why_stopped if outcome == STOPPED else explain(outcome))
            self.job = None  # releases the memory


class Copier:
    """A thread that performs direct transfers in order."""

    def __init__(self) -> None:
        self._queue: deque[DirectTransfer] = deque()
        # Use `with self._lock`: Ctrl-C inside `with self._changed` can leave the lock held.
        self._lock = new_lock()
        self._changed = threading.Condition(self._lock)
        self._closed = False
        self._next_check = 0.0
        self._thread = threading.Thread(target=self._serve, name="hixl-copier", daemon=True)
        self._thread.start()

    def add(self, transfer: DirectTransfer) -> None:
        with self._lock:
            if len(self._queue) >= MAX_WAITING:
                raise QueueFullError(f"{len(self._queue)} transfers are already waiting")
            self._queue.append(transfer)
            self._changed.notify()
        if self._closed:  # the thread may have ended without seeing the transfer
            join(transfer)

    def close(self) -> None:
        """The caller must shut the gates first, so that the queued transfers fail at once."""
        with self._lock:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        while True:
            with self._lock:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if not self._queue:
                    return
            self._queue[0].make_progress(CHECK_INTERVAL_S)
            if self._queue[0].job is None:
                self._queue.popleft()
            if running_s() > self._next_check:
                self._check_deadlines()

    def _check_deadlines(self) -> None:
        """Transfers that are queued behind a long one must time out too."""
        for transfer in self._queue.copy():
            transfer.check_deadline()
        with self._lock:
            self._queue = deque(each for each in self._queue if each.job is not None)
        self._next_check = running_s() + 2 * CHECK_INTERVAL_S
