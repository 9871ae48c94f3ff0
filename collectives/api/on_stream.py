"""The operations of a communicator, enqueued on a stream."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from collectives.api.operations import Operations
from hixl._native import Call, CollectiveCall
from hixl.base.work import Promise, Work
from hixl.errors import AbortedError
from hixl.streams.stream import Stream, enqueue
from hixl.streams.worker import Task

if TYPE_CHECKING:
    from collectives.api.communicator import Communicator


def on_stream(comm: "Communicator", stream: Stream) -> Operations[Work | None]:
    return Operations(comm.rank, comm.size, comm._core, partial(_enqueue, comm, stream))


def _enqueue(comm: "Communicator", stream: Stream, call: Call) -> Work | None:
    """An operation that a failed stream skips aborts the group, so that no peer waits for it."""
    latest: Promise | None = None

    def make_task(thread: threading.Thread) -> Task:
        nonlocal latest
        run: Callable[[Callable[[], object]], Work]
        if isinstance(call, CollectiveCall):
            backlog, name = comm._supervisor.backlog, call.name
            turn = backlog.book(thread)
            latest, run = turn.work, partial(backlog.take, turn)
        else:
            latest, name = Promise(), "a send or receive"
            run = latest.run

        def skip(failure: BaseException) -> None:
            run(partial(_give_up, comm, name, failure)).error()

        return Task(partial(run, call.run), skip)

    enqueue(stream, make_task)
    return latest


def _give_up(comm: "Communicator", operation: str, failure: BaseException) -> NoReturn:
    reason = f"its stream skipped {operation} after {type(failure).__name__}: {failure}"
    comm.abort(reason)
    raise AbortedError(f"rank {comm.rank} aborted the group: {reason}", [comm.rank])
