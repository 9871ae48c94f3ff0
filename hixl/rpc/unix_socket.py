"""RPC frames over Unix sockets, which also carry file descriptors."""

import errno
import socket
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from hixl.base.units import KiB
from hixl.errors import HixlError, PeerLostError
from hixl.rpc.connection import Connection
from hixl.rpc.messages import close_all
from hixl.rpc.reactor import Reactor, current_reactor
from hixl.transport import unix

MAX_FRAME_BYTES = 192 * KiB  # below the kernel's default limit for one packet
_MAX_UNSENT = 16  # replies, beyond those in the kernel's buffer
_RETRY_S = 0.01
_TEMPORARY = errno.EAGAIN, errno.ENOBUFS, errno.ENOMEM, errno.ETOOMANYREFS


def new_receive_buffer() -> memoryview:
    return np.empty(MAX_FRAME_BYTES, np.uint8).data  # its pages cost nothing until they are used


_reactor_buffer = new_receive_buffer()


class UnixSocket:
    """The sending side. It takes no lock, so the garbage collector may send."""

    max_frame_bytes = MAX_FRAME_BYTES

    def __init__(self, raw: socket.socket) -> None:
        self.raw = raw
        self.unsent: deque[tuple[bytes, Sequence[int]]] = deque()
        self._is_retry_due = False

    def send(self, frame: bytes, fds: Sequence[int]) -> None:
        if self.unsent or not self._try_to_send(frame, fds):
            self.unsent.append((frame, fds))
            self._retry_later()

    def close(self, reason: HixlError) -> None:
        with suppress(OSError):
            self.raw.shutdown(socket.SHUT_RDWR)
        self.raw = unix.CLOSED  # the descriptor closes once no other thread is sending on it

    def _try_to_send(self, frame: bytes, fds: Sequence[int]) -> bool:
        """Returns False if the kernel has no room for it now. Other errors mean a lost peer."""
        raw = self.raw
        try:
            if fds:
                unix.send_with_fds(raw, frame, fds)
            else:
                raw.send(frame, socket.MSG_NOSIGNAL)
        except OSError as error:
            if error.errno in _TEMPORARY:
                return False
        close_all(fds)
        return True

    def _retry_later(self) -> None:
        if not self._is_retry_due:
            reactor, self._is_retry_due = current_reactor(), True
            reactor.call_later(_RETRY_S, self._retry)

    def _retry(self) -> None:
        self._is_retry_due = False
        while self.unsent and self._try_to_send(*self.unsent[0]):
            self.unsent.popleft()
        if self.unsent:
            self._retry_later()


class WatchedUnixSocket(UnixSocket):
    """A socket that the reactor reads.

    A server stops reading from a client that is too far ahead. Disconnecting it instead would
    release memory that the client may still be using.
    """

    def __init__(self, reactor: Reactor, raw: socket.socket, *, is_server: bool) -> None:
        super().__init__(raw)
        self._reactor, self._fd, self._is_server = reactor, raw.fileno(), is_server

    def start(self, connection: Connection) -> None:
        if connection.failure is None:
            self._reactor.watch(self._fd, partial(self._read, connection))

    def close(self, reason: HixlError) -> None:
        self._reactor.unwatch(self._fd)
        super().close(reason)

    def _read(self, connection: Connection) -> None:
        if self._is_server and (len(self.unsent) > _MAX_UNSENT or connection.is_queue_full):
            self._reactor.unwatch(self._fd)
            self._reactor.call_later(_RETRY_S, partial(self.start, connection))
            return None
        try:
            received = unix.receive(self.raw, _reactor_buffer)
        except OSError:
            return connection.end(PeerLostError(f"{connection.name} has closed or died"))
        return connection.receive(*received) if received else None


class UnixListener:
    """Accepts this user and `other_users`. Create and close it on the reactor's thread."""

    def __init__(
        self,
        reactor: Reactor,
        bound: socket.socket,
        on_accepted: Callable[[socket.socket], object],
        other_users: Collection[int],
    ) -> None:
        self._reactor, self._socket, self._on_accepted = reactor, bound, on_accepted
        self._other_users = other_users
        bound.listen(socket.SOMAXCONN)
        self._watch()

    def close(self) -> None:
        self._reactor.unwatch(self._socket.fileno())
        self._socket.close()

    def _watch(self) -> None:
        if self._socket.fileno() >= 0:
            self._reactor.watch(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            accepted = unix.accept(self._socket, self._other_users)
        except OSError:  # out of descriptors: the client stays queued until one is free
            self._reactor.unwatch(self._socket.fileno())
            self._reactor.call_later(_RETRY_S, self._watch)
            return
        if accepted is not None:
            self._on_accepted(accepted)
