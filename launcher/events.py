"""Passes the coordinator's messages and signals to the supervising thread, and handles Ctrl-Z."""

import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from collectives.bootstrap.messages import Exited, Paused

Event = Exited | Paused | signal.Signals


class EventQueue:
    """A queue with a file descriptor, `fd`, that becomes readable when an item is added."""

    def __init__(self) -> None:
        self.items: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def put(self, item: Event) -> None:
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


@contextmanager
def pausing_on_ctrl_z(set_paused: Callable[[bool], None]) -> Iterator[None]:
    """On SIGTSTP, call `set_paused(True)`, stop until SIGCONT, and call `set_paused(False)`.

    Does nothing outside the main thread, or if the program handles or ignores SIGTSTP itself.
    """

    def pause(*_: object) -> None:
        signal.signal(signal.SIGTSTP, signal.SIG_IGN)  # a second Ctrl-Z must not stop this early
        try:
            set_paused(True)
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
        finally:
            signal.signal(signal.SIGTSTP, pause)
            set_paused(False)

    is_main = threading.current_thread() is threading.main_thread()
    if is_ours := is_main and signal.getsignal(signal.SIGTSTP) is signal.SIG_DFL:
        signal.signal(signal.SIGTSTP, pause)
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
