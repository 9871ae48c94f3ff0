"""Joining the job that this process is a rank of, and leaving it in good order at exit."""

import atexit
import os
import secrets
import sys
import threading
from dataclasses import replace
from typing import Any

from collectives.communicator import CLOSE_GRACE_S, Communicator, unclosed
from collectives.control.coordinator import Coordinator
from collectives.control.session import Session
from hixl.errors import UsageError
from hixl.network import LOOPBACK, Address, Network
from hixl.settings import Settings, parse_seconds

_JOIN_TIMEOUT_S = 60.0  # a rank's launcher has already reached the coordinator

_lock = threading.Lock()
_session: Session | None = None
_world: Communicator | None = None


def init(*, timeout_s: float | None = None, strict_order: bool | None = None) -> Communicator:
    """The communicator of all ranks: a world of one, unless a launcher started this process.

    Later calls return the same communicator until it is closed. With `strict_order`, sums keep
    plain rank order across servers too. Both arguments default to the environment's settings.
    """
    global _session, _world
    settings = Settings.from_environment()
    if timeout_s is not None:
        settings = replace(settings, timeout_s=parse_seconds(timeout_s))
    if strict_order is not None:
        settings = replace(settings, strict_order=bool(strict_order))
    with _lock:
        if _session is None:
            _session = _join(settings)
        if _world is None or _world not in unclosed:
            _world = Communicator(_session, settings, "world", range(settings.world_size))
        elif strict_order is not None and settings.strict_order != _world._settings.strict_order:
            raise UsageError("strict_order cannot change until the world's communicator is closed")
        elif timeout_s is not None:
            _world.timeout_s = timeout_s
        return _world


def _join(settings: Settings) -> Session:
    if settings.rank >= settings.world_size:
        raise UsageError(f"RANK is {settings.rank}, but WORLD_SIZE is {settings.world_size}")
    coordinator = None
    if settings.rendezvous:
        address = Address.resolve(settings.rendezvous)
    elif settings.world_size == 1:
        settings = replace(settings, secret=secrets.token_hex(32))
        coordinator = Coordinator(Address(LOOPBACK, 0), settings)
        address = coordinator.address
    else:
        raise UsageError(
            f"WORLD_SIZE is {settings.world_size}, but no hixl launcher started this process: "
            "use `hixl run` or `launcher.spawn`"
        )
    timeout_s = max(settings.timeout_s, _JOIN_TIMEOUT_S)
    session = Session(Network(address, settings), settings.rank, timeout_s, settings.attempt)
    _leave_at_the_end(session, coordinator)
    return session


def _leave_at_the_end(session: Session, coordinator: Coordinator | None) -> None:
    """After an uncaught exception, at once: Python would first wait for threads and children."""
    pid, print_exception = os.getpid(), sys.excepthook

    def leave(exception: str = "") -> None:
        if os.getpid() != pid:
            return
        atexit.unregister(leave)
        for communicator in reversed(list(unclosed)):
            communicator._close(0 if exception else CLOSE_GRACE_S)
        session.close(exception)
        if not unclosed:
            session.network.close()
        if coordinator is not None:
            coordinator.close()

    def on_uncaught(kind: type[BaseException], *details: Any) -> None:
        print_exception(kind, *details)
        is_fatal = getattr(sys, "last_type", None) is kind  # libraries call this hook too
        if is_fatal and not (hasattr(sys, "ps1") or sys.flags.inspect or session.severed):
            leave(kind.__name__)

    atexit.register(leave)
    sys.excepthook = on_uncaught


def _start_afresh_in_child() -> None:
    global _lock, _session, _world
    _lock, _session, _world = threading.Lock(), None, None


os.register_at_fork(after_in_child=_start_afresh_in_child)
