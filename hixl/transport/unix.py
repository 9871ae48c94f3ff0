"""Unix sockets between the processes of one user. They keep message bounds, and carry descriptors.

An address begins with a zero byte, so it is abstract: it needs no file, and ends with its socket.
No permissions guard such a name, so both ends ask the kernel who the other is. None of these
sockets takes its timeout from `socket.setdefaulttimeout`.

The end of a line is how one process learns that another has died. So a forked child, which would
keep its parent's lines open, closes them all.
"""

import array
import errno
import os
import select
import socket
import struct
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack

from hixl.base.fork import after_fork

LONGEST_S = 1e6  # that a socket accepts as its timeout
_RETRY_S = 0.02
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def bind(address: str) -> socket.socket:
    """Hold the name. Callers are refused until the socket listens."""
    with ExitStack() as on_failure:
        holder = on_failure.enter_context(_new_socket())
        holder.settimeout(None)  # only a blocking accept learns of a shutdown
        holder.bind(address)
        on_failure.pop_all()
    return holder


def listen(address: str) -> socket.socket:
    listener = bind(address)
    listener.listen(socket.SOMAXCONN)
    return listener


def accept(listener: socket.socket) -> socket.socket | None:
    """The next caller, unless it is another user's."""
    caller, _ = listener.accept()
    _sockets.add(caller)
    if not _is_same_user(caller):
        caller.close()
        return None
    caller.settimeout(None)
    return caller


def callers(listener: socket.socket) -> Iterator[socket.socket]:
    """All of this user's, until the listener is shut down."""
    while True:
        try:
            caller = accept(listener)
        except OSError as error:
            if error.errno == errno.EINVAL:
                return
            time.sleep(_RETRY_S)  # out of descriptors: the caller stays queued until one is free
        else:
            if caller is not None:
                yield caller


def dial(address: str, timeout_s: float) -> socket.socket:
    """A line with that timeout. `ConnectionError` means that nobody of this user listens there."""
    deadline = time.monotonic() + timeout_s
    with ExitStack() as on_failure:
        line = on_failure.enter_context(_new_socket())
        line.settimeout(min(timeout_s, LONGEST_S))
        while not _connect(line, address):
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(_RETRY_S)
        if not _is_same_user(line):
            raise ConnectionRefusedError
        on_failure.pop_all()
    return line


def receive(line: socket.socket, nbytes: int, num_fds: int) -> tuple[bytes, list[int]]:
    """A message and its descriptors, less any that this process has no room for.

    Python's own `recv_fds` ignores its flags, so a program started just then would inherit them.
    """
    fds = array.array("i")
    room = socket.CMSG_LEN(num_fds * fds.itemsize)
    data, attachments, _, _ = line.recvmsg(nbytes, room, socket.MSG_CMSG_CLOEXEC)
    for level, kind, attached in attachments:
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            fds.frombytes(attached)
    return data, list(fds)


def has_hung_up(line: socket.socket) -> bool:
    poller = select.poll()
    poller.register(line, select.POLLHUP)
    return bool(poller.poll(0))


def peer_pid(line: socket.socket) -> int:
    """0 if this PID namespace cannot see it."""
    return _peer_ids(line)[0]


def _new_socket() -> socket.socket:
    created = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    _sockets.add(created)
    return created


def _connect(line: socket.socket, address: str) -> bool:
    """False while the listener's queue is full: unlike TCP's, this call does not wait for room."""
    try:
        line.connect(address)
    except BlockingIOError:
        return False
    except (OSError, ValueError):
        raise ConnectionRefusedError from None
    return True


def _is_same_user(line: socket.socket) -> bool:
    return _peer_ids(line)[1] == os.geteuid()


def _peer_ids(line: socket.socket) -> tuple[int, int]:
    pid, uid, _ = struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


@after_fork
def _reset_after_fork() -> None:
    for inherited in _sockets:
        inherited.close()
