"""The queue of a communicator's steps that have been called but must run later, in Python.

It holds collectives on streams, non-blocking MoE and PyTorch calls, non-blocking collectives that
the native core cannot start at once, and every non-blocking collective that is called after one of
these while that one is pending.

A step reserves its place in the queue when the program calls it. It runs after the previous step
has ended, on the backlog's thread or on a stream's. So every rank keeps the order of its program.
"""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from collectives.runtime.group import Group
from hixl.base.locks import new_lock
from hixl.base.native_work import Registry
from hixl.base.work import Promise, Work, WorkContext, join, when_done
from hixl.errors import UsageError

CANCELLED = "a collective was cancelled"  # the reason with which `Work.cancel` aborts the group


class Reservation(NamedTuple):
    work: Promise
    previous: Work | None


class Backlog:
    """Completes its handles in call order, on which the order of their callbacks depends.

    `started` holds the collectives that run in the native core. All of them were called before
    every step in the backlog, because the core starts none while `steps.backlogged` is set.
    """

    def __init__(self, group: Group, started: Registry, context: WorkContext) -> None:
        self._group, self._steps, self._started = group, group.steps, started
        self._use_context(context._replace(abort=self._abort))
        self._pending: dict[Promise, threading.Thread] = {}  # oldest first, each with its runner
        self._running: dict[threading.Thread, Promise] = {}
        self._is_closed = False
        self._lock = new_lock()
        self._queue: queue.SimpleQueue[tuple[Reservation, Callable[[], Any]] | None]
        self._queue = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="hixl-collectives", daemon=True)

    def add(self, action: Callable[[], Any], work_type: type[Promise] = Promise) -> Work:
        """Run `action` on the backlog's thread, which starts on first use.

        A callback of `call_in_order` has its turn already, so there the action runs at once.
        """
        if self._steps.is_in_callback():
            return work_type(self._context).run(action)
        self._count_call()
        return self._enqueue(work_type(self._context), action)

    def call_in_turn(self, function: Callable[[], object]) -> None:
        """Call `function` once, after the pending steps, even if they fail. It must not block."""
        uncalled = [function]  # a list, because `pop` is atomic

        def call() -> None:
            with suppress(IndexError):
                uncalled.pop()()

        try:
            work = self._enqueue(Promise(self._context), call)
        except UsageError:
            call()
        else:
            when_done(work, work.error)  # so that no failure is logged
            when_done(work, call)

    def reserve(self, runner: threading.Thread) -> Reservation:
        """Reserve a place for a step on a stream. `runner` must call `run`, or later steps hang."""
        self._count_call()
        with self._lock:
            return self._reserve(Promise(self._stream_context), runner)

    def run(self, reservation: Reservation, action: Callable[[], Any]) -> Work:
        """Wait for the previous step, then run `action`, unless the step has been cancelled."""
        (work, previous), thread = reservation, threading.current_thread()
        if previous is not None:
            join(previous, is_traced=False)
        with self._lock:
            if work.done():
                return work
            self._running[thread] = work
        try:
            work.succeed(action())
        except BaseException as error:
            self._wait_for_started()  # `action` may have failed before it waited for them
            work.fail(error)
        # Only now may the core start a later collective, which therefore cannot end first.
        with self._lock:
            del self._running[thread]
            self._remove(work)
        return work

    def is_its_thread(self) -> bool:
        return self._thread.ident == threading.get_ident()

    def drain(self) -> None:
        """Wait for all pending steps, unless this thread is running one of them."""
        thread = threading.current_thread()
        if thread in self._running:
            return
        with self._lock:
            if thread in self._pending.values():
                raise UsageError(
                    "a function on a stream called a collective while later collectives are queued "
                    "on that stream; use comm.on(stream) for all of them"
                )
            latest = next(reversed(self._pending), None)
        if self._group.failure is not None:  # Ctrl-C may have kept a step from reaching its stream
            self._fail_pending()
        if latest is not None:
            join(latest)

    def close(self) -> None:
        """Fail the pending steps and stop the thread. The group must have failed already."""
        with self._lock:
            self._is_closed = True
            self._queue.put(None)
        self._fail_pending()
        if self._thread.ident is not None:
            self._thread.join()
        self._use_context(self._context._replace(abort=None))  # breaks a reference cycle

    def _use_context(self, context: WorkContext) -> None:
        self._context, self._stream_context = context, context._replace(trace_wait=None)

    def _count_call(self) -> None:
        self._group.abort_if_out_of_order()
        self._steps.count_queued()

    def _enqueue(self, work: Promise, action: Callable[[], Any]) -> Work:
        with self._lock:
            self._queue.put((self._reserve(work, self._thread), action))
            if self._thread.ident is None:
                self._thread.start()
        return work

    def _reserve(self, work: Promise, runner: threading.Thread) -> Reservation:
        if self._is_closed:
            raise UsageError("the communicator is closed")
        reservation = Reservation(work, next(reversed(self._pending), None))
        self._pending[work] = runner
        self._steps.backlogged = True
        return reservation

    def _remove(self, work: Promise) -> None:
        self._pending.pop(work, None)
        self._steps.backlogged = bool(self._pending)

    def _abort(self) -> None:
        self._group.abort(CANCELLED)
        self._fail_pending()

    def _fail_pending(self) -> None:
        """Fail the steps in order, without waiting for streams that may never reach them."""
        with self._lock:
            pending = list(self._pending.items())
        for work, runner in pending:
            self._wait_for_started()
            with self._lock:
                if self._running.get(runner) is not work and (error := self._group.error()):
                    work.fail(error)
                    self._remove(work)
            join(work, is_traced=False)

    def _wait_for_started(self) -> None:
        for work in list(self._started):
            join(work, is_traced=False)

    def _serve(self) -> None:
        while item := self._queue.get():
            self.run(*item)
            del item  # so that no array is held while the thread is idle
