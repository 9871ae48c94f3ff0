"""The one thread in a process that reads every RPC socket and runs every RPC timer.

It is not an asyncio loop, because every rank would have to import asyncio at start-up, and because
`call_soon` must be safe in a signal handler and in the garbage collector.
"""

import heapq
import itertools
import logging
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from hixl.base.clock import STEP_S, running_s
from hixl.base.fork import after_fork
from hixl.base.work import Promise, Work
from hixl.errors import HixlError

Callback = Callable[[], object]

_LONGEST_SLEEP_S = 3600.0

_log = logging.getLogger("hixl")


class Timer:
    def __init__(self, callback: Callback | None) -> None:
        self.callback = callback

    def cancel(self) -> None:
        self.callback = None


class Reactor:
    """Runs callbacks one at a time. They must not block. An error in one is logged.

    `watch` and `unwatch` are for the reactor's own thread, and the other methods for any.
    """

    def __init__(self) -> None:
        self._is_inherited = self._may_sleep = False
        self._readers: dict[int, Callback] = {}
        self._ready: deque[Callback] = deque()
        self._timers: list[tuple[float, int, Timer]] = []  # a heap
        self._timer_numbers, self._purge_at = itertools.count(), 64
        self._thread = threading.Thread(target=self._loop, name="hixl-rpc", daemon=True)
        with ExitStack() as on_failure:
            self._epoll = on_failure.enter_context(select.epoll())
            self._wakeup = os.eventfd(0, os.EFD_CLOEXEC)
            on_failure.callback(os.close, self._wakeup)
            self.watch(self._wakeup, lambda: os.eventfd_read(self._wakeup))
            self._thread.start()
            on_failure.pop_all()

    @property
    def is_running(self) -> bool:
        """False in a forked child, and at the very end of the interpreter's exit."""
        return not self._is_inherited and not sys.is_finalizing()

    def is_current_thread(self) -> bool:
        return self._thread.ident == threading.get_ident() and not self._is_inherited

    def watch(self, fd: int, on_readable: Callback) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        self._readers[fd] = on_readable

    def unwatch(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._epoll.unregister(fd)

    def call_soon(self, callback: Callback) -> None:
        """Run `callback` after those that were added before it. Takes no lock."""
        if not self._is_inherited:
            self._ready.append(callback)
            if self._may_sleep or not self.is_current_thread():
                os.eventfd_write(self._wakeup, 1)

    def call_later(self, delay_s: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        entry = running_s() + delay_s, next(self._timer_numbers), timer
        self.call_soon(lambda: self._add_timer(entry))
        return timer

    def submit(self, callback: Callback) -> Work:
        """Run `callback` on the reactor's thread. If that is gone, it is skipped."""
        called = Promise()
        if not self.is_running:
            called.succeed()
        elif self.is_current_thread():
            called.run(callback)
        else:
            self.call_soon(partial(called.run, callback))
        return called

    def disown(self) -> None:
        self._is_inherited = True
        self._epoll.close()
        os.close(self._wakeup)

    def _add_timer(self, entry: tuple[float, int, Timer]) -> None:
        if len(self._timers) > self._purge_at:  # most timers are cancelled before they are due
            self._timers = sorted(each for each in self._timers if each[2].callback)
            self._purge_at = 2 * len(self._timers) + 64
        heapq.heappush(self._timers, entry)

    def _loop(self) -> None:
        while True:
            try:
                self._step()
            except BaseException:  # the callbacks that it has skipped are still due
                _log.exception("hixl: an RPC callback failed")

    def _step(self) -> None:
        self._may_sleep = True  # the garbage collector may call `call_soon` on this thread too
        sleep_s = 0.0 if self._ready else _LONGEST_SLEEP_S
        while self._timers and not self._timers[0][2].callback:
            heapq.heappop(self._timers)
        if self._timers:
            sleep_s = min(sleep_s, STEP_S, max(0, self._timers[0][0] - running_s()))
        events, self._may_sleep = self._epoll.poll(sleep_s, 64), False
        for fd, _ in events:
            if on_readable := self._readers.get(fd):
                on_readable()
        for _ in range(len(self._ready)):
            self._ready.popleft()()
        while self._timers and self._timers[0][0] <= running_s():
            if callback := heapq.heappop(self._timers)[2].callback:
                callback()


_reactor: Reactor | None = None
_lock = threading.RLock()


def current_reactor() -> Reactor:
    """Return this process's reactor. The first call starts it."""
    global _reactor
    with _lock:
        try:
            _reactor = _reactor or Reactor()
        except (OSError, RuntimeError) as error:
            raise HixlError(f"cannot start the thread that serves requests: {error}") from None
        return _reactor


@after_fork
def _reset_after_fork() -> None:
    global _reactor, _lock
    if _reactor is not None:
        _reactor.disown()
    _reactor, _lock = None, threading.RLock()
