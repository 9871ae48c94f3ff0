"""Rounds between servers, over ZeroMQ.

Each rank serves its outgoing data from one ROUTER socket, and *receivers* dial it, with a DEALER
for each peer they need. So a rank reads from exactly the peer it is waiting for, and a peer that
runs ahead is held back by its own queue. The DEALER's routing id is a token of the job's secret:
nothing is ever sent to anyone else. A round puts at most one message on each link.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import zmq

from collectives.executors.elements import Elements, RunRounds
from collectives.group import Group
from collectives.plans.model import Move, Place, Round, Space
from hixl._native import NAP_S
from hixl.network import Address, Network, Socket
from hixl.units import MiB
from hixl.wire import Protocol

MAX_FRAME_BYTES = 16 * MiB
_MAX_QUEUED_MESSAGES = 4  # on each side of a link
# Dialling again could only reach a stranger; but with -1, libzmq drops what is still unread.
_NEVER_MS = 1 << 29

T = TypeVar("T")


class Header(NamedTuple):
    """Leads each message; a frame for each move follows."""

    digest: int


_PROTOCOL = Protocol(Header)


class _Part(NamedTuple):
    """One rank's part of a round."""

    sends: dict[int, list[Move]]  # by peer
    receives: dict[int, list[Move]]
    steps: list[Move]
    elements: Elements
    window: int


class AcrossServers:
    def __init__(self, group: Group, network: Network) -> None:
        self._group, self._network = group, network
        self._outlet = network.socket(
            zmq.ROUTER,
            max_frame_bytes=1024,
            router_mandatory=1,
            sndhwm=_MAX_QUEUED_MESSAGES,
            rcvhwm=1,
            sndtimeo=int(NAP_S * 1000),
            rcvtimeo=int(NAP_S * 1000),
        )
        self.address = network.listen(self._outlet)
        self.peers: Sequence[Address] = ()  # every rank's address, once all have one
        self._inlets: dict[int, Socket] = {}
        self._routes: dict[int, bytes] = {}

    def compile(self, each: Round, elements: Elements, window: int) -> RunRounds:
        me, part = self._group.rank, _Part({}, {}, [], elements, window)
        for move in each.moves:
            if me in move.sources:
                for peer in set(move.targets) - {me}:
                    part.sends.setdefault(peer, []).append(move)
            if me in move.targets:
                part.steps.append(move)
                for peer in set(move.sources) - {me}:
                    part.receives.setdefault(peer, []).append(move)
        # Each rank begins with its right-hand neighbour, so that they do not all pick the same.
        for peer in sorted(part.sends, key=lambda peer: (peer - me) % self._group.size):
            part.sends[peer] = part.sends.pop(peer)
        return partial(self._run, part)

    def close(self, linger_s: float) -> None:
        for inlet in self._inlets.values():
            inlet.close()
        self._outlet.close(int(linger_s * 1000))

    def _run(
        self, part: _Part, digest: int, start: int, stop: int, scratch: Any, input: Any, output: Any
    ) -> bool:
        """Here the three buffers are flat memoryviews."""
        buffers = input, output, scratch

        def view(place: Place, length: int) -> Any:
            itemsize = part.elements.itemsize_at(place)
            at = part.elements.byte_offset(place, part.window)
            at += 0 if place.space is Space.SCRATCH else start * itemsize
            return buffers[place.space][at : at + (min(length, stop) - start) * itemsize]

        def unfinished(moves: list[Move]) -> list[Move]:
            return moves if start == 0 else [move for move in moves if move.length > start]

        # Dial before sending: a peer's send waits for my call, as mine waits for its.
        for peer in part.receives:
            if peer not in self._inlets:
                self._dial(peer)

        header = _PROTOCOL.encode(Header(digest))
        for peer, moves in part.sends.items():
            if frames := [view(move.source, move.length) for move in unfinished(moves)]:
                self._send(peer, header, frames)

        messages = {p: self._receive(p) for p, moves in part.receives.items() if unfinished(moves)}
        if not all([frames.pop() == header for frames in messages.values()]):  # noqa: C419
            return False

        me = self._group.rank
        for sources, source, _, target, length, stage in unfinished(part.steps):
            operands = [view(source, length) if r == me else messages[r].pop() for r in sources]
            if stage is None:
                view(target, length)[:] = operands[0]
            else:
                part.elements.kernels[stage](view(target, length), operands, self._group.size)
        return True

    def _token(self, sender: int, receiver: int) -> bytes:
        return self._network.token("collective", self._group.id, sender, receiver)

    def _dial(self, peer: int) -> None:
        inlet = self._inlets[peer] = self._network.socket(
            zmq.DEALER,
            MAX_FRAME_BYTES,
            routing_id=self._token(peer, self._group.rank),
            probe_router=1,  # an empty message, which wakes a sender that is waiting for us
            rcvhwm=_MAX_QUEUED_MESSAGES,
            rcvtimeo=int(NAP_S * 1000),
            reconnect_ivl=_NEVER_MS,
        )
        self._network.dial(inlet, self.peers[peer])

    def _send(self, peer: int, header: bytes, frames: list[Any]) -> None:
        """The frames are copied, so the caller may overwrite them at once."""
        if peer not in self._routes:
            self._routes[peer] = self._token(self._group.rank, peer)
        self._patiently(peer, self._address, self._routes[peer])
        self._outlet.send(header, zmq.SNDMORE)
        for frame in frames[:-1]:
            self._outlet.send(frame, zmq.SNDMORE)
        self._outlet.send(frames[-1])

    def _address(self, route: bytes) -> None:
        """Begin a message. Only this first frame can find the peer absent or its queue full."""
        try:
            self._outlet.send(route, zmq.SNDMORE)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._outlet.recv_multipart()  # until someone dials
            raise zmq.Again from None

    def _receive(self, peer: int) -> list[Any]:
        """The frames of the peer's next message, last first."""
        inlet = self._inlets[peer]
        frames: list[Any] = [self._patiently(peer, inlet.recv)]
        more = True
        while more:
            frame = inlet.recv(copy=False)
            frames.append(frame.buffer)
            more = frame.more
        return frames[::-1]

    def _patiently(self, peer: int, attempt: Callable[..., T], *arguments: Any) -> T:
        since = time.monotonic()
        while True:
            try:
                return attempt(*arguments)
            except zmq.Again:
                pass
            self._group.check(peer, time.monotonic() - since)
