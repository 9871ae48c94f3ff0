"""The thread that runs a stream's tasks."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from hixl.base.work import Promise, Work

_log = logging.getLogger("hixl")


class Task(NamedTuple):
    """If `run` returns a `Work`, the stream waits for it. A failed stream calls `skip` instead."""

    run: Callable[[], object]
    skip: Callable[[BaseException], object] | None = None


# A task that depends on when it is enqueued is given as a function that creates the task. The
# function gets the thread that will run the task. A graph calls it again at every replay.
Step: TypeAlias = Task | Callable[[threading.Thread], Task]


class Worker:
    def __init__(self) -> None:
        self.failure: BaseException | None = None  # kept until the stream has raised it
        self.num_submitted = self.num_finished = 0
        self._queue: queue.SimpleQueue[Sequence[Task] | Promise | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="hixl-stream", daemon=True)
        self.thread.start()

    def submit(self, tasks: Sequence[Task]) -> None:
        self.num_submitted += 1
        self._queue.put(tasks)

    def mark(self) -> Work:
        """Return a `Work` that is done when all earlier tasks have run or been skipped.

        Its result is `[self.failure]` at that time. The list lets the caller drop the reference.
        """
        reached = Promise()
        self._queue.put(reached)
        return reached

    def stop(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, Promise):
                item.succeed([self.failure])
            else:
                self._run(item)
                self.num_finished += 1
            del item  # so that no array is held while the thread is idle
        if self.failure is not None:
            _log.warning("hixl: a stream that nobody synchronized failed: %r", self.failure)

    def _run(self, tasks: Sequence[Task]) -> None:
        failure = self.failure
        for run, skip in tasks:
            if failure is None:
                try:
                    if isinstance(started := run(), Work):
                        started.wait()
                except BaseException as error:
                    self.failure = failure = error
            elif skip is not None:
                skip(failure)
        # The failure's traceback keeps this frame alive, so drop the arrays and the failure.
        tasks = run = skip = started = failure = None  # type: ignore[assignment]
