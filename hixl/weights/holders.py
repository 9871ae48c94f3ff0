"""Finding a version on this host. There is no registry: whoever holds a version offers it.

An *offer* is an abstract Unix socket, with the weights and the stamp in its address, that hands a
read-only descriptor to any caller of the same user. The kernel lists such sockets, and removes them
with their process. So a version can be attached for as long as anybody uses it.

The descriptor carries a shared `flock`, which lasts until its last copy and its last mapping are
gone, in whatever process. That is how a publisher knows when it may reuse the memory.
"""

import errno
import hashlib
import os
import re
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hixl.errors import HixlError
from hixl.transport import unix
from hixl.weights.manifest import Manifest

_ANSWER_S = 0.5  # after this, the next holder is asked


class Holder(NamedTuple):
    key: str  # a digest of the name
    stamp: int
    address: str


class Offer:
    """Owns a version's descriptor, and offers it until `withdraw`."""

    def __init__(self, fd: int) -> None:
        try:
            self.manifest, self.start = Manifest.read(fd)
            listener = claim(self.manifest.name, f"{self.manifest.stamp}/{secrets.token_hex(6)}")
            assert listener is not None
        except BaseException:
            os.close(fd)
            raise
        self.fd, self._listener = fd, listener
        listener.listen(socket.SOMAXCONN)
        self._thread = threading.Thread(target=self._serve, name="hixl-weights", daemon=True)
        self._thread.start()

    def withdraw(self) -> None:
        """Never blocks, so the garbage collector may call it."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.withdraw()
        self._thread.join()

    def _serve(self) -> None:
        for caller in unix.callers(self._listener):
            with caller, suppress(OSError):
                socket.send_fds(caller, [b"w"], [self.fd])
        self._listener.close()
        os.close(self.fd)


def claim(name: str, role: str) -> socket.socket | None:
    """A role that one process of this host has at a time, until it closes the socket or dies."""
    try:
        holder = unix.bind(f"\0{_prefix()}{key_of(name)}/{role}")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return holder


def key_of(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def scan() -> list[Holder]:
    """Newest first."""
    pattern = rf" @({_prefix()}([0-9a-f]{{32}})/([0-9]{{1,19}})/[0-9a-f]+)$"
    found = set(re.findall(pattern, _socket_table(), re.MULTILINE))
    holders = (Holder(key, int(stamp), address) for address, key, stamp in found)
    return sorted(holders, key=lambda holder: -holder.stamp)


def has_publisher(name: str) -> bool:
    return f" @{_prefix()}{key_of(name)}/publisher\n" in _socket_table()


def obtain(name: str, stamps: range) -> int | None:
    """A descriptor of the newest version among `stamps`, if there is one.

    Raises `TimeoutError` if its holders are all stalled: an older version would be no answer.
    """
    key, asked, stalled = key_of(name), set[Holder](), 0

    def candidates() -> Iterator[Holder]:
        return (h for h in scan() if h.key == key and h.stamp in stamps and h not in asked)

    # Looks afresh each time, since a holder that is gone may have been replaced by a newer one.
    while (holder := next(candidates(), None)) and holder.stamp >= stalled:
        asked.add(holder)
        try:
            if (fd := ask(holder)) is not None:
                return fd
        except TimeoutError:
            stalled = holder.stamp
    if stalled:
        raise TimeoutError
    return None


def ask(holder: Holder) -> int | None:
    """None if it is gone, or is another user's."""
    try:
        with unix.dial(f"\0{holder.address}", _ANSWER_S) as line:
            data, fds = unix.receive(line, 1, 1)
    except ConnectionError:
        return None
    if data and not fds:
        raise HixlError("this process has too many open files to attach weights")
    return fds[0] if fds else None


def describe(holder: Holder) -> Manifest | None:
    """None if it is gone or stalled."""
    with suppress(TimeoutError):
        if (fd := ask(holder)) is not None:
            try:
                return Manifest.read(fd)[0]
            finally:
                os.close(fd)
    return None


def _prefix() -> str:
    return f"hixl-weights/{os.geteuid()}/"


def _socket_table() -> str:
    return Path("/proc/net/unix").read_text(errors="replace")
