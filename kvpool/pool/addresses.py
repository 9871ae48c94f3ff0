"""A pool's addresses on its host: a name, or the path of a socket file."""

import errno
import fcntl
import os
import pwd
import socket
import stat
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from typing import BinaryIO

from hixl.base.fork import after_fork
from hixl.errors import UsageError
from hixl.transport import unix

MAX_NAME_BYTES = 64
MAX_PATH_BYTES = 107  # Linux's limit

_lock_files: set[BinaryIO] = set()


def is_path(address: str) -> bool:
    return address.startswith(("/", "./"))


def has_port(address: str) -> bool:
    """Whether a name could also be the `HOST:PORT` of a pool on the network."""
    host, _, port = address.rpartition(":")
    return bool(host) and "/" not in host and port.isdecimal()


def socket_name(address: str) -> str:
    """Return the Unix socket of a pool. Each user has separate names, but paths are shared."""
    if isinstance(address, str) and address.isprintable():
        if is_path(address) and len(address.encode()) <= MAX_PATH_BYTES:
            return address
        if 0 < len(address.encode()) <= MAX_NAME_BYTES:
            return f"\0hixl-pool/{os.geteuid()}/{address}"
    limits = f"text of 1 to {MAX_NAME_BYTES} bytes, or a path of up to {MAX_PATH_BYTES}"
    raise UsageError(f"a pool's address must be {limits}, unlike {address!r}")


def user_ids(users: Iterable[int | str]) -> set[int]:
    if isinstance(users, str | int):
        raise UsageError(f"users must be a list; for one user, pass [{users!r}]")
    try:
        return {int(it) if str(it).isdecimal() else pwd.getpwnam(str(it)).pw_uid for it in users}
    except (KeyError, ValueError) as error:
        raise UsageError(f"a user is not known on this host ({error}); give its id") from None


def bind(address: str, other_users: Collection[int], owner: ExitStack) -> socket.socket:
    """Take an address until `owner` closes. The socket file of a pool that has died is replaced."""
    name = socket_name(address)
    if other_users and not is_path(address):
        raise UsageError(f"other users can connect only to a path, not to the name {address!r}")
    try:
        if not is_path(address):
            return owner.enter_context(unix.bind(name))
        _lock(f"{address}.lock", owner)
        with suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(address).st_mode):
                raise UsageError(f"{address} exists, and is not a socket")
            os.unlink(address)
        bound = owner.enter_context(unix.bind(name))
        owner.callback(_remove, os.path.abspath(address))
        os.chmod(address, 0o666 if other_users else 0o600)  # the pool checks each client's user
        return bound
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EWOULDBLOCK):
            raise UsageError(f"a pool is already running at {address!r}") from None
        if not is_path(address):
            raise
        raise UsageError(f"cannot listen at {address}: {error.strerror}") from None


def _lock(path: str, owner: ExitStack) -> None:
    """A socket file outlives its process, and refuses connections also while its pool starts."""
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb")
    fcntl.flock(owner.enter_context(file), fcntl.LOCK_EX | fcntl.LOCK_NB)
    _lock_files.add(file)
    owner.callback(_lock_files.discard, file)


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


@after_fork
def _reset_after_fork() -> None:
    while _lock_files:
        _lock_files.pop().close()
