"""Connects the ranks of a new group: shared memory within a server, sockets between servers."""

import logging
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from collectives.runtime import tuning
from collectives.runtime.borrowing import BorrowedSegments
from collectives.runtime.group import Group
from collectives.runtime.supervisor import Supervisor
from collectives.runtime.topology import Topology
from hixl._native import Core, can_read_process
from hixl.base.codec import Codec
from hixl.base.phrases import name_difference
from hixl.base.segment import Segment
from hixl.base.settings import Settings
from hixl.base.units import MiB
from hixl.engine.local_peer import CANARY
from hixl.errors import MismatchError, StaleHandleError
from hixl.memory.device import current_exporter
from hixl.memory.exporter import Grant
from hixl.memory.importer import open_segment
from hixl.transport.addresses import own_ip

SLOT_BYTES = 1 * MiB  # measured with `hixl bench`
MAX_MESSAGE_BYTES = 16 * MiB
_ENCRYPTED_WINDOW_BYTES = 4 * MiB  # how much a peer may send ahead on one channel

_log = logging.getLogger("hixl")


class PeerInfo(NamedTuple):
    """The first message of the set-up, in which each rank describes itself."""

    server_id: str
    host: str
    cores: tuple[int, ...]
    exporter: str
    shared_settings: str  # those that must be equal on all ranks
    process: tuple[int, ...]  # its pid, and the address and value of its canary


class SegmentToken(NamedTuple):
    token: int  # opens this rank's segment; 0 unless it is the leader of its server


class MappedSegment(NamedTuple):
    leader: int  # the rank whose segment this rank has mapped


class ListenerInfo(NamedTuple):
    ip: str  # empty if the group is on one server
    port: int
    can_read_server: bool  # whether the kernel lets this rank read the memory of all local peers
    table: str  # on rank 0, the stored table from `hixl tune`, if there is one


_CODEC = Codec(PeerInfo, SegmentToken, MappedSegment, ListenerInfo)
_Message = TypeVar("_Message", PeerInfo, SegmentToken, MappedSegment, ListenerInfo)


