"""ZeroMQ sockets as a job uses them: bounded in size, tied to its secret, private by default.

Everything is derived from the one secret. A *token* proves knowledge of it for one purpose.
Off loopback, sockets also speak CURVE; the listener's public key is never sent, so only a holder
of the secret can complete a handshake.
"""

import hashlib
import hmac
import os
import signal
import struct
from collections.abc import Container
from typing import Any, TypeAlias

import numpy as np
import psutil
import zmq
import zmq.backend
from zmq.utils import z85

from hixl.addresses import Address, own_ip
from hixl.settings import Settings
from hixl.units import MiB

Socket: TypeAlias = zmq.Socket[bytes]
FAILED_HANDSHAKE = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
# Dialling again could only reach a stranger; but with -1, libzmq drops what is still unread.
NEVER_RECONNECT_MS = 1 << 29

_AT_ONCE, _MORE_AT_ONCE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_send = zmq.backend.Socket.send


def new_context() -> zmq.Context[Socket]:
    context: zmq.Context[Socket] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    return context


def end_context(context: zmq.Context[Socket]) -> None:
    """Wait while its closed sockets linger. pyzmq gives that up at any signal, even a timer's."""
    urgent = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - urgent)
        context.term()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)


def parting_s(timeout_s: float) -> float:
    """How long last messages may take to leave. Even the shortest timeout gives them a chance."""
    return min(timeout_s + 1.0, 10.0)


def keep_freed_messages() -> None:
    """glibc would give each message's pages back and fault them in again, at half the speed.

    It keeps up to twice the largest block that it has seen freed; see mallopt(3).
    """
    np.empty(8 * MiB, np.uint8)


def send_frames(socket: Socket, *frames: Any) -> None:
    """One message, copied, and never blocking. pyzmq's wrappers cost more than the calls."""
    for frame in frames[:-1]:
        _send(socket, frame, _MORE_AT_ONCE)
    _send(socket, frames[-1], _AT_ONCE)


def let_messages_leave() -> None:
    """ZeroMQ sends from a thread of its own, often on this core. If the caller went straight on
    to compute, its messages would lie for the rest of its time slice: 2 to 5 ms."""
    os.sched_yield()


def receive_frames(socket: Socket) -> list[memoryview]:
    """One message, with no copy."""
    frames = [frame := socket.recv(0, False)]
    while frame.more:
        frames.append(frame := socket.recv(0, False))
    return [frame.buffer for frame in frames]


def next_event(monitor: Socket) -> tuple[int, int]:
    """A monitor's event and its value. pyzmq's own reader would load asyncio."""
    event, value = struct.unpack("=Hi", monitor.recv_multipart()[0])
    return event, value


def disown_listeners(addresses: Container[Address]) -> None:
    """In a forked child: drop the copies of these listeners and of their connections.

    They would hide the parent's death, and keep its port. ZeroMQ does not say which they are.
    """
    for connection in psutil.Process().net_connections("tcp"):
        if connection.laddr and Address(*connection.laddr) in addresses:
            os.close(connection.fd)


class Network:
    """The network on which `rendezvous` lies. Closing it flushes its closed sockets."""

    def __init__(
        self, rendezvous: Address, settings: Settings, context: zmq.Context[Socket] | None = None
    ) -> None:
        self.rendezvous = rendezvous
        self.settings = settings
        self._encrypted = settings.encrypt and not rendezvous.is_loopback
        self._context = context or new_context()

    def token(self, *purpose: object) -> bytes:
        """The first byte is not zero, so a token can serve as a routing id."""
        message = "\0".join(map(str, purpose)).encode()
        return b"t" + hmac.digest(self.settings.secret.encode(), message, hashlib.sha256)[:16]

    def verifies(self, token: bytes, *purpose: object) -> bool:
        return hmac.compare_digest(token, self.token(*purpose))

    def socket(self, kind: int, max_frame_bytes: int, **options: int | bytes) -> Socket:
        """A peer that sends a larger frame is disconnected."""
        created = self._context.socket(kind)
        options = {"linger": 0, "ipv6": self.rendezvous.is_ipv6, **options}
        for name, value in {**options, "maxmsgsize": max_frame_bytes}.items():
            setattr(created, name, value)
        return created

    def heartbeats(self) -> dict[str, int]:
        """Options that notice a cut link. Loopback has none, so a debugger may pause a rank.

        A socket at its `rcvhwm` hears no heartbeat, so no honest peer must be able to fill it.
        """
        if self.rendezvous.is_loopback:
            return {}
        timeout_ms = int(min(self.settings.heartbeat_timeout_s, 1e6) * 1000)
        return {"heartbeat_ivl": max(1, timeout_ms // 10), "heartbeat_timeout": timeout_ms}

    def listen(self, listener: Socket, address: Address | None = None) -> Address:
        """Bind, by default to a free port of this host, and say where."""
        address = address or Address(own_ip(self.rendezvous, self.settings), 0)
        if self._encrypted:
            listener.curve_server = True
            listener.curve_secretkey = self._listener_key
        listener.backlog = 1024
        listener.bind(f"tcp://{address}")
        endpoint = listener.getsockopt_string(zmq.LAST_ENDPOINT)
        return Address(address.ip, int(endpoint.rpartition(":")[2]))

    def dial(self, dialler: Socket, address: Address) -> None:
        if self._encrypted:
            dialler.curve_publickey, dialler.curve_secretkey = zmq.curve_keypair()
            dialler.curve_serverkey = zmq.curve_public(self._listener_key)
        dialler.connect(f"tcp://{address}")

    def close(self) -> None:
        end_context(self._context)

    @property
    def _listener_key(self) -> bytes:
        key: bytes = z85.encode(hmac.digest(self.settings.secret.encode(), b"curve", "sha256"))
        return key
