"""The bounded queue of an engine's unread notifications."""

import threading
from collections import deque
from functools import partial
from typing import NamedTuple

from hixl.base.clock import wait_in_steps
from hixl.base.locks import new_lock
from hixl.base.units import MiB, format_bytes
from hixl.base.work import Promise, Work
from hixl.errors import AbortedError, QueueFullError, WaitTimeoutError

MAX_NOTIFICATIONS = 65_536
MAX_BYTES = 64 * MiB


class Notification(NamedTuple):
    """A message from another engine.

    Attributes:
        sender: The name that the sending engine gave itself.
        message: The content. Text arrives as UTF-8.
        sender_descriptor: Pass it to `Engine.connect` to reply.
    """

    sender: str
    message: bytes
    sender_descriptor: bytes


class Inbox:
    """A thread-safe queue, limited to `MAX_NOTIFICATIONS` messages and `MAX_BYTES`."""

    def __init__(self) -> None:
        self._unread: deque[Notification] = deque()
        self._nbytes = 0
        self._closed = False
        # Use `with self._lock`: Ctrl-C inside `with self._changed` can leave the lock held.
        self._lock = new_lock()
        self._changed = threading.Condition(self._lock)
        self._arrival: Promise | None = None

    def put(self, notification: Notification) -> None:
        """Append a notification, or raise `QueueFullError`."""
        with self._lock:
            nbytes = self._nbytes + len(notification.message)
            if len(self._unread) >= MAX_NOTIFICATIONS or nbytes > MAX_BYTES:
                held = f"{len(self._unread)} unread notifications ({format_bytes(self._nbytes)})"
                raise QueueFullError(f"its inbox is full, with {held}")
            self._unread.append(notification)
            self._nbytes = nbytes
            self._wake()

    def take(self, timeout_s: float) -> Notification:
        """See `Engine.receive`."""
        with self._lock:
            wait = partial(self._changed.wait_for, lambda: self._unread or self._closed)
            if not wait_in_steps(wait, timeout_s):
                raise WaitTimeoutError(f"no notification arrived within {timeout_s:g} s")
            if not self._unread:
                raise AbortedError("the engine was closed")
            self._nbytes -= len(self._unread[0].message)
            return self._unread.popleft()

    def take_all(self) -> list[Notification]:
        """See `Engine.notifications`."""
        with self._lock:
            unread, self._unread, self._nbytes = self._unread, deque(), 0
            return list(unread)

    def close(self) -> None:
        """Wake all waiting threads. Unread notifications can still be taken."""
        with self._lock:
            self._closed = True
            self._wake()

    def arrival(self) -> Work:
        """Return a `Work` that is done when the inbox has a notification or is closed."""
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
