"""The counters behind an `Event`.

Each *record* of an event has a number, from 1. A cell of shared memory holds the latest number
that was enqueued, reached and failed. So the same code works within and between processes.
"""

import math
import threading
import time
from functools import partial

from hixl._native import Counter
from hixl.base.clock import running_s
from hixl.base.settings import Settings
from hixl.base.work import Promise, Work, when_done
from hixl.errors import AbortedError, PeerLostError, UsageError, WaitTimeoutError
from hixl.memory.buffer import Buffer
from hixl.memory.device import CELL_BYTES
from hixl.memory.importer import Owner

CELL_SHAPE = 4, CELL_BYTES // 4  # one row for each counter


class EventState:
    """`owner` is the process that records the event, or None if that is this process."""

    def __init__(self, cell: Buffer, owner: Owner | None) -> None:
        self.cell, self._owner = cell, owner
        self._timeout_s = math.inf if owner is None else Settings.from_environment().timeout_s
        self._recorded, self.reached, self._failed, self.time_ns = map(Counter, cell.numpy())
        self._early: set[int] = set()  # reached while an earlier record on another stream is not
        self._completions: dict[int, dict[Promise, None]] = {}  # by the record they wait for
        self._cause: BaseException | None = None
        # Two locks, so that a stream's thread never waits for a caller that a signal interrupted.
        self._record_lock, self._reach_lock = threading.Lock(), threading.Lock()

    def latest(self) -> int:
        """The number of the latest record, or 0 if there is none."""
        self.cell.numpy()  # raises in a forked child
        return self._recorded.value

    def begin_record(self) -> int:
        if self._owner is not None:
            raise UsageError("only the process that made an event can record it")
        with self._record_lock:
            self._recorded.value = number = self.latest() + 1
        return number

    def reach(self, number: int, failure: BaseException | None = None) -> None:
        with self._reach_lock:
            self.time_ns.value = time.monotonic_ns()
            if failure is not None:
                self._cause, self._failed.value = failure, max(number, self._failed.value)
            self._early.add(number)
            while (following := self.reached.value + 1) in self._early:
                self._early.remove(following)
                self.reached.value = following
        if self._completions:
            for reached in range(number, following):
                self._complete(reached)

    def wait(self, number: int, timeout_s: float | None, work: Work | None = None) -> None:
        """Wait for a record, or until `work` is cancelled.

        By default, only the wait for another process's event has a timeout.
        """
        timeout_s = timeout_s or self._timeout_s
        deadline = running_s() + timeout_s
        while not self.reached.wait_for(number):  # returns after one check interval at most
            if work is not None and work.done():
                return
            if self._owner is not None and self._owner.is_gone() and self.reached.value < number:
                raise PeerLostError("the event's process ended before its stream reached the event")
            if running_s() > deadline:
                raise WaitTimeoutError(f"the event was not reached within {timeout_s:g} s")
        if 0 < number <= self._failed.value:
            raise AbortedError("the event's stream failed before reaching it") from self._cause

    def completion(self) -> Work:
        work, number = Promise(), self.latest()
        if self._owner is not None and self.reached.value < number:
            # The thread starts now. Later, it could mistake a newer record's failure for its own.
            return work.run_in_thread(partial(self.wait, number, None, work), "hixl-event")
        waiting = self._completions.setdefault(number, {})
        waiting[work] = None
        when_done(work, partial(waiting.pop, work, None))
        if self.reached.value >= number:  # perhaps since before `work` was added
            self._complete(number)
            work.run(partial(self.wait, number, None))
        return work

    def _complete(self, number: int) -> None:
        for work in list(self._completions.pop(number, ())):
            work.run(partial(self.wait, number, None))
