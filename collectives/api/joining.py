"""A rank's line to its job's coordinator: finding or starting that, and leaving in good order."""

import atexit
import secrets
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from collectives.api.communicator import CLOSE_GRACE_S, unclosed
from collectives.bootstrap.coordinator import Coordinator
from collectives.bootstrap.discovery import DOOR, Admission, Trouble, knock
from collectives.bootstrap.messages import InUseError
from collectives.bootstrap.session import Session
from hixl.base.codec import DecodeError
from hixl.base.fork import after_fork
from hixl.base.settings import Settings
from hixl.errors import HixlError, UsageError
from hixl.transport.addresses import LOOPBACK, Address, host_ip
from hixl.transport.network import Network
from hixl.transport.secret import shared_secret

_JOIN_TIMEOUT_S = 60.0  # a rank's launcher has already reached the coordinator
_START_TIMEOUT_S = 60.0
_REAP_S = 0.1
_PREDECESSOR_S = 30.0

_unclosed: list["Line"] = []
_starters: weakref.WeakSet[socket.socket] = weakref.WeakSet()  # lines to coordinators of our own


class Line:
    def __init__(self, address: Address, settings: Settings, timeout_s: float, held: ExitStack):
        """Takes over what is `held`."""
        with held:
            network = held.enter_context(closing(Network(address, settings)))
            self.session = Session(network, settings.rank, timeout_s, settings.attempt)
            self._held = held.pop_all()
        _leave_at_the_end(self)

    @classmethod
    def for_world(cls, settings: Settings) -> Self:
        if settings.rank >= settings.world_size:
            raise UsageError(f"RANK is {settings.rank}, but WORLD_SIZE is {settings.world_size}")
        if settings.launcher == "hixl":
            timeout_s = max(settings.join_timeout_s, _JOIN_TIMEOUT_S)
            return cls(Address.resolve(settings.rendezvous), settings, timeout_s, ExitStack())
        if settings.world_size == 1:
            settings, held = replace(settings, secret=secrets.token_hex(32)), ExitStack()
            coordinator = held.enter_context(closing(Coordinator(Address(LOOPBACK, 0), settings)))
            return cls(coordinator.address, settings, _JOIN_TIMEOUT_S, held)
        if not settings.job:
            raise UsageError(
                f"this is one of {settings.world_size} ranks, but nothing says where they meet: "
                "give them all MASTER_ADDR and MASTER_PORT or HIXL_RENDEZVOUS, naming rank 0's "
                "host, or start them with `hixl run`"
            )
        # Where each rank runs one program after another, the last one's job may still be ending.
        deadline = time.monotonic() + min(settings.join_timeout_s, _PREDECESSOR_S)
        while True:
            try:
                if settings.rank > 0:
                    return cls.joining(settings)
                return cls.hosting(settings, settings.world_size - 1)
            except InUseError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.2)

    @classmethod
    def hosting(
        cls, settings: Settings, num_others: int, publish: Callable[[Address], None] | None = None
    ) -> Self:
        """Start a coordinator at the settings' rendezvous, or with none, for this host alone."""
        if settings.rendezvous:
            terms = Admission(*_rendezvous(settings), shared_secret(settings.secret), "", 0)
        else:
            terms = Admission(LOOPBACK, 0, secrets.token_hex(32), _door_of(settings), num_others)
        with ExitStack() as held:
            address = _start_coordinator(terms, held)
            if publish is not None:
                publish(address)
            settings = replace(settings, secret=terms.secret)
            return cls(address, settings, _JOIN_TIMEOUT_S, held.pop_all())

    @classmethod
    def joining(cls, settings: Settings) -> Self:
        timeout_s = settings.join_timeout_s
        if settings.rendezvous:
            address, secret = Address.resolve(settings.rendezvous), shared_secret(settings.secret)
        else:
            ip, port, secret, *_ = knock(_door_of(settings), timeout_s)
            address = Address(ip, port)
        return cls(address, replace(settings, secret=secret), timeout_s, ExitStack())

    def close(self, exception: str = "") -> None:
        """With all communicators on it. `exception` names one that is ending the process."""
        if self not in _unclosed:
            return
        _unclosed.remove(self)
        for communicator in reversed(self._communicators()):
            communicator._close(0 if exception else CLOSE_GRACE_S)
        self.session.close(exception)
        if not self._communicators():  # or one is in the middle of a call on this very thread
            self._held.close()

    def _communicators(self) -> list[Any]:
        return [each for each in list(unclosed) if each._group.session is self.session]


def _door_of(settings: Settings) -> str:
    return f"{settings.job}/{settings.torchrun_attempt}"


def _rendezvous(settings: Settings) -> Address:
    """A host's own name often stands for a loopback address there, and only there."""
    address, host = Address.resolve(settings.rendezvous), settings.rendezvous.rpartition(":")[0]
    if address.is_loopback and host not in (address.ip, f"[{address.ip}]", "localhost"):
        return Address(host_ip(settings, None), address.port)
    return address


def _start_coordinator(terms: Admission, held: ExitStack) -> Address:
    mine, its = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    command = [sys.executable, "-P", "-m", "collectives.bootstrap"]
    with its:  # it keeps none of the rank's pipes, which a launcher would wait for
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(command, stdin=its.fileno(), stdout=quiet, stderr=quiet)
    held.callback(_reap, process)
    _starters.add(mine)
    held.enter_context(mine).settimeout(_START_TIMEOUT_S)
    try:
        mine.send(DOOR.encode(terms))
        answer = DOOR.decode(mine.recv(4096))
    except (OSError, DecodeError):
        raise HixlError(f"the job's coordinator did not start: try {' '.join(command)}") from None
    if isinstance(answer, Trouble):
        kind = InUseError if answer.is_taken else UsageError
        raise kind(f"{answer.reason}; HIXL_RENDEZVOUS can name another place to meet")
    return Address(answer.ip, answer.port)


def _reap(process: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_REAP_S)
    process.returncode = process.returncode or 0  # it goes on for the other ranks, as it should


def _leave_at_the_end(line: Line) -> None:
    """The hooks serve all lines and hold none, since a process may join one job after another."""
    _unclosed.append(line)
    atexit.unregister(_leave_all)
    atexit.register(_leave_all)
    if getattr(sys.excepthook, "func", None) is not _on_uncaught:
        sys.excepthook = partial(_on_uncaught, sys.excepthook)


def _leave_all() -> None:
    for line in _unclosed[::-1]:
        line.close()


def _on_uncaught(show: Callable[..., object], kind: type[BaseException], *details: Any) -> None:
    """Leaves at once: Python would first wait for threads and children."""
    show(kind, *details)
    is_fatal = getattr(sys, "last_type", None) is kind  # libraries call this hook too
    if is_fatal and not (hasattr(sys, "ps1") or sys.flags.inspect):
        for line in [line for line in _unclosed if not line.session.is_disconnected]:
            line.close(kind.__name__)


@after_fork
def _reset_after_fork() -> None:
    """Inherited connections would hide the parent's death."""
    for line in _unclosed:
        line.session.disown()
    for starter in _starters:
        starter.close()
    _unclosed.clear()
