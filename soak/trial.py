"""A trial: start one scenario's processes, inject a series of faults, and then check for leaks.

One role, the *survivor*, may be stopped but is never killed. Anything that it leaks when another
process dies adds up, and shows when its usage is compared with that before the first fault.
"""

import math
import os
import secrets
import tempfile
import time
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hixl.base.units import KiB, MiB
from soak import usage
from soak.processes import ViolationError, WorkerProcesses
from soak.scenarios import SCENARIOS
from soak.store import FileStore
from soak.worker import DEADLINE_S, POLL_S

FAULTS = KILL, SHORT_STOP, LONG_STOP, STOP_AND_KILL = (
    "kill",
    "short stop",
    "long stop",
    "stop, kill",
)
# Private bytes include free memory that `malloc` cannot return, and the stacks of ended threads.
TOLERANCES = {"heap bytes": 256 * KiB, "private bytes": 32 * MiB, "Python objects": 2000}

_HANG_TIMEOUT_S = 60.0  # how long a role may take to finish a clean round after a fault
_RELEASE_DELAY_S = 1.5 * DEADLINE_S  # some resources are released only when they expire
_WARM_UP_ROUNDS = 3
_MAX_STOP_TRIES = 30
_MAX_STOP_S = 4.0  # a long stop does not wait for calls with a longer deadline than this


class Trial(NamedTuple):
    scenario: str
    number: int  # counts the trials of one scenario
    num_faults: int
    seed: int
    slack_s: float


@dataclass
class Outcome:
    trial: Trial
    faults: list[tuple[str, str]] = field(default_factory=list)  # kinds and victims
    num_in_calls: int = 0  # faults that hit their victim during a call
    num_verified: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    worst_late_s: float = 0.0
    growth: dict[str, int] = field(default_factory=dict)  # of the survivor
    violation: str = ""


def run_trial(trial):
    outcome, functions = Outcome(trial), SCENARIOS[trial.scenario]
    seed = [trial.seed, zlib.crc32(trial.scenario.encode()), trial.number]
    os.environ.update(HIXL_TIMEOUT=str(DEADLINE_S), HIXL_SECRET=secrets.token_hex(16))
    with tempfile.TemporaryDirectory(prefix="hixl-soak-") as folder:
        store = FileStore(folder)
        with WorkerProcesses(functions, store, seed, trial.slack_s) as workers:
            try:
                _Controller(workers, store, np.random.default_rng(seed), outcome).run()
            except ViolationError as violation:
                outcome.violation = str(violation)
        outcome.errors.update(store.values("errors"))
    outcome.num_verified = sum(each.num_verified for each in workers.status.values())
    outcome.worst_late_s = max(each.worst_late_s for each in workers.status.values())
    return outcome


class _Controller:
    def __init__(self, workers, store, random, outcome):
        self._workers, self._store, self._random, self._outcome = workers, store, random, outcome
        self._roles = list(workers.status)
        self._survivor = self._roles[(outcome.trial.seed + outcome.trial.number) % len(self._roles)]

    def run(self):
        for role in self._roles:
            self._workers.start(role)
        self._await_clean_rounds(_WARM_UP_ROUNDS)
        baseline = self._take_baseline()
        for kind in self._plan_faults():
            self._workers.watch(self._random.uniform(0, 0.1))
            self._inject(kind)
            if self._random.random() < 2 / 3:  # otherwise the next fault hits during recovery
                self._await_clean_rounds(1)
        self._await_clean_rounds(_WARM_UP_ROUNDS)
        self._check_return_to(baseline)
        self._workers.shut_down(_HANG_TIMEOUT_S)

    def _plan_faults(self):
        """Use shuffled sets of all kinds, so that even a short trial has every kind."""
        count = self._outcome.trial.num_faults
        sets = (self._random.permutation(FAULTS).tolist() for _ in range(count))
        return [kind for each in sets for kind in each][:count]

    def _inject(self, kind):
        workers, is_fatal = self._workers, kind in (KILL, STOP_AND_KILL)
        victims = [role for role in self._roles if not (is_fatal and role == self._survivor)]
        victim = str(self._random.choice(victims))
        self._outcome.faults.append((kind, victim))
        self._outcome.num_in_calls += self._stop_in_call(victim)
        if kind == LONG_STOP:
            self._outlast_deadlines()
        elif kind != KILL:
            workers.watch(self._random.uniform(0, DEADLINE_S * (1.5 if is_fatal else 0.5)))
        if is_fatal:
            workers.kill(victim)
            workers.watch(self._random.uniform(0, 0.1))
            workers.start(victim)
        else:
            workers.resume(victim)

    def _stop_in_call(self, victim):
        """Stop the victim, usually during a call, and return whether it is in a call."""
        workers, status = self._workers, self._workers.status[victim]
        workers.stop(victim)
        for _ in range(self._random.choice([0, _MAX_STOP_TRIES], p=[0.2, 0.8])):
            if status.began_at < math.inf:
                break
            workers.resume(victim)
            time.sleep(POLL_S)
            workers.stop(victim)
        return status.began_at < math.inf

    def _outlast_deadlines(self):
        """Wait until the other workers' calls have ended. Resuming earlier could hide a hang."""
        self._workers.watch(1.25 * DEADLINE_S)
        now, others = time.monotonic(), self._workers.running().values()
        self._workers.watch(
            math.inf,
            until=lambda: all(it.began_at > now or it.deadline_s > _MAX_STOP_S for it in others),
        )

    def _await_clean_rounds(self, count):
        status = self._workers.status
        goals = {role: status[role].num_clean + count for role in self._roles}

        def lagging():
            return [role for role, goal in goals.items() if status[role].num_clean < goal]

        if not self._workers.watch(_HANG_TIMEOUT_S, until=lambda: not lagging()):
            raise self._workers.hang_error(
                f"hang: no clean round by {lagging()} in {_HANG_TIMEOUT_S:g} s"
            )

    def _take_baseline(self):
        """The minimum of each count, once no count has fallen for `_RELEASE_DELAY_S`."""
        least, fell_at = self._measure_idle_usage(), time.monotonic()
        while time.monotonic() < fell_at + _RELEASE_DELAY_S:
            counts = self._measure_idle_usage()
            if usage.excess(counts, least, TOLERANCES):
                fell_at = time.monotonic()
            least = {name: min(least[name], counts[name]) for name in least}
        self._workers.control.idle = False
        return least

    def _check_return_to(self, baseline):
        deadline = time.monotonic() + _RELEASE_DELAY_S + self._outcome.trial.slack_s
        while excess := usage.excess(baseline, counts := self._measure_idle_usage(), TOLERANCES):
            if time.monotonic() > deadline:
                raise ViolationError(f"leak: in {self._survivor}, {excess}")
        self._outcome.growth = usage.growth(baseline, counts)

    def _measure_idle_usage(self):
        """Make all workers idle, and return the survivor's resource usage."""
        self._workers.control.idle, since = True, time.monotonic()

        def latest(role):
            return self._store.latest(f"usage of {role}") or [0, {}]

        if not self._workers.watch(
            _HANG_TIMEOUT_S, lambda: all(latest(r)[0] > since for r in self._roles)
        ):
            raise self._workers.hang_error("hang: not every worker became idle")
        return latest(self._survivor)[1]
