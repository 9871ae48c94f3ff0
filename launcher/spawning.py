"""Running a function as a job, for tests and notebooks.

The function and its results are pickled, but cross no socket of ours: they lie in anonymous files
that only the caller and its own children hold. On Ray, they travel as its own tasks do.
"""

import io
import os
import pickle
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from hixl.errors import UsageError
from launcher.inbox import Inbox
from launcher.job import Job
from launcher.layout import count_ranks
from launcher.outcome import JobError, Outcome
from launcher.supervisor import supervise, wherever

_RANK_PROGRAM = str(Path(__file__).with_name("spawned.py"))


def spawn(
    fn: Callable[..., Any],
    nprocs: int | Sequence[int] | None = None,
    *,
    args: Sequence[Any] = (),
    **options: Any,
) -> list[Any]:
    """Call `fn(*args)` in each of `nprocs` new ranks, and return the results by rank.

    The first rank to fail has its exception raised here, with its traceback as a note; one that
    dies raises `JobError`. With `keep_going`, that error takes the rank's place in the list
    instead. `nprocs` and `options` are those of `Job`.
    """
    job = Job([], nprocs, **options)
    if job.rendezvous is not None:
        raise UsageError(
            "spawn runs on one host; for several, use ray=, `hixl run` or `launcher.run`"
        )
    try:
        task = pickle.dumps((sys.path, cloudpickle.dumps((fn, tuple(args)))))
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"the function or its arguments cannot be sent to a rank: {error}"
        ) from None

    size = count_ranks(job)
    outcome, results = wherever(job, partial(_run_task, task))
    answers = _read_answers(results)

    if outcome.status == 128 + signal.SIGINT and outcome.failed_rank is None:
        raise KeyboardInterrupt
    if outcome.status and (outcome.failed_rank is None or not job.keep_going):
        failure = JobError(outcome.report.strip("\n="), outcome)
        raised, value = answers.get(outcome.failed_rank, (False, None))
        raise value if raised else failure
    silent = {
        rank: JobError(f"rank {rank} {outcome.failures.get(rank, 'ended with no result')}", outcome)
        for rank in range(size)
    }
    if not job.keep_going and (missing := sorted(silent.keys() - answers.keys())):
        raise silent[missing[0]]
    return [answers[rank][1] if rank in answers else silent[rank] for rank in range(size)]


def _run_task(task: bytes, job: Job, only_rank: int | None, inbox: Inbox) -> tuple[Outcome, bytes]:
    with ExitStack() as stack:
        files = [stack.enter_context(open(os.memfd_create("hixl-spawn"), "w+b")) for _ in range(2)]
        task_file, results_file = files
        task_file.write(task)
        task_file.flush()
        fds = [file.fileno() for file in files]
        command = [sys.executable, "-P", _RANK_PROGRAM, *map(str, fds)]
        return supervise(replace(job, command=command), only_rank, inbox, fds), results_file.read()


def _read_answers(results: list[bytes]) -> dict[int | None, tuple[bool, Any]]:
    """By rank, from the last attempt that answered: whether it raised, and what it gave."""
    records = []
    for file in map(io.BytesIO, results):
        with suppress(EOFError, pickle.UnpicklingError):  # a rank may have died while writing
            while True:
                records.append(pickle.load(file))
    last = max((attempt for attempt, *_ in records), default=0)
    return {
        rank: (raised, pickle.loads(data))
        for attempt, rank, raised, data in records
        if attempt == last
    }
