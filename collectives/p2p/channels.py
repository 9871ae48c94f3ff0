"""Ordered frames to any peer, over a shared ring or a socket. A frame is a header and a payload."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeAlias

import zmq

from collectives.group import Group
from collectives.plans.model import Ranks
from hixl import _native
from hixl.addresses import Address
from hixl.memory.segment import PAGE, Segment
from hixl.network import Socket, let_messages_leave
from hixl.units import KiB, MiB

Deliver: TypeAlias = Callable[[int, memoryview, memoryview], None]

_SOCKET_PAYLOAD_BYTES = 512 * KiB
_RING_BYTES_PER_RANK = 4 * MiB


def _ring_bytes(size: int) -> int:
    return max(128 * KiB, min(1 * MiB, _RING_BYTES_PER_RANK // size // PAGE * PAGE))


class Channels:
    """Not thread-safe, but for the bell. Nothing here bounds a socket's queue: senders must."""

    def __init__(self, group: Group, server: Ranks, shared: Segment, offset: int, crowded: bool):
        self.peers: Sequence[Address] = ()  # every rank's address, once all have one
        self.frames_sent = [0] * group.size
        self._group, self._server, self._shared, self._offset = group, server, shared, offset
        self._index = {rank: index for index, rank in enumerate(server)}
        self._me = self._index[group.rank]
        self._ring_bytes = _ring_bytes(len(server))
        self._mailbox = _native.Mailbox(
            shared.mapping, offset, self._me, len(server), self._ring_bytes, crowded
        )
        self._inlet: Socket | None = None
        self._outlets: dict[int, tuple[Socket, bytes]] = {}
        self._reader: threading.Thread | None = None
        self._closing = False

    @staticmethod
    def shared_bytes(size: int) -> int:
        # A server can end up smaller than it was planned, and then has larger rings.
        rings = max(n * n * _ring_bytes(n) for n in range(1, size + 1))
        return _native.Mailbox.control_bytes(size) + rings

    def listen(self) -> Address:
        network = self._group.session.network
        self._inlet = network.socket(
            zmq.PULL, _SOCKET_PAYLOAD_BYTES + KiB, rcvhwm=16, rcvtimeo=int(_native.NAP_S * 1000)
        )
        return network.listen(self._inlet)

    def read_sockets(self, deliver: Deliver) -> None:
        """From now on, a thread of its own delivers what other servers send."""
        if self._inlet is not None:
            self._reader = threading.Thread(
                target=self._read, args=(self._inlet, deliver), name="hixl-p2p-reader", daemon=True
            )
            self._reader.start()

    def read_rings(self, deliver: Deliver) -> None:
        self._mailbox.drain(lambda index, head, body: deliver(self._server[index], head, body))

    def max_payload_bytes(self, peer: int) -> int:
        return self._ring_bytes // 4 - 64 if peer in self._index else _SOCKET_PAYLOAD_BYTES

    def put(self, peer: int, header: bytes, payload: bytes | memoryview) -> bool:
        """Copies the frame. If there is no room, returns False; the bell rings when there is."""
        if (index := self._index.get(peer)) is None:
            self._put_on_socket(peer, header, payload)
        else:
            if self.frames_sent[peer] == 0:
                ring = self._offset + self._mailbox.ring_offset(self._me, index)
                self._shared.reserve(ring, self._ring_bytes)
            if not self._mailbox.put(index, header, payload):
                return False
        self.frames_sent[peer] += 1
        return True

    def ring(self) -> None:
        self._mailbox.ring(self._me)

    def listen_for_bell(self) -> Callable[[bool], bool]:
        """Gives a function that waits, eagerly or not, for a nap at most, for any later ring."""
        return partial(self._mailbox.wait, self._mailbox.bell())

    def close(self, linger_s: float) -> None:
        self._closing = True
        if self._reader is not None:
            self._reader.join()
        if self._inlet is not None:
            self._inlet.close()
        for peer, (outlet, _) in self._outlets.items():
            outlet.close(0 if self._group.departure(peer) else int(linger_s * 1000))
        del self._mailbox, self._shared

    def _token(self, sender: int, receiver: int) -> bytes:
        return self._group.session.network.token("p2p", self._group.id, sender, receiver)

    def _put_on_socket(self, peer: int, header: bytes, payload: bytes | memoryview) -> None:
        if peer not in self._outlets:
            network = self._group.session.network
            outlet = network.socket(zmq.PUSH, KiB, sndhwm=0, reconnect_ivl=-1)
            network.dial(outlet, self.peers[peer])
            self._outlets[peer] = outlet, self._token(self._group.rank, peer)
        outlet, token = self._outlets[peer]
        with suppress(zmq.Again):  # the peer has hung up; the group is about to hear why
            outlet.send_multipart([token, header, payload], zmq.DONTWAIT)
        let_messages_leave()

    def _read(self, inlet: Socket, deliver: Deliver) -> None:
        senders = {self._token(peer, self._group.rank): peer for peer in range(self._group.size)}
        while not self._closing:
            with suppress(zmq.Again):
                token, *frames = inlet.recv_multipart(copy=False)
                if len(frames) == 2 and (peer := senders.get(token.bytes)) is not None:
                    deliver(peer, frames[0].buffer, frames[1].buffer)
                    self.ring()
