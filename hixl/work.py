"""Handles for operations that go on in the background."""

import logging
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any

from hixl._native import Entry
from hixl.errors import HixlError, WaitTimeoutError, afresh
from hixl.trace.records import Status

_log = logging.getLogger("hixl")


class Work:
    """An operation that completes whether or not it is waited on. A coroutine can `await` it.

    Leave its arrays alone until it is done.
    """

    __slots__ = (
        "_begin_wait",
        "_callbacks",
        "_done",
        "_error",
        "_latch",
        "_outcome",
        "_result",
        "_seen",
    )

    def __init__(self) -> None:
        self._done = self._seen = False
        self._begin_wait: Callable[[], Entry] | None = None  # if waits for it belong in the trace
        self._result: Any = None
        self._error: BaseException | None = None
        self._outcome: list[tuple[Any, BaseException | None]] = []  # the first counts
        self._callbacks: list[Callable[[], object]] = []
        self._latch = threading.Lock()  # several times cheaper to make than an Event
        self._latch.acquire()

    def __repr__(self) -> str:
        state = "running" if not self._done else f"failed: {self._error}" if self._error else "done"
        return f"<hixl operation, {state}>"

    def done(self) -> bool:
        """Whether it has ended, well or badly."""
        return self._done

    def error(self) -> BaseException | None:
        """What `wait` would raise, if it has failed. Never blocks."""
        self._seen = self._error is not None
        return self._error

    def wait(self, timeout_s: float | None = None) -> Any:
        """The blocking call's result or error. Passing `timeout_s` does not end the operation."""
        if not self._done and not self._join_in_trace(timeout_s):
            raise WaitTimeoutError(f"the operation is still running after {timeout_s:g} s")
        if self._error is not None:
            self._seen = True
            raise afresh(self._error)
        return self._result

    def __await__(self) -> Generator[Any, None, Any]:
        """Cancelling the task that awaits it does not end the operation."""
        if not self._done:
            import asyncio  # slow to load, but whoever awaits has done so

            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(ended.set)

            self._count_as_awaited()
            self._when_done(wake)
            try:
                yield from ended.wait().__await__()
            finally:
                with suppress(ValueError):
                    self._callbacks.remove(wake)
        return self.wait()

    def __del__(self) -> None:
        if getattr(self, "_error", None) is not None and not self._seen:  # Ctrl-C in __init__
            _log.warning("hixl: an operation that nobody waited for failed: %s", self._error)

    def _join(self, timeout_s: float | None = None) -> bool:
        limit = -1 if timeout_s is None else min(max(timeout_s, 0), threading.TIMEOUT_MAX)
        if not self._done and self._latch.acquire(timeout=limit):
            self._unlatch()
        return self._done

    def _join_in_trace(self, timeout_s: float | None = None) -> bool:
        """For the program's own waits: they show how much of it the program's work hid."""
        entry = self._begin_wait and self._begin_wait()
        try:
            return self._join(timeout_s)
        finally:
            if entry is not None:
                entry.end(Status.SUCCEEDED)

    def _count_as_awaited(self) -> None:
        """From now until its end, where the program will wait in a way that we cannot see."""
        if self._begin_wait is not None and not self._done:
            self._when_done(partial(self._begin_wait().end, Status.SUCCEEDED))

    def _when_done(self, callback: Callable[[], object]) -> None:
        """It is called at least once, on a thread that ends the work or on this one."""
        self._callbacks.append(callback)
        if self._done:
            self._call_back()

    def _run(self, action: Callable[[], Any]) -> "Work":
        """End with what `action` returns or raises."""
        try:
            self._succeed(action())
        except HixlError as error:
            self._fail(error.with_traceback(None))  # whose frames would keep this alive
        except BaseException as error:
            self._fail(error)
        return self

    def _succeed(self, result: Any) -> None:
        self._conclude(result, None)

    def _fail(self, error: BaseException) -> None:
        self._conclude(None, error)

    def _conclude(self, result: Any, error: BaseException | None) -> None:
        """Any thread may repeat this, so it does no harm if Ctrl-C cuts one short."""
        self._outcome.append((result, error))
        del self._outcome[1:]
        self._result, self._error = self._outcome[0]
        self._done = True
        self._unlatch()
        self._call_back()

    def _unlatch(self) -> None:
        try:  # noqa: SIM105  (suppress would double the cost of a small operation)
            self._latch.release()
        except RuntimeError:
            pass

    def _call_back(self) -> None:
        for callback in self._callbacks[:]:
            callback()
            with suppress(ValueError):
                self._callbacks.remove(callback)
