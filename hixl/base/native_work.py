"""Handles of work that the native core carries on by itself, and the thread that looks after them.

The core moves the bytes with no Python. What is left for Python is to turn an outcome into a result
or an error, to keep deadlines and to call callbacks. A thread that asks a handle does the first
itself, so a call that goes well waits for no other thread.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from hixl._native import CHECK_INTERVAL_S, Signal
from hixl.base.work import Promise, Work, WorkContext

_UNTRACED_WAIT_S = 50e-6  # a shorter wait is not worth a record in the trace

_log = logging.getLogger("hixl")


class Task(Protocol):
    def wait(self, seconds: float, eager: bool, /) -> bool: ...
    def has_succeeded(self) -> bool: ...
    def signal_success(self) -> None: ...
    def result(self) -> Any: ...


Registry: TypeAlias = dict[Any, None]  # of handles, oldest first


class NativeWork(Promise):
    """The core puts it in its `registry` when it starts the task. It leaves when it ends.

    A success is collected by whoever looks first. A failure is for the `Watchdog` to explain.
    """

    def __init__(self, task: Task, registry: Registry, context: WorkContext | None) -> None:
        Work.__init__(self, context)
        self._task: Any = task  # None once it has ended, since it holds the arrays
        self._registry = registry

    def done(self) -> bool:
        """Whether it has ended, well or badly."""
        if (task := self._task) is not None and task.has_succeeded():
            self._complete(task.result(), None)
        return self._done

    def wait(self, timeout_s: float | None = None) -> Any:
        """The blocking call's result or error. Passing `timeout_s` does not end the operation."""
        task = self._task
        if task is not None and task.wait(_UNTRACED_WAIT_S, True) and task.has_succeeded():
            self._complete(task.result(), None)
        return Work.wait(self, timeout_s)

    def _join(self, timeout_s: float | None = None) -> bool:
        until, is_first = time.monotonic() + (math.inf if timeout_s is None else timeout_s), True
        while (task := self._task) is not None and (left_s := until - time.monotonic()) > 0:
            if task.wait(min(left_s, CHECK_INTERVAL_S), is_first):
                break
            is_first = False
        return self.done() or super()._join(None if timeout_s is None else until - time.monotonic())

    def _add_hook(self, hook: Callable[[], object]) -> None:
        super()._add_hook(hook)
        if (task := self._task) is not None:
            task.signal_success()
            self.done()

    def _complete(self, result: Any, error: BaseException | None) -> None:
        task = self._task
        try:
            self._task = None  # first, since a callback may ask for the result
            Work._complete(self, result, error)
        except (KeyboardInterrupt, SystemExit):
            if error is None or not self._done:
                self._task = task  # so that the watchdog repeats what was cut short
            raise
        finally:
            if self._task is None:
                self._registry.pop(self, None)


class Watchdog:
    """A thread that calls `review` whenever the core raises `signal`.

    While `review` returns True, or the core has just started something, it also does so every nap.
    """

    def __init__(self, name: str, review: Callable[[], bool]) -> None:
        self.signal = Signal()
        self._review, self.is_closing = review, False
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def is_its_thread(self) -> bool:
        return self._thread.ident == threading.get_ident()

    def close(self) -> None:
        """Returns after one last review, unless that very thread is calling."""
        self.is_closing = True
        self.signal.raise_()
        if self._thread.ident is not None and not self.is_its_thread():
            self._thread.join()

    def _serve(self) -> None:
        is_last = has_work = False
        while not is_last:
            self.signal.wait(has_work)
            is_last = self.is_closing
            try:
                has_work = self._review()
            except Exception:  # it keeps every deadline, so it must outlive a callback's fault
                _log.exception("hixl: the thread %s met an error", self._thread.name)
                has_work = True
        del self._review  # which refers back to this
