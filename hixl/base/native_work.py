"""Handles of operations that run in the native core, and the watchdog thread that checks them.

The core moves the bytes without Python. Python turns the outcome into a result or an error, checks
the deadlines and runs the callbacks. A thread that polls or waits collects a success by itself, so
a successful operation never waits for the watchdog.
"""

import logging
import math
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from hixl._native import CHECK_INTERVAL_S, Signal
from hixl.base.clock import running_s
from hixl.base.work import Promise, Work, WorkContext

_UNTRACED_WAIT_S = 50e-6  # a shorter wait is not worth a record in the trace

_log = logging.getLogger("hixl")


class Task(Protocol):
    def wait(self, seconds: float, eager: bool, /) -> bool: ...
    def has_succeeded(self) -> bool: ...
    def signal_success(self) -> None: ...
    def result(self) -> Any: ...


Registry: TypeAlias = dict[Any, None]  # an ordered set of handles, oldest first


class NativeWork(Promise):
    """The handle of a native task. It is in its `registry` from the task's start until its end.

    The first thread that sees a success completes the handle. The `Watchdog` handles failures.
    """

    def __init__(self, task: Task, registry: Registry, context: WorkContext | None) -> None:
        Work.__init__(self, context)
        self._task: Any = task  # set to None at the end, to release the arrays
        self._registry = registry

    def done(self) -> bool:
        if (task := self._task) is not None and task.has_succeeded():
            self._complete(task.result(), None)
        return self._done

    def wait(self, timeout_s: float | None = None) -> Any:
        task = self._task
        if task is not None and task.wait(_UNTRACED_WAIT_S, True) and task.has_succeeded():
            self._complete(task.result(), None)
        return Work.wait(self, timeout_s)

    def _join(self, timeout_s: float | None = None) -> bool:
        until, is_first = running_s() + (math.inf if timeout_s is None else timeout_s), True
        while (task := self._task) is not None and (left_s := until - running_s()) > 0:
            if task.wait(min(left_s, CHECK_INTERVAL_S), is_first):
                break
            is_first = False
        return self.done() or super()._join(None if timeout_s is None else until - running_s())

    def _add_hook(self, hook: Callable[[], object]) -> None:
        super()._add_hook(hook)
        if (task := self._task) is not None:
            task.signal_success()
            self.done()

    def _complete(self, result: Any, error: BaseException | None) -> None:
        task = self._task
        try:
            self._task = None  # first, since a callback may ask for the result
            Work._complete(self, result, error)  # noqa: SLF001  (faster than `super()`)
        except (KeyboardInterrupt, SystemExit):
            if error is None or not self._done:
                self._task = task  # so that the watchdog repeats the interrupted completion
            raise
        finally:
            if self._task is None:
                self._registry.pop(self, None)


class Watchdog:
    """A thread that calls `check` whenever the core raises `signal`.

    It also calls `check` once per check interval (50 ms), as long as `check` returns True or the
    core has just started a task.
    """

    def __init__(self, name: str, check: Callable[[], bool]) -> None:
        self.signal = Signal()
        self._check, self.is_closing = check, False
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def is_its_thread(self) -> bool:
        return self._thread.ident == threading.get_ident()

    def close(self) -> None:
        """Stop the thread after one last check, and wait for that unless called from the thread."""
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
                has_work = self._check()
            except Exception:  # all deadlines depend on this thread, so it must survive
                _log.exception("hixl: unexpected error in the thread %s", self._thread.name)
                has_work = True
        del self._check  # breaks the reference cycle with the owner
