"""An endpoint: a set of handlers, with the listeners and connections that bring them messages."""

import secrets
import socket
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import zmq

from hixl.base.closable import Closable
from hixl.base.codec import Codec, DecodeError
from hixl.base.fork import after_fork
from hixl.base.locks import new_lock, signal_safe
from hixl.base.settings import Settings
from hixl.base.work import Promise, join
from hixl.errors import AbortedError, HixlError, UsageError
from hixl.rpc.connection import Connection, Handlers
from hixl.rpc.reactor import Callback, current_reactor
from hixl.rpc.unix_socket import UnixListener, WatchedUnixSocket
from hixl.rpc.zeromq_socket import AcceptedSocket, DealerSocket, RouterSocket, explain
from hixl.transport import unix
from hixl.transport.addresses import Address
from hixl.transport.network import Network, Socket, disown_sockets, end_context, new_context
from hixl.transport.secret import shared_secret

_UNIX_CONNECT_TIMEOUT_S = 10.0
# A signal handler that closes an endpoint may have interrupted code that is not ours, such as
# `logging`, whose lock the reactor waits for. After this time, `close` goes on in the background.
_CLOSE_WAIT_S = 5.0


class InUseError(UsageError):
    """Another process has this address or this role. It may be about to exit."""


class _Descriptor(NamedTuple):
    ip: str
    port: int
    key: bytes  # random, so it also tells this listener from a later one at the same address


_CODEC = Codec(_Descriptor)
_with_tcp: set["Endpoint"] = set()


