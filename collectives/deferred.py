"""The operations of a communicator in their two forms that return before they have run."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from collectives.operations import Operations
from collectives.p2p.messenger import Request
from hixl.errors import AbortedError
from hixl.streams.stream import Stream
from hixl.streams.worker import Task
from hixl.work import Work

if TYPE_CHECKING:
    from collectives.communicator import Communicator


def _never_repeat(*_: object) -> bool:
    return False


class NonBlocking(Operations[Work]):
    def __init__(self, comm: "Communicator") -> None:
        super().__init__(comm.rank, comm.size, comm._calls, _never_repeat)
        self._comm = comm

    def _issue(self, operation: str, action: Callable[..., Any], *arguments: Any) -> Work:
        return self._comm._backlog.add(partial(self._comm._issue, operation, action, *arguments))

    def _post(self, begin: Callable[[], list[Request]], finish: Callable[[], Any]) -> Work:
        return self._comm._messenger.start(begin(), finish)


class OnStream(Operations[Work | None]):
    """An operation that a failed stream skips aborts the group, so that no peer waits for it."""

    def __init__(self, comm: "Communicator", stream: Stream) -> None:
        super().__init__(comm.rank, comm.size, comm._calls, _never_repeat)
        self._comm, self._stream = comm, stream

    def _issue(self, operation: str, action: Callable[..., Any], *arguments: Any) -> Work | None:
        backlog = self._comm._backlog
        run = partial(self._comm._issue, operation, action, *arguments)

        def make(thread: threading.Thread) -> tuple[Task, Work]:
            turn = backlog.book(thread)

            def skip(failure: BaseException) -> None:
                backlog.take(turn, partial(self._give_up, operation, failure)).error()

            return Task(partial(backlog.take, turn, run), skip), turn.work

        return self._enqueue(make)

    def _post(self, begin: Callable[[], list[Request]], finish: Callable[[], Any]) -> Work | None:
        def make(_: threading.Thread) -> tuple[Task, Work]:
            work = Work()

            def skip(failure: BaseException) -> None:
                work._run(partial(self._give_up, "a send or receive", failure)).error()

            return Task(lambda: work._run(partial(self._comm._post, begin, finish)), skip), work

        return self._enqueue(make)

    def _enqueue(self, make: Callable[[threading.Thread], tuple[Task, Work]]) -> Work | None:
        latest: Work | None = None

        def step(thread: threading.Thread) -> Task:
            nonlocal latest
            task, latest = make(thread)
            return task

        self._stream._enqueue([step])
        return latest

    def _give_up(self, operation: str, failure: BaseException) -> NoReturn:
        reason = f"its stream skipped {operation} after {type(failure).__name__}: {failure}"
        self._comm.abort(reason)
        raise AbortedError(f"rank {self.rank} aborted the group: {reason}", [self.rank])
