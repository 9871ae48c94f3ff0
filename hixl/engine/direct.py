"""Transfers that this process copies by itself: from mapped memory, or through the kernel."""

import math
import queue
import threading
import time
from collections.abc import Callable

from hixl._native import DONE, NAP_S, RUNNING, STOPPED, Copy
from hixl.engine.transfer import Transfer, cancelled
from hixl.errors import HixlError, WaitTimeoutError


class DirectTransfer(Transfer):
    """The engine's copier works on it, and so does every thread that waits for it."""

    __slots__ = ("_copy", "_deadline", "_explain", "_timeout_s")

    def __init__(self, copy: Copy, timeout_s: float, explain: Callable[[int], HixlError]) -> None:
        super().__init__()
        self._copy: Copy | None = copy
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
        self._explain = explain

    def _join(self, timeout_s: float | None = None) -> bool:
        until = math.inf if timeout_s is None else time.monotonic() + timeout_s
        while (copy := self._copy) is not None and (now := time.monotonic()) < until:
            if now > self._deadline:
                late = WaitTimeoutError(f"the transfer timed out after {self._timeout_s:g} s")
                self._settle(copy.stop(), late)
            else:
                self._settle(copy.run(min(NAP_S, until - now, self._deadline - now)))
        return self._done

    def _halt(self, timeout_s: float | None) -> None:
        if (copy := self._copy) is not None:
            self._settle(copy.stop(), cancelled())

    def _settle(self, outcome: int, why_stopped: HixlError | None = None) -> None:
        if outcome == RUNNING:
            return
        if outcome == DONE:
            self._succeed(None)
        elif outcome != STOPPED:
            self._fail(self._explain(outcome))
        elif why_stopped is not None:
            self._fail(why_stopped)
        else:
            super()._join()  # the thread that stopped it knows why
        self._copy = None  # which holds the memory


class Copier:
    """Sees direct transfers through in order, on a thread of its own."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[DirectTransfer | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="hixl-copier", daemon=True)
        self._thread.start()

    def add(self, transfer: DirectTransfer) -> None:
        self._queue.put(transfer)
        if self._closed:  # the thread may have missed it
            transfer._join()

    def close(self) -> None:
        """Shut the gates first, so that what is left fails at once."""
        self._closed = True
        self._queue.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while transfer := self._queue.get():
            transfer._join()
            del transfer
