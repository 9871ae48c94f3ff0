"""The inside of a pool's client: reconnecting, and the steps of a put and a get.

The pool only says where values are in its shared memory. The client copies the bytes itself.
"""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from hixl.base.arrays import Array
from hixl.base.clock import running_s
from hixl.base.settings import parse_seconds
from hixl.errors import PeerLostError, UsageError
from kvpool.errors import PoolFullError
from kvpool.keys import as_version
from kvpool.pool import messages
from kvpool.pool.connection import Connection
from kvpool.pool.messages import ABSENT, MAX_KEYS, pack, unpack
from kvpool.pool.values import Values

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.0005, 0.02  # between tries, while the pool is full

_log = logging.getLogger("hixl")


class Session:
    """A connection that is made again after a fork, or after the pool has restarted."""

    def __init__(self, address: str, timeout_s: float) -> None:
        self.address, self.timeout_s, self._pid = address, timeout_s, os.getpid()
        self._connection: Connection | None = Connection(address, timeout_s)
        self._closed = False

    def close(self) -> None:
        self._closed, self._connection = True, None

    def put(
        self, keys: list[bytes], values: Values, version: str | int, wait_s: float
    ) -> list[bool]:
        _check_count(keys, values)
        deadline = running_s() + (0 if wait_s == 0 else parse_seconds(wait_s))
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                return self._try_to_put(keys, values, as_version(version))
            except PoolFullError:
                if (left_s := deadline - running_s()) <= 0:
                    raise
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            time.sleep(min(left_s, pause_s))

    def _try_to_put(self, keys: list[bytes], values: Values, version: bytes) -> list[bool]:
        stored = np.zeros(len(keys), bool)
        with self.suppress_lost_pool(), ExitStack() as holds:
            connection, reserved = self.connect(), []
            for start, joined in split_batch(keys):
                hold = holds.enter_context(connection.hold())
                part = slice(start, start + MAX_KEYS)
                reserve = messages.Reserve(hold, joined, pack(values.sizes[part]), version)
                try:
                    offsets = unpack(connection.call(reserve))
                except PoolFullError:
                    if not start:
                        raise
                    break  # the earlier keys of this batch have filled the pool
                drafts = np.flatnonzero(offsets >= 0)
                values.copy(start + drafts, connection.writable.ctypes.data + offsets[drafts], True)
                reserved.append((hold, part, offsets != ABSENT))
                if ABSENT in offsets:
                    break
            for hold, part, are_held in reversed(reserved):
                connection.call(messages.Commit(hold))
                stored[part] = are_held
        return stored.tolist()

    def get(self, keys: list[bytes], values: Values) -> list[bool]:
        _check_count(keys, values)
        found = np.zeros(len(keys), bool)
        with self.pinned(keys) as pinned:
            for memory, positions, offsets, sizes in pinned:
                if (wrong := np.flatnonzero(sizes != values.sizes[positions])).size:
                    position, nbytes = positions[wrong[0]], sizes[wrong[0]]
                    expected = values.sizes[position]
                    raise UsageError(
                        f"value {position} has {nbytes} bytes, but its output has {expected}"
                    )
                values.copy(positions, memory.ctypes.data + offsets, False)
                found[positions] = True
        return found.tolist()

    @contextmanager
    def pinned(self, keys: list[bytes]) -> Iterator[list[tuple[Array, Array, Array, Array]]]:
        """Pin the values. Yield the pool's memory, and the hits' positions, offsets and sizes."""
        found = []
        with ExitStack() as holds:
            with self.suppress_lost_pool():
                connection = self.connect()
                for start, joined in split_batch(keys):
                    hold = holds.enter_context(connection.hold())
                    reply = connection.call(messages.Pin(hold, joined))
                    offsets, sizes = unpack(reply).reshape(2, -1)
                    hits = np.flatnonzero(offsets >= 0)
                    found.append((connection.readable, start + hits, offsets[hits], sizes[hits]))
            yield found

    def connect(self) -> Connection:
        if self._closed:
            raise UsageError("the client is closed")
        connection = self._connection
        if connection is None or os.getpid() != self._pid or connection.is_lost():
            self._connection = None
            self._connection = connection = Connection(self.address, self.timeout_s)
            self._pid = os.getpid()
        return connection

    @contextmanager
    def suppress_lost_pool(self) -> Iterator[None]:
        was_connected = self._connection is not None
        try:
            yield
        except PeerLostError as error:
            if was_connected:
                _log.warning("hixl: %s; every key misses until a pool runs there again", error)
            self._connection = None


def split_batch(keys: list[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield the position of each request's first key, and its keys joined."""
    for start in range(0, len(keys), MAX_KEYS):
        yield start, b"".join(keys[start : start + MAX_KEYS])


def _check_count(keys: list[bytes], values: Values) -> None:
    if len(keys) != len(values.sizes):
        raise UsageError(f"there are {len(keys)} keys, but {len(values.sizes)} values")
