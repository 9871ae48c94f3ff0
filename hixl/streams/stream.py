"""Streams, and graphs of their work."""

import inspect
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np

from hixl._native import Launches
from hixl.base.arrays import Array, Viewable, as_array
from hixl.base.settings import parse_seconds
from hixl.base.work import join
from hixl.errors import UsageError, WaitTimeoutError
from hixl.streams.event import Event
from hixl.streams.kernel import AnyKernel, Kernel
from hixl.streams.worker import Task, Worker

_MAX_BLOCKS = 2**40

# A task that depends on the moment at which it is enqueued is given as a function that makes it,
# for the thread that will run it. A graph calls that at every replay.
Step: TypeAlias = Task | Callable[[threading.Thread], Task]


class Graph:
    """Work captured from a stream. Each replay uses the same arrays, with their contents then."""

    def __init__(self) -> None:
        self._steps: list[Step] | None = None  # until the capture has ended well

    def _finish(self, captured: Sequence[Step]) -> None:
        """A run of copies and C kernels becomes one native call."""
        self._steps = []
        for is_native, run in itertools.groupby(captured, _is_native):
            steps: list[Any] = list(run)
            self._steps += (
                [Task(Launches.join(tuple(s.run for s in steps)))] if is_native else steps
            )


def _is_native(step: Step) -> bool:
    return isinstance(step, Task) and isinstance(step.run, Launches)


class Stream:
    """Runs what it is given in order, in the background. Safe from any thread.

    Arguments are checked at the call. After a failure the stream skips its work until
    `synchronize` has raised that failure, and then goes on.
    """

    def __init__(self) -> None:
        self._worker, self._pid = Worker(), os.getpid()
        self._stop = weakref.finalize(self, self._worker.stop)
        self._captured: list[Step] | None = None
        self._lock = threading.RLock()

    def copy(self, target: Any, source: Any) -> None:
        """Copy between arrays, tensors or buffers of one shape and dtype."""
        self._enqueue([Task(plan_copy(as_array(target), as_array(source)))])

    def launch(self, kernel: AnyKernel, num_blocks: int, *arguments: Any) -> None:
        """Call `kernel(block, num_blocks, *arguments)` for each block, in any order or at once.

        A C kernel takes arrays as pointers, and numbers. A Python one takes anything, and gets
        device buffers as NumPy arrays.
        """
        if not isinstance(num_blocks, int | np.integer) or not 0 <= num_blocks <= _MAX_BLOCKS:
            raise UsageError(f"num_blocks must be an integer from 0 to 2^40, not {num_blocks!r}")
        num_blocks = int(num_blocks)
        if isinstance(kernel, Kernel):
            return self._enqueue([Task(kernel._launches(num_blocks, arguments))])
        if not callable(kernel):
            raise UsageError(
                f"a kernel is a hixl.Kernel or a callable, not {type(kernel).__name__}"
            )
        views = [each.numpy() if isinstance(each, Viewable) else each for each in arguments]

        def run() -> None:
            for block in range(num_blocks):
                kernel(block, num_blocks, *views)

        return self._enqueue([Task(run)])

    def call(self, function: Callable[..., object], /, *arguments: Any, **options: Any) -> None:
        """Call it once. If it returns a handle, as a transfer does, the stream waits for that."""
        if inspect.iscoroutinefunction(function):
            raise UsageError("a stream runs plain functions, not coroutines")
        if not callable(function):
            raise UsageError(f"call takes a function and its arguments, not {function!r}")
        self._enqueue([Task(partial(function, *arguments, **options))])

    def record(self, event: Event | None = None) -> Event:
        """Mark this point with `event`, or with a new one."""
        mark = Event() if event is None else _as_event(event)

        def step(_: threading.Thread) -> Task:
            reach = partial(mark._reach, mark._begin_record())
            return Task(reach, reach)

        self._enqueue([step])
        return mark

    def wait(self, event: Event) -> None:
        """Hold later work back until the event's latest record has been reached."""
        _as_event(event)
        self._enqueue([lambda _: Task(partial(event._await, event._latest(), None))])

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        """Within the block, work goes into a graph and does not run."""
        with self._lock:
            self._check_usable("capture again")
            graph, self._captured = Graph(), []
        try:
            yield graph
            graph._finish(self._captured)
        finally:
            self._captured = None

    def replay(self, graph: Graph) -> None:
        if not isinstance(graph, Graph) or graph._steps is None:
            raise UsageError("replay takes the graph of a capture that has ended without an error")
        self._enqueue(graph._steps)

    def done(self) -> bool:
        """Whether it has nothing left to do."""
        return self._worker.num_finished == self._worker.num_submitted

    def synchronize(self, timeout_s: float | None = None) -> None:
        """Wait for all work so far, and raise its first failure. A timeout stops nothing."""
        timeout_s = None if timeout_s is None else parse_seconds(timeout_s)
        with self._lock:
            self._check_usable("be synchronized")
            if threading.current_thread() is self._worker.thread:
                raise UsageError("a stream's own work cannot wait for the stream")
            reached = self._worker.mark()
        if not join(reached, timeout_s):
            raise WaitTimeoutError(f"the stream is still running after {timeout_s:g} s")
        taken = reached.wait()
        if taken[0] is not None:
            if self._worker.failure is taken[0]:
                self._worker.failure = None
            raise taken.pop()  # held by no name, or its traceback would keep this frame alive

    def close(self) -> None:
        """Synchronize, and end the stream's thread. Twice is harmless."""
        if self._stop.alive and os.getpid() == self._pid:
            try:
                self.synchronize()
            finally:
                with self._lock:
                    self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is None:
            self.close()
        self._stop()

    def _enqueue(self, steps: Sequence[Step]) -> None:
        with self._lock:
            if self._captured is not None:
                self._captured += steps
                return
            self._check_usable("")
            tasks, thread = [], self._worker.thread
            try:
                for step in steps:
                    tasks.append(step if isinstance(step, Task) else step(thread))
            finally:  # a task that has been made must be run or skipped: others may wait for it
                self._worker.submit(tasks)

    def _check_usable(self, action: str) -> None:
        if os.getpid() != self._pid:
            raise UsageError("this stream is the parent process's; make a new one")
        if not self._stop.alive:
            raise UsageError("the stream is closed")
        if self._captured is not None:
            raise UsageError(f"a stream cannot {action} while it is capturing")


def enqueue(stream: Stream, step: Step) -> None:
    """Add a step of the library's own, such as a collective, to a stream or to its capture."""
    stream._enqueue([step])


def plan_copy(target: Array, source: Array) -> Callable[[], object]:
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


def _as_event(event: Any) -> Event:
    if not isinstance(event, Event):
        raise UsageError(f"expected a hixl.Event, not {type(event).__name__}")
    return event
