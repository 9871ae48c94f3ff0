"""Whole plans: each round goes to the executor for its link."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from collectives.executors.across import AcrossServers
from collectives.executors.elements import Elements, RunRounds
from collectives.executors.within import WithinServer
from collectives.plans import algorithms
from collectives.plans.model import Link, Opening, Plan, Round, Space, Topology
from hixl import _native
from hixl.arrays import Array, bytes_of
from hixl.units import KiB, MiB

# Takes input and output, both contiguous. If the ranks' digests differ, it returns False on
# every one of them, with no output written and the links ready for the next call.
RunPlan: TypeAlias = Callable[[Array | None, Array | None], bool]

# About what one rank sends, or receives, in one round. More is a little faster, but a rank holds
# several windows at once.
_WINDOW_BYTES = 4 * MiB
_MIN_MESSAGE_BYTES = 32 * KiB
_POISON = 0  # the digest of a rank that has seen two digests differ; no call has it
_NOTHING = memoryview(bytearray())


def window_bytes(size: int) -> int:
    """Of each move, in a group of so many ranks on several servers."""
    return max(_WINDOW_BYTES // size, _MIN_MESSAGE_BYTES)


@dataclass(frozen=True)
class NativePlan:
    program: _native.Program
    digest: int
    length: int

    def __call__(self, input: Array | None, output: Array | None) -> bool:
        return self.program(self.digest, 0, self.length, None, input, output)


class Composite:
    def __init__(
        self, topology: Topology, rank: int, within: WithinServer, across: AcrossServers | None
    ) -> None:
        self._topology, self._within, self._across = topology, within, across
        self._server = topology.server_of[rank]
        self._scratch = _NOTHING
        self._barrier = algorithms.barrier(topology)
        elements = Elements.reduced_by("max", np.dtype("uint8"))
        self._bare_opening = [self._round(each, elements, 0) for each in self._barrier.rounds]

    def compile(self, plan: Plan, elements: Elements, digest: int) -> RunPlan:
        if self._across is None:
            # One native call. Its first tick is an opening, whatever the plan.
            rounds = plan.rounds or [Round(Link.SHM, [])]
            program = self._within.compile(rounds, elements, plan.longest)
            return NativePlan(program, digest, plan.longest)

        if plan.opening is Opening.BUILT_IN:
            window = plan.longest
        else:
            message_bytes = window_bytes(self._topology.size)
            window = max(1, min(plan.longest, message_bytes // elements.partial_itemsize))
        targets = (move.target for each in plan.rounds for move in each.moves)
        partials = max((t.offset + 1 for t in targets if t.space is Space.SCRATCH), default=0)
        scratch_bytes = partials * window * elements.partial_itemsize
        runs = [self._round(each, elements, window) for each in plan.rounds]
        return partial(self._run, plan.opening, runs, digest, plan.longest, window, scratch_bytes)

    def close(self) -> None:
        self._bare_opening.clear()
        self._scratch = _NOTHING

    def _round(self, each: Round, elements: Elements, window: int) -> RunRounds:
        if self._across is not None and each.link is Link.ZMQ:
            return self._across.compile(each, elements, window)
        if any(move.targets[0] in self._server for move in each.moves):
            return self._within.compile([each], elements, window)
        return lambda *_: True  # other servers' business

    def _run(
        self,
        opening: Opening,
        runs: list[RunRounds],
        digest: int,
        longest: int,
        window: int,
        scratch_bytes: int,
        input: Array | None,
        output: Array | None,
    ) -> bool:
        if len(self._scratch) < scratch_bytes:
            self._scratch = bytes_of(np.empty(scratch_bytes, np.uint8))
        read = _NOTHING if input is None else bytes_of(input)
        written = read if output is input else _NOTHING if output is None else bytes_of(output)
        buffers = [self._scratch, read, written]
        if opening is Opening.BUILT_IN:
            return self._open(runs, digest, longest, buffers)
        if not self._open(self._bare_opening, digest, 0, buffers):
            return False
        for start in range(0, longest, window):
            for run in runs:
                if not run(digest, start, min(start + window, longest), *buffers):
                    raise AssertionError("the ranks agreed on a call, and then fell out of step")
        return True

    def _open(
        self, runs: list[RunRounds], digest: int, stop: int, buffers: list[memoryview]
    ) -> bool:
        """A rank that sees a mismatch goes on, empty-handed, to carry the news to the others."""
        agreed = True
        for run, bare in zip(runs, self._bare_opening, strict=True):
            if agreed:
                agreed = run(digest, 0, stop, *buffers)
            else:
                bare(_POISON, 0, 0, *buffers)
        return agreed
