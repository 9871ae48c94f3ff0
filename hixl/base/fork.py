"""The library's one fork hook.

A forked child has copies of its parent's sockets, locks and shared memory, but none of its threads.
Each module that keeps such state registers a function here that drops the child's copy.
"""

import logging
import os
from collections.abc import Callable

_resets: list[Callable[[], None]] = []


def after_fork(reset: Callable[[], None]) -> Callable[[], None]:
    """Decorator: call `reset` in every forked child, after those of the layers below."""
    _resets.append(reset)
    return reset


def _reset_child() -> None:
    for reset in _resets:
        try:
            reset()
        except Exception:
            logging.getLogger("hixl").exception("hixl: cannot reset the state of a forked process")


os.register_at_fork(after_in_child=_reset_child)
