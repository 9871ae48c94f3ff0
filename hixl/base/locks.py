"""Locks that `close` can tell apart from a deadlock when a signal handler calls it.

Python runs a handler on the main thread, in the middle of any call. If that call holds a lock, it
cannot release it before the handler returns. So the handler must wait neither for that lock, nor
for a thread that needs it. Nor may it enter the lock again: the data behind it is half changed.
"""

import threading
import weakref
from _thread import RLock
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from hixl.errors import UsageError

_Arguments = ParamSpec("_Arguments")

_locks: set[weakref.ref[RLock]] = set()


def new_lock() -> RLock:
    """Create a reentrant lock that `is_interrupting` knows of."""
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def is_mine(lock: Any) -> bool:
    """Whether the calling thread holds a reentrant lock."""
    return bool(lock._is_owned())  # noqa: SLF001  (`threading.Condition` relies on it too)


def refuse_reentry(lock: RLock, what: str) -> None:
    """Call this before taking a lock whose data a signal handler must not change."""
    if is_mine(lock):
        raise UsageError(f"a signal handler cannot use {what} while it interrupts a call on it")


def is_interrupting() -> bool:
    """Whether this is the main thread, and it holds a lock from `new_lock`.

    The library makes no call that asks this while it holds a lock. So the caller is a handler.
    """
    if threading.current_thread() is not threading.main_thread():
        return False
    return any((lock := each()) is not None and is_mine(lock) for each in list(_locks))


def signal_safe(close: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Decorator: if `is_interrupting`, run the call on a new thread, and return at once.

    That thread goes on when the interrupted call has released its lock, also through an exception
    such as `SystemExit`. The process does not exit before the thread has ended.
    """

    @wraps(close)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> None:
        if is_interrupting():
            threading.Thread(None, close, "hixl-close", arguments, options).start()
        else:
            close(*arguments, **options)

    return call
