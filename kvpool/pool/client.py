"""A pool's client, as programs see it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hixl.base.arrays import Array
from hixl.base.closable import Closable
from hixl.base.settings import Settings, parse_seconds
from hixl.errors import PeerLostError
from kvpool.keys import as_keys, as_version
from kvpool.paged.cache import PagedCache
from kvpool.pool import messages
from kvpool.pool.connection import Connection
from kvpool.pool.messages import MAX_KEYS
from kvpool.pool.session import Session, split_batch
from kvpool.pool.values import Arrays, Blocks

Keys = Iterable[str | bytes]


def connect(address: str, *, timeout_s: float | None = None) -> "Client":
    """Connect to a pool of the same user on this host.

    Args:
        address: The pool's `address`. That of `hixl pool serve` is "default", unless it is changed.
        timeout_s: How long the client waits for each reply, in seconds. By default `HIXL_TIMEOUT`.

    Returns:
        A client of the pool.

    Raises:
        PeerLostError: No pool is running at `address`.
        UsageError: An argument is not valid.
        WaitTimeoutError: The pool did not reply in time.
    """
    limit_s = Settings.from_environment().timeout_s if timeout_s is None else timeout_s
    return Client(address, parse_seconds(limit_s))


class Client(Closable):
    """Puts values into a pool and gets them back. `connect` creates it. Thread-safe.

    A key is `str` or `bytes`. The keys of one call count as the blocks of one prefix: the pool
    evicts the later keys first.

    While no pool runs at the address, every key misses and nothing is stored. The client reconnects
    by itself when a new pool starts there. Any request raises `WaitTimeoutError` if the pool does
    not reply in time, and `UsageError` if a key is not valid or the client is closed.

    Attributes:
        address: The pool's address.
    """

    def __init__(self, address: str, timeout_s: float) -> None:
        self.address, self._session = address, Session(address, timeout_s)

    def __repr__(self) -> str:
        return f"<kvpool.Client of {self.address!r}>"

    def put(
        self, keys: Keys, values: Any, *, version: str | int = "", wait_s: float = 1.0
    ) -> list[bool]:
        """Store a value under each key. A key that the pool already has keeps its old value.

        Args:
            keys: The keys.
            values: One value per key: an array, a tensor, a buffer, or a list of those, whose bytes
                are concatenated. The rows of one array will also do.
            version: A label for these values, by which `invalidate` can remove them.
            wait_s: How long to wait for free memory if others have pinned all of it, in seconds.

        Returns:
            For each key, whether the pool now has it. If the batch does not fit, the first keys are
            stored.

        Raises:
            PoolFullError: All memory was still pinned after `wait_s`.
            UsageError: The keys and values differ in number, or a value is larger than the pool.
        """
        return self._session.put(as_keys(keys), Arrays(values, are_targets=False), version, wait_s)

    def get(self, keys: Keys, out: Any) -> list[bool]:
        """Copy the value of each key that the pool has.

        Args:
            keys: The keys.
            out: One output per key: a contiguous, writable array, or a list of those, with exactly
                the value's size in bytes. The output of a missing key is not changed.

        Returns:
            For each key, whether it was found.

        Raises:
            UsageError: The keys and outputs differ in number, or an output is not as described.
        """
        return self._session.get(as_keys(keys), Arrays(out, are_targets=True))

    def put_blocks(
        self,
        keys: Keys,
        cache: PagedCache,
        blocks: Sequence[int],
        *,
        version: str | int = "",
        wait_s: float = 1.0,
    ) -> list[bool]:
        """Like `put`, but each value is one block of a paged cache, in all its layers.

        Args:
            keys: The keys, usually from `prefix_keys`.
            cache: The cache to read.
            blocks: One block per key. Further blocks are ignored.
            version: A label for these values, by which `invalidate` can remove them.
            wait_s: How long to wait for free memory if others have pinned all of it, in seconds.

        Returns:
            For each key, whether the pool now has it.

        Raises:
            PoolFullError: All memory was still pinned after `wait_s`.
            UsageError: There are too few blocks, or a block does not exist or exceeds the pool.
        """
        chain = as_keys(keys)
        sources = Blocks(cache, blocks[: len(chain)], are_targets=False)
        return self._session.put(chain, sources, version, wait_s)

    def get_blocks(self, keys: Keys, cache: PagedCache, blocks: Sequence[int]) -> int:
        """Like `get`, but each output is one block of a paged cache, in all its layers.

        Args:
            keys: The keys, usually from `prefix_keys`.
            cache: The cache to write.
            blocks: One block per key. Further blocks are ignored.

        Returns:
            How many keys were found before the first miss. Later hits are copied too.

        Raises:
            UsageError: There are too few blocks, a block repeats or does not exist, or a value does
                not have the size of a block.
        """
        chain = as_keys(keys)
        targets = Blocks(cache, blocks[: len(chain)], are_targets=True)
        return [*self._session.get(chain, targets), False].index(False)

    def lookup(self, keys: Keys) -> int:
        """Find the longest prefix of the keys that is in memory, on disk or on another host.

        It pins nothing, so a value may be evicted before a later `get`.

        Args:
            keys: The keys.

        Returns:
            How many keys were found before the first miss.
        """
        chain, count = as_keys(keys), 0
        with self._session.suppress_lost_pool():
            for start, joined in split_batch(chain):
                if count == start:
                    count += self._session.connect().call(messages.Lookup(joined))
        return count

    def contains(self, keys: Keys) -> list[bool]:
        """Check which keys are in memory, on disk or on another host. It pins nothing.

        Args:
            keys: The keys.

        Returns:
            For each key, whether it was found.
        """
        chain = as_keys(keys)
        found = np.zeros(len(chain), bool)
        with self._session.suppress_lost_pool():
            for start, joined in split_batch(chain):
                reply = self._session.connect().call(messages.Contains(joined))
                found[start : start + MAX_KEYS] = reply
        return found.tolist()

    @contextmanager
    def borrow(self, keys: Keys) -> Iterator[list[Array | None]]:
        """Read values in place, with no copy. They stay pinned until the `with` block ends.

        Args:
            keys: The keys.

        Yields:
            For each key, a read-only `uint8` view of its value, or None for a miss. Do not use the
            views after the block.
        """
        chain = as_keys(keys)
        views: list[Array | None] = [None] * len(chain)
        with self._session.pinned(chain) as found:
            for memory, positions, offsets, sizes in found:
                for position, offset, nbytes in zip(positions, offsets, sizes, strict=True):
                    views[position] = memory[offset : offset + nbytes]
            yield views

    def remove(self, keys: Keys) -> list[bool]:
        """Remove values from memory, from disk, and from the pools of all other hosts.

        Once it returns, no pool serves them again, also after a restart. If another pool does not
        reply, it takes about 2 seconds. A borrowed value stays readable until its block ends.

        Args:
            keys: The keys.

        Returns:
            For each key, whether this host had it.

        Raises:
            PeerLostError: No pool is running at the address, or it cannot reach its directory.
            HixlError: The pool cannot delete a file of its disk tier.
        """
        were_held, failure = [], None
        for _, joined in split_batch(as_keys(keys)):
            try:
                were_held += self._connect().call(messages.Remove(joined))
            except PeerLostError as error:  # the later keys can still be removed on this host
                failure = str(error)
        if failure is not None:
            raise PeerLostError(failure)
        return were_held

    def invalidate(self, version: str | int) -> int:
        """Like `remove`, for all values that were put with one version.

        Args:
            version: The `version` that was given to `put` or `put_blocks`.

        Returns:
            How many values this host had.

        Raises:
            PeerLostError: No pool is running at the address, or it cannot reach its directory.
            HixlError: The pool cannot delete a file of its disk tier.
        """
        return self._connect().call(messages.Invalidate(as_version(version)))

    def stats(self) -> dict[str, Any]:
        """Get the pool's sizes and counters.

        Returns:
            The same as `Pool.stats`.

        Raises:
            PeerLostError: No pool is running at the address.
        """
        return self._connect().call(messages.GetStats())

    def close(self) -> None:
        """Disconnect from the pool, as soon as no other thread is in a call. Idempotent."""
        self._session.close()

    def __reduce__(self) -> Any:
        return Client, (self.address, self._session.timeout_s)

    def _connect(self) -> Connection:
        return self._session.connect()


def session_of(client: Client) -> Session:
    """Get the client's internal state, which can put and get any kind of `Values`."""
    return client._session  # noqa: SLF001
