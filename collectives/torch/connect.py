"""Creates the communicator of a new process group, however PyTorch's ranks were started."""

import json
import os
import secrets
import socket
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from collectives.api import world
from collectives.api.communicator import Communicator
from collectives.api.joining import JobConnection
from collectives.bootstrap.session import Session
from hixl.base.fork import after_fork
from hixl.base.settings import Settings
from hixl.trace.recorder import current_recorder
from hixl.transport.addresses import Address, host_ip

WORLD = "torch"  # the name of the default process group's communicator

# If no hixl launcher started the ranks: each connection to a coordinator, with the ranks for which
# it was made. Later groups of those ranks reuse it. Ranks may destroy their groups at different
# times, so a connection stays open as long as PyTorch's default group does.
_connections: dict[JobConnection, frozenset[int]] = {}
_world: Callable[[], Any] = lambda: None  # noqa: E731


def create_communicator(options: Any) -> Communicator:
    """Only the members of the new group call this."""
    global _world
    members = tuple(options.global_ranks_in_group or range(options.group_size))
    is_world = not dist.is_initialized()
    size = options.group_size if is_world else dist.get_world_size()
    settings, rank = Settings.from_environment(), members[options.group_rank]
    # PyTorch's timeout applies, unless it is the default value and HIXL_TIMEOUT is set.
    if options.timeout != dist.constants.default_pg_timeout or not settings.chose("timeout_s"):
        settings = replace(settings, timeout_s=options.timeout.total_seconds())

    if settings.launcher == "hixl" and (settings.rank, settings.world_size) == (rank, size):
        session: Session = world.session_for(settings)
    else:
        if is_world or (_world() is not dist.group.WORLD and dist.get_backend() != "hixl"):
            disconnect_all()
            _world = _world if is_world else weakref.ref(dist.group.WORLD)
        host = settings.server_id or socket.gethostname()
        settings = replace(settings, rank=rank, world_size=size, server_id=host)
        if not (
            known := [each for each, ranks in _connections.items() if ranks.issuperset(members)]
        ):
            known.append(_connect(options, settings, members))
            _connections[known[0]] = frozenset(members)
        session = known[0].session
    return Communicator(
        session, settings, WORLD if is_world else f"{WORLD}/{options.group_id}", members
    )


def disconnect_all() -> None:
    while _connections:
        _connections.popitem()[0].close()


def _connect(options: Any, settings: Settings, members: tuple[int, ...]) -> JobConnection:
    """Start or join a coordinator. The group's store carries its address, but no secret."""
    # A store can outlive its ranks, as torchrun's does. So each connection uses a new key prefix.
    store, index = options.store, options.group_rank
    generation = store.add(f"hixl/generation/{index}", 1)
    store = dist.PrefixStore(f"hixl/{settings.torchrun_attempt}/{generation}", store)
    store.set(f"place/{index}", _network_identity())

    def publish(address: Address) -> None:
        store.set("job", json.dumps([job, rendezvous and str(address)]))

    if index > 0:
        job, rendezvous = json.loads(store.get("job"))
    else:
        job, rendezvous = secrets.token_hex(4), ""
        if len({store.get(f"place/{each}") for each in range(len(members))}) > 1:
            rendezvous = str(Address(host_ip(settings, settings.master_address), 0))
    current_recorder(replace(settings, job=settings.job or job))  # gives the trace this rank
    settings = replace(settings, job=job, rendezvous=rendezvous)
    return (
        JobConnection.join(settings)
        if index > 0
        else JobConnection.host(settings, len(members) - 1, publish)
    )


def _network_identity() -> str:
    """Ranks with equal results can reach each other over loopback and abstract Unix sockets."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{boot} {os.readlink('/proc/self/ns/net')} {os.geteuid()}"


after_fork(_connections.clear)
