"""A client's connection to one pool process, with that pool's memory mapped."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from hixl import rpc
from hixl.base.segment import Segment
from hixl.errors import PeerLostError
from kvpool.pool.messages import MapMemory, Release, socket_name

_Reply = TypeVar("_Reply")


class Connection:
    """It closes with its last reference, so pins cannot end while a thread still uses them."""

    def __init__(self, address: str, timeout_s: float) -> None:
        self._timeout_s, self._hold_numbers = timeout_s, itertools.count()
        try:
            self._pool = rpc.BlockingConnection(
                socket_name(address), f"the pool at {address!r}", timeout_s
            )
            fds = self.call(MapMemory()).fds
        except PeerLostError:
            raise PeerLostError(f"no pool is running at {address!r}") from None
        segments = [Segment(fd, 0, writable=index == 0) for index, fd in enumerate(fds)]
        self.writable, self.readable = (each.view(each.nbytes) for each in segments)

    def is_lost(self) -> bool:
        return self._pool.is_lost()

    def call(self, request: rpc.Request[_Reply]) -> _Reply:
        return self._pool.call(request, self._timeout_s)

    @contextmanager
    def hold(self) -> Iterator[int]:
        """Yield a number for a new hold, which is released however the block ends."""
        number = next(self._hold_numbers)
        try:
            yield number
        finally:
            self._pool.notify(Release(number))
