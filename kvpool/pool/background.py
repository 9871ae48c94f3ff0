"""Runs a client's non-blocking calls."""

import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from hixl.base.work import CallbackQueue, Promise, Work, join
from hixl.errors import AbortedError
from kvpool.pool.session import Session

_READY = Promise()
_READY.succeed()


class Background:
    """Runs calls one at a time, in order, on a connection of its own. Idle, it has no thread."""

    def __init__(self, session: Session) -> None:
        self._session, self._serials = session, itertools.count()
        self._queue, self._pid = CallbackQueue(), os.getpid()
        self._is_used = False

    def start(self, call: Callable[[Session], Any]) -> Work:
        if os.getpid() != self._pid:
            self._queue, self._pid = CallbackQueue(), os.getpid()
        self._is_used, queued = True, _QueuedCall(partial(call, self._session))
        self._queue.add(next(self._serials), _READY, queued.run_unless_cancelled)
        return queued

    def close(self) -> None:
        """Disconnect after the calls that have been started. Never blocks."""
        if self._is_used:
            self.start(Session.close)


class _QueuedCall(Promise):
    __slots__ = ("_unstarted",)

    def __init__(self, action: Callable[[], Any]) -> None:
        super().__init__()
        self._unstarted = [action]  # a list, because `pop` is atomic

    def run_unless_cancelled(self) -> None:
        with suppress(IndexError):
            self.run(self._unstarted.pop())

    def cancel(self) -> bool:
        """A call that has begun uses the caller's memory, so this waits for its end instead."""
        try:
            self._unstarted.pop()
        except IndexError:
            join(self)
            return False
        self.fail(AbortedError("the operation was cancelled"))
        return self.error() is not None
