"""The inside of a pool's client: reconnecting, its tenant's keys, and the simple requests."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hixl import rpc
from hixl.errors import PeerLostError, UsageError
from kvpool.keys import VERSION_BYTES, as_version, digest
from kvpool.pool import messages
from kvpool.pool.addresses import has_port
from kvpool.pool.connection import Connection, LocalConnection
from kvpool.pool.messages import MAX_KEYS
from kvpool.pool.network_connection import NetworkConnection
from kvpool.pool.tenants import check_name

_log = logging.getLogger("hixl")


class Session:
    """A connection that is made when it is needed, and again after a fork or the pool's restart.

    Its methods take keys and versions as the pool gets them: see `tenant_keys`.
    """

    def __init__(self, address: str, timeout_s: float, tenant: str, is_local: bool = False) -> None:
        """Once the address has been a local name, or with `is_local`, it stays one."""
        self.address, self.timeout_s, self.tenant = address, timeout_s, check_name(tenant)
        self._connections: dict[int, Connection] = {}  # by pid, so a forked child makes its own
        self._closed, self._is_local = False, is_local

    @property
    def has_lost_pool(self) -> bool:
        connection = self._connections.get(os.getpid())
        return connection is None or connection.is_lost()

    def open(self) -> Connection:
        """Make a new connection. Unlike `connect`, it raises the pool's refusal as it is."""
        try:
            connection: Connection = LocalConnection(self.address, self.timeout_s, self.tenant)
            self._is_local = True
        except PeerLostError:
            if self._is_local or not has_port(self.address):
                raise
            connection = NetworkConnection(self.address, self.timeout_s, self.tenant)
        self.tenant = connection.info.tenant
        # If several threads reconnect together, all use the first connection: leases end with it.
        return self._connections.setdefault(os.getpid(), connection)

    def another(self) -> "Session":
        """Return a session of the same pool and tenant, which will have its own connection."""
        return Session(self.address, self.timeout_s, self.tenant, self._is_local)

    def check_open(self) -> None:
        if self._closed:
            raise UsageError("the client is closed")

    def connect(self) -> Connection:
        self.check_open()
        if (connection := self._drop_if_lost()) is not None:
            return connection
        try:
            return self.open()
        except UsageError as error:  # a pool that is ending can look like another program
            raise PeerLostError(str(error)) from None

    def close(self) -> None:
        self._closed = True
        self._connections.clear()

    @contextmanager
    def suppress_lost_pool(self) -> Iterator[None]:
        was_connected = bool(self._connections)
        try:
            yield
        except PeerLostError as error:
            if was_connected:
                _log.warning("hixl: %s; every key misses until a pool runs there again", error)
            self._drop_if_lost()

    def lookup(self, keys: list[bytes]) -> int:
        count = 0
        with self.suppress_lost_pool():
            for start, joined in split_batch(keys):
                if count == start:
                    count += self.connect().call(messages.Lookup(joined))
        return count

    def ask(
        self, keys: list[bytes], request: Callable[[bytes], rpc.Request[list[bool]]]
    ) -> list[bool]:
        """Send a request that has an answer for each key. If the pool is lost, that is False."""
        answers: list[bool] = []
        with self.suppress_lost_pool():
            for _, joined in split_batch(keys):
                answers += self.connect().call(request(joined))
        return answers + [False] * (len(keys) - len(answers))

    def remove(self, keys: list[bytes]) -> list[bool]:
        were_held, failure = [], None
        for _, joined in split_batch(keys):
            try:
                were_held += self.connect().call(messages.Remove(joined))
            except PeerLostError as error:  # the later keys can still be removed on this host
                failure = str(error)
        if failure is not None:
            raise PeerLostError(failure)
        return were_held

    def _drop_if_lost(self) -> Connection | None:
        """Return this process's connection if it is open."""
        connection = self._connections.get(pid := os.getpid())
        if connection is not None and not connection.is_lost():
            return connection
        if self._connections.get(pid) is connection:  # unless another thread has replaced it
            self._connections.clear()
        return None


def tenant_keys(tenant: str, keys: list[bytes]) -> list[bytes]:
    """Mix a tenant's name into keys, so that no other tenant has the same."""
    name = tenant.encode()
    return [digest(key + name, b"tenant") for key in keys] if tenant else keys


def tenant_version(tenant: str, version: str | int) -> bytes:
    plain = as_version(version)
    return digest(plain + tenant.encode(), b"tenant", VERSION_BYTES) if tenant else plain


def split_batch(keys: list[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield the position of each request's first key, and its keys joined."""
    for start in range(0, len(keys), MAX_KEYS):
        yield start, b"".join(keys[start : start + MAX_KEYS])
