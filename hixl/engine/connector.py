"""An engine's outgoing connections: making them, reusing them, and checking their deadlines."""

from contextlib import suppress
from dataclasses import replace

import zmq

from hixl._native import CHECK_INTERVAL_S
from hixl.base.clock import running_s
from hixl.base.locks import new_lock
from hixl.base.settings import Settings
from hixl.base.work import Promise, Work, when_done
from hixl.engine.connection import Connection, EngineContext
from hixl.engine.link import Link
from hixl.engine.messages import Descriptor
from hixl.engine.peer import Peer, connection_of
from hixl.errors import HixlError, PeerLostError, StaleHandleError, UsageError
from hixl.transport.addresses import Address
from hixl.transport.network import Network, Socket
from hixl.transport.secret import shared_secret

CLOSED = "the engine is closed"

# A dying process can drop more than one attempt: one that it has accepted, and one that is still
# in its listener's queue.
_MAX_RETRIES = 4


class Connector:
    """Keeps one `Peer` for each address and key. Thread-safe."""

    def __init__(self, engine: EngineContext, zmq_context: zmq.Context[Socket]) -> None:
        self._engine, self._zmq_context = engine, zmq_context
        self._lock, self._is_closed = new_lock(), False
        self._peers: dict[tuple[Address, bytes], Peer] = {}
        self._links: set[Link] = set()  # a failed link stays until nothing on it is pending

    def peers(self) -> list[Peer]:
        return list(self._peers.values())

    def start_connect(self, where: bytes | str, timeout_s: float | None) -> Work:
        work = Promise()
        self._attempt(where, self._engine.timeout(timeout_s), work, _MAX_RETRIES)
        return work

    def check(self) -> bool:
        """Complete the requests that have ended or timed out. Returns whether any is pending."""
        for link in list(self._links):
            link.check()
            if link.failure is not None and not link.exchanges:
                self._links.discard(link)
        return any(link.exchanges for link in list(self._links))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for peer in self.peers():
            peer.close()
        self._engine.client.close()

    def _get_or_create(self, where: bytes | str) -> Peer:
        if isinstance(where, str):
            address, key = Address.resolve(where), b""
        else:
            descriptor = Descriptor.decode(where)
            address, key = descriptor.address, descriptor.key
        with self._lock:
            if self._is_closed:
                raise UsageError(CLOSED)
            peer = self._peers.get((address, key))
            if peer is None or connection_of(peer).link.failure:
                settings = self._engine.settings
                if not (key and address.is_loopback):
                    settings = with_secret(settings)
                network = Network(address, settings, self._zmq_context)
                proof = key or network.token("engine", address)
                connection = Connection(self._engine, network, address, proof, self._forget)
                peer = self._peers[address, key] = Peer(connection)
                self._links.add(connection.link)
                self._engine.signal.raise_()  # in case the link has failed already
        return peer

    def _attempt(self, where: bytes | str, timeout_s: float, work: Promise, retries: int) -> None:
        peer, deadline = self._get_or_create(where), running_s() + timeout_s
        connection = connection_of(peer)

        def retry_or_fail(error: BaseException) -> None:
            # A program that is not an engine disconnects every time. An engine that was dying
            # is gone by the next attempt, or has restarted. So a retry tells the two apart.
            was_dropped = isinstance(error, PeerLostError) and not connection.link.was_refused
            if was_dropped and isinstance(where, str) and retries and not work.done():
                left_s = max(deadline - running_s(), CHECK_INTERVAL_S)
                try:
                    with suppress(UsageError):  # the engine has been closed
                        return self._attempt(peer.address, left_s, work, retries - 1)
                except HixlError as obstacle:  # such as a shortage of file descriptors
                    return work.fail(obstacle)
            return work.fail(_explain_failure(error, where, connection))

        def finish() -> None:
            if error := handshake.error():
                if isinstance(error, StaleHandleError):  # the peer replied, and refused the key
                    peer.close()
                retry_or_fail(error)
            else:
                welcome = handshake.wait()
                peer.name = welcome.name
                connection.finish_handshake(welcome)
                work.succeed(peer)

        if peer.is_connected:
            return work.succeed(peer)
        try:
            handshake = connection.start_handshake(timeout_s)
        except PeerLostError as error:  # the link has failed already
            return retry_or_fail(error)
        return when_done(handshake, finish)

    def _forget(self, failed: Connection) -> None:
        with self._lock:
            peers = self._peers.items()
            self._peers = {key: peer for key, peer in peers if connection_of(peer) is not failed}


def with_secret(settings: Settings) -> Settings:
    return replace(settings, secret=shared_secret(settings.secret))


def _explain_failure(
    error: BaseException, where: bytes | str, connection: Connection
) -> BaseException:
    address = connection.address
    if not isinstance(error, PeerLostError | StaleHandleError):
        return error
    if isinstance(where, str):
        if connection.link.was_refused:
            return PeerLostError(f"nothing listens at {address}")
        return UsageError(
            f"{address} closed the connection: it is not an engine, "
            "or its secret or its encryption setting differs"
        )
    return StaleHandleError(
        f"the descriptor is stale: its engine, at {address}, has closed or restarted, "
        "cannot be reached from here, or has another secret"
    )
