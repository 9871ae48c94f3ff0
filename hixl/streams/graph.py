"""`Graph`: work that was captured from a stream, to be replayed."""

import itertools
from typing import Any

from hixl._native import Launches
from hixl.errors import UsageError
from hixl.streams.worker import Step, Task


class Capture:
    """The steps that a stream collects during `Stream.capture`."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.is_complete = False

    def complete(self) -> None:
        """Merge each run of consecutive copies and C kernels into one native call."""
        merged: list[Step] = []
        for is_native, run in itertools.groupby(self.steps, _is_native):
            steps: list[Any] = list(run)
            merged += [Task(Launches.join(tuple(s.run for s in steps)))] if is_native else steps
        self.steps, self.is_complete = merged, True


class Graph:
    """Captured work. Get one from `Stream.capture`, and run it with `Stream.replay`.

    Every replay uses the same arrays, with the contents that they have at that time.
    """

    def __init__(self, capture: Capture) -> None:
        self._capture = capture


def steps_of(graph: Graph) -> list[Step]:
    """Get the steps to replay, or raise `UsageError`."""
    if isinstance(graph, Graph) and (capture := graph._capture).is_complete:  # noqa: SLF001
        return capture.steps
    raise UsageError("replay takes the graph of a capture that has ended without an error")


def _is_native(step: Step) -> bool:
    return isinstance(step, Task) and isinstance(step.run, Launches)
