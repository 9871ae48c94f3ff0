"""A client-only connection to a Unix socket, on which each caller reads its own reply.

It needs no thread, and saves the two thread switches of a reply that passes through the reactor.
"""

import itertools
import select
import threading
from collections.abc import Sequence
from functools import partial

import msgspec

from hixl._native import CHECK_INTERVAL_S
from hixl.base import codec
from hixl.base.clock import running_s, wait_in_steps
from hixl.errors import HixlError, PeerLostError
from hixl.rpc import messages
from hixl.rpc.connection import send_frame, timeout_error
from hixl.rpc.messages import Frame, Message, Reply, Request
from hixl.rpc.unix_socket import UnixSocket, new_receive_buffer
from hixl.transport import unix

_Reply = tuple[str, msgspec.Raw, Sequence[int]]  # a frame's kind and body, and its descriptors


class BlockingConnection:
    """Thread-safe: calls run one at a time. The connection closes with its last reference.

    Args:
        address: The server's Unix address.
        name: The server, as error messages call it.
        timeout_s: How long to wait for room in the server's queue of new connections.

    Raises:
        PeerLostError: No process of this user listens at the address.
        WaitTimeoutError: The server's queue stayed full.
    """

    def __init__(self, address: str, name: str, timeout_s: float) -> None:
        self.name = name
        self._socket = UnixSocket(unix.connect(address, name, timeout_s))
        self.pid = unix.peer_pid(self._socket.raw)
        self._buffer = new_receive_buffer()
        self._serials = itertools.count(1)
        self._lock = threading.RLock()  # a signal handler may call during another call
        self._replies: dict[int, _Reply | None] = {}  # of the calls that are in progress

    def fileno(self) -> int:
        return self._socket.raw.fileno()

    def is_lost(self) -> bool:
        return unix.is_disconnected(self._socket.raw)

    def notify(self, message: Message) -> None:
        """Send a message that has no reply. Never blocks, so the garbage collector may call it."""
        send_frame(self._socket, type(message).__name__, 0, message)

    def call(self, request: Request[Reply], timeout_s: float) -> Reply:
        """Return the reply, or raise the handler's error.

        `timeout_s` includes the wait for other threads' calls.
        """
        deadline, serial = running_s() + timeout_s, next(self._serials)
        frame = None
        try:
            acquire = self._lock.acquire
            if acquire(False) or wait_in_steps(partial(acquire, True), timeout_s):
                self._replies[serial] = None
                # Requests must not pile up behind a server that has stopped reading.
                while self._socket.unsent and self._read_until(deadline):
                    pass
                if not self._socket.unsent or running_s() < deadline:
                    send_frame(self._socket, type(request).__name__, serial, request)
                while (frame := self._replies[serial]) is None and self._read_until(deadline):
                    pass
        finally:
            try:  # noqa: SIM105  (this is the pool's hot path)
                self._lock.release()
            except RuntimeError:  # not acquired. A flag for that could be wrong after Ctrl-C
                pass
            if self._replies.pop(serial, True) is None:
                send_frame(self._socket, messages.CANCEL, serial)
        if frame is None:
            raise timeout_error(self.name, timeout_s)
        kind, body, fds = frame
        if kind == messages.ERROR:
            raise messages.decode_error(body)
        reply: Reply = messages.decode_body(body, messages.reply_type(type(request)), fds)
        return reply

    def _read_until(self, deadline: float) -> bool:
        """Wait for one frame, for up to one check interval. Returns False at the deadline."""
        raw, poller, left_s = self._socket.raw, select.poll(), deadline - running_s()
        # In a signal handler, the interrupted call may have a frame in the usual buffer.
        buffer = self._buffer if len(self._replies) == 1 else new_receive_buffer()
        try:
            poller.register(raw, select.POLLIN)
            if not poller.poll(1000 * max(0, min(left_s, CHECK_INTERVAL_S))):
                return left_s > 0
            if received := unix.receive(raw, buffer):
                kind, serial, body = codec.decode(received[0], Frame)
                if serial in self._replies:
                    self._replies[serial] = kind, body, received[1]
                else:  # its caller timed out or was interrupted
                    messages.close_all(received[1])
        except (OSError, ValueError, HixlError):  # ValueError: a forked child has closed the socket
            raise PeerLostError(f"{self.name} has closed or died") from None
        return True
