"""Starts, stops, kills and monitors the processes of a trial.

Workers are forked from this process, which has imported the library but never uses it. A
replacement for a killed worker therefore starts within milliseconds.
"""

import ctypes
import math
import multiprocessing
import os
import signal
import time

import psutil

from soak.worker import Control, Status, Worker

_POLL_S = 0.01
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

forking = multiprocessing.get_context("fork")
_prctl = ctypes.CDLL(None).prctl


class ViolationError(Exception):
    """hixl broke one of its guarantees. This ends the trial."""


def die_with_parent():
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class WorkerProcesses:
    def __init__(self, functions, store, seed, slack_s):
        """`functions` maps each role to its main function, which takes a `Worker`."""
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # adopt orphaned children, to detect them
        self.control, self.status = Control.create(), {role: Status.create() for role in functions}
        self._functions, self._store, self._seed, self._slack_s = functions, store, seed, slack_s
        self._processes, self._stopped, self._num_started = {}, set(), 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for role in list(self._processes):
            self.kill(role)
        for orphan in psutil.Process().children(recursive=True):
            orphan.kill()
            orphan.wait()

    def start(self, role):
        self._num_started += 1
        seed = [*self._seed, self._num_started]
        worker = Worker(role, seed, self._store, self.control, self.status[role])
        self.status[role].began_at = math.inf
        self._processes[role] = forking.Process(target=_main, args=(worker, self._functions[role]))
        self._processes[role].start()

    def kill(self, role):
        process = self._processes.pop(role)
        process.kill()
        process.join()
        process.close()
        self._stopped.discard(role)

    def stop(self, role):
        pid = self._processes[role].pid
        os.kill(pid, signal.SIGSTOP)
        os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        self._stopped.add(role)

    def resume(self, role):
        self.control.resumed_at = time.monotonic()
        os.kill(self._processes[role].pid, signal.SIGCONT)
        self._stopped.remove(role)

    def running(self):
        return {role: self.status[role] for role in self._processes.keys() - self._stopped}

    def watch(self, seconds, until=lambda: False):
        """Check for violations for `seconds`. Returns True early as soon as `until()` is true."""
        end = time.monotonic() + seconds
        while True:
            is_met = until()
            self._inspect()
            if is_met or (left_s := end - time.monotonic()) <= 0:
                return is_met
            time.sleep(min(left_s, _POLL_S))

    def shut_down(self, timeout_s):
        self.control.exit = True
        processes = self._processes.values()
        if not self.watch(timeout_s, until=lambda: all(p.exitcode == 0 for p in processes)):
            raise self.hang_error("hang: not every worker exited when told to")
        if orphans := psutil.Process().children(recursive=True):
            raise ViolationError(f"leak: processes were left behind: {orphans}")

    def hang_error(self, message, roles=None):
        """Make the roles print their stacks on stderr, and return the error to raise."""
        for role in roles or self.running():
            if self._processes[role].is_alive():
                os.kill(self._processes[role].pid, signal.SIGUSR1)
                time.sleep(0.1)
        return ViolationError(message)

    def _inspect(self):
        if found := self._store.values("violations"):
            raise ViolationError(found[0])
        for role, status in self.running().items():
            code = self._processes[role].exitcode
            if code or (code == 0 and not self.control.exit):
                reasons = self._store.values("violations")
                raise ViolationError(*reasons[:1] or [f"crash: {role} ended with status {code}"])
            if status.late_s(self.control) > self._slack_s:
                late = f"more than {self._slack_s:g} s past its deadline of {status.deadline_s:g} s"
                raise self.hang_error(f"overrun: {role}'s {status.call.decode()} is {late}", [role])


def _main(worker, function):
    die_with_parent()
    worker.run(function)
