"""A scene's processes, seen from without: starting, stopping and killing them, and watching all.

Actors are forked from this process, which has loaded the library and never uses it. So a
replacement is at work within milliseconds.
"""

import ctypes
import math
import multiprocessing
import os
import signal
import time

import psutil

from soak.actor import Actor, Cues, Vitals

_POLL_S = 0.01
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

forking = multiprocessing.get_context("fork")
_prctl = ctypes.CDLL(None).prctl


class ViolationError(Exception):
    """A promise was broken, which ends the scene."""


def die_with_parent():
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Stage:
    def __init__(self, parts, board, seed, slack_s):
        """`parts` has a function of an `Actor` for each role."""
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that an actor's orphans are found
        self.cues, self.vitals = Cues.create(), {role: Vitals.create() for role in parts}
        self._parts, self._board, self._seed, self._slack_s = parts, board, seed, slack_s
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
        actor = Actor(role, seed, self._board, self.cues, self.vitals[role])
        self.vitals[role].began_at = math.inf
        self._processes[role] = forking.Process(target=_enter, args=(actor, self._parts[role]))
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
        self.cues.resumed_at = time.monotonic()
        os.kill(self._processes[role].pid, signal.SIGCONT)
        self._stopped.remove(role)

    def running(self):
        return {role: self.vitals[role] for role in self._processes.keys() - self._stopped}

    def watch(self, seconds, until=lambda: False):
        """Look for violations for so long. Returns early, and True, once `until` holds."""
        end = time.monotonic() + seconds
        while True:
            is_met = until()
            self._inspect()
            if is_met or (left_s := end - time.monotonic()) <= 0:
                return is_met
            time.sleep(min(left_s, _POLL_S))

    def dismiss(self, patience_s):
        self.cues.leave = True
        processes = self._processes.values()
        if not self.watch(patience_s, until=lambda: all(p.exitcode == 0 for p in processes)):
            raise self.stuck("hang: not every actor left when told to")
        if orphans := psutil.Process().children(recursive=True):
            raise ViolationError(f"leak: processes were left behind: {orphans}")

    def stuck(self, message, roles=None):
        """A violation, after the roles have shown their stacks on standard error."""
        for role in roles or self.running():
            if self._processes[role].is_alive():
                os.kill(self._processes[role].pid, signal.SIGUSR1)
                time.sleep(0.1)
        return ViolationError(message)

    def _inspect(self):
        if found := self._board.values("violations"):
            raise ViolationError(found[0])
        for role, vitals in self.running().items():
            status = self._processes[role].exitcode
            if status or (status == 0 and not self.cues.leave):
                reasons = self._board.values("violations")
                raise ViolationError(*reasons[:1] or [f"crash: {role} ended with status {status}"])
            if vitals.late_s(self.cues) > self._slack_s:
                late = f"more than {self._slack_s:g} s past its deadline of {vitals.deadline_s:g} s"
                raise self.stuck(f"overrun: {role}'s {vitals.call.decode()} is {late}", [role])


def _enter(actor, part):
    die_with_parent()
    actor.play(part)
