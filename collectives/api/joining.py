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
from collectives.bootstrap.discovery import JoinInfo, request_join_info, wait_for_local_ranks
from collectives.bootstrap.process import Start, start_coordinator
from collectives.bootstrap.session import Session
from hixl import rpc
from hixl.base.clock import running_s
from hixl.base.fork import after_fork
from hixl.base.settings import Settings
from hixl.errors import UsageError
from hixl.transport.addresses import (
    LOOPBACK,
    Address,
    is_of_this_host,
    note_joined,
    outside_address,
    resolve_rendezvous,
)
from hixl.transport.network import Network
from hixl.transport.secret import has_shared_secret, shared_secret

_JOIN_TIMEOUT_S = 60.0  # when the coordinator is known to be running
_PREVIOUS_JOB_S = 30.0  # how long the previous job at the same address may take to end
_LOCAL_RANKS_S = 5.0  # ranks that have not started by then may be on other hosts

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
        note_joined(address)
        _leave_at_the_end(self)

    @classmethod
    def for_world(cls, settings: Settings) -> Self:
        if settings.rank >= settings.world_size:
            raise UsageError(f"RANK is {settings.rank}, but WORLD_SIZE is {settings.world_size}")
        if settings.world_size > 1 and not settings.chose("rank"):
            raise UsageError(f"WORLD_SIZE is {settings.world_size}, but RANK is not set")
        if settings.pmi_id and not settings.chose("world_size"):
            raise UsageError("with -pmi-port, mpiexec does not tell the job's size; leave it out")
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
        address = None
        if settings.rendezvous:
            address = resolve_rendezvous(settings.rendezvous, settings, settings.join_timeout_s)
        # If each rank runs one program after another, the previous job may still be ending.
        deadline = running_s() + min(settings.join_timeout_s, _PREVIOUS_JOB_S)
        while True:
            try:
                return cls._meet(settings, address)
            except rpc.InUseError:
                if running_s() > deadline:
                    raise
            time.sleep(0.2)

    @classmethod
    def _meet(cls, settings: Settings, address: Address | None) -> Self:
        """Ranks may spell MASTER_ADDR differently, so those on rank 0's host meet by name."""
        num_others = settings.world_size - 1
        if settings.sources.get("rendezvous") == "HIXL_RENDEZVOUS":
            num_others = 0
        elif address and settings.rank > 0 and is_of_this_host(address):
            address = None
        elif address and address.is_loopback:
            address = _address_for_other_hosts(settings, address.port)
        settings = replace(settings, rendezvous=str(address or ""))
        return cls.join(settings) if settings.rank > 0 else cls.host(settings, num_others)

    @classmethod
    def host(
        cls, settings: Settings, num_others: int, publish: Callable[[Address], None] | None = None
    ) -> Self:
        """Start a coordinator and join it. With no rendezvous, only this host can find it.

        Up to `num_others` ranks on this host can find it by the job's name.
        """
        if settings.rendezvous:
            info = JoinInfo(*Address.resolve(settings.rendezvous), shared_secret(settings.secret))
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


def _address_for_other_hosts(settings: Settings, port: int) -> Address | None:
    """Rank 0's MASTER_ADDR is loopback. Returns None if the job can stay there.

    Kubeflow gives `localhost` to rank 0, and its real name to the other hosts. PyTorch listens on
    every address, so it does not notice. Without a shared secret, no other host could connect.
    """
    wait_s = min(_LOCAL_RANKS_S, settings.join_timeout_s / 2)
    if wait_for_local_ranks(_job_name(settings), settings.world_size - 1, wait_s):
        return None
    return outside_address(port, settings) if has_shared_secret(settings.secret) else None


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
