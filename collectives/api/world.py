"""The communicator of all ranks of the job that this process is in."""

import threading
from dataclasses import replace

from collectives.api.communicator import Communicator, unclosed
from collectives.api.joining import Line
from collectives.bootstrap.session import Session
from hixl.base.fork import after_fork
from hixl.base.settings import Settings, parse_seconds
from hixl.errors import UsageError

_lock = threading.RLock()
_line: Line | None = None
_world: Communicator | None = None


def init(*, timeout_s: float | None = None, strict_order: bool | None = None) -> Communicator:
    """The communicator of all ranks: a world of one, unless a launcher started this process.

    That may be `hixl run`, torchrun, mpirun or srun. Later calls return the same communicator until
    it is closed. With `strict_order`, sums keep plain rank order across servers too. Both arguments
    default to the environment's settings.
    """
    global _world
    settings = Settings.from_environment()
    if timeout_s is not None:
        settings = replace(settings, timeout_s=parse_seconds(timeout_s))
    if strict_order is not None:
        settings = replace(settings, strict_order=bool(strict_order))
    with _lock:
        if _world is None or _world not in unclosed:
            _world = Communicator(
                session_for(settings), settings, "world", range(settings.world_size)
            )
        elif strict_order is not None and settings.strict_order != _world._settings.strict_order:
            raise UsageError("strict_order cannot change until the world's communicator is closed")
        elif timeout_s is not None:
            _world.timeout_s = timeout_s
        return _world


def session_for(settings: Settings) -> Session:
    """This process's line to its job's coordinator, which it joins on first use."""
    global _line
    with _lock:
        _line = _line or Line.for_world(settings)
        return _line.session


@after_fork
def _reset_after_fork() -> None:
    global _lock, _line, _world
    _lock, _line, _world = threading.RLock(), None, None
