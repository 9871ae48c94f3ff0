"""RPC frames over ZeroMQ: a ROUTER socket listens, and each outgoing connection is a DEALER.

The first frame of a connection is a HELLO with a token. A listener ignores everything else from a
peer that has not sent a valid one. ZeroMQ sockets are not thread-safe: only the reactor uses them.
"""

import hmac
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import zmq

from hixl.base import codec
from hixl.base.units import KiB, MiB
from hixl.errors import HixlError, PeerLostError, StaleHandleError, UsageError
from hixl.rpc import messages
from hixl.rpc.connection import Connection, SilenceError
from hixl.rpc.reactor import Reactor
from hixl.transport.addresses import Address
from hixl.transport.network import FAILED_HANDSHAKE, NEVER_RECONNECT_MS, Network, next_event

MAX_FRAME_BYTES = 32 * MiB
_MAX_HELLO_BYTES = KiB
_FRAMES_PER_TURN = 64  # then the reactor serves its other sockets
_LINGER_MS = 1000
_ACCEPTED = codec.encode((messages.PONG, 0, None))  # the answer to a valid HELLO


class _MonitoredSocket:
    """A ZeroMQ socket and its monitor, which reports when connections begin and end."""

    max_frame_bytes = MAX_FRAME_BYTES

    def __init__(
        self, reactor: Reactor, network: Network, kind: int, events: int, **options: int
    ) -> None:
        self._reactor = reactor
        self._outbox: deque[list[bytes]] = deque()
        options |= network.keepalive()
        # Encryption adds a few bytes to a frame.
        self._socket = network.socket(kind, MAX_FRAME_BYTES + KiB, sndhwm=0, **options)
        try:
            self._monitor = network.monitor(self._socket, events)
        except zmq.ZMQError:
            self._socket.close()
            raise

    def post(self, parts: list[bytes]) -> None:
        """Send from any thread, after all that was posted before."""
        if not self._socket.closed:
            self._outbox.append(parts)
            self._reactor.call_soon(self._serve)

    def _watch(self) -> None:
        for socket in (self._socket, self._monitor):
            self._reactor.watch(socket.fileno(), self._serve)
        self._reactor.call_soon(self._serve)

    def _serve(self) -> None:
        """ZeroMQ signals its descriptor only on a change, so this must run after every send too."""
        is_drained = False
        try:
            self._flush()
            is_drained = any(
                self._socket.closed or not self._read() for _ in range(_FRAMES_PER_TURN)
            )
        finally:
            if not is_drained:
                self._reactor.call_soon(self._serve)

    def _read(self) -> bool:
        """Handle one frame or event. Returns False if there was none."""
        raise NotImplementedError

    def _flush(self) -> None:
        while self._outbox and not self._socket.closed:
            with suppress(zmq.Again):  # a DEALER whose handshake has failed
                self._socket.send_multipart(self._outbox.popleft(), zmq.DONTWAIT)

    def _close(self, linger_ms: int) -> None:
        self._flush()
        self._socket.monitor(None, 0)
        for socket, linger in ((self._monitor, 0), (self._socket, linger_ms)):
            if self._reactor.is_current_thread():
                self._reactor.unwatch(socket.fileno())
            socket.close(linger)


def _is_readable(socket: zmq.Socket[bytes]) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & zmq.POLLIN)


def _is_newer(route: bytes, other: bytes) -> bool:
    """A ROUTER numbers its connections with a counter of 32 bits, which starts anywhere."""
    return 0 < (int.from_bytes(route) - int.from_bytes(other)) % 2**32 < 2**31


def _close_frame(error: HixlError) -> bytes:
    """The receiver puts this side's name before the error's text."""
    return codec.encode((messages.CLOSE, 0, messages.encode_error(error)))


class DealerSocket(_MonitoredSocket):
    """An outgoing connection. It never reconnects: another process may have the port by then."""

    def __init__(
        self, reactor: Reactor, network: Network, address: Address, token: bytes, is_key: bool
    ) -> None:
        """With `is_key`, the token is from a descriptor, so a refusal means that this is stale."""
        ends = zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED | FAILED_HANDSHAKE
        options = {"rcvhwm": 0, "reconnect_ivl": NEVER_RECONNECT_MS}
        super().__init__(reactor, network, zmq.DEALER, ends, **options)
        self._address, self._is_key = address, is_key
        self._is_accepted = self._has_ended = False
        try:
            network.connect(self._socket, address)
        except zmq.ZMQError:
            self._close(0)
            raise
        self._outbox.append([codec.encode((messages.HELLO, 0, (codec.VERSION, token)))])

    def start(self, connection: Connection) -> None:
        self._connection = connection
        self._watch()

    def send(self, frame: bytes, fds: Sequence[int]) -> None:
        assert not fds
        self.post([frame])

    def close(self, reason: HixlError) -> None:
        self._close(0 if self._has_ended or isinstance(reason, SilenceError) else _LINGER_MS)

    def _read(self) -> bool:
        has_event = _is_readable(self._monitor)  # asked first, so that no last frame is missed
        if _is_readable(self._socket):
            frame = self._socket.recv()
            if self._is_key and not self._is_accepted and frame != _ACCEPTED:
                self._connection.end(self._explain(zmq.EVENT_DISCONNECTED))
            else:
                self._is_accepted = True
                self._connection.receive(frame)
        elif has_event:
            self._has_ended = True
            self._connection.end(self._explain(next_event(self._monitor)[0]))
        else:
            return False
        return True

    def _explain(self, event: int) -> HixlError:
        name = self._connection.name
        if self._is_accepted:
            return PeerLostError(f"{name} has closed, died or been cut off")
        if self._is_key:
            causes = "has closed or restarted, cannot be reached from here, or has another secret"
            return StaleHandleError(f"the descriptor is stale: {name} {causes}")
        if event == zmq.EVENT_CONNECT_RETRIED:
            return PeerLostError(f"nothing listens at {self._address}")
        causes = "it has ended or is not hixl's, or its secret or encryption differs"
        return UsageError(f"{name} closed the connection: {causes}")


