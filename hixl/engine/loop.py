"""The thread that owns an engine's sockets. Other threads hand it functions to call."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

import zmq

from hixl._native import NAP_S
from hixl.errors import UsageError
from hixl.network import Socket

_log = logging.getLogger("hixl")

Action: TypeAlias = Callable[[], object]


class Loop:
    """`call` and `close` are for any thread; the rest is for the loop's own."""

    def __init__(self) -> None:
        self.tickers: set[Action] = set()  # called once a nap
        self._poller = zmq.Poller()
        self._watchers: dict[Socket | int, Action] = {}
        self._calls: deque[Action] = deque()
        self._lock = threading.RLock()  # the garbage collector or a signal may call in
        self._closed = False
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.watch(self._wake, self._run_calls)
        self._thread = threading.Thread(target=self._run, name="hixl-engine", daemon=True)
        self._thread.start()

    def call(self, action: Action) -> None:
        """Have it called soon, after those that came before it."""
        with self._lock:
            if self._closed:
                raise UsageError("the engine is closed")
            self._calls.append(action)
            os.eventfd_write(self._wake, 1)

    def watch(self, source: Socket | int, on_ready: Action) -> None:
        self._watchers[source] = on_ready
        self._poller.register(source, zmq.POLLIN)

    def unwatch(self, source: Socket | int) -> None:
        if self._watchers.pop(source, None):
            self._poller.unregister(source)

    def close(self, last: Action) -> None:
        """Returns when all calls have been made, `last` last."""
        with self._lock:
            self.call(last)
            self.call(self._watchers.clear)
            self._closed = True
        self._thread.join()
        os.close(self._wake)

    def _run(self) -> None:
        next_tick = 0.0
        while self._watchers:
            for source, _ in self._poller.poll(int(NAP_S * 1000) if self.tickers else None):
                if on_ready := self._watchers.get(source):
                    _guarded(on_ready)
            if self.tickers and time.monotonic() >= next_tick:
                for ticker in list(self.tickers):
                    _guarded(ticker)
                next_tick = time.monotonic() + NAP_S / 2

    def _run_calls(self) -> None:
        os.eventfd_read(self._wake)
        for _ in range(len(self._calls)):
            _guarded(self._calls.popleft())


def _guarded(action: Action) -> None:
    """Every deadline is kept by this thread, so it must outlive a fault in one action."""
    try:
        action()
    except Exception:
        _log.exception("hixl: the engine's thread met an error")
