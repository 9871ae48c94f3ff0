"""Where notifications wait to be read."""

import threading
from collections import deque
from typing import NamedTuple

from hixl.base.units import MiB, format_bytes
from hixl.base.work import Promise, Work
from hixl.errors import AbortedError, QueueFullError, WaitTimeoutError

MAX_NOTIFICATIONS = 65_536
MAX_BYTES = 64 * MiB


class Notification(NamedTuple):
    sender: str  # the name of its engine
    message: bytes
    sender_descriptor: bytes  # for `Engine.connect`, to answer


class Inbox:
    def __init__(self) -> None:
        self._unread: deque[Notification] = deque()
        self._nbytes = 0
        self._closed = False
        self._lock = threading.RLock()  # taken directly: through a Condition, Ctrl-C can leak it
        self._changed = threading.Condition(self._lock)
        self._arrival: Promise | None = None

    def put(self, notification: Notification) -> None:
        with self._lock:
            nbytes = self._nbytes + len(notification.message)
            if len(self._unread) >= MAX_NOTIFICATIONS or nbytes > MAX_BYTES:
                held = f"{len(self._unread)} unread notifications ({format_bytes(self._nbytes)})"
                raise QueueFullError(f"its inbox is full, with {held}")
            self._unread.append(notification)
            self._nbytes = nbytes
            self._wake()

    def take(self, timeout_s: float) -> Notification:
        with self._lock:
            limit_s = min(timeout_s, threading.TIMEOUT_MAX)
            if not self._changed.wait_for(lambda: self._unread or self._closed, limit_s):
                raise WaitTimeoutError(f"no notification came within {timeout_s:g} s")
            if not self._unread:
                raise AbortedError("the engine was closed")
            self._nbytes -= len(self._unread[0].message)
            return self._unread.popleft()

    def take_all(self) -> list[Notification]:
        with self._lock:
            unread, self._unread, self._nbytes = self._unread, deque(), 0
            return list(unread)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._wake()

    def arrival(self) -> Work:
        """Done once there is something to take, or the inbox is closed."""
        with self._lock:
            self._arrival = arrival = self._arrival or Promise()
            if self._unread or self._closed:
                self._wake()
        return arrival

    def _wake(self) -> None:
        self._changed.notify_all()
        if self._arrival is not None:
            self._arrival.succeed(None)
            self._arrival = None
