"""The operations of a communicator, enqueued on a stream."""

import threading
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from collectives.api.operations import Operations
from collectives.runtime.group import Group
from collectives.runtime.handles import StreamMessagesWork
from collectives.runtime.runtime import Runtime
from hixl._native import Call, CollectiveCall
from hixl.base.work import Work
from hixl.errors import AbortedError
from hixl.streams.stream import Stream, enqueue
from hixl.streams.worker import Task


def on_stream(runtime: Runtime, stream: Stream) -> Operations[Work | None]:
    group = runtime.group
    return Operations(group.rank, group.size, runtime.core, partial(_enqueue, runtime, stream))


def _enqueue(runtime: Runtime, stream: Stream, call: Call) -> Work | None:
    """Returns None while the stream captures a graph. Each replay then calls `make_task` again."""
    supervisor = runtime.supervisor
    work: Work | None = None

    def make_task(thread: threading.Thread) -> Task:
        nonlocal work
        run: Callable[[Callable[[], object]], Work | None]
        if isinstance(call, CollectiveCall):
            reservation, name = supervisor.backlog.reserve(thread), call.name
            work, run = reservation.work, partial(supervisor.backlog.run, reservation)
        else:
            work, name = StreamMessagesWork(supervisor.stream_messages_context), "a send or receive"
            run = partial(supervisor.run_on_stream, work)

        def skip(failure: BaseException) -> None:
            if skipped := run(partial(_abort, runtime.group, name, failure)):
                skipped.error()  # marks the error as seen, because the stream reports its cause

        return Task(partial(run, call.run), skip)

    enqueue(stream, make_task)
    return work


def _abort(group: Group, operation: str, failure: BaseException) -> NoReturn:
    """A failed stream skips its operations. Abort the group, so that no peer waits for them."""
    reason = f"its stream skipped {operation} after {type(failure).__name__}: {failure}"
    group.abort(reason)
    raise AbortedError(f"rank {group.rank} aborted the group: {reason}", [group.rank])
