"""`Work`, the handle of every asynchronous operation, and `Promise`, the side that completes it.

Programs get a `Work`. The code that runs the operation makes a `Promise`, or a subclass of it that
overrides `_join` (so that a waiting thread does some of the work) or `cancel`.
"""

import bisect
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

from hixl.base.clock import wait_in_steps
from hixl.base.fork import after_fork
from hixl.errors import AbortedError, HixlError, UsageError, WaitTimeoutError, copy_error

_Key = tuple[int, int]  # the serials of an operation and of one of its callbacks

_serials = itertools.count()
_log = logging.getLogger("hixl")


class WorkContext(NamedTuple):
    """What all the operations of one communicator or engine share."""

    callbacks: "CallbackQueue"
    trace_wait: Callable[[], Callable[[], object]] | None = None  # returns the function to end it
    abort: Callable[[], object] | None = None  # how `cancel` stops one that has no other way


class Work:
    """An operation that runs in the background, whether or not the program waits for it.

    Poll it with `done`, block with `wait`, `await` it in a coroutine, or add a callback. Do not
    change or read the operation's arrays until it is done. All methods are thread-safe.
    """

    __slots__ = (
        "_context",
        "_done",
        "_error",
        "_hooks",
        "_latch",
        "_outcome",
        "_result",
        "_seen",
        "_serial",
    )

    def __init__(self, context: WorkContext | None = None) -> None:
        self._context, self._serial = context, next(_serials)
        self._done = self._seen = False
        self._result: Any = None
        self._error: BaseException | None = None
        self._outcome: list[tuple[Any, BaseException | None]] = []  # only the first counts
        self._hooks: list[Callable[[], object]] = []
        self._latch = threading.Lock()  # several times cheaper to create than an Event
        self._latch.acquire()

    def __repr__(self) -> str:
        state = "running" if not self._done else f"failed: {self._error}" if self._error else "done"
        return f"<hixl operation, {state}>"

    def done(self) -> bool:
        """Check whether the operation has ended. Never blocks.

        Returns:
            True if it has succeeded, failed or been cancelled.
        """
        return self._done

    def error(self) -> BaseException | None:
        """Get the operation's error without raising it. Never blocks.

        Returns:
            What `wait` would raise, or None if the operation is running or has succeeded.
        """
        self._seen = self._error is not None
        return self._error

    def wait(self, timeout_s: float | None = None) -> Any:
        """Block until the operation has ended.

        Args:
            timeout_s: The longest time to wait, in seconds. By default, only the operation's own
                timeout applies. The operation goes on after this timeout.

        Returns:
            What the blocking form of the operation returns.

        Raises:
            WaitTimeoutError: The operation is still running after `timeout_s`.
            HixlError: The operation failed, with the error that its blocking form raises.
        """  # noqa: DOC501  (ruff takes `copy_error` for an exception)
        if not self._done and not join(self, timeout_s):
            raise WaitTimeoutError(f"the operation is still running after {timeout_s:g} s")
        if self._error is not None:
            self._seen = True
            raise copy_error(self._error)
        return self._result

    def cancel(self) -> bool:
        """Stop the operation, so that `wait` raises `AbortedError`.

        A collective cannot stop on one rank alone, so cancelling one aborts its communicator.

        Returns:
            True if this stopped the operation, False if it had already ended.
        """
        if self.done():
            return False
        if self._context is not None and self._context.abort is not None:
            self._context.abort()
            self._join()
        else:
            self._complete(None, AbortedError("the operation was cancelled"))
        return isinstance(self.error(), AbortedError)

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call `callback(work)` once, after the operation has ended in any way.

        Callbacks run one at a time on a background thread, also if the operation has already
        ended. Each communicator has its own such thread, which runs the callbacks in the order
        in which the operations were called. A send or receive that is still pending does not hold
        back later callbacks. A callback may wait for other operations, but not for other callbacks.

        Args:
            callback: Gets this `Work` as its argument. If it raises, the error is logged.

        Raises:
            UsageError: `callback` is not callable.
        """
        if not callable(callback):
            raise UsageError(f"a callback must be callable, unlike {callback!r}")
        queue = DEFAULT_CALLBACKS if self._context is None else self._context.callbacks
        queue.add(self._serial, self, partial(callback, self))

    def __await__(self) -> Generator[Any, None, Any]:
        """Wait in a coroutine. Cancelling the coroutine does not cancel the operation."""
        if not self._done:
            import asyncio  # slow to import, but a program that awaits has imported it already

            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(ended.set)

            when_done(self, wake, counts_as_wait=True)
            try:
                yield from ended.wait().__await__()
            finally:
                with suppress(ValueError):
                    self._hooks.remove(wake)
        return self.wait()

    def __del__(self) -> None:
        if getattr(self, "_error", None) is not None and not self._seen:  # Ctrl-C in __init__
            _log.warning("hixl: an operation that nobody waited for failed: %s", self._error)

    def _join(self, timeout_s: float | None = None) -> bool:
        acquire = self._latch.acquire
        if not self._done and (
            acquire() if timeout_s is None else wait_in_steps(partial(acquire, True), timeout_s)
        ):
            self._release_latch()
        return self._done

    def _add_hook(self, hook: Callable[[], object]) -> None:
        self._hooks.append(hook)
        if self._done:
            self._run_hooks()

    def _complete(self, result: Any, error: BaseException | None) -> None:
        """Idempotent, so that any thread can repeat a call that Ctrl-C has interrupted."""
        self._outcome.append((result, error))
        del self._outcome[1:]
        self._result, self._error = self._outcome[0]
        self._done = True
        self._release_latch()
        self._run_hooks()

    def _release_latch(self) -> None:
        try:  # noqa: SIM105  (suppress would double the cost of a small operation)
            self._latch.release()
        except RuntimeError:
            pass

    def _run_hooks(self) -> None:
        for hook in self._hooks[:]:
            hook()
            with suppress(ValueError):
                self._hooks.remove(hook)


class Promise(Work):
    """A `Work` as the code that runs the operation sees it. Only the first outcome counts."""

    __slots__ = ()

    def succeed(self, result: Any = None) -> None:
        """Complete with a result."""
        self._complete(result, None)

    def fail(self, error: BaseException) -> None:
        """Complete with an error."""
        # The frames of one of our own errors would only keep the operation's arrays alive.
        self._complete(None, error.with_traceback(None) if isinstance(error, HixlError) else error)

    def run(self, action: Callable[[], Any]) -> Self:
        """Complete with what `action` returns or raises."""
        try:
            self.succeed(action())
        except BaseException as error:
            self.fail(error)
        return self

    def run_in_thread(self, action: Callable[[], Any], name: str) -> Self:
        """Call `run` on a new thread. If none can be started, fail."""
        try:
            threading.Thread(target=self.run, args=[action], name=name, daemon=True).start()
        except (RuntimeError, MemoryError) as error:
            self.fail(HixlError(f"the process cannot start another thread: {error}"))
        return self


class Deferred(Promise):
    """A blocking `action` as a `Work`. It costs a thread only if the caller does not just wait.

    A wait with no timeout runs the action on the waiting thread. Anything else starts a thread.
    """

    __slots__ = ("_unstarted",)

    def __init__(self, action: Callable[[], Any]) -> None:
        super().__init__()
        self._unstarted = [action]  # a list, because `pop` is atomic

    def done(self) -> bool:
        """Check whether the operation has ended. Never blocks."""
        self._start_thread()
        return self._done

    def error(self) -> BaseException | None:
        """Get the operation's error without raising it. Never blocks."""
        self._start_thread()
        return super().error()

    def _join(self, timeout_s: float | None = None) -> bool:
        if timeout_s is None and (action := self._take_action()):
            try:
                self.succeed(action())
            except Exception as error:
                self.fail(error)
            except BaseException:  # Ctrl-C ends the wait, not the operation
                self.run_in_thread(action, "hixl-wait")
                raise
        self._start_thread()
        return super()._join(timeout_s)

    def _add_hook(self, hook: Callable[[], object]) -> None:
        super()._add_hook(hook)
        self._start_thread()

    def _start_thread(self) -> None:
        if action := self._take_action():
            self.run_in_thread(action, "hixl-wait")

    def _take_action(self) -> Callable[[], Any] | None:
        with suppress(IndexError):
            return self._unstarted.pop()
        return None


