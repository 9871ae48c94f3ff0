"""What a program can add to its trace, and do with it."""

import operator
import os
from contextlib import ContextDecorator, closing
from typing import Any, Self

from hixl.base.arrays import never_compiled
from hixl.errors import UsageError
from hixl.trace.metrics import MetricsServer, ring_metrics
from hixl.trace.recorder import current_recorder
from hixl.trace.records import Kind, Status


@never_compiled
def step(number: int | None = None) -> None:
    """Mark the start of a step of the program's loop. By default they count from 0."""
    recorder = current_recorder()
    number = recorder.ring.step + 1 if number is None else number
    if not hasattr(number, "__index__") or not 0 <= operator.index(number) < 1 << 31:
        raise UsageError(f"a step's number is an integer from 0 to 2^31 - 1, not {number!r}")
    recorder.ring.step = operator.index(number)
    recorder.begin(Kind.STEP, "step").end(Status.SUCCEEDED)


class span(ContextDecorator):
    """Record how long a `with` block, or each call of a decorated function, takes."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise UsageError(f"a span's name is text, not {type(name).__name__}")
        self._name = name
        self._entries: list[Any] = []

    @never_compiled
    def __enter__(self) -> Self:
        self._entries.append(current_recorder().begin(Kind.SPAN, self._name))
        return self

    @never_compiled
    def __exit__(self, kind: object, *details: object) -> None:
        self._entries.pop().end(Status.SUCCEEDED if kind is None else Status.FAILED)

    def _recreate_cm(self) -> "span":
        """Threads that call one decorated function each get their own."""
        return span(self._name)


def dump(path: str | os.PathLike[str]) -> None:
    """Write this process's trace, as it stands, to a file."""
    with closing(current_recorder().reader()) as reader:
        reader.snapshot().save(path)


def serve_metrics(where: int | str = 0) -> MetricsServer:
    """Serve this process's totals to Prometheus, at a port of loopback or at a `HOST:PORT`."""

    def collect() -> list[Any]:
        with closing(recorder.reader()) as reader:
            return ring_metrics([reader])

    recorder = current_recorder()
    return MetricsServer(where, collect)
