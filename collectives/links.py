"""Connecting a new group: shared memory within each server, sockets between servers."""

import logging
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from collectives.executors.across import AcrossServers
from collectives.executors.composite import Composite
from collectives.executors.within import SLOT_BYTES, WithinServer
from collectives.group import Group
from collectives.p2p.channels import Channels
from collectives.phrases import name_difference
from collectives.plans.model import Topology
from hixl import _native
from hixl.addresses import Address
from hixl.errors import MismatchError, StaleHandleError
from hixl.memory.device import current_exporter
from hixl.memory.exporter import Grant
from hixl.memory.importer import open_segment
from hixl.memory.segment import Segment
from hixl.network import parting_s
from hixl.settings import Settings
from hixl.wire import Protocol

_log = logging.getLogger("hixl")


class Card(NamedTuple):
    """What a rank says of itself."""

    server_id: str
    host: str
    cores: tuple[int, ...]
    exporter: str
    choices: str  # the settings that all ranks must share


class Sharing(NamedTuple):
    token: int  # for a leader's segment


class Joined(NamedTuple):
    leader: int  # of the ranks that this one really shares memory with


class Listening(NamedTuple):
    ip: str
    collective_port: int
    p2p_port: int


_PROTOCOL = Protocol(Card, Sharing, Joined, Listening)
_Message = TypeVar("_Message", Card, Sharing, Joined, Listening)


class Links:
    """One rank's ends of them. All ranks of the group build theirs together."""

    def __init__(self, group: Group, settings: Settings) -> None:
        self._group = group
        self.across: AcrossServers | None = None
        cards = self._exchange(_own_card(settings))
        if listed := name_difference(dict(enumerate(card.choices for card in cards))):
            raise MismatchError(f"the ranks' settings differ: {listed}")

        self.topology, shared = self._share_memory(cards, settings)
        server = self.topology.server_of[group.rank]
        crowded = _is_crowded(cards, cards[group.rank].host)
        self.within = WithinServer(group, server, shared, [c.exporter for c in cards], crowded)
        self.channels = Channels(group, server, shared, _executor_bytes(len(server)), crowded)
        if not self.topology.is_one_server:
            self.across = AcrossServers(group, group.session.network)
        self.executor = Composite(self.topology, group.rank, self.within, self.across)
        try:
            if self.across is not None:
                self._swap_addresses(self.across)
        except BaseException:
            self.close()
            raise
        mates = _mates(cards, group.rank) if settings.transport == "auto" else server
        group.journal.link(mates, server, crowded)

    def close(self) -> None:
        in_step = self._group.steps.done == self._group.steps.begun
        linger_s = parting_s(self._group.timeout_s)
        self.within.close()
        self.executor.close()
        self.channels.close(linger_s)
        if self.across is not None:
            self.across.close(linger_s if in_step else 0)

    def _exchange(self, message: _Message) -> list[_Message]:
        values = self._group.exchange(type(message).__name__, _PROTOCOL.encode(message))
        return [_PROTOCOL.decode(value) for value in values]

    def _share_memory(self, cards: list[Card], settings: Settings) -> tuple[Topology, Segment]:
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
        servers = (
            [rank for rank, its in enumerate(leaders) if its == each] for each in set(leaders)
        )
        return Topology(servers), shared

    def _swap_addresses(self, across: AcrossServers) -> None:
        ip, port = across.address
        everyone = self._exchange(Listening(ip, port, self.channels.listen().port))
        across.peers = [Address(each.ip, each.collective_port) for each in everyone]
        self.channels.peers = [Address(each.ip, each.p2p_port) for each in everyone]


def _own_card(settings: Settings) -> Card:
    return Card(
        settings.server_id,
        Path("/proc/sys/kernel/random/boot_id").read_text(),
        tuple(os.sched_getaffinity(0)),
        current_exporter().address(),
        f"transport={settings.transport}, strict_order={settings.strict_order}",
    )


def _mates(cards: Sequence[Card], rank: int) -> list[int]:
    return [peer for peer, card in enumerate(cards) if card.server_id == cards[rank].server_id]


def _is_crowded(cards: Sequence[Card], host: str) -> bool:
    here = [card for card in cards if card.host == host]
    return len(here) > len({core for card in here for core in card.cores})


def _executor_bytes(size: int) -> int:
    return _native.Executor.shared_bytes(size, SLOT_BYTES)


def _create_segment(size: int) -> Segment:
    """The executor's slots, then the mailboxes. A ring is reserved by its writer, on first use."""
    segment = Segment.create(_executor_bytes(size) + Channels.shared_bytes(size), "group")
    segment.reserve(0, _executor_bytes(size) + _native.Mailbox.control_bytes(size))
    return segment


@cache
def _warn_of_fallback(server_id: str) -> None:
    _log.warning(
        "hixl: this rank cannot share memory with the rest of server %r (is it in another "
        "container, or run by another user?), and falls back to ZeroMQ",
        server_id,
    )
