"""Finding a version of the weights on this host. There is no registry: every holder offers it.

An *offer* is an abstract Unix socket whose address contains a digest of the weights' name and the
version's timestamp. It sends a read-only file descriptor to any process of the same user. The
kernel lists such sockets and removes them with their process, so a version can be attached for as
long as any process uses it.

The descriptor carries a shared `flock`, which lasts until its last copy and its last mapping are
gone, in all processes. That is how a publisher knows when it may reuse the memory.
"""

import errno
import hashlib
import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hixl import rpc
from hixl.errors import PeerLostError, WaitTimeoutError
from hixl.transport import unix
from hixl.weights.manifest import Manifest
from hixl.weights.memory import Copy

_ANSWER_S = 0.5  # after this, the next holder is asked


class Holder(NamedTuple):
    key: str  # a digest of the name
    stamp: int
    address: str


class GetVersion(rpc.Request[rpc.WithFds]):
    """Asks a holder for the descriptor of its version."""


class Offer:
    """Offers a version until `withdraw` or `close`.

    Args:
        copy: The version.
        bound: A socket from `claim`. Then only those that ask for its role get the version.
    """

    def __init__(self, copy: Copy, bound: socket.socket | None = None) -> None:
        self._copy: Copy | None = copy
        self._endpoint = rpc.Endpoint("weights", {GetVersion: self._get_version})
        bound = bound or claim(copy.manifest.name, f"{copy.manifest.stamp}/{secrets.token_hex(6)}")
        assert bound is not None
        self._reactor = rpc.current_reactor()
        self._endpoint.listen_unix(bound)

    def withdraw(self) -> None:
        """Like `close`, but never blocks, so the garbage collector may call it."""
        self._copy = None
        self._reactor.call_soon(self._endpoint.close)

    def close(self) -> None:
        self._copy = None
        self._reactor.submit(self._endpoint.close).wait()

    def _get_version(self, reader: rpc.Connection, request: GetVersion) -> rpc.WithFds:
        if (copy := self._copy) is None:
            raise PeerLostError("the holder has let go of the version")
        try:
            return rpc.WithFds([os.dup(copy.fd)])
        except OSError as error:  # the reader treats this holder as stalled, and asks the next
            raise WaitTimeoutError(f"the holder cannot reply now: {error.strerror}") from None


def claim(name: str, role: str) -> socket.socket | None:
    """Take a role that only one process of this host can have, until it closes the socket."""
    try:
        holder = unix.bind(address_of(name, role))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return holder


def address_of(name: str, role: str) -> str:
    return f"\0{_prefix()}{key_of(name)}/{role}"


def host_id() -> str:
    """The same for all processes that can find each other's offers."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}/{_prefix()}"


def key_of(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def scan() -> list[Holder]:
    """List the holders of all weights on this host, newest version first."""
    pattern = rf" @({_prefix()}([0-9a-f]{{32}})/([0-9]{{1,19}})/[0-9a-f]+)$"
    found = set(re.findall(pattern, _socket_table(), re.MULTILINE))
    holders = (Holder(key, int(stamp), address) for address, key, stamp in found)
    return sorted(holders, key=lambda holder: -holder.stamp)


def keys_with_publisher() -> set[str]:
    return set(re.findall(rf" @{_prefix()}([0-9a-f]{{32}})/publisher\n", _socket_table()))


def obtain(name: str, stamps: range) -> int | None:
    """Return a descriptor of the newest version among `stamps`, if there is one.

    Raises `TimeoutError` if none of its holders answers, since an older version would be wrong.
    """
    key, asked, stalled = key_of(name), set[Holder](), 0

    def candidates() -> Iterator[Holder]:
        return (h for h in scan() if h.key == key and h.stamp in stamps and h not in asked)

    # Scans again each time, since a holder that is gone may have been replaced by a newer one.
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
    """Return the holder's descriptor, or None if the holder is gone or is another user's."""
    return ask_at(f"\0{holder.address}")


def ask_at(address: str) -> int | None:
    """Like `ask`, for the offer at an address."""
    try:
        connection = rpc.BlockingConnection(address, "the holder", _ANSWER_S)
        return connection.call(GetVersion(), _ANSWER_S).fds[0]
    except PeerLostError:
        return None


def describe(holder: Holder) -> Manifest | None:
    """Return the holder's manifest, or None if it is gone or does not reply."""
    with suppress(TimeoutError):
        if (fd := ask(holder)) is not None:
            try:
                return Manifest.read(fd)[0]
            finally:
                os.close(fd)
    return None


def newest_manifest(name: str) -> Manifest | None:
    key = key_of(name)
    return next(filter(None, (describe(each) for each in scan() if each.key == key)), None)


def _prefix() -> str:
    return f"hixl-weights/{os.geteuid()}/"


def _socket_table() -> str:
    return Path("/proc/net/unix").read_text(errors="replace")
