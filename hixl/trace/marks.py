"""The calls with which a program annotates and exports its own trace."""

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
    """Mark the start of an iteration of the program's loop. Later operations carry its number.

    Args:
        number: From 0 to 2^31 - 1. The default is the previous number plus 1, starting at 0.

    Raises:
        UsageError: `number` is not an integer in that range.
    """
    recorder = current_recorder()
    number = recorder.ring.step + 1 if number is None else number
    if not hasattr(number, "__index__") or not 0 <= operator.index(number) < 1 << 31:
        raise UsageError(f"a step's number is an integer from 0 to 2^31 - 1, not {number!r}")
    recorder.ring.step = operator.index(number)
    recorder.begin(Kind.STEP, "step").end(Status.SUCCEEDED)


class span(ContextDecorator):
    """Record how long a `with` block, or each call of a decorated function, takes.

    Args:
        name: The span's name in the trace. Only its first 500 characters are kept.

    Raises:
        UsageError: `name` is not a string.
    """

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
        """Give each call of a decorated function its own span, since threads may overlap."""
        return span(self._name)


def dump(path: str | os.PathLike[str]) -> None:
    """Write this process's current trace to a file.

    Args:
        path: The file, which is replaced atomically. Its folder must exist.

    Raises:
        UsageError: The file cannot be written.
    """
    with closing(current_recorder().reader()) as reader:
        reader.snapshot().save(path)


def serve_metrics(where: int | str = 0) -> MetricsServer:
    """Serve this process's counters to Prometheus over HTTP, without authentication.

    Args:
        where: A port on loopback, or a `HOST:PORT`. Port 0 means any free port.

    Returns:
        The running server.

    Raises:
        UsageError: `prometheus_client` is not installed, or the address cannot be used.
    """

    def collect() -> list[Any]:
        with closing(recorder.reader()) as reader:
            return ring_metrics([reader])

    recorder = current_recorder()
    return MetricsServer(where, collect)
