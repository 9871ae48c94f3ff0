"""A client's connection to a pool on another host. The bytes move through an engine.

The pool gives each connection a region of its own, and closes that region before it releases the
connection's holds. So a read that succeeds has seen pinned values, and a late write hits nothing.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from hixl import Engine, Transfer, rpc
from hixl.base.arrays import Array, memory_at
from hixl.base.fork import after_fork
from hixl.base.settings import Settings
from hixl.errors import AbortedError, HixlError, PeerLostError, StaleHandleError, UsageError
from hixl.transport.addresses import LOOPBACK, Address
from hixl.transport.secret import has_shared_secret
from kvpool.pool.connection import Connection
from kvpool.pool.messages import OpenMemory

_Reply = TypeVar("_Reply")

_CANCEL_WAIT_S = 0.1

_shared: dict[object, tuple[rpc.Endpoint, Engine]] = {}  # by the settings that they depend on
_lock = threading.Lock()


class NetworkConnection(Connection):
    _pool: rpc.Connection

    def __init__(self, address: str, timeout_s: float, tenant: str) -> None:
        super().__init__(timeout_s)
        settings, missing = Settings.from_environment(), f"no pool is running at {address!r}"
        if not has_shared_secret(settings.secret):
            raise PeerLostError(f"{missing} on this host; one on the network needs HIXL_SECRET")
        try:
            resolved = Address.resolve(address)
        except UsageError as error:
            raise PeerLostError(f"{missing}: {error}") from None
        endpoint, self._engine = _endpoint_and_engine(settings)
        self._pool = endpoint.connect_separately(resolved, "the pool")
        self._close = weakref.finalize(self, self._pool.close)
        try:
            opened = self.call(OpenMemory(tenant))
            self._region = self._engine.open(opened.region, timeout_s=timeout_s)
        except (PeerLostError, StaleHandleError) as error:
            raise PeerLostError(f"{missing}: {error}") from None
        self.info = opened.info

    def is_lost(self) -> bool:
        return self._pool.failure is not None or not self._close.alive

    def notify(self, message: rpc.Message) -> None:
        if self._close.alive:  # after a failed write, only the connection's end may free its drafts
            super().notify(message)

    def call(self, request: rpc.Request[_Reply]) -> _Reply:
        try:
            return super().call(request)
        except AbortedError as error:  # another thread's transfer has failed
            raise PeerLostError(str(error)) from None

    def read(self, addresses: Array, offsets: Array, lengths: Array) -> None:
        self._transfer(self._engine.read, addresses, offsets, lengths)

    def write(self, addresses: Array, offsets: Array, lengths: Array) -> None:
        self._transfer(self._engine.write, addresses, offsets, lengths)

    def views(self, offsets: Array, sizes: Array) -> list[Array]:
        copies = [np.empty(nbytes, np.uint8) for nbytes in sizes]
        self.read(np.array([each.ctypes.data for each in copies], np.int64), offsets, sizes)
        for each in copies:
            each.flags.writeable = False
        return copies

    def _transfer(
        self, start: Callable[..., Transfer], addresses: Array, offsets: Array, lengths: Array
    ) -> None:
        addresses, offsets, lengths = (each[lengths > 0] for each in (addresses, offsets, lengths))
        if not lengths.size:
            return
        first, transfer = int(addresses.min()), None
        local = memory_at(first, int((addresses + lengths).max()) - first)
        try:
            blocks = local, addresses - first, self._region, offsets, lengths
            (transfer := start(*blocks, timeout_s=self._timeout_s)).wait()
        except BaseException as error:
            self._close()
            if transfer is not None:
                with suppress(HixlError):
                    transfer.cancel(_CANCEL_WAIT_S)
            if isinstance(error, StaleHandleError):
                raise PeerLostError(f"{self._pool.name} has disconnected this client") from None
            raise


def _endpoint_and_engine(settings: Settings) -> tuple[rpc.Endpoint, Engine]:
    """All connections of a process share these. The engine has no region for others to open."""
    key = settings.secret, settings.config_home, settings.transport, settings.encrypt
    with _lock:
        if key not in _shared:
            _shared[key] = (
                rpc.Endpoint("pool", {}, settings=settings),
                Engine(listen=f"{LOOPBACK}:0"),
            )
        return _shared[key]


@after_fork
def _reset_after_fork() -> None:
    global _lock
    _shared.clear()
    _lock = threading.Lock()
