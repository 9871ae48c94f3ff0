"""ZeroMQ sockets as a job uses them: bounded in size, tied to its secret, private by default.

Everything is derived from the one secret. A *token* proves knowledge of it for one purpose.
Off loopback, sockets also speak CURVE; the listener's public key is never sent, so only a holder
of the secret can complete a handshake.
"""

import hashlib
import hmac
import inspect
import os
import signal
import struct
from collections.abc import Container, Mapping
from typing import TypeAlias

import numpy as np
import psutil
import zmq
import zmq.backend
from zmq.utils import z85

from hixl._native import Transport
from hixl.base.settings import Settings
from hixl.base.units import KiB, MiB
from hixl.transport.addresses import Address, own_ip

Socket: TypeAlias = zmq.Socket[bytes]
Options: TypeAlias = Mapping[str, int | bytes]  # by pyzmq's names
FAILED_HANDSHAKE = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
# Dialling again could only reach a stranger; but with -1, libzmq drops what is still unread.
NEVER_RECONNECT_MS = 1 << 29
_MAX_UNSENT_MESSAGES = 128  # on a channel with no window. Past that, libzmq drops them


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


def linger_s_for(timeout_s: float) -> float:
    """How long last messages may take to leave. Even the shortest timeout gives them a chance."""
    return min(timeout_s + 1.0, 10.0)


def keep_freed_messages() -> None:
    """glibc would give each message's pages back and fault them in again, at half the speed.

    It keeps up to twice the largest block that it has seen freed; see mallopt(3).
    """
    np.empty(8 * MiB, np.uint8)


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
        _set_options(created, {**options, "maxmsgsize": max_frame_bytes})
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
        _set_options(listener, self._listening_options())
        listener.bind(f"tcp://{address}")
        endpoint = listener.getsockopt_string(zmq.LAST_ENDPOINT)
        return Address(address.ip, int(endpoint.rpartition(":")[2]))

    def dial(self, dialler: Socket, address: Address) -> None:
        _set_options(dialler, self._dialling_options())
        dialler.connect(f"tcp://{address}")

    def transport(
        self, max_payload_bytes: int, window_bytes: int = 0, *, notices_cuts: bool = False
    ) -> Transport:
        """For the native core's channels: encrypted through libzmq, or else plain TCP.

        `window_bytes` is that of `native/transport/curve.hpp`. Only channels that are always read
        may ask to notice cuts.
        """
        heartbeats = self.heartbeats() if notices_cuts else {}
        if not self._encrypted:
            return Transport.tcp(max_payload_bytes, heartbeats.get("heartbeat_timeout", 0) / 1000)
        keep_freed_messages()
        most_unsent = 0 if window_bytes else _MAX_UNSENT_MESSAGES
        both = {"sndhwm": most_unsent, "rcvhwm": 0, "ipv6": self.rendezvous.is_ipv6, **heartbeats}
        limit = struct.pack("q", max_payload_bytes + KiB)  # encryption adds a few bytes
        listening = {**both, "maxmsgsize": limit, **self._listening_options()}
        dialling = {**both, "maxmsgsize": limit, **self._dialling_options()}
        dialling["reconnect_ivl"] = NEVER_RECONNECT_MS
        library, context = inspect.getfile(zmq.backend.Context), self._context.underlying
        return Transport.curve(library, context, _raw(listening), _raw(dialling), window_bytes)

    def close(self) -> None:
        end_context(self._context)

    def _listening_options(self) -> Options:
        keys: Options = {"curve_server": 1, "curve_secretkey": self._listener_key}
        return {"backlog": 1024, **(keys if self._encrypted else {})}

    def _dialling_options(self) -> Options:
        if not self._encrypted:
            return {}
        public, secret = zmq.curve_keypair()
        server = zmq.curve_public(self._listener_key)
        return {"curve_publickey": public, "curve_secretkey": secret, "curve_serverkey": server}

    @property
    def _listener_key(self) -> bytes:
        key: bytes = z85.encode(hmac.digest(self.settings.secret.encode(), b"curve", "sha256"))
        return key


def _set_options(socket: Socket, options: Options) -> None:
    for name, value in options.items():
        setattr(socket, name, value)


def _raw(options: Options) -> dict[int, bytes]:
    """As `zmq_setsockopt` takes them."""
    return {
        int(zmq.SocketOption[name.upper()]): struct.pack("i", x) if isinstance(x, int) else x
        for name, x in options.items()
    }
