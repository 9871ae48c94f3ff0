"""`Peer` and `RemoteRegion`: another engine and its memory, as this process sees them."""

import weakref
from typing import Any

from hixl.base.closable import Closable
from hixl.engine.connection import Connection, OpenedRegion
from hixl.engine.messages import as_name
from hixl.engine.transfer import Transfer
from hixl.errors import UsageError


class Peer(Closable):
    """A connection to another engine. Get one from `Engine.connect` or `RemoteRegion.peer`.

    Attributes:
        name: The name of the other engine.
        address: The `HOST:PORT` on which the other engine listens.
    """

    def __init__(self, connection: Connection) -> None:
        self.name = ""  # the connector sets it after the handshake
        self.address = str(connection.address)
        self._connection = connection

    def __repr__(self) -> str:
        state = "connected" if self.is_connected else "disconnected"
        return f"<hixl.Peer {self.name!r} at {self.address}, {state}>"

    @property
    def is_connected(self) -> bool:
        """False once the connection has been closed or lost. It never becomes True again."""
        return self._connection.welcome is not None and self._connection.link.failure is None

    def open(self, name: str, *, timeout_s: float | None = None) -> "RemoteRegion":
        """Open the region that the peer most recently registered under a name.

        Args:
            name: The `name` that the peer gave to `Engine.register`.
            timeout_s: How long to wait for each reply, in seconds. The default is the engine's
                timeout.

        Returns:
            The region, to pass to `Engine.read` and `Engine.write`.

        Raises:
            StaleHandleError: The peer has no region of that name.
            PeerLostError: The peer has closed, died or become unreachable.
            AbortedError: This process has closed the connection.
            WaitTimeoutError: The peer did not reply in time.
        """
        return RemoteRegion(self, self._connection.open(0, as_name(name), timeout_s))

    def notify(self, message: bytes | str, *, timeout_s: float | None = None) -> Transfer:
        """Put a message in the peer's inbox. Messages arrive in the order of the calls.

        Args:
            message: At most 256 KiB. Text is sent as UTF-8.
            timeout_s: The delivery fails after this many seconds. The default is the engine's
                timeout.

        Returns:
            A handle that is done when the message is in the inbox. It fails with `QueueFullError`
            if the inbox is full. Cancelling it cannot recall a message that has been sent.

        Raises:
            UsageError: The message is too long, or is neither bytes nor text.
            QueueFullError: Too many requests are already waiting for this peer.
            PeerLostError: The peer has closed, died or become unreachable.
            AbortedError: This process has closed the connection.
        """
        return self._connection.notify(message, timeout_s)

    def close(self) -> None:
        """Disconnect. Idempotent.

        Pending transfers fail with `AbortedError`, and the peer's opened regions become unusable.
        """
        self._connection.close()


class RemoteRegion(Closable):
    """A region of a peer. Get one from `Engine.open` or `Peer.open`.

    Attributes:
        peer: The connection to the engine that registered the region.
        nbytes: The size of the region, in bytes.
        writable: Whether this process may write the region.
        path: How the bytes move: `"mapped"` (shared memory), `"process_vm"` (the kernel copies
            between the processes) or `"zmq"` (a socket).
    """

    def __init__(self, peer: Peer, opened: OpenedRegion) -> None:
        self.peer, self._opened = peer, opened
        self.nbytes, self.writable, self.path = opened.nbytes, opened.writable, opened.path
        opened.on_window_dropped = weakref.WeakMethod(self._drop_window)
        self._remote_window = opened.window  # native/engine/bind_transfer.cpp reads this

    def __repr__(self) -> str:
        return f"<hixl.RemoteRegion of {self.nbytes} bytes at {self.peer.name!r}, by {self.path}>"

    def close(self) -> None:
        """Release the region, and fail its running transfers. The connection stays. Idempotent."""
        self._opened.close()

    def __reduce__(self) -> Any:
        raise UsageError("a remote region cannot be pickled; send the descriptor, and open that")

    def _drop_window(self) -> None:
        self._remote_window = None


def connection_of(peer: Peer) -> Connection:
    """Get the peer's internal state."""
    return peer._connection  # noqa: SLF001


def opened_region_of(remote: RemoteRegion) -> OpenedRegion:
    """Get the remote region's internal state."""
    return remote._opened  # noqa: SLF001


def is_known_stale(remote: RemoteRegion) -> bool:
    """Whether a local peer has deregistered the region. Over a socket, only a transfer can tell."""
    window = opened_region_of(remote).window
    return window is not None and not window.gate.is_open()
