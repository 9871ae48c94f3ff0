"""Using a pool. The client copies for itself; the pool only says where."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from hixl.base.arrays import Array
from hixl.base.closable import Closable
from hixl.base.settings import Settings, parse_seconds
from hixl.errors import PeerLostError, UsageError
from kvpool.errors import PoolFullError
from kvpool.keys import as_keys, as_version
from kvpool.paged.cache import PagedCache
from kvpool.pool import messages
from kvpool.pool.connection import Connection
from kvpool.pool.messages import ABSENT, MAX_KEYS, pack, unpack
from kvpool.pool.values import Arrays, Blocks, Values

Keys = Iterable[str | bytes]

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.0005, 0.02  # while waiting for room

_log = logging.getLogger("hixl")


def connect(address: str, *, timeout_s: float | None = None) -> "Client":
    """A client of the pool at `address`, on this host. `timeout_s` bounds each of its calls."""
    limit_s = Settings.from_environment().timeout_s if timeout_s is None else timeout_s
    return Client(address, parse_seconds(limit_s))


class Client(Closable):
    """A batch is a chain: its earlier keys outlast its later ones. Safe from any thread.

    While the pool is gone, every key misses and nothing is stored. The client takes up with a new
    pool at the same address by itself.
    """

    def __init__(self, address: str, timeout_s: float) -> None:
        self.address, self._timeout_s, self._pid = address, timeout_s, os.getpid()
        self._connection: Connection | None = Connection(address, timeout_s)
        self._closed = False

    def __repr__(self) -> str:
        return f"<kvpool.Client of {self.address!r}>"

    def put(
        self, keys: Keys, values: Any, *, version: str | int = "", wait_s: float = 1.0
    ) -> list[bool]:
        """Store an array, or a list of arrays end to end, under each key; say which are now held.

        A key that is there keeps its value. `version` is what `invalidate` goes by. If others have
        pinned all the memory, it waits `wait_s` for room, and then raises `PoolFullError`.
        """
        return self._put(as_keys(keys), Arrays(values, are_targets=False), version, wait_s)

    def get(self, keys: Keys, out: Any) -> list[bool]:
        """Fill an array, or a list of arrays, for each key that is found; say which were."""
        return self._get(as_keys(keys), Arrays(out, are_targets=True))

    def put_blocks(
        self,
        keys: Keys,
        cache: PagedCache,
        blocks: Sequence[int],
        *,
        version: str | int = "",
        wait_s: float = 1.0,
    ) -> list[bool]:
        """`put`, of a cache's blocks. Those beyond the keys are left out."""
        chain = as_keys(keys)
        return self._put(chain, Blocks(cache, blocks[: len(chain)]), version, wait_s)

    def get_blocks(self, keys: Keys, cache: PagedCache, blocks: Sequence[int]) -> int:
        """`get`, into a cache's blocks. Returns how many were found before the first miss."""
        chain = as_keys(keys)
        targets = Blocks(cache, blocks[: len(chain)])
        cache._allocator.check_distinct(blocks[: len(chain)])
        return [*self._get(chain, targets), False].index(False)

    def lookup(self, keys: Keys) -> int:
        """How many of the first keys are held, in any tier. It pins nothing, so it is a hint."""
        chain, count = as_keys(keys), 0
        with self._unless_lost():
            for start, joined in _in_messages(chain):
                if count == start:
                    count += self._connect().call(messages.Lookup(joined))
        return count

    def contains(self, keys: Keys) -> list[bool]:
        """Whether each is held, in any tier. Like `lookup`, it is a hint."""
        chain = as_keys(keys)
        found = np.zeros(len(chain), bool)
        with self._unless_lost():
            for start, joined in _in_messages(chain):
                found[start : start + MAX_KEYS] = self._connect().call(messages.Contains(joined))
        return found.tolist()

    @contextmanager
    def borrow(self, keys: Keys) -> Iterator[list[Array | None]]:
        """Each value in place, as read-only bytes, or None. Use them only within the block."""
        chain = as_keys(keys)
        views: list[Array | None] = [None] * len(chain)
        with self._pinned(chain) as found:
            for memory, positions, offsets, sizes in found:
                for position, offset, nbytes in zip(positions, offsets, sizes, strict=True):
                    views[position] = memory[offset : offset + nbytes]
            yield views

    def remove(self, keys: Keys) -> list[bool]:
        """From every tier; say which were on this host. Those who have borrowed one keep it."""
        requests = (messages.Remove(joined) for _, joined in _in_messages(as_keys(keys)))
        return [was_held for each in requests for was_held in self._connect().call(each)]

    def invalidate(self, version: str | int) -> int:
        """Remove all that was put with `version`; say how many were on this host."""
        return self._connect().call(messages.Invalidate(as_version(version)))

    def stats(self) -> dict[str, Any]:
        """See `Pool.stats`."""
        return self._connect().call(messages.GetStats())

    def close(self) -> None:
        self._closed, self._connection = True, None

    def __reduce__(self) -> Any:
        return Client, (self.address, self._timeout_s)

    def _put(
        self, keys: list[bytes], values: Values, version: str | int, wait_s: float
    ) -> list[bool]:
        _check_count(keys, values)
        deadline = time.monotonic() + (0 if wait_s == 0 else parse_seconds(wait_s))
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                return self._try_to_put(keys, values, as_version(version))
            except PoolFullError:
                if (left_s := deadline - time.monotonic()) <= 0:
                    raise
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            time.sleep(min(left_s, pause_s))

    def _try_to_put(self, keys: list[bytes], values: Values, version: bytes) -> list[bool]:
        stored = np.zeros(len(keys), bool)
        with self._unless_lost(), ExitStack() as holds:
            connection, reserved = self._connect(), []
            for start, joined in _in_messages(keys):
                hold = holds.enter_context(connection.hold())
                part = slice(start, start + MAX_KEYS)
                reserve = messages.Reserve(hold, joined, pack(values.sizes[part]), version)
                try:
                    offsets = unpack(connection.call(reserve))
                except PoolFullError:
                    if not start:
                        raise
                    break  # it is this batch's own beginning that fills the pool
                drafts = np.flatnonzero(offsets >= 0)
                values.copy(start + drafts, connection.writable.ctypes.data + offsets[drafts], True)
                reserved.append((hold, part, offsets != ABSENT))
                if ABSENT in offsets:
                    break
            for hold, part, are_held in reversed(reserved):
                connection.call(messages.Commit(hold))
                stored[part] = are_held
        return stored.tolist()

    def _get(self, keys: list[bytes], values: Values) -> list[bool]:
        _check_count(keys, values)
        found = np.zeros(len(keys), bool)
        with self._pinned(keys) as pinned:
            for memory, positions, offsets, sizes in pinned:
                if (unfit := np.flatnonzero(sizes != values.sizes[positions])).size:
                    position, nbytes = positions[unfit[0]], sizes[unfit[0]]
                    room = values.sizes[position]
                    raise UsageError(
                        f"the value of key {position} has {nbytes} bytes, but its place has {room}"
                    )
                values.copy(positions, memory.ctypes.data + offsets, False)
                found[positions] = True
        return found.tolist()

    @contextmanager
    def _pinned(self, keys: list[bytes]) -> Iterator[list[tuple[Array, Array, Array, Array]]]:
        """The pool's memory, and the positions, offsets and sizes of the keys that were found."""
        found = []
        with ExitStack() as holds:
            with self._unless_lost():
                connection = self._connect()
                for start, joined in _in_messages(keys):
                    hold = holds.enter_context(connection.hold())
                    reply = connection.call(messages.Pin(hold, joined))
                    offsets, sizes = unpack(reply).reshape(2, -1)
                    hits = np.flatnonzero(offsets >= 0)
                    found.append((connection.readable, start + hits, offsets[hits], sizes[hits]))
            yield found

    def _connect(self) -> Connection:
        if self._closed:
            raise UsageError("the client is closed")
        connection = self._connection
        if connection is None or os.getpid() != self._pid or connection.is_lost():
            self._connection = None
            self._connection = connection = Connection(self.address, self._timeout_s)
            self._pid = os.getpid()
        return connection

    @contextmanager
    def _unless_lost(self) -> Iterator[None]:
        was_connected = self._connection is not None
        try:
            yield
        except PeerLostError as error:
            if was_connected:
                _log.warning("hixl: %s; every key misses until there is one again", error)
            self._connection = None


def _in_messages(keys: list[bytes]) -> Iterator[tuple[int, bytes]]:
    for start in range(0, len(keys), MAX_KEYS):
        yield start, b"".join(keys[start : start + MAX_KEYS])


def _check_count(keys: list[bytes], values: Values) -> None:
    if len(keys) != len(values.sizes):
        raise UsageError(f"there are {len(keys)} keys, but {len(values.sizes)} values")
