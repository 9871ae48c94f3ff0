"""Checks before the calls in which libzmq aborts the process if it gets no thread or descriptor.

Each check takes what libzmq will need, and frees it again. If that fails, it raises `ZMQError`.
"""

import errno
import os
import threading
import time
import weakref
from contextlib import ExitStack
from typing import Any

import zmq

_MAX_POLLS, _POLL_S = 1000, 1e-4

_started: weakref.WeakSet[zmq.Context[Any]] = weakref.WeakSet()


def start_threads(context: zmq.Context[Any]) -> None:
    """A context starts its two threads with its first socket. Each has two descriptors."""
    if context not in _started:
        check_spare_fds(5)
        _check_spare_threads(2)
        context.socket(zmq.PAIR).close()
        _started.add(context)


def check_spare_fds(count: int) -> None:
    try:
        with ExitStack() as taken:
            for _ in range(count):
                taken.callback(os.close, os.eventfd(0, os.EFD_CLOEXEC))
    except OSError as error:
        raise zmq.ZMQError(error.errno) from None


def _check_spare_threads(count: int) -> None:
    may_end = threading.Event()
    threads = [threading.Thread(target=may_end.wait, daemon=True) for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
    except RuntimeError:
        raise zmq.ZMQError(errno.EAGAIN) from None
    finally:
        may_end.set()
    for thread in threads:
        thread.join()
        for _ in range(_MAX_POLLS):  # the kernel counts a thread a little longer than Python does
            if not os.path.exists(f"/proc/self/task/{thread.native_id}"):
                break
            time.sleep(_POLL_S)
