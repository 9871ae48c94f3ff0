"""`Stream`: a queue of work that runs in order, in the background."""

import inspect
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np

from hixl._native import Launches
from hixl.base.arrays import Array, Viewable, as_array
from hixl.base.locks import is_interrupting, new_lock, signal_safe
from hixl.base.settings import parse_seconds
from hixl.base.work import Promise, Work, join, when_done
from hixl.errors import UsageError, WaitTimeoutError, copy_error
from hixl.streams.event import Event, state_of
from hixl.streams.graph import Capture, Graph, steps_of
from hixl.streams.kernel import AnyKernel, Kernel, program_of
from hixl.streams.program import as_num_blocks
from hixl.streams.worker import Step, Task, Worker

_HANDLER_WAIT_S = 5.0  # a task may need the lock of the call that a signal handler has interrupted


class Stream:
    """Runs work in order, on a background thread. All methods are thread-safe.

    Arguments are checked at the call, and arrays are read when their task runs. After a task has
    failed, the stream skips all tasks until `synchronize` has raised that failure. In a coroutine,
    `await stream` does what `synchronize` does. A closed stream, or one that was inherited through
    `fork`, raises `UsageError`.
    """

    def __init__(self) -> None:
        self._worker, self._pid = Worker(), os.getpid()
        self._stop = weakref.finalize(self, self._worker.stop)
        self._capture: Capture | None = None
        self._lock = new_lock()

    def copy(self, target: Any, source: Any) -> None:
        """Enqueue a copy.

        Args:
            target: A writable array, CPU tensor or device buffer.
            source: One with the same shape and dtype. It may overlap `target`.

        Raises:
            UsageError: The shapes or the dtypes differ, or `target` is read-only.
        """
        self._enqueue([Task(plan_copy(as_array(target), as_array(source)))])

    def launch(self, kernel: AnyKernel, num_blocks: int, *arguments: Any) -> None:
        """Enqueue `kernel(block, num_blocks, *arguments)` for each block.

        The blocks run in any order, and possibly in parallel.

        Args:
            kernel: A `Kernel`, or a Python callable.
            num_blocks: The number of blocks, from 0 to 2^40. A tiling function may change it.
            *arguments: For a `Kernel`, numbers and contiguous arrays, which become pointers. For a
                Python callable, any values; it gets device buffers as NumPy arrays.

        Raises:
            CompileError: The C function does not accept arguments of these types.
            UsageError: Another argument is invalid.
        """
        if isinstance(kernel, Kernel):
            self._enqueue([Task(program_of(kernel).plan_launch(num_blocks, arguments))])
            return
        num_blocks = as_num_blocks(num_blocks)
        if not callable(kernel):
            raise UsageError(
                f"a kernel is a hixl.Kernel or a callable, not {type(kernel).__name__}"
            )
        views = [each.numpy() if isinstance(each, Viewable) else each for each in arguments]

        def run() -> None:
            for block in range(num_blocks):
                kernel(block, num_blocks, *views)

        self._enqueue([Task(run)])

    def call(self, function: Callable[..., object], /, *arguments: Any, **options: Any) -> None:
        """Enqueue one call of a function.

        Args:
            function: If it returns a `Work`, as `Engine.read` does, the stream waits for that.
            *arguments: The function's positional arguments.
            **options: The function's keyword arguments.

        Raises:
            UsageError: `function` is not callable, or is a coroutine function.
        """
        if inspect.iscoroutinefunction(function):
            raise UsageError("a stream runs plain functions, not coroutines")
        if not callable(function):
            raise UsageError(f"call takes a function and its arguments, not {function!r}")
        self._enqueue([Task(partial(function, *arguments, **options))])

    def record(self, event: Event | None = None) -> Event:
        """Mark the current end of the stream with an event.

        Args:
            event: The event to record. By default a new one is created.

        Returns:
            The event, which is done when the stream has reached this point.

        Raises:
            UsageError: The event belongs to another process.
        """
        event = Event() if event is None else event
        state = state_of(event)

        def step(_: threading.Thread) -> Task:
            reach = partial(state.reach, state.begin_record())
            return Task(reach, reach)

        self._enqueue([step])
        return event

    def wait(self, event: Event) -> None:
        """Make later work wait for an event. The caller does not block.

        Args:
            event: The stream waits for its latest record at the time of this call. If
                `event.synchronize()` would raise an error, the stream fails with that error.
        """
        state = state_of(event)
        self._enqueue([lambda _: Task(partial(state.wait, state.latest(), None))])

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        """Within a `with` block, collect the enqueued work in a graph instead of running it.

        Yields:
            The graph. It can be replayed after the block has ended without an error.

        Raises:
            UsageError: The stream is already capturing.
        """
        with self._lock:
            self._check_usable("capture again")
            capture = self._capture = Capture()
        try:
            yield Graph(capture)
            capture.complete()
        finally:
            self._capture = None

    def replay(self, graph: Graph) -> None:
        """Enqueue all the work of a graph.

        Args:
            graph: From a `capture` of this stream or of another.

        Raises:
            UsageError: The graph's capture is still running, or ended with an error.
        """
        self._enqueue(steps_of(graph))

    def done(self) -> bool:
        """Check whether the stream is idle. Never blocks.

        Returns:
            True if all its work has run or been skipped.
        """
        return self._worker.num_finished == self._worker.num_submitted

    def synchronize(self, timeout_s: float | None = None) -> None:
        """Block until all the work enqueued so far has run or been skipped.

        If a task has failed, this raises its error and clears it, so the stream runs tasks again.

        Args:
            timeout_s: The longest time to wait, in seconds. By default there is no limit.

        Raises:
            WaitTimeoutError: The stream is still running after `timeout_s`. Its work continues.
            UsageError: The stream is capturing, or one of its own tasks made this call.
            Exception: The error of the first task that failed.
        """
        timeout_s = None if timeout_s is None else parse_seconds(timeout_s)
        if not join(reached := self._mark(), timeout_s):
            raise WaitTimeoutError(f"the stream is still running after {timeout_s:g} s")
        self._raise_failure(reached.wait())

    def __await__(self) -> Generator[Any, None, None]:
        """Like `synchronize`, in a coroutine. Cancelling the coroutine ends only the wait."""
        self._raise_failure((yield from self._mark().__await__()))

    def completion(self) -> Work:
        """Get a handle for all the work enqueued so far. Later work does not delay it.

        Returns:
            A handle whose `wait` returns None, or raises the stream's failure. That does not clear
            the failure: the stream skips its tasks until `synchronize` or `await stream` has raised
            it too. Cancelling the handle ends only this wait, and the stream's work continues.

        Raises:
            UsageError: The stream is capturing, or one of its own tasks made this call.
        """
        reached, work = self._mark(), Promise()

        def complete() -> None:
            if (failure := reached.wait()[0]) is None:
                work.succeed()
            else:
                work.fail(copy_error(failure))  # `fail` would clear the traceback of the original

        when_done(reached, complete)
        return work

    def close(self) -> None:
        """Call `synchronize`, and then end the stream's thread even if that raises. Idempotent."""
        if self._stop.alive and os.getpid() == self._pid:
            try:
                self.synchronize(_HANDLER_WAIT_S if is_interrupting() else None)
            except UsageError:
                if self._stop.alive:  # otherwise another `close` has come first
                    raise
            finally:
                self._end_thread()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is None:
            self.close()
        self._stop()

    @signal_safe
    def _end_thread(self) -> None:
        with self._lock:
            self._stop()

    def _enqueue(self, steps: Sequence[Step]) -> None:
        with self._lock:
            if self._capture is not None:
                self._capture.steps += steps
                return
            self._check_usable("")
            tasks, thread = [], self._worker.thread
            try:
                for step in steps:
                    tasks.append(step if isinstance(step, Task) else step(thread))
            finally:  # every created task must run or be skipped, because others may wait for it
                self._worker.submit(tasks)

    def _mark(self) -> Work:
        with self._lock:
            self._check_usable("be synchronized")
            if threading.current_thread() is self._worker.thread:
                raise UsageError("a stream's own work cannot wait for the stream")
            return self._worker.mark()

    def _raise_failure(self, taken: list[BaseException]) -> None:
        if taken[0] is not None:
            if self._worker.failure is taken[0]:
                self._worker.failure = None
            raise taken.pop()  # a local variable would form a cycle with the error's traceback

    def _check_usable(self, action: str) -> None:
        if os.getpid() != self._pid:
            raise UsageError("this stream belongs to the parent process; create a new one")
        if not self._stop.alive:
            raise UsageError("the stream is closed")
        if self._capture is not None:
            raise UsageError(f"a stream cannot {action} while it is capturing")


def enqueue(stream: Stream, step: Step) -> None:
    """Add one of the library's own steps, such as a collective, to a stream or to its capture."""
    stream._enqueue([step])  # noqa: SLF001


def plan_copy(target: Array, source: Array) -> Callable[[], object]:
    """Check a copy, and return a function that performs it."""
    if (target.shape, target.dtype) != (source.shape, source.dtype):
        kinds = [f"{each.dtype}{list(each.shape)}" for each in (source, target)]
        raise UsageError(f"cannot copy {kinds[0]} to {kinds[1]}")
    if not target.flags.writeable:
        raise UsageError("the target of the copy is read-only")
    if target.flags.c_contiguous and source.flags.c_contiguous and not source.dtype.hasobject:
        into, out_of = (each.reshape(-1).view(np.uint8) for each in (target, source))
        if not np.may_share_memory(into, out_of):
            return Launches.of_copy(into, out_of)
    return partial(np.copyto, target, source)
