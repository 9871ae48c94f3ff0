"""Connecting a new group: shared memory within each server, and listeners between servers."""

import logging
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from collectives.runtime import tuning
from collectives.runtime.borrowing import Borrowed
from collectives.runtime.group import Group
from collectives.runtime.supervisor import Supervisor
from collectives.runtime.topology import Topology
from hixl._native import Core, can_read_process
from hixl.base.codec import Codec
from hixl.base.phrases import name_difference
from hixl.base.segment import Segment
from hixl.base.settings import Settings
from hixl.base.units import MiB
from hixl.engine.neighbour import CANARY
from hixl.errors import MismatchError, StaleHandleError
from hixl.memory.device import current_exporter
from hixl.memory.exporter import Grant
from hixl.memory.importer import open_segment
from hixl.transport.addresses import own_ip

SLOT_BYTES = 1 * MiB  # measured with `hixl bench`
MAX_MESSAGE_BYTES = 16 * MiB
_ENCRYPTED_WINDOW_BYTES = 4 * MiB  # what a peer may send ahead on one channel

_log = logging.getLogger("hixl")


class PeerInfo(NamedTuple):
    """What a rank says of itself."""

    server_id: str
    host: str
    cores: tuple[int, ...]
    exporter: str
    choices: str  # the settings that all ranks must share
    process: tuple[int, ...]  # its id, and the address and value of a word that only it has


class Sharing(NamedTuple):
    token: int  # for a leader's segment


class Joined(NamedTuple):
    leader: int  # of the ranks that this one really shares memory with


class Listening(NamedTuple):
    ip: str  # empty on one server
    port: int
    can_read_server: bool  # whether the kernel lets it copy from all ranks of its server
    table: str  # rank 0's from `hixl tune`, if it has one


_CODEC = Codec(PeerInfo, Sharing, Joined, Listening)
_Message = TypeVar("_Message", PeerInfo, Sharing, Joined, Listening)


class Links:
    """One rank's ends of them, in its `core`. All ranks of the group build theirs together."""

    def __init__(self, group: Group, settings: Settings, supervisor: Supervisor) -> None:
        self._group = group
        cards = self._exchange(_own_card(settings))
        if listed := name_difference(dict(enumerate(card.choices for card in cards))):
            raise MismatchError(f"the ranks' settings differ: {listed}")
        self.topology, shared = self._share_memory(cards, settings)
        server = self.topology.server_of[group.rank]
        is_crowded = _is_crowded(cards, cards[group.rank].host)
        self.core = self._connect(cards, settings, supervisor, shared, is_crowded)
        mates = _mates(cards, group.rank) if settings.transport == "auto" else server
        group.journal.link(mates, server, is_crowded)

    def _exchange(self, message: _Message) -> list[_Message]:
        values = self._group.exchange(type(message).__name__, _CODEC.encode(message))
        return [_CODEC.decode(value) for value in values]

    def _share_memory(self, cards: list[PeerInfo], settings: Settings) -> tuple[Topology, Segment]:
        """Each server's first rank makes its segment. One that cannot map it stands alone."""
        me, exporter = self._group.rank, current_exporter()
        mates = _mates(cards, me)
        leader = me if settings.transport == "zmq" else mates[0]
        shared = (
            _create_segment(1 if settings.transport == "zmq" else len(mates))
            if leader == me
            else None
        )
        token = exporter.grant(Grant(shared, writable=True)) if shared else 0
        try:
            offered = self._exchange(Sharing(token))[leader].token
            if shared is None:
                try:
                    shared = open_segment(cards[leader].exporter, offered, self._group.timeout_s)
                except StaleHandleError:
                    leader, shared = me, _create_segment(1)
            leaders = [joined.leader for joined in self._exchange(Joined(leader))]
        finally:
            exporter.revoke(token)
        if leader != mates[0] and settings.transport != "zmq":
            _warn_of_fallback(cards[me].server_id)
        return Topology(leaders), shared

    def _connect(
        self,
        cards: list[PeerInfo],
        settings: Settings,
        supervisor: Supervisor,
        shared: Segment,
        is_crowded: bool,
    ) -> Core:
        group, topology, network = self._group, self.topology, self._group.session.network
        server = topology.server_of[group.rank]
        processes = [cards[rank].process for rank in server]
        can_read = all(can_read_process(*process) for process in processes)
        table = "" if group.rank else tuning.stored_table(settings, tuning.shape_of(topology))
        ip, transport, listener = "", None, None
        if not topology.is_one_server:
            ip = own_ip(network.rendezvous, network.settings)
            transport = network.transport(MAX_MESSAGE_BYTES, _ENCRYPTED_WINDOW_BYTES)
            listener = transport.listen(ip, 0)
        try:
            everyone = self._exchange(
                Listening(ip, listener.port if listener else 0, can_read, table)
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
                map=Borrowed([cards[rank].exporter for rank in server]),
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


def _own_card(settings: Settings) -> PeerInfo:
    return PeerInfo(
        settings.server_id,
        Path("/proc/sys/kernel/random/boot_id").read_text(),
        tuple(os.sched_getaffinity(0)),
        current_exporter().address(),
        f"transport={settings.transport}, strict_order={settings.strict_order}",
        (os.getpid(), CANARY.ctypes.data, int(CANARY.view("u8")[0])),
    )


def _mates(cards: Sequence[PeerInfo], rank: int) -> list[int]:
    return [peer for peer, card in enumerate(cards) if card.server_id == cards[rank].server_id]


def _is_crowded(cards: Sequence[PeerInfo], host: str) -> bool:
    here = [card for card in cards if card.host == host]
    return len(here) > len({core for card in here for core in card.cores})


def _create_segment(size: int) -> Segment:
    """A server can end up smaller than it was planned, and then has larger rings.

    A ring is reserved by its writer, on first use.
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