class Links:
    """Sets up one rank's links, and the native `core` that owns them. All ranks take part."""

    def __init__(self, group: Group, settings: Settings, supervisor: Supervisor) -> None:
        self._group = group
        infos = self._exchange(_own_info(settings))
        if listed := name_difference(dict(enumerate(info.shared_settings for info in infos))):
            raise MismatchError(f"the ranks' settings differ: {listed}")
        self.topology, shared = self._share_memory(infos, settings)
        server = self.topology.server_of[group.rank]
        is_crowded = _is_crowded(infos, infos[group.rank].host)
        self.core = self._connect(infos, settings, supervisor, shared, is_crowded)
        expected = _local_ranks(infos, group.rank) if settings.transport == "auto" else server
        group.trace.record_links(expected, server, is_crowded)

    def _exchange(self, message: _Message) -> list[_Message]:
        values = self._group.exchange(type(message).__name__, _CODEC.encode(message))
        return [_CODEC.decode(value) for value in values]

    def _share_memory(self, infos: list[PeerInfo], settings: Settings) -> tuple[Topology, Segment]:
        """Create or map the server's segment. The first rank of a server, its *leader*, creates it.

        A rank that cannot map its leader's segment becomes a server of its own.
        """
        me, exporter = self._group.rank, current_exporter()
        local_ranks = _local_ranks(infos, me)
        leader = me if settings.transport == "zmq" else local_ranks[0]
        shared = (
            _create_segment(1 if settings.transport == "zmq" else len(local_ranks))
            if leader == me
            else None
        )
        token = exporter.grant(Grant(shared, writable=True)) if shared else 0
        try:
            offered = self._exchange(SegmentToken(token))[leader].token
            if shared is None:
                try:
                    shared = open_segment(infos[leader].exporter, offered, self._group.timeout_s)
                except StaleHandleError:
                    leader, shared = me, _create_segment(1)
            leaders = [mapped.leader for mapped in self._exchange(MappedSegment(leader))]
        finally:
            exporter.revoke(token)
        if leader != local_ranks[0] and settings.transport != "zmq":
            _warn_of_fallback(infos[me].server_id)
        return Topology(leaders), shared

    def _connect(
        self,
        infos: list[PeerInfo],
        settings: Settings,
        supervisor: Supervisor,
        shared: Segment,
        is_crowded: bool,
    ) -> Core:
        group, topology, network = self._group, self.topology, self._group.session.network
        server = topology.server_of[group.rank]
        processes = [infos[rank].process for rank in server]
        can_read = all(can_read_process(*process) for process in processes)
        table = "" if group.rank else tuning.stored_table(settings, tuning.shape_of(topology))
        ip, transport, listener = "", None, None
        if not topology.is_one_server:
            ip = own_ip(network.rendezvous, network.settings)
            transport = network.transport(MAX_MESSAGE_BYTES, _ENCRYPTED_WINDOW_BYTES)
            listener = transport.listen(ip, 0)
        try:
            everyone = self._exchange(
                ListenerInfo(ip, listener.port if listener else 0, can_read, table)
            )
            self.addresses = [(each.ip, each.port) for each in everyone if each.ip]
            table = everyone[0].table
            self.table = tuning.parse_table(table) if table else tuning.default_table(topology)
            can_lend_ordinary = all(everyone[rank].can_read_server for rank in server)
            return Core(
                steps=group.steps,
                supervisor=supervisor,
                rank=group.rank,
                servers=topology.labels,
                segment=shared,
                slot_bytes=SLOT_BYTES,
                is_crowded=is_crowded,
                is_strict=settings.strict_order,
                table=tuning.to_native(self.table),
                map=BorrowedSegments([infos[rank].exporter for rank in server]),
                processes=processes if can_lend_ordinary else [],
                peers=[
                    (*address, self._token(group.rank, peer), self._token(peer, group.rank))
                    for peer, address in enumerate(self.addresses)
                ],
                transport=transport,
                listener=listener,
            )
        finally:
            if listener is not None:
                listener.close()  # unless the core has taken it over

    def _token(self, sender: int, receiver: int) -> bytes:
        return self._group.session.network.token("link", self._group.id, sender, receiver)[1:]


def _own_info(settings: Settings) -> PeerInfo:
    return PeerInfo(
        settings.server_id,
        Path("/proc/sys/kernel/random/boot_id").read_text(),
        tuple(os.sched_getaffinity(0)),
        current_exporter().address(),
        f"transport={settings.transport}, strict_order={settings.strict_order}",
        (os.getpid(), CANARY.ctypes.data, int(CANARY.view("u8")[0])),
    )


def _local_ranks(infos: Sequence[PeerInfo], rank: int) -> list[int]:
    return [peer for peer, info in enumerate(infos) if info.server_id == infos[rank].server_id]


def _is_crowded(infos: Sequence[PeerInfo], host: str) -> bool:
    """Whether the host has more ranks of this group than CPU cores for them."""
    here = [info for info in infos if info.host == host]
    return len(here) > len({core for info in here for core in info.cores})


def _create_segment(size: int) -> Segment:
    """Create a segment for up to `size` ranks. Fewer ranks may need more: their rings are larger.

    The pages of a ring are not reserved here. Its writer reserves them on first use.
    """
    nbytes = max(Core.shared_bytes(n, SLOT_BYTES) for n in range(1, size + 1))
    segment = Segment.create(nbytes, "group")
    segment.reserve(0, Core.reserved_bytes(size, SLOT_BYTES))
    return segment


@cache
def _warn_of_fallback(server_id: str) -> None:
    _log.warning(
        "hixl: this rank cannot share memory with the rest of server %r (is it in another "
        "container, or run by another user?), and falls back to ZeroMQ",
        server_id,
    )
