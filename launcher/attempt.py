"""One attempt at a job: start this host's ranks, and wait until all ranks on all hosts have ended.

A launcher reports each exit to the coordinator, and acts only on the exits that the coordinator
sends back. All launchers receive the exits in the same order, so all blame the same rank.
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

from collectives.bootstrap.messages import Exited, Paused
from collectives.bootstrap.session import Session
from collectives.ranktable import Placement
from hixl.base.clock import running_s
from launcher.events import EventQueue, pausing_on_ctrl_z
from launcher.job import Job
from launcher.layout import Layout
from launcher.outcome import Outcome, outcome_of, status_of
from launcher.output import Console, Relay, open_log
from launcher.processes import ChildProcesses

_SURVIVOR_GRACE_S = 2.0  # time for the other ranks to raise an error and exit by themselves
_CAUSE_GRACE_S = 10.0  # the same, while the rank that caused the failures has not yet exited
_KILL_AFTER_S = 3.0
_POLL_S = 0.1


class Attempt:
    def __init__(
        self,
        job: Job,
        layout: Layout,
        session: Session,
        events: EventQueue,
        number: int,
        exit_reasons: dict[int, str],
    ) -> None:
        """`number` counts from 0. `exit_reasons` receives how each local rank ended, in words."""
        self._job, self._layout, self._session, self._events = job, layout, session, events
        self._number, self._exit_reasons = number, exit_reasons
        self._resources = ExitStack()
        self._selector = self._resources.enter_context(selectors.DefaultSelector())
        self._console = Console(on_broken_pipe=lambda: events.put(signal.SIGPIPE))
        self._processes = ChildProcesses()
        self._resources.callback(self._processes.close)
        self._running: set[int] = set()
        self._exits: dict[int, Exited] = {}  # in the coordinator's order
        self._stopping = False
        self._failed_at = self._kill_at = math.inf
        # Set when a signal, the time limit or the loss of the coordinator stops the job.
        self.interruption: Outcome | None = None
        self._is_paused_elsewhere = False  # by Ctrl-Z at another launcher
        self.paused_s = 0.0  # how long that has lasted in total; the time limit leaves it out
        self._resources.enter_context(pausing_on_ctrl_z(self._set_paused))

    def close(self) -> None:
        self._resources.close()
        while not self._console.close(_KILL_AFTER_S):
            if self.interruption or not self._events.items.empty():
                break  # the job must stop, so do not wait for a reader that has stalled

    def start(self, placement: Placement, env: Mapping[str, str], pass_fds: Sequence[int]) -> None:
        job, rank = self._job, placement.rank
        log = None
        if job.log_dir is not None:
            log = self._resources.enter_context(open_log(job.log_dir, rank, self._number))
        cores = self._layout.cores(placement) if job.pin else None
        process = self._processes.start(job.command, env, cores, rank == 0, pass_fds)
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
        self._watch(self._events.fd, self._handle_events)
        now = running_s()
        while self._running or (len(self._exits) < self._layout.size and not self.interruption):
            for key, _ in self._selector.select(_POLL_S):
                key.data()
            before, now = now, running_s()
            if self._is_paused_elsewhere:
                self.paused_s += now - before
            if (
                self._session.is_disconnected
                and self._events.items.empty()
                and not self._all_have_exited()
            ):
                where = self._session.network.rendezvous
                report = f"hixl: lost the job's coordinator at {where}"
                self._interrupt(Outcome(1, None, report), signal.SIGTERM)
            if now > deadline + self.paused_s:
                self._interrupt(on_deadline, signal.SIGTERM)
            if now > self._failed_at + self._grace_s():
                self._stop(signal.SIGTERM)
            if now > self._kill_at:
                self._processes.signal(signal.SIGKILL)
        return self._outcome() if self.interruption is None else self.interruption

    def _outcome(self) -> Outcome:
        servers = [placement.server_id for placement in self._layout.table.ranks]
        return outcome_of(list(self._exits.values()), servers)

    def _all_have_exited(self) -> bool:
        return len(self._exits) == self._layout.size

    def _has_cause(self) -> bool:
        return any(each.status and not each.is_secondary for each in self._exits.values())

    def _grace_s(self) -> float:
        return _SURVIVOR_GRACE_S if self._has_cause() else _CAUSE_GRACE_S

    def _watch(self, fd: int, on_ready: Callable[[], None]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, on_ready)

    def _relay(self, relay: Relay) -> None:
        if self._console.is_full:
            time.sleep(_POLL_S / 100)  # the rank blocks once its pipe is full
        elif relay.pump() is None:
            self._selector.unregister(relay.fd)

    def _reap(
        self, rank: int, process: subprocess.Popen[bytes], pidfd: int, relays: list[Relay]
    ) -> None:
        self._selector.unregister(pidfd)
        self._running.remove(rank)
        status, reason = status_of(self._processes.reap(process))
        for relay in relays:
            relay.drain()
        last_output = relays[1].last_output() if status else ""
        if self.interruption:  # also for status 0, or other hosts would report success
            status, reason = self.interruption.status, "was stopped by its launcher"
        self._exit_reasons[rank] = "was stopped by its launcher" if self._stopping else reason
        self._session.send(Exited(self._number, rank, status, reason, last_output, self._stopping))

    def _handle_events(self) -> None:
        os.eventfd_read(self._events.fd)
        while not self._events.items.empty():
            item = self._events.items.get()
            if isinstance(item, Exited):
                self._record(item)
            elif isinstance(item, Paused):
                self._is_paused_elsewhere = item.is_paused
                self._processes.set_paused(item.is_paused)
            elif self.interruption:
                self._kill_at = 0  # a second Ctrl-C
            else:
                report = f"hixl: stopped by {item.name}"
                self._interrupt(
                    Outcome(128 + item, None, report),
                    signal.SIGTERM if item is signal.SIGPIPE else item,
                )

    def _set_paused(self, is_paused: bool) -> None:
        self._processes.set_paused(is_paused or self._is_paused_elsewhere)
        self._session.report_pause(is_paused)

    def _record(self, ended: Exited) -> None:
        self._exits[ended.rank] = ended
        if ended.status and not self._job.keep_going:
            self._failed_at = min(self._failed_at, running_s())
        elif ended.status and not self._stopping and not self._all_have_exited():
            self._console.print_message(
                f"rank {ended.rank} {ended.reason}; the other ranks keep running"
            )

    def _interrupt(self, outcome: Outcome, signal_number: int) -> None:
        """Stop the ranks with a signal. If a rank has already failed, report it as the cause."""
        self.interruption = self.interruption or (self._outcome() if self._has_cause() else outcome)
        self._stop(signal_number)

    def _stop(self, signal_number: int) -> None:
        if not self._stopping:
            self._stopping, self._kill_at = True, running_s() + _KILL_AFTER_S
            self._processes.signal(signal_number)
