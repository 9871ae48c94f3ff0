"""The order of a communicator's steps that have been called for, but must wait to run in Python.

Those are steps on streams and of MoE, and any collective that is called while one of them waits.

Each books a *turn* when it is called for. It then runs on the backlog's own thread or on a
stream's, after the turn before it. So all ranks keep to their program's order.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from collectives.runtime.journal import Journal
from hixl._native import CHECK_INTERVAL_S
from hixl.base.work import Promise, Work, WorkContext, join, set_context
from hixl.errors import UsageError


class Turn(NamedTuple):
    work: Promise
    previous: Work | None


class Backlog:
    def __init__(self, journal: Journal, context: WorkContext) -> None:
        self._steps, self._context = journal.steps, context
        self._booked: dict[Work, threading.Thread] = {}  # oldest first, with who is to run it
        self._running: threading.Thread | None = None
        self._closed = False
        self._lock = threading.RLock()
        self._queue: queue.SimpleQueue[tuple[Turn, Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="hixl-collectives", daemon=True)

    def add(self, action: Callable[[], Any]) -> Work:
        """Run it on the backlog's own thread, which starts with the first."""
        with self._lock:
            turn = self.book(self._thread)
            set_context(turn.work, self._context)
            self._queue.put((turn, action))
            if self._thread.ident is None:
                self._thread.start()
        return turn.work

    def is_its_thread(self) -> bool:
        return self._thread.ident == threading.get_ident()

    def book(self, runner: threading.Thread) -> Turn:
        """The `runner` must then `take` it, or no later turn comes."""
        with self._lock:
            if self._closed:
                raise UsageError("the communicator is closed")
            turn = Turn(Promise(), next(reversed(self._booked), None))
            self._booked[turn.work] = runner
            self._steps.backlogged = True
        return turn

    def take(self, turn: Turn, action: Callable[[], Any]) -> Work:
        work, previous = turn
        while (
            previous is not None
            and not join(previous, CHECK_INTERVAL_S, is_traced=False)
            and not self._closed
        ):
            pass

        def run() -> Any:
            self._running = threading.current_thread()
            try:
                return action()
            finally:
                with self._lock:
                    del self._booked[work]
                    self._running, self._steps.backlogged = None, bool(self._booked)

        return work.run(run)

    def drain(self) -> None:
        """Wait for all that has been booked, unless called in one of those very turns."""
        me = threading.current_thread()
        if self._running is me:
            return
        with self._lock:
            if me in self._booked.values():
                raise UsageError(
                    "a function on a stream called a collective while later ones wait on that "
                    "stream; use comm.on(stream) for all of them"
                )
            latest = next(reversed(self._booked), None)
        if latest is not None:
            join(latest)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._queue.put(None)
        if self._thread.ident is not None:
            self._thread.join()

    def _serve(self) -> None:
        while item := self._queue.get():
            self.take(*item)
            del item  # so that no array is held while the thread is idle
