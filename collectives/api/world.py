"""`init`, which returns the communicator of all ranks of this process's job."""

import threading
from dataclasses import replace

from collectives.api.communicator import Communicator, runtime_of
from collectives.api.joining import JobConnection
from collectives.bootstrap.session import Session
from hixl.base.fork import after_fork
from hixl.base.settings import Settings, parse_seconds
from hixl.errors import UsageError

_lock = threading.RLock()
_connection: JobConnection | None = None
_world: Communicator | None = None


def init(*, timeout_s: float | None = None, strict_order: bool | None = None) -> Communicator:
    """Join the job, and get the communicator of all its ranks. Every rank must call this.

    The job's launcher may be `hixl run`, torchrun, mpirun, mpiexec or srun. A process that no
    launcher started is a job with one rank. Later calls return the same communicator until it is
    closed.

    Args:
        timeout_s: How many seconds an operation may make no progress. By default `HIXL_TIMEOUT`,
            or 300. If the communicator exists already, this changes its timeout.
        strict_order: Whether reductions keep plain rank order across servers too, which sends more
            data over the network. By default `HIXL_STRICT_ORDER`, or False.

    Returns:
        The communicator of all ranks.

    Raises:
        UsageError: An argument or environment variable is invalid, or `strict_order` differs from
            that of the open communicator.
        MismatchError: The ranks differ in `strict_order` or in their transport setting.
        PeerLostError: A rank died before the group was formed.
        WaitTimeoutError: A rank or the job's coordinator did not appear in time.
    """
    global _world
    settings = Settings.from_environment()
    if timeout_s is not None:
        settings = replace(settings, timeout_s=parse_seconds(timeout_s))
    if strict_order is not None:
        settings = replace(settings, strict_order=bool(strict_order))
    with _lock:
        if _world is None or not runtime_of(_world).is_open():
            _world = Communicator(
                session_for(settings), settings, "world", range(settings.world_size)
            )
        elif strict_order is not None and (
            settings.strict_order != runtime_of(_world).settings.strict_order
        ):
            raise UsageError("strict_order cannot change until the world's communicator is closed")
        elif timeout_s is not None:
            _world.timeout_s = timeout_s
        return _world


def session_for(settings: Settings) -> Session:
    """This process's session with the job's coordinator. It connects on first use."""
    global _connection
    with _lock:
        _connection = _connection or JobConnection.for_world(settings)
        return _connection.session


@after_fork
def _reset_after_fork() -> None:
    global _lock, _connection, _world
    _lock, _connection, _world = threading.RLock(), None, None
