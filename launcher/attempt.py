"""One attempt at a job: start this host's ranks, and watch until every rank anywhere has ended.

A launcher acts on the exits that the coordinator announces, its own ranks' included. All hosts
hear them in the same order, and so reach the same verdict.
"""

import math
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from collectives.bootstrap.messages import Exited
from collectives.bootstrap.session import Session
from collectives.ranktable import Placement
from launcher.inbox import Inbox
from launcher.job import Job
from launcher.layout import Layout
from launcher.outcome import Outcome, judge, status_of
from launcher.output import Console, Relay, open_log
from launcher.processes import ChildProcesses

_SURVIVOR_GRACE_S = 2.0  # to raise, print and exit by themselves
_CAUSE_GRACE_S = 10.0  # when only follow-on failures are in, and the cause may be slow to exit
_KILL_AFTER_S = 3.0
_POLL_S = 0.1


class Attempt:
    def __init__(
        self,
        job: Job,
        layout: Layout,
        session: Session,
        inbox: Inbox,
        number: int,
        fates: dict[int, str],
    ) -> None:
        """How each of this host's ranks ends is put into `fates`."""
        self._job, self._layout, self._session, self._inbox = job, layout, session, inbox
        self._number, self._fates = number, fates
        self._resources = ExitStack()
        self._selector = self._resources.enter_context(selectors.DefaultSelector())
        self._console = Console(on_broken_pipe=lambda: inbox.put(signal.SIGPIPE))
        self._flock = ChildProcesses()
        self._resources.callback(self._flock.close)
        self._running: set[int] = set()
        self._exits: dict[int, Exited] = {}  # in the coordinator's order
        self._stopping = False
        self._failed_at = self._kill_at = math.inf
        self.cut_short: Outcome | None = None  # by a signal, the time limit or a lost coordinator

    def close(self) -> None:
        self._resources.close()
        while not self._console.close(_KILL_AFTER_S):
            if self.cut_short or not self._inbox.items.empty():
                break  # nobody reads the output, and we have been told to stop

    def start(self, placement: Placement, env: Mapping[str, str], pass_fds: Sequence[int]) -> None:
        job, rank = self._job, placement.rank
        log = None
        if job.log_dir is not None:
            log = self._resources.enter_context(open_log(job.log_dir, rank, self._number))
        cores = self._layout.cores(placement) if job.pin else None
        process = self._flock.start(job.command, env, cores, rank == 0, pass_fds)
        assert process.stdout is not None and process.stderr is not None
        prefix = f"[{rank:>{len(str(self._layout.size - 1))}}] " if job.prefix else ""
        relays = [
            Relay(process.stdout.fileno(), self._console, "stdout", prefix, log),
            Relay(process.stderr.fileno(), self._console, "stderr", prefix, log),
        ]
        for relay in relays:
            self._watch(relay.fd, partial(self._relay, relay))
        pidfd = os.pidfd_open(process.pid)
        self._resources.callback(os.close, pidfd)
        self._watch(pidfd, partial(self._reap, rank, process, pidfd, relays))
        self._running.add(rank)

    def supervise(self, deadline: float, on_deadline: Outcome) -> Outcome:
        self._watch(self._inbox.fd, self._read_inbox)
        while self._running or (len(self._exits) < self._layout.size and not self.cut_short):
            for key, _ in self._selector.select(_POLL_S):
                key.data()
            now = time.monotonic()
            if self._session.is_disconnected and self._inbox.items.empty() and not self._is_over():
                where = self._session.network.rendezvous
                report = f"hixl: lost the job's coordinator at {where}"
                self._cut_short(Outcome(1, None, report), signal.SIGTERM)
            if now > deadline:
                self._cut_short(on_deadline, signal.SIGTERM)
            if now > self._failed_at + self._grace_s():
                self._stop(signal.SIGTERM)
            if now > self._kill_at:
                self._flock.signal(signal.SIGKILL)
        return self._verdict() if self.cut_short is None else self.cut_short

    def _verdict(self) -> Outcome:
        servers = [placement.server_id for placement in self._layout.table.ranks]
        return judge(list(self._exits.values()), servers)

    def _is_over(self) -> bool:
        return len(self._exits) == self._layout.size

    def _has_cause(self) -> bool:
        return any(each.status and not each.is_secondary for each in self._exits.values())

    def _grace_s(self) -> float:
        return _SURVIVOR_GRACE_S if self._has_cause() else _CAUSE_GRACE_S

    def _watch(self, fd: int, on_ready: Callable[[], None]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, on_ready)

    def _relay(self, relay: Relay) -> None:
        if self._console.is_full:
            time.sleep(_POLL_S / 100)  # the pipe fills, and holds the rank back
        elif relay.pump() is None:
            self._selector.unregister(relay.fd)

    def _reap(
        self, rank: int, process: subprocess.Popen[bytes], pidfd: int, relays: list[Relay]
    ) -> None:
        self._selector.unregister(pidfd)
        self._running.remove(rank)
        status, how = status_of(self._flock.reap(process))
        for relay in relays:
            relay.drain()
        last_output = relays[1].last_output() if status else ""
        if self.cut_short:  # even a clean exit: other hosts must not take the job for finished
            status, how = self.cut_short.status, "was stopped by its launcher"
        self._fates[rank] = "was stopped by its launcher" if self._stopping else how
        self._session.send(Exited(self._number, rank, status, how, last_output, self._stopping))

    def _read_inbox(self) -> None:
        os.eventfd_read(self._inbox.fd)
        while not self._inbox.items.empty():
            item = self._inbox.items.get()
            if isinstance(item, Exited):
                self._record(item)
            elif self.cut_short:
                self._kill_at = 0  # a second Ctrl-C
            else:
                report = f"hixl: stopped by {item.name}"
                self._cut_short(
                    Outcome(128 + item, None, report),
                    signal.SIGTERM if item is signal.SIGPIPE else item,
                )

    def _record(self, ended: Exited) -> None:
        self._exits[ended.rank] = ended
        if ended.status and not self._job.keep_going:
            self._failed_at = min(self._failed_at, time.monotonic())
        elif ended.status and not self._stopping and not self._is_over():
            self._console.say(f"rank {ended.rank} {ended.how}; the others go on")

    def _cut_short(self, outcome: Outcome, number: int) -> None:
        """A rank that has already failed stays the cause; what ranks raise from now on is not."""
        self.cut_short = self.cut_short or (self._verdict() if self._has_cause() else outcome)
        self._stop(number)

    def _stop(self, number: int) -> None:
        if not self._stopping:
            self._stopping, self._kill_at = True, time.monotonic() + _KILL_AFTER_S
            self._flock.signal(number)
