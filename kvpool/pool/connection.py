"""A client's connection to one pool process, and its access to that pool's memory."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from hixl import rpc
from hixl._native import copy_addresses
from hixl.base.arrays import Array
from hixl.base.segment import Segment
from hixl.errors import PeerLostError
from kvpool.pool.addresses import is_path, socket_name
from kvpool.pool.messages import MapMemory, PoolInfo, Release

_Reply = TypeVar("_Reply")


class Connection:
    """It closes with its last reference, so pins cannot end while a thread still uses them.

    `read` and `write` take the pieces' addresses in this process, offsets in the pool and lengths.
    """

    info: PoolInfo
    _pool: rpc.BlockingConnection | rpc.Connection

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self.hold_numbers = timeout_s, itertools.count()

    def is_lost(self) -> bool:
        raise NotImplementedError

    def read(self, addresses: Array, offsets: Array, lengths: Array) -> None:
        raise NotImplementedError

    def write(self, addresses: Array, offsets: Array, lengths: Array) -> None:
        raise NotImplementedError

    def views(self, offsets: Array, sizes: Array) -> list[Array]:
        """Return pinned values as read-only bytes."""
        raise NotImplementedError

    def call(self, request: rpc.Request[_Reply]) -> _Reply:
        return self._pool.call(request, self._timeout_s)

    def notify(self, message: rpc.Message) -> None:
        """Never blocks, so the garbage collector may call it."""
        self._pool.notify(message)

    @contextmanager
    def hold(self) -> Iterator[int]:
        """Yield a number for a new hold, which is released however the block ends."""
        number = next(self.hold_numbers)
        try:
            yield number
        finally:
            self.notify(Release(number))


class LocalConnection(Connection):
    """To a pool on this host, whose memory is mapped."""

    _pool: rpc.BlockingConnection

    def __init__(self, address: str, timeout_s: float, tenant: str) -> None:
        super().__init__(timeout_s)
        try:
            name = f"the pool at {address!r}"
            self._pool = rpc.BlockingConnection(socket_name(address), name, timeout_s)
            mapped = self.call(MapMemory(tenant))
        except PeerLostError:
            hint = ", or it does not admit this user" if is_path(address) else ""
            raise PeerLostError(f"no pool is running at {address!r}{hint}") from None
        segments = [Segment(fd, 0, writable=index == 0) for index, fd in enumerate(mapped.fds)]
        self._writable, self._readable = (each.view(each.nbytes) for each in segments)
        self._write_base, self._read_base = self._writable.ctypes.data, self._readable.ctypes.data
        self.info = mapped.info

    def is_lost(self) -> bool:
        return self._pool.is_lost()

    def read(self, addresses: Array, offsets: Array, lengths: Array) -> None:
        copy_addresses(addresses, self._read_base + offsets, lengths)

    def write(self, addresses: Array, offsets: Array, lengths: Array) -> None:
        copy_addresses(self._write_base + offsets, addresses, lengths)

    def views(self, offsets: Array, sizes: Array) -> list[Array]:
        return [self._readable[at : at + n] for at, n in zip(offsets, sizes, strict=True)]
