"""Handles for operations that go on in the background."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

from hixl._native import Steps
from hixl.errors import HixlError, UsageError, WaitTimeoutError

_log = logging.getLogger("hixl")


class Work:
    """An operation that completes whether or not it is waited on.

    Leave its arrays alone until it is done.
    """

    __slots__ = ("_done", "_error", "_latch", "_result", "_seen")

    def __init__(self) -> None:
        self._done = self._seen = False
        self._result: Any = None
        self._error: BaseException | None = None
        self._latch = threading.Lock()  # several times cheaper to make than an Event
        self._latch.acquire()

    def done(self) -> bool:
        """Whether it has ended, well or badly."""
        return self._done

    def error(self) -> BaseException | None:
        """What `wait` would raise, if it has failed. Never blocks."""
        self._seen = self._error is not None
        return self._error

    def wait(self, timeout_s: float | None = None) -> Any:
        """The blocking call's result or error. Passing `timeout_s` does not end the operation."""
        if not self._join(timeout_s):
            raise WaitTimeoutError(f"the operation is still running after {timeout_s:g} s")
        if error := self.error():
            raise error
        return self._result

    def __del__(self) -> None:
        if self._error is not None and not self._seen:
            _log.warning("hixl: an operation that nobody waited for failed: %s", self._error)

    def _join(self, timeout_s: float | None = None) -> bool:
        limit = -1 if timeout_s is None else min(max(timeout_s, 0), threading.TIMEOUT_MAX)
        if not self._done and self._latch.acquire(timeout=limit):
            self._latch.release()
        return self._done

    def _succeed(self, result: Any) -> None:
        self._result, self._done = result, True
        self._latch.release()

    def _fail(self, error: BaseException) -> None:
        self._error = error
        self._succeed(None)


class Backlog:
    """Runs actions one after another, on a thread that starts with the first."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._latest: Work | None = None  # unless all are done
        self._closed = False
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Work] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="hixl-collectives", daemon=True)

    def add(self, action: Callable[[], Any]) -> Work:
        with self._lock:
            if self._closed:
                raise UsageError("the communicator is closed")
            work = self._latest = Work()
            self._steps.backlogged = True
            self._queue.put((action, work))
            if self._thread.ident is None:
                self._thread.start()
        return work

    def drain(self) -> None:
        """Wait for all that has been added, unless called by one of those very actions."""
        if (latest := self._latest) is not None and threading.current_thread() is not self._thread:
            latest._join()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._queue.put(None)
        if self._thread.ident is not None:
            self._thread.join()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A call of its own, so that no array is held while the thread is idle."""
        if (item := self._queue.get()) is None:
            return False
        action, work = item
        try:
            work._succeed(action())
        except HixlError as error:
            work._fail(error.with_traceback(None))  # whose frames would keep `work` alive
        except Exception as error:
            work._fail(error)
        with self._lock:
            if self._latest is work:
                self._latest, self._steps.backlogged = None, False
        return True
