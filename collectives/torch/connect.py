"""Creates the communicator of a new process group, however PyTorch's ranks were started.

A subgroup of the default group shares that group's coordinator. Any other group is identified by
its store alone, so its ranks may come from several jobs.
"""

import os
import secrets
import socket
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from collectives.api import world
from collectives.api.communicator import Communicator
from collectives.api.joining import JobConnection
from collectives.bootstrap.session import Session
from collectives.torch.handshake import Handshake
from hixl.base.fork import after_fork
from hixl.base.settings import Settings
from hixl.trace.recorder import current_recorder
from hixl.transport.addresses import Address, host_ip

_WORLD = "torch"  # the name of the default process group's communicator


class Membership(NamedTuple):
    """What PyTorch tells one rank about a new group."""

    store: Any
    rank: int
    size: int
    name: str
    timeout_s: float
    world_ranks: tuple[int, ...] = ()  # empty unless it is a subgroup of the default group
    world_session: Session | None = None  # if the default group is hixl's


class _Hello(NamedTuple):
    network: str  # ranks with equal values can reach each other over loopback and Unix sockets
    launched_job: str  # set if `hixl run` gave this process the rank that it has in the group
    num_restarts: int
    job: str  # this and `rank` are the process's place in the traces, if it has one already
    rank: int


class _Plan(NamedTuple):
    name: str
    job: str  # empty if the ranks use their launcher's coordinator
    rendezvous: str
    attempt: int
    hellos: list[Any]


# If the default group is not hixl's: the connections of its subgroups, each with its ranks. Later
# groups of those ranks reuse them. Ranks may destroy their groups at different times, so a
# connection stays open until there is another default group.
_connections: dict[JobConnection, frozenset[int]] = {}
_world: Callable[[], Any] = lambda: None  # noqa: E731
_has_connected = False


def join_group(group: Membership) -> tuple[Communicator, Callable[[], None]]:
    """Returns the communicator, and a function to call after closing it. Only members call this."""
    settings = Settings.from_environment()
    # PyTorch's timeout applies, unless it is the default value and HIXL_TIMEOUT is set.
    is_default = group.timeout_s == dist.constants.default_pg_timeout.total_seconds()
    if not (is_default and settings.chose("timeout_s")):
        settings = replace(settings, timeout_s=group.timeout_s)
    is_subgroup = bool(group.world_ranks) and dist.is_initialized()
    members = group.world_ranks if is_subgroup else tuple(range(group.size))
    place = members[group.rank], dist.get_world_size() if is_subgroup else group.size
    is_launched = settings.launcher == "hixl" and (settings.rank, settings.world_size) == place
    host = settings.server_id or socket.gethostname()
    settings = replace(settings, rank=place[0], world_size=place[1], server_id=host)

    if is_subgroup:
        session = group.world_session or _subgroup_session(group, settings, is_launched)
        return Communicator(session, settings, _name_of(group), members), lambda: None
    if not dist.is_initialized():
        _close_connections()
    name, connection = _connect(group, settings, is_launched)
    if connection is None:
        return Communicator(world.session_for(settings), settings, name, members), lambda: None
    try:
        return Communicator(connection.session, settings, name, members), connection.close
    except BaseException:
        connection.close()
        raise


def _name_of(group: Membership) -> str:
    return f"{_WORLD}/{group.name}" if dist.is_initialized() else _WORLD


def _subgroup_session(group: Membership, settings: Settings, is_launched: bool) -> Session:
    global _world
    if is_launched:
        return world.session_for(settings)
    if _world() is not dist.group.WORLD:
        _close_connections()
        _world = weakref.ref(dist.group.WORLD)
    for known, ranks in _connections.items():
        if ranks.issuperset(group.world_ranks):
            return known.session
    _, connection = _connect(group, settings, is_launched=False)
    assert connection is not None
    _connections[connection] = frozenset(group.world_ranks)
    return connection.session


def _close_connections() -> None:
    while _connections:
        _connections.popitem()[0].close()


def _connect(
    group: Membership, settings: Settings, is_launched: bool
) -> tuple[str, JobConnection | None]:
    """Start or join a coordinator. The store carries its address, but no secret.

    Returns the group's name, which rank 0 chooses, and the connection. There is none if the ranks
    are those of one `hixl run`, which has a coordinator.
    """
    global _has_connected
    handshake = Handshake(group.store, group.rank, group.size, settings.join_timeout_s)
    own = _introduce(settings, is_launched)
    if group.rank == 0:
        plan = _make_plan(group, settings, [_Hello(*each) for each in handshake.gather(own)])
    else:
        plan = _Plan(*handshake.ask(own))
    if not plan.job:
        handshake.reply(plan)
        return plan.name, None

    def publish(address: Address) -> None:
        handshake.reply(plan._replace(rendezvous=plan.rendezvous and str(address)))

    _has_connected = True
    traced = replace(settings, job=settings.job or plan.job, attempt=plan.attempt)
    if dist.is_initialized():
        traced = replace(traced, rank=dist.get_rank(), world_size=dist.get_world_size())
    process = current_recorder(traced).process  # the first call gives the trace this rank
    settings = replace(
        settings, job=plan.job, rendezvous=plan.rendezvous, attempt=0, torchrun_attempt=""
    )
    if group.rank == 0:
        connection = JobConnection.host(settings, group.size - 1, publish)
    else:
        connection = JobConnection.join(settings)
    if dist.is_initialized() and not group.world_ranks:
        # The trace must not take a rank of another job for the rank of this job with that number.
        for party, hello in enumerate(_Hello(*each) for each in plan.hellos):
            is_ours = party == group.rank or (hello.job and hello.job == own.job)
            rank = hello.rank if is_ours else process.world_size + party
            connection.session.ranks_in_trace[party] = rank
    return plan.name, connection


def _introduce(settings: Settings, is_launched: bool) -> _Hello:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    restarts = settings.torchrun_attempt
    return _Hello(
        f"{boot} {os.readlink('/proc/self/ns/net')} {os.geteuid()}",
        settings.job if is_launched else "",
        max(settings.attempt, int(restarts) if restarts.isdecimal() else 0),
        current_recorder().process.job if _has_connected else settings.job,
        dist.get_rank() if dist.is_initialized() else settings.rank,
    )


def _make_plan(group: Membership, settings: Settings, hellos: list[_Hello]) -> _Plan:
    # Each of torchrun's agents counts only its own host's failures, but the store sees all starts.
    attempt = max(hello.num_restarts for hello in hellos)
    if settings.launcher == "torchrun" and not _has_connected:
        attempt = max(attempt, group.store.add("hixl/starts", 1) - 1)
    if hellos[0].launched_job and len({hello.launched_job for hello in hellos}) == 1:
        return _Plan(_name_of(group), "", "", attempt, [])
    rendezvous = ""
    if len({hello.network for hello in hellos}) > 1:
        rendezvous = str(Address(host_ip(settings, settings.master_address), 0))
    return _Plan(_name_of(group), secrets.token_hex(4), rendezvous, attempt, hellos)


@after_fork
def _reset_after_fork() -> None:
    global _has_connected
    _has_connected = False
    _connections.clear()