# What the library's other modules need of any `Work`, beyond what programs are promised.


def join(work: Work, timeout_s: float | None = None, *, is_traced: bool = True) -> bool:
    """Wait without raising the operation's error. Returns whether it has ended."""
    trace_wait = is_traced and work._context and work._context.trace_wait
    end_wait = trace_wait and trace_wait()
    try:
        return work._join(timeout_s)
    finally:
        if end_wait:
            end_wait()


def when_done(work: Work, hook: Callable[[], object], *, counts_as_wait: bool = False) -> None:
    """Call `hook` at least once, on the thread that completes `work`. It must not block."""
    # With `counts_as_wait`, the trace shows the program as waiting from now until then.
    if counts_as_wait and not work._done and work._context and work._context.trace_wait:
        work._add_hook(work._context.trace_wait())
    work._add_hook(hook)


def peek_error(work: Work) -> BaseException | None:
    """Like `work.error()`, but a failure that nobody else looks at is still logged."""
    return work._error


def set_context(work: Work, context: WorkContext) -> None:
    """Give a context to a `Work` that was created without one."""
    work._context = context


class CallbackQueue:
    """Runs callbacks one at a time, earliest operation first. Its thread ends when it is idle."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Drop all callbacks."""
        self._pending: dict[_Key, tuple[Work, Callable[[], object]]] = {}
        self._keys: list[_Key] = []  # sorted
        self._ended: deque[_Key] = deque()
        self._running = threading.Lock()

    def add(self, serial: int, work: Work, callback: Callable[[], object]) -> None:
        """Run `callback` when `work`, the operation number `serial`, has ended."""
        key = serial, next(_serials)
        self._pending[key] = work, callback
        bisect.insort(self._keys, key)
        when_done(work, partial(self._wake, key))

    def _wake(self, key: _Key) -> None:
        self._ended.append(key)
        is_idle = self._running.acquire(blocking=False)
        if is_idle and Promise().run_in_thread(self._run, "hixl-callbacks").error():
            self._run()  # no thread could be started

    def _run(self) -> None:
        while True:
            while self._ended:
                self._run_up_to(self._ended.popleft())
            self._running.release()
            if not (self._ended and self._running.acquire(blocking=False)):
                return

    def _run_up_to(self, last: _Key) -> None:
        """An earlier operation may have ended without anybody looking, so each is asked."""
        keys = self._keys.copy() if last in self._pending else []
        earlier = keys[: bisect.bisect(keys, last)]
        # The latest is asked first: if a collective has ended, so have all before it.
        for key in reversed([key for key in reversed(earlier) if self._pending[key][0].done()]):
            self._keys.remove(key)
            try:
                self._pending.pop(key)[1]()
            except BaseException:
                _log.exception("hixl: a callback failed")


DEFAULT_CALLBACKS = CallbackQueue()
after_fork(DEFAULT_CALLBACKS.reset)
