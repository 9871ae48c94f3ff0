"""Creating TCP and ZeroMQ sockets with a job's size limits, secret and encryption.

All keys are derived from the one shared secret. A *token* proves that a process knows the secret,
for one purpose. Off loopback, sockets are also encrypted with CURVE. The listener's public key is
never sent, so only a process that has the secret can complete a handshake.
"""

import hashlib
import hmac
import inspect
import itertools
import math
import os
import signal
import struct
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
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
from hixl.transport.headroom import check_spare_fds, start_threads

Socket: TypeAlias = zmq.Socket[bytes]
Options: TypeAlias = Mapping[str, int | bytes]  # by pyzmq's names
FAILED_HANDSHAKE = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
# A reconnect could only reach another process. But with -1, libzmq drops unread messages.
NEVER_RECONNECT_MS = 1 << 29
_MAX_UNSENT_MESSAGES = 128  # on a channel with no window. Past that, libzmq drops them
_monitor_numbers = itertools.count()


def new_context() -> zmq.Context[Socket]:
    context: zmq.Context[Socket] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    return context


def end_context(context: zmq.Context[Socket]) -> None:
    """Wait until its closed sockets have sent all. pyzmq would stop waiting at any signal."""
    urgent = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - urgent)
        context.destroy(linger=0)  # also closes a socket whose creation Ctrl-C has interrupted
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)


def linger_s_for(timeout_s: float) -> float:
    """Return how long a closing socket may take to send its last messages: at least 1 s."""
    return min(timeout_s + 1.0, 10.0)


def keep_freed_messages() -> None:
    """Stop glibc from returning each message's pages to the kernel, which halves the speed.

    glibc keeps up to twice the largest block that it has seen freed; see mallopt(3).
    """
    np.empty(8 * MiB, np.uint8)


def next_event(monitor: Socket) -> tuple[int, int]:
    """Read a monitor's next event and its value. pyzmq's own function would import asyncio."""
    event, value = struct.unpack("=Hi", monitor.recv_multipart()[0])
    return event, value


def disown_sockets(listening: Collection[Address], connected: Collection[Address] = ()) -> None:
    """In a forked child: drop the inherited TCP sockets at, or connected to, these addresses.

    They would keep the parent's ports in use, and hide its death from its peers. ZeroMQ does not
    say which descriptors they are. Each is replaced by /dev/null, so that its number is not reused.
    """
    if listening or connected:
        with open(os.devnull, "rb") as nothing:
            for each in psutil.Process().net_connections("tcp"):
                if tuple(each.laddr) in listening or tuple(each.raddr) in connected:
                    os.dup2(nothing.fileno(), each.fd, inheritable=False)