class Endpoint(Closable):
    """Handles the messages that arrive on its connections, accepted or outgoing. Thread-safe.

    A handler is called as `handler(connection, message)` on the reactor's thread, so it must not
    block. It returns the reply, or `Blocking` for slow work, or a `Work` whose result will be the
    reply. If it raises, that one request fails with the error. The messages of one connection are
    handled in order.

    Args:
        service: What the peers are, such as "pool". Over TCP, both ends must use the same word.
        handlers: The handler for each class of message.
        on_disconnect: Called on the reactor's thread when a connection has ended, after the
            handlers of all its messages. It is not called once the endpoint is closing.
        settings: The secret and the network options. By default those of the environment.

    Attributes:
        address: Where it listens for TCP, after `listen_tcp`.
        descriptor: That address and a random key, with which a peer on loopback needs no secret.
    """

    address: Address
    descriptor: bytes

    def __init__(
        self,
        service: str,
        handlers: Handlers,
        on_disconnect: Callable[[Connection], object] = lambda _: None,
        settings: Settings | None = None,
    ) -> None:
        self._service, self._on_disconnect, self._settings = service, on_disconnect, settings
        self._handlers = {kind.__name__: (kind, handler) for kind, handler in handlers.items()}
        self._reactor = current_reactor()
        self._lock = new_lock()  # so that no socket is created after `close`
        self._is_closing = False
        self._closed = Promise()  # when the last connection's handlers have returned
        self._listeners: list[UnixListener | RouterSocket] = []
        self._connections: dict[Connection, Address | None] = {}  # with the outgoing address
        self._outgoing: dict[bytes | str, Connection] = {}
        self._listening_at: list[Address] = []
        self._context: zmq.Context[Socket] | None = None  # created for the first TCP socket

    @property
    def is_closed(self) -> bool:
        return self._is_closing or not self._reactor.is_running

    def listen_unix(self, bound: socket.socket, other_users: Collection[int] = ()) -> None:
        """Take over a socket from `unix.bind`, and accept this user and `other_users` on it."""

        def listen() -> None:
            listener = UnixListener(self._reactor, bound, self._accept_unix, other_users)
            self._listeners.append(listener)

        self._reactor.submit(listen).wait()

    def listen_tcp(self, address: Address, *, needs_secret: bool = True) -> None:
        """Accept connections over ZeroMQ. Port 0 stands for any free port.

        Peers connect with the `descriptor`, or with the `address` and the shared secret. Without
        `needs_secret`, no secret file is read or created for an address on loopback.
        """
        network = self._network(address, needs_secret)

        def listen() -> None:
            router = RouterSocket(self._reactor, network, address, self._accept_tcp)
            self._listeners.append(router)
            self._listening_at.append(router.address)
            key = secrets.token_bytes(16)
            router.tokens.append(key)
            if network.settings.secret:
                router.tokens.append(self._token(network, router.address))
            self.address = router.address
            self.descriptor = _CODEC.encode_with_checksum(_Descriptor(*router.address, key))

        try:
            self._reactor.submit(listen).wait()
        except zmq.ZMQError as error:
            kind = InUseError if error.errno == zmq.EADDRINUSE else UsageError
            raise kind(f"cannot listen on {address}: {explain(error)}") from None

    def stop_listening(self) -> None:
        """Free the addresses. Connections over Unix sockets stay open."""

        def stop() -> None:
            while self._listeners:
                self._listeners.pop().close()

        self._reactor.submit(stop).wait()

    def connect(self, where: bytes | str, name: str) -> Connection:
        """Return the open connection to a peer, or start a new one. Over TCP it does not wait.

        `where` is a `descriptor`, a `HOST:PORT` or a Unix address. `name` is for error messages.
        """
        if (known := self._outgoing.get(where)) and known.failure is None and not self.is_closed:
            return known
        if isinstance(where, str) and where.startswith("\0"):
            known = self.adopt(unix.connect(where, name, _UNIX_CONNECT_TIMEOUT_S), name)
            self._outgoing[where] = known
            return known
        address, key = (Address.resolve(where), b"") if isinstance(where, str) else _decode(where)
        with self._lock:
            self._check_open()
            if (known := self._outgoing.get(where)) and known.failure is None:
                return known
            known = self._outgoing[where] = self._dial(address, key, name)
            return known

    def connect_separately(self, address: Address, name: str) -> Connection:
        """Start a TCP connection that no other caller gets. It does not wait."""
        with self._lock:
            self._check_open()
            return self._dial(address, b"", name)

    def adopt(self, connected: socket.socket, name: str) -> Connection:
        """Take over a connected Unix socket, such as one end of a `socketpair`."""
        with self._lock:
            self._check_open()
            watched = WatchedUnixSocket(self._reactor, unix.adopt(connected), is_server=False)
            return self._start(watched, name, None)

    def every(self, period_s: float, callback: Callback) -> None:
        """Call `callback` on the reactor's thread once per period, until the endpoint closes."""

        def tick() -> None:
            if not self._is_closing:
                self._reactor.call_later(period_s, tick)
                callback()

        self._reactor.call_later(period_s, tick)

    @signal_safe
    def close(self) -> None:
        """End all connections, and wait for running handlers. Idempotent.

        Frames that were sent over TCP get up to a second to leave.
        """
        if not self._reactor.is_running:
            return
        with self._lock:
            self._is_closing = True
        ended = self._reactor.submit(self._end_connections)
        if not self._reactor.is_current_thread() and join(ended, _CLOSE_WAIT_S):
            self._finish_closing()
        elif self._context is not None:
            Promise().run_in_thread(self._finish_closing, "hixl-close")

    def tcp_addresses(self) -> tuple[list[Address], list[Address]]:
        """Return where it listens, and where it has connected to."""
        return self._listening_at, [each for each in self._connections.values() if each]

    def _finish_closing(self) -> None:
        join(self._closed)
        with self._lock:
            context, self._context = self._context, None
        if context is not None:
            end_context(context)
            _with_tcp.discard(self)

    def _check_open(self) -> None:
        if self.is_closed:
            raise UsageError(f"the {self._service} is closed, or is the parent process's")

    def _network(self, address: Address, needs_secret: bool) -> Network:
        settings = self._settings = self._settings or Settings.from_environment()
        if needs_secret or not address.is_loopback:
            settings = replace(settings, secret=shared_secret(settings.secret))
        self._context = self._context or new_context()
        _with_tcp.add(self)
        return Network(address, settings, self._context)

    def _token(self, network: Network, address: Address) -> bytes:
        return network.token("rpc", self._service, address.port)

    def _dial(self, address: Address, key: bytes, name: str) -> Connection:
        network = self._network(address, needs_secret=not key)
        token = key or self._token(network, address)
        try:
            dealer = DealerSocket(self._reactor, network, address, token, bool(key))
        except zmq.ZMQError as error:
            raise HixlError(f"cannot connect to {address}: {explain(error)}") from None
        return self._start(dealer, f"{name} at {address}", address)

    def _start(
        self,
        outgoing: WatchedUnixSocket | DealerSocket,
        name: str,
        address: Address | None,
    ) -> Connection:
        connection = Connection(self._reactor, outgoing, name, 0, self._handlers, self._forget)
        self._connections[connection] = address
        self._reactor.call_soon(partial(outgoing.start, connection))
        return connection

    def _accept_unix(self, raw: socket.socket) -> None:
        pid = unix.peer_pid(raw)
        self._accept(WatchedUnixSocket(self._reactor, raw, is_server=True), f"process {pid}", pid)

    def _accept_tcp(self, accepted: AcceptedSocket, name: str) -> None:
        self._accept(accepted, name, 0)

    def _accept(self, accepted: WatchedUnixSocket | AcceptedSocket, name: str, pid: int) -> None:
        connection = Connection(self._reactor, accepted, name, pid, self._handlers, self._forget)
        accepted.start(connection)
        self._connections[connection] = None

    def _forget(self, connection: Connection) -> None:
        del self._connections[connection]
        for where, each in self._outgoing.copy().items():
            if each is connection:
                del self._outgoing[where]
        if not self._is_closing:
            self._on_disconnect(connection)
        elif not self._connections:
            self._closed.succeed()

    def _end_connections(self) -> None:
        for connection in list(self._connections):
            connection.end(AbortedError(f"the {self._service} has been closed"))
        self.stop_listening()
        if not self._connections:
            self._closed.succeed()


def _decode(descriptor: bytes) -> tuple[Address, bytes]:
    try:
        ip, port, key = _CODEC.decode_with_checksum(bytes(descriptor))
        return Address.numeric(ip, port), key
    except (DecodeError, TypeError, ValueError):
        raise UsageError("these bytes are not a descriptor, or are damaged") from None


@after_fork
def _reset_after_fork() -> None:
    addresses = [endpoint.tcp_addresses() for endpoint in _with_tcp]
    disown_sockets(
        [address for listening, _ in addresses for address in listening],
        [address for _, connected in addresses for address in connected],
    )
    _with_tcp.clear()
