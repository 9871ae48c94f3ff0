"""Runs a Python function as a job, for tests and notebooks.

The function and its results are pickled, but never sent over one of hixl's sockets. They are stored
in anonymous files that only the caller and its children hold. On Ray, Ray itself transports them.
"""

import io
import marshal
import os
import pickle
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from hixl.errors import UsageError
from launcher.events import EventQueue
from launcher.job import Job
from launcher.layout import count_ranks
from launcher.outcome import JobError, Outcome
from launcher.supervisor import run_here_or_on_ray, supervise

_RANK_PROGRAM = str(Path(__file__).with_name("spawned.py"))


def spawn(
    fn: Callable[..., Any],
    nprocs: int | Sequence[int] | None = None,
    *,
    args: Sequence[Any] = (),
    **options: Any,
) -> list[Any]:
    """Start new processes as the ranks of a job, and call `fn(*args)` in each.

    It blocks until all ranks have ended. It works from a notebook, and needs no `__main__` guard.

    Args:
        fn: The function to call. It is pickled with cloudpickle, so it may be a lambda or closure.
        nprocs: The number of ranks on one server, or a list with the number on each of several
            servers. The default is 1, or the size of the `rank_table` option.
        args: The arguments for `fn`, which are the same on all ranks.
        **options: Any keyword field of `Job` except `rendezvous` and `server_id`.

    Returns:
        The result of each rank, in rank order. With `keep_going=True`, a failed rank's entry is
        its exception or a `JobError`, and that error is not raised.

    Raises:
        Exception: The exception of the first rank that failed, with its traceback as a note.
        JobError: A rank died or exited without a result, or the job was stopped.
        UsageError: An option is invalid, or `fn` or `args` cannot be pickled.
        WaitTimeoutError: Ray had no room for the ranks in time.
        PeerLostError: Ray lost the actor of a rank.
        KeyboardInterrupt: Ctrl-C stopped the job.
    """
    job = Job([], nprocs, **options)
    if job.rendezvous is not None:
        raise UsageError(
            "spawn runs on one host; for several, use ray=, `hixl run` or `launcher.run`"
        )
    try:
        _Pickler(call := io.BytesIO()).dump((fn, tuple(args)))
        task = pickle.dumps((sys.path, call.getvalue()))
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"the function or its arguments cannot be sent to a rank: {error}"
        ) from None

    size = count_ranks(job)
    outcome, pickled = run_here_or_on_ray(job, partial(_run_task, task))
    results = _parse_results(pickled)

    if outcome.status == 128 + signal.SIGINT and outcome.failed_rank is None:
        raise KeyboardInterrupt
    if outcome.status and (outcome.failed_rank is None or not job.keep_going):
        failure = JobError(outcome.report.strip("\n="), outcome)
        raised, value = results.get(outcome.failed_rank, (False, None))
        raise value if raised else failure
    no_result = {
        rank: JobError(f"rank {rank} {outcome.failures.get(rank, 'ended with no result')}", outcome)
        for rank in range(size)
    }
    if not job.keep_going and (missing := sorted(no_result.keys() - results.keys())):
        raise no_result[missing[0]]
    return [results[rank][1] if rank in results else no_result[rank] for rank in range(size)]


def _run_task(
    task: bytes, job: Job, only_rank: int | None, events: EventQueue
) -> tuple[Outcome, bytes]:
    with ExitStack() as stack:
        files = [stack.enter_context(open(os.memfd_create("hixl-spawn"), "w+b")) for _ in range(2)]
        task_file, results_file = files
        task_file.write(task)
        task_file.flush()
        fds = [file.fileno() for file in files]
        command = [sys.executable, "-P", _RANK_PROGRAM, *map(str, fds)]
        return supervise(replace(job, command=command), only_rank, events, fds), results_file.read()


def _parse_results(pickled: list[bytes]) -> dict[int | None, tuple[bool, Any]]:
    """Map each rank to `(raised, value)`, for the last attempt that wrote any result."""
    records = []
    for file in map(io.BytesIO, pickled):
        with suppress(EOFError, pickle.UnpicklingError):  # a rank may have died while writing
            while True:
                records.append(pickle.load(file))
    last = max((attempt for attempt, *_ in records), default=0)
    return {
        rank: (raised, pickle.loads(data))
        for attempt, rank, raised, data in records
        if attempt == last
    }


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle drops a function's file name, which tracebacks and diagnoses should show."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)
