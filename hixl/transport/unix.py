"""Unix sockets between the processes of one user. They keep message bounds and carry descriptors.

An address that begins with a zero byte is abstract: it needs no file, and disappears with its
socket. No file permissions protect such a name, so both ends ask the kernel for the other's user.
Any other address is a path. Its listener may admit other users, and its clients trust whoever can
write to its folder.

A process learns of a peer's death from the end of their connection. A forked child would keep its
parent's connections open, so it closes them all.
"""

import array
import os
import select
import socket
import struct
import time
import weakref
from collections.abc import Collection, Sequence
from contextlib import ExitStack

from hixl.base.clock import running_s
from hixl.base.fork import after_fork
from hixl.errors import HixlError, PeerLostError, WaitTimeoutError

_RETRY_S = 0.02
_MAX_FDS = 4  # in one message
_FD_SPACE = socket.CMSG_LEN(_MAX_FDS * array.array("i").itemsize)
_CLOSE_ON_EXEC = int(socket.MSG_CMSG_CLOEXEC)


class _Socket(socket.socket):
    """Never blocks, whatever `socket.setdefaulttimeout` says. Closes with its last reference."""

    def __init__(self, fileno: int | None = None) -> None:
        super().__init__(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fileno)
        self.setblocking(False)
        _sockets.add(self)

    def __del__(self) -> None:
        if self.fileno() >= 0:  # otherwise `__init__` may have failed
            self.close()


_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
CLOSED: socket.socket = socket.socket.__new__(socket.socket)  # every call on it raises OSError


def bind(address: str) -> socket.socket:
    """Take the address. Connections are refused until the socket listens."""
    with ExitStack() as on_failure:
        bound = on_failure.enter_context(_Socket())
        bound.bind(address)
        on_failure.pop_all()
    return bound


def adopt(other: socket.socket) -> socket.socket:
    """Take over a socket that was created elsewhere."""
    return _Socket(other.detach())


def accept(listener: socket.socket, other_users: Collection[int] = ()) -> socket.socket | None:
    """Return the next connection, or None if its user is not this one or among `other_users`."""
    accepted = adopt(listener.accept()[0])
    return accepted if _is_same_user(accepted) or _peer_ids(accepted)[1] in other_users else None


def connect(address: str, name: str, timeout_s: float) -> socket.socket:
    """Connect to a path, or to a process of this user. `name` is what error messages call it."""
    deadline = running_s() + timeout_s
    try:
        connected = _Socket()
    except OSError as error:
        raise HixlError(f"cannot connect to {name}: {error.strerror}") from None
    while True:
        try:
            connected.connect(address)
            if not address.startswith("\0") or _is_same_user(connected):
                return connected
        except BlockingIOError:  # the listener's queue is full. Unlike TCP, Unix does not wait
            if running_s() > deadline:
                raise WaitTimeoutError(f"{name} did not reply within {timeout_s:g} s") from None
            time.sleep(_RETRY_S)
            continue
        except (OSError, ValueError):
            pass
        connected.close()
        raise PeerLostError(f"{name} is not running")


def send_with_fds(connected: socket.socket, data: bytes, fds: Sequence[int]) -> None:
    attached = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds)
    connected.sendmsg([data], [attached], socket.MSG_NOSIGNAL)


def receive(connected: socket.socket, buffer: memoryview) -> tuple[bytes, Sequence[int]] | None:
    """Return a message and its descriptors, or None if none has come. At the end, raise OSError.

    `socket.recv_fds` ignores its flags, so a program started at that moment would inherit them.
    """
    try:
        nbytes, attachments, _, _ = connected.recvmsg_into([buffer], _FD_SPACE, _CLOSE_ON_EXEC)
    except BlockingIOError:
        return None
    if not nbytes and not attachments:
        raise ConnectionResetError
    return bytes(buffer[:nbytes]), array.array("i", attachments[0][2]) if attachments else ()


def is_disconnected(connected: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connected, select.POLLHUP)
    return bool(poller.poll(0))


def peer_pid(connected: socket.socket) -> int:
    """Return 0 if this PID namespace cannot see the peer."""
    return _peer_ids(connected)[0]


def _is_same_user(connected: socket.socket) -> bool:
    return _peer_ids(connected)[1] == os.geteuid()


def _peer_ids(connected: socket.socket) -> tuple[int, int]:
    credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid


@after_fork
def _reset_after_fork() -> None:
    for inherited in _sockets:
        inherited.close()
