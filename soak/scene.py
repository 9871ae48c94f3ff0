"""A scene: one scenario, from fresh processes through a series of faults to a final census.

One role, the *survivor*, is stopped but never killed. So whatever the others' deaths leave behind
in it adds up, and shows against the census that it gave before the first fault.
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
from soak import census
from soak.actor import DEADLINE_S, POLL_S
from soak.board import Board
from soak.scenarios import SCENARIOS
from soak.stage import Stage, ViolationError

FAULTS = KILL, SHORT_STOP, LONG_STOP, STOP_AND_KILL = (
    "kill",
    "short stop",
    "long stop",
    "stop, kill",
)
# Private bytes include what `malloc` has free but cannot give back, and the stacks of past threads.
TOLERANCES = {"heap bytes": 256 * KiB, "private bytes": 32 * MiB, "Python objects": 2000}

_PATIENCE_S = 60.0  # for work to go on after a fault
_LINGERING_S = 1.5 * DEADLINE_S  # some things are released only when their time is up
_WARM_UP_ROUNDS = 3
_MOST_TRIES = 30
_LONGEST_HELD_S = 4.0  # a stop does not sit out a call whose own deadline is longer


class Scene(NamedTuple):
    scenario: str
    number: int  # among that scenario's
    num_faults: int
    seed: int
    slack_s: float


@dataclass
class Outcome:
    scene: Scene
    faults: list[tuple[str, str]] = field(default_factory=list)  # kinds and victims
    num_in_calls: int = 0  # faults that found their victim in a call
    num_verified: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    worst_late_s: float = 0.0
    growth: dict[str, int] = field(default_factory=dict)  # of the survivor
    violation: str = ""


def play(scene):
    outcome, parts = Outcome(scene), SCENARIOS[scene.scenario]
    seed = [scene.seed, zlib.crc32(scene.scenario.encode()), scene.number]
    os.environ.update(HIXL_TIMEOUT=str(DEADLINE_S), HIXL_SECRET=secrets.token_hex(16))
    with tempfile.TemporaryDirectory(prefix="hixl-soak-") as folder:
        board = Board(folder)
        with Stage(parts, board, seed, scene.slack_s) as stage:
            try:
                _Director(stage, board, np.random.default_rng(seed), outcome).direct()
            except ViolationError as violation:
                outcome.violation = str(violation)
        outcome.errors.update(board.values("errors"))
    outcome.num_verified = sum(each.num_verified for each in stage.vitals.values())
    outcome.worst_late_s = max(each.worst_late_s for each in stage.vitals.values())
    return outcome


class _Director:
    def __init__(self, stage, board, random, outcome):
        self._stage, self._board, self._random, self._outcome = stage, board, random, outcome
        self._roles = list(stage.vitals)
        self._survivor = self._roles[(outcome.scene.seed + outcome.scene.number) % len(self._roles)]

    def direct(self):
        for role in self._roles:
            self._stage.start(role)
        self._await_clean_rounds(_WARM_UP_ROUNDS)
        baseline = self._take_baseline()
        for kind in self._deal_faults():
            self._stage.watch(self._random.uniform(0, 0.1))
            self._strike(kind)
            if self._random.random() < 2 / 3:  # or the next fault hits the recovery from this one
                self._await_clean_rounds(1)
        self._await_clean_rounds(_WARM_UP_ROUNDS)
        self._check_return_to(baseline)
        self._stage.dismiss(_PATIENCE_S)

    def _deal_faults(self):
        """In shuffled sets, so that even a short scene has every kind."""
        count = self._outcome.scene.num_faults
        sets = (self._random.permutation(FAULTS).tolist() for _ in range(count))
        return [kind for each in sets for kind in each][:count]

    def _strike(self, kind):
        stage, is_fatal = self._stage, kind in (KILL, STOP_AND_KILL)
        victims = [role for role in self._roles if not (is_fatal and role == self._survivor)]
        victim = str(self._random.choice(victims))
        self._outcome.faults.append((kind, victim))
        self._outcome.num_in_calls += self._catch(victim)
        if kind == LONG_STOP:
            self._outlast_deadlines()
        elif kind != KILL:
            stage.watch(self._random.uniform(0, DEADLINE_S * (1.5 if is_fatal else 0.5)))
        if is_fatal:
            stage.kill(victim)
            stage.watch(self._random.uniform(0, 0.1))
            stage.start(victim)
        else:
            stage.resume(victim)

    def _catch(self, victim):
        """Stop it, mostly in a call, and say whether it is in one. A kill does this first."""
        stage, vitals = self._stage, self._stage.vitals[victim]
        stage.stop(victim)
        for _ in range(self._random.choice([0, _MOST_TRIES], p=[0.2, 0.8])):
            if vitals.began_at < math.inf:
                break
            stage.resume(victim)
            time.sleep(POLL_S)
            stage.stop(victim)
        return vitals.began_at < math.inf

    def _outlast_deadlines(self):
        """Until those who wait for the victim give up, so that its return hides no hang."""
        self._stage.watch(1.25 * DEADLINE_S)
        now, others = time.monotonic(), self._stage.running().values()
        self._stage.watch(
            math.inf,
            until=lambda: all(
                it.began_at > now or it.deadline_s > _LONGEST_HELD_S for it in others
            ),
        )

    def _await_clean_rounds(self, count):
        vitals = self._stage.vitals
        goals = {role: vitals[role].num_clean + count for role in self._roles}

        def idlers():
            return [role for role, goal in goals.items() if vitals[role].num_clean < goal]

        if not self._stage.watch(_PATIENCE_S, until=lambda: not idlers()):
            raise self._stage.stuck(f"hang: no clean round by {idlers()} in {_PATIENCE_S:g} s")

    def _take_baseline(self):
        """The least of each count, once none has fallen for longer than anything lingers."""
        least, fell_at = self._count_at_rest(), time.monotonic()
        while time.monotonic() < fell_at + _LINGERING_S:
            counts = self._count_at_rest()
            if census.excess(counts, least, TOLERANCES):
                fell_at = time.monotonic()
            least = {name: min(least[name], counts[name]) for name in least}
        self._stage.cues.rest = False
        return least

    def _check_return_to(self, baseline):
        deadline = time.monotonic() + _LINGERING_S + self._outcome.scene.slack_s
        while excess := census.excess(baseline, counts := self._count_at_rest(), TOLERANCES):
            if time.monotonic() > deadline:
                raise ViolationError(f"leak: in {self._survivor}, {excess}")
        self._outcome.growth = census.growth(baseline, counts)

    def _count_at_rest(self):
        """The survivor's census, once all have come to rest."""
        self._stage.cues.rest, since = True, time.monotonic()

        def latest(role):
            return self._board.latest(f"census of {role}") or [0, {}]

        if not self._stage.watch(
            _PATIENCE_S, lambda: all(latest(r)[0] > since for r in self._roles)
        ):
            raise self._stage.stuck("hang: not every actor came to rest")
        return latest(self._survivor)[1]