class AcceptedSocket:
    """One peer of a `RouterSocket`."""

    max_frame_bytes = MAX_FRAME_BYTES

    def __init__(self, router: "RouterSocket", route: bytes) -> None:
        self._router, self._route = router, route

    def start(self, connection: Connection) -> None:
        self._router.connections[self._route] = connection

    def send(self, frame: bytes, fds: Sequence[int]) -> None:
        assert not fds
        if self._route in self._router.connections:
            self._router.post([self._route, frame])

    def close(self, reason: HixlError) -> None:
        """A ROUTER cannot disconnect one peer, so it asks the peer to do that."""
        if isinstance(reason, SilenceError):
            error: HixlError = SilenceError("has disconnected this process, which was silent")
        else:
            error = PeerLostError("has closed the connection")
        self.send(_close_frame(error), ())
        self._router.connections.pop(self._route, None)


class RouterSocket(_MonitoredSocket):
    """A listener. Create and close it on the reactor's thread."""

    def __init__(
        self,
        reactor: Reactor,
        network: Network,
        address: Address,
        on_accepted: Callable[[AcceptedSocket, str], object],
    ) -> None:
        super().__init__(reactor, network, zmq.ROUTER, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        try:
            self.address = network.listen(self._socket, address)
        except zmq.ZMQError:
            self._close(0)
            raise
        self.tokens: list[bytes] = []  # that it accepts
        self.connections: dict[bytes, Connection] = {}  # by ZeroMQ's routing id
        self._on_accepted = on_accepted
        # The monitor names a connection by its TCP descriptor, and a message by its routing id.
        self._routes_by_fd: dict[int, bytes] = {}
        self._closed_fds: set[int] = set()
        self._disconnected: deque[bytes] = deque()  # routes whose last frames may be unread
        self._watch()

    def close(self) -> None:
        self._close(_LINGER_MS)

    def _read(self) -> bool:
        self._read_events()
        if _is_readable(self._socket):
            route, *parts = self._socket.recv_multipart(copy=False)
            if connection := self.connections.get(route.bytes):
                connection.receive(parts[0].bytes)
            elif len(parts[0]) <= _MAX_HELLO_BYTES:
                with suppress(codec.DecodeError):
                    self._read_hello(route.bytes, parts[0])
        elif not self._disconnected:
            return False
        elif connection := self.connections.get(self._disconnected.popleft()):
            connection.end(PeerLostError(f"{connection.name} has closed, died or been cut off"))
        return True

    def _read_events(self) -> None:
        while _is_readable(self._monitor):
            event, fd = next_event(self._monitor)
            if event == zmq.EVENT_ACCEPTED:
                self._closed_fds.discard(fd)
            else:
                self._closed_fds.add(fd)
                self._disconnected.append(self._routes_by_fd.pop(fd, b""))

    def _read_hello(self, route: bytes, frame: zmq.Frame) -> None:
        kind, _, (version, token) = codec.decode(frame.bytes, tuple[str, int, tuple[int, bytes]])
        if kind != messages.HELLO:
            return
        is_known = any(hmac.compare_digest(token, known) for known in self.tokens)
        if not is_known or version != codec.VERSION:
            cause = "runs another version of hixl" if is_known else "has another secret"
            self.post([route, _close_frame(UsageError(f"refused this process, which {cause}"))])
            return

        # A HELLO may be read after its connection has ended, or even after its descriptor's reuse.
        self._read_events()
        fd = int(frame.get(zmq.SRCFD))
        if fd in self._closed_fds or _is_newer(self._routes_by_fd.get(fd, route), route):
            self._disconnected.append(route)
        else:
            self._disconnected.append(self._routes_by_fd.get(fd, b""))
            self._routes_by_fd[fd] = route
        self.post([route, _ACCEPTED])
        self._on_accepted(AcceptedSocket(self, route), f"the peer at {frame.get('Peer-Address')!s}")


def explain(error: zmq.ZMQError) -> str:
    return os.strerror(error.errno or 0)
