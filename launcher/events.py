"""Passes rank exits (from the session's thread) and signals to the supervising thread."""

import os
import queue
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from collectives.bootstrap.messages import Exited


class EventQueue:
    """A queue with a file descriptor, `fd`, that becomes readable when an item is added."""

    def __init__(self) -> None:
        self.items: queue.SimpleQueue[Exited | signal.Signals] = queue.SimpleQueue()
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def put(self, item: Exited | signal.Signals) -> None:
        self.items.put(item)
        os.eventfd_write(self.fd, 1)

    def close(self) -> None:
        os.close(self.fd)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Queue SIGINT, SIGTERM and SIGHUP. Does nothing outside the main thread.

        A signal that is ignored, as under nohup, stays ignored.
        """
        previous = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    previous[number] = signal.signal(
                        number, lambda n, _: self.put(signal.Signals(n))
                    )
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
