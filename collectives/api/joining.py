"""Joining a job: finding or starting its coordinator, and leaving it when the process exits."""

import atexit
import secrets
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, Self

from collectives.api.communicator import CLOSE_GRACE_S, close_communicators
from collectives.bootstrap.coordinator import Coordinator
from collectives.bootstrap.discovery import JoinInfo, request_join_info
from collectives.bootstrap.process import Start, start_coordinator
from collectives.bootstrap.session import Session
from hixl import rpc
from hixl.base.clock import running_s
from hixl.base.fork import after_fork
from hixl.base.settings import Settings
from hixl.errors import UsageError
from hixl.transport.addresses import LOOPBACK, Address, host_ip
from hixl.transport.network import Network
from hixl.transport.secret import shared_secret

_JOIN_TIMEOUT_S = 60.0  # when the coordinator is known to be running
_PREVIOUS_JOB_S = 30.0  # how long the previous job at the same address may take to end

_unclosed: list["JobConnection"] = []
after_fork(_unclosed.clear)


class JobConnection:
    """This rank's membership of one job: its `session`, and the coordinator if it started one."""

    def __init__(
        self, address: Address, settings: Settings, timeout_s: float, resources: ExitStack
    ):
        """Join the job, and take over the resources in `resources`."""
        with resources:
            network = resources.enter_context(closing(Network(address, settings)))
            self.session = Session(network, settings.rank, timeout_s, settings.attempt)
            self._resources = resources.pop_all()
        _leave_at_the_end(self)

    @classmethod
    def for_world(cls, settings: Settings) -> Self:
        if settings.rank >= settings.world_size:
            raise UsageError(f"RANK is {settings.rank}, but WORLD_SIZE is {settings.world_size}")
        if settings.launcher == "hixl":
            timeout_s = max(settings.join_timeout_s, _JOIN_TIMEOUT_S)
            return cls(Address.resolve(settings.rendezvous), settings, timeout_s, ExitStack())
        if settings.world_size == 1:
            settings, resources = replace(settings, secret=secrets.token_hex(32)), ExitStack()
            coordinator = resources.enter_context(
                closing(Coordinator(Address(LOOPBACK, 0), settings))
            )
            return cls(coordinator.address, settings, _JOIN_TIMEOUT_S, resources)
        if not settings.job:
            raise UsageError(
                f"this is one of {settings.world_size} ranks, but nothing says where they meet: "
                "give them all MASTER_ADDR and MASTER_PORT or HIXL_RENDEZVOUS, naming rank 0's "
                "host, or start them with `hixl run`"
            )
        # If each rank runs one program after another, the previous job may still be ending.
        deadline = running_s() + min(settings.join_timeout_s, _PREVIOUS_JOB_S)
        while True:
            try:
                if settings.rank > 0:
                    return cls.join(settings)
                return cls.host(settings, settings.world_size - 1)
            except rpc.InUseError:
                if running_s() > deadline:
                    raise
            time.sleep(0.2)

    @classmethod
    def host(
        cls, settings: Settings, num_others: int, publish: Callable[[Address], None] | None = None
    ) -> Self:
        """Start a coordinator and join it. With no rendezvous, only this host can find it."""
        if settings.rendezvous:
            request = Start(JoinInfo(*_rendezvous(settings), shared_secret(settings.secret)))
        else:
            info = JoinInfo(LOOPBACK, 0, secrets.token_hex(32))
            request = Start(info, _job_name(settings), num_others)
        with ExitStack() as resources:
            address = start_coordinator(request, resources)
            if publish is not None:
                publish(address)
            settings = replace(settings, secret=request.info.secret)
            return cls(address, settings, _JOIN_TIMEOUT_S, resources.pop_all())

    @classmethod
    def join(cls, settings: Settings) -> Self:
        timeout_s = settings.join_timeout_s
        if settings.rendezvous:
            address, secret = Address.resolve(settings.rendezvous), shared_secret(settings.secret)
        else:
            info = request_join_info(_job_name(settings), timeout_s)
            address, secret = Address(info.ip, info.port), info.secret
        return cls(address, replace(settings, secret=secret), timeout_s, ExitStack())

    def close(self, exception: str = "") -> None:
        """Close all communicators and leave. `exception` names one that is ending the process."""
        if self not in _unclosed:
            return
        _unclosed.remove(self)
        are_closed = close_communicators(self.session, 0 if exception else CLOSE_GRACE_S)
        self.session.close(exception)
        if are_closed:  # otherwise a signal handler has called this during a collective
            self._resources.close()


def _job_name(settings: Settings) -> str:
    return f"{settings.job}/{settings.torchrun_attempt}"


def _rendezvous(settings: Settings) -> Address:
    """On a host, its own name often resolves to a loopback address, which others cannot use."""
    address, host = Address.resolve(settings.rendezvous), settings.rendezvous.rpartition(":")[0]
    if address.is_loopback and host not in (address.ip, f"[{address.ip}]", "localhost"):
        return Address(host_ip(settings, None), address.port)
    return address


def _leave_at_the_end(connection: JobConnection) -> None:
    """One pair of hooks serves all jobs, since a process may join one job after another."""
    _unclosed.append(connection)
    atexit.unregister(_leave_all)
    atexit.register(_leave_all)
    if getattr(sys.excepthook, "func", None) is not _on_uncaught:
        sys.excepthook = partial(_on_uncaught, sys.excepthook)


def _leave_all() -> None:
    for connection in _unclosed[::-1]:
        connection.close()


def _on_uncaught(show: Callable[..., object], kind: type[BaseException], *details: Any) -> None:
    """Leave at once. Before `atexit`, Python would wait for threads and child processes."""
    show(kind, *details)
    is_fatal = getattr(sys, "last_type", None) is kind  # libraries call this hook too
    if is_fatal and not (hasattr(sys, "ps1") or sys.flags.inspect):
        for connection in [
            connection for connection in _unclosed if not connection.session.is_disconnected
        ]:
            connection.close(kind.__name__)