class Network:
    """Creates sockets for the network of `rendezvous`. `close` waits for their last messages."""

    def __init__(
        self, rendezvous: Address, settings: Settings, context: zmq.Context[Socket] | None = None
    ) -> None:
        self.rendezvous = rendezvous
        self.settings = settings
        self._encrypted = settings.encrypt and not rendezvous.is_loopback
        self._context = context or new_context()

    def token(self, *purpose: object) -> bytes:
        """Return the token that proves knowledge of the secret for this purpose."""
        message = "\0".join(map(str, purpose)).encode()
        return b"t" + hmac.digest(self.settings.secret.encode(), message, hashlib.sha256)[:16]

    def socket(self, kind: int, max_frame_bytes: int, **options: int | bytes) -> Socket:
        """Create a ZeroMQ socket, which disconnects a peer that sends a larger frame."""
        start_threads(self._context)
        created = self._context.socket(kind)
        options = {"linger": 0, "ipv6": self.rendezvous.is_ipv6, **options}
        _set_options(created, {**options, "maxmsgsize": max_frame_bytes})
        return created

    def monitor(self, monitored: Socket, events: int) -> Socket:
        """Return a socket that receives the events of another, for `next_event`.

        Its queue has no limit. At a limit, ZeroMQ's thread would block, and closing would hang.
        """
        address = f"inproc://hixl-events-{next(_monitor_numbers)}"
        with ExitStack() as on_failure:
            monitor = on_failure.enter_context(self.socket(zmq.PAIR, KiB, rcvhwm=0))
            while True:
                with suppress(InterruptedError):  # pyzmq repeats its other calls after a signal
                    monitored.monitor(address, events)
                    break
            monitor.connect(address)
            on_failure.pop_all()
        return monitor

    def keepalive(self) -> dict[str, int]:
        """Return the options that detect a cut network. Loopback needs none.

        The peer's kernel answers TCP's probes. ZeroMQ's heartbeats would get no answer from a
        paused process, from a socket that has reached its `rcvhwm`, or behind a long message.
        """
        if self.rendezvous.is_loopback:
            return {}
        timeout_s = min(self.settings.heartbeat_timeout_s, 1e6)
        probe_s = min(max(int(timeout_s / 10), 1), 3600)
        probes = {"tcp_keepalive": 1, "tcp_keepalive_idle": probe_s, "tcp_keepalive_intvl": probe_s}
        return {**probes, "tcp_maxrt": math.ceil(timeout_s * 1000)}  # TCP_USER_TIMEOUT

    def listen(self, listener: Socket, address: Address | None = None) -> Address:
        """Bind, by default to a free port of this host, and return the address."""
        address = address or Address(own_ip(self.rendezvous, self.settings), 0)
        _set_options(listener, self._listening_options())
        check_spare_fds(2)  # libzmq aborts if it cannot list the interfaces
        listener.bind(f"tcp://{address}")
        endpoint = listener.getsockopt_string(zmq.LAST_ENDPOINT)
        return Address(address.ip, int(endpoint.rpartition(":")[2]))

    def connect(self, client: Socket, address: Address) -> None:
        _set_options(client, self._connecting_options())
        check_spare_fds(1)  # libzmq would report a refused connection
        client.connect(f"tcp://{address}")

    def transport(
        self, max_payload_bytes: int, window_bytes: int = 0, *, detects_cuts: bool = False
    ) -> Transport:
        """Return the transport for the native core's channels: libzmq's CURVE, or plain TCP.

        `native/transport/curve.hpp` explains `window_bytes`. `detects_cuts` turns on `keepalive`.
        That is safe only for channels that are read all the time, because Linux also ends a
        connection whose receive window stays closed for that long.
        """
        keepalive = self.keepalive() if detects_cuts else {}
        if not self._encrypted:
            return Transport.tcp(max_payload_bytes, keepalive.get("tcp_maxrt", 0) / 1000)
        start_threads(self._context)
        keep_freed_messages()
        most_unsent = 0 if window_bytes else _MAX_UNSENT_MESSAGES
        both = {"sndhwm": most_unsent, "rcvhwm": 0, "ipv6": self.rendezvous.is_ipv6, **keepalive}
        limit = struct.pack("q", max_payload_bytes + KiB)  # encryption adds a few bytes
        listening = {**both, "maxmsgsize": limit, **self._listening_options()}
        connecting = {**both, "maxmsgsize": limit, **self._connecting_options()}
        connecting["reconnect_ivl"] = NEVER_RECONNECT_MS
        library, context = inspect.getfile(zmq.backend.Context), self._context.underlying
        return Transport.curve(library, context, _raw(listening), _raw(connecting), window_bytes)

    def close(self) -> None:
        end_context(self._context)

    def _listening_options(self) -> Options:
        keys: Options = {"curve_server": 1, "curve_secretkey": self._listener_key}
        return {"backlog": 1024, **(keys if self._encrypted else {})}

    def _connecting_options(self) -> Options:
        # By default a handshake fails after 30 s, but a paused listener is not lost. Whoever
        # connects has a timeout of its own.
        options: dict[str, int | bytes] = {"handshake_ivl": 0}
        if self._encrypted:
            options["curve_publickey"], options["curve_secretkey"] = zmq.curve_keypair()
            options["curve_serverkey"] = zmq.curve_public(self._listener_key)
        return options

    @property
    def _listener_key(self) -> bytes:
        key: bytes = z85.encode(hmac.digest(self.settings.secret.encode(), b"curve", "sha256"))
        return key


def _set_options(socket: Socket, options: Options) -> None:
    for name, value in options.items():
        setattr(socket, name, value)


def _raw(options: Options) -> dict[int, bytes]:
    """Return the options in the form that `zmq_setsockopt` takes."""
    return {
        int(zmq.SocketOption[name.upper()]): struct.pack("i", x) if isinstance(x, int) else x
        for name, x in options.items()
    }
