"""A pool's client, as programs see it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from hixl.base.arrays import Array
from hixl.base.closable import Closable
from hixl.base.settings import Settings, parse_seconds
from hixl.base.work import Work
from kvpool.keys import as_keys
from kvpool.paged.cache import PagedCache
from kvpool.pool import getting, messages, putting
from kvpool.pool.background import Background
from kvpool.pool.lease import PrefixLease
from kvpool.pool.options import BlockInfo, put_options
from kvpool.pool.session import Session, tenant_keys, tenant_version
from kvpool.pool.values import Blocks, as_values

Keys = Iterable[str | bytes]


def connect(address: str, *, timeout_s: float | None = None, tenant: str = "") -> "Client":
    """Connect to a pool.

    Args:
        address: The pool's `address` on this host: a name, or a socket's path. That of
            `hixl pool serve` is "default", unless it is changed. Or the `HOST:PORT` at which a pool
            with the same secret listens, unless a pool on this host has that as its name.
        timeout_s: How long the client waits for each reply, in seconds. By default `HIXL_TIMEOUT`.
        tenant: Each tenant has separate keys and versions. A tenant's own address implies it.

    Returns:
        A client of the pool.

    Raises:
        PeerLostError: No pool is running at `address`, or it does not admit this user.
        UsageError: An argument is not valid, or the pool refuses the tenant or the secret.
        WaitTimeoutError: The pool did not reply in time.
    """
    limit_s = Settings.from_environment().timeout_s if timeout_s is None else timeout_s
    return Client(address, parse_seconds(limit_s), tenant)


class Client(Closable):
    """Puts values into a pool and gets them back. `connect` creates it. Thread-safe.

    A key is `str` or `bytes`. The keys of one call count as the blocks of one prefix: the pool
    evicts the later keys first.

    While no pool runs at the address, every key misses and nothing is stored. The client reconnects
    by itself when a new pool starts there. Any request raises `WaitTimeoutError` if the pool does
    not reply in time, and `UsageError` if a key is not valid or the client is closed.

    The calls that return a `Work` check their arguments at once, and then run in the background.
    Puts, gets and prefetches each run in order, and wait neither for each other nor for blocking
    calls. `Work.cancel` stops a call that has not begun, and waits for one that has.

    Attributes:
        address: The pool's address.
        tenant: The client's tenant.
    """

    def __init__(self, address: str, timeout_s: float, tenant: str = "") -> None:
        self._session = Session(address, timeout_s, tenant)
        self.address, self.tenant = address, self._session.open().info.tenant
        self._puts, self._gets, self._prefetches = (
            Background(self._session.another()) for _ in range(3)
        )

    def __repr__(self) -> str:
        return f"<kvpool.Client of {self.address!r}>"

    def put(
        self,
        keys: Keys,
        values: Any,
        *,
        version: str | int = "",
        wait_s: float = 1.0,
        pin: bool = False,
        replicas: int | None = None,
        wait_for_directory: bool = True,
        info: BlockInfo | None = None,
    ) -> list[bool]:
        """Store a value under each key. A key that the pool already has keeps its old value.

        Args:
            keys: The keys.
            values: One value per key: an array, a tensor, a buffer, or a list of those, whose bytes
                are concatenated. The rows of one array will also do.
            version: A label for these values, by which `invalidate` can remove them.
            wait_s: How long to wait for free memory if others have pinned all of it, in seconds.
            pin: Whether to `pin` the values, also in their replicas.
            replicas: How many pools must store each value, from 1 to 16. By default as many as the
                pool's own `replicas`.
            wait_for_directory: Whether to return only when other hosts can find the values.
                Otherwise they find them about 10 ms later.
            info: What the pool's KV events should say of the values.

        Returns:
            For each key, whether the pool now has it, with its pin and replicas. If the batch fits
            neither the memory nor the disk, the first keys are stored.

        Raises:
            PoolFullError: All memory was still pinned after `wait_s`.
            UsageError: The keys and values differ in number, a value is larger than the pool or the
                quota, or an option is not valid.
        """
        options = {"version": version, "wait_s": wait_s, "pin": pin, "replicas": replicas}
        put = self._put(keys, values, **options, wait_for_directory=wait_for_directory, info=info)
        return put(self._session)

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
        return self._get(keys, out)(self._session)

    def put_blocks(
        self,
        keys: Keys,
        cache: PagedCache,
        blocks: Sequence[int],
        *,
        version: str | int = "",
        wait_s: float = 1.0,
        **options: Any,
    ) -> list[bool]:
        """Like `put`, but each value is one block of a paged cache, in all its layers.

        Args:
            keys: The keys, usually from `prefix_keys`.
            cache: The cache to read.
            blocks: One block per key. Further blocks are ignored.
            version: A label for these values, by which `invalidate` can remove them.
            wait_s: How long to wait for free memory if others have pinned all of it, in seconds.
            **options: The other options of `put`.

        Returns:
            For each key, whether the pool now has it.

        Raises:
            PoolFullError: All memory was still pinned after `wait_s`.
            UsageError: There are too few blocks, or a block does not exist or exceeds the pool.
        """
        chain = as_keys(keys)
        sources = Blocks(cache, blocks[: len(chain)], are_targets=False)
        return self.put(chain, sources, version=version, wait_s=wait_s, **options)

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
        return self._get_blocks(keys, cache, blocks)(self._session)

    def start_put(self, keys: Keys, values: Any, **options: Any) -> Work:
        """Start a `put` in the background. Do not change the values until it is done.

        Args:
            keys: As for `put`.
            values: As for `put`.
            **options: The options of `put`.

        Returns:
            A handle whose `wait` returns or raises what `put` does.
        """
        return self._start(self._puts, self._put(keys, values, **options))

    def start_get(self, keys: Keys, out: Any) -> Work:
        """Start a `get` in the background. Do not use the outputs until it is done.

        Args:
            keys: As for `get`.
            out: As for `get`.

        Returns:
            A handle whose `wait` returns or raises what `get` does.
        """
        return self._start(self._gets, self._get(keys, out))

    def start_put_blocks(
        self, keys: Keys, cache: PagedCache, blocks: Sequence[int], **options: Any
    ) -> Work:
        """Start a `put_blocks` in the background. Do not change the blocks until it is done.

        Args:
            keys: As for `put_blocks`.
            cache: As for `put_blocks`.
            blocks: As for `put_blocks`.
            **options: The options of `put`.

        Returns:
            A handle whose `wait` returns or raises what `put_blocks` does.
        """
        chain = as_keys(keys)
        sources = Blocks(cache, blocks[: len(chain)], are_targets=False)
        return self.start_put(chain, sources, **options)

    def start_get_blocks(self, keys: Keys, cache: PagedCache, blocks: Sequence[int]) -> Work:
        """Start a `get_blocks` in the background. Do not use the blocks until it is done.

        Args:
            keys: As for `get_blocks`.
            cache: As for `get_blocks`.
            blocks: As for `get_blocks`.

        Returns:
            A handle whose `wait` returns or raises what `get_blocks` does.
        """
        return self._start(self._gets, self._get_blocks(keys, cache, blocks))

    def prefetch(self, keys: Keys) -> Work:
        """Start bringing values from the disk or from other hosts into the pool's memory.

        Args:
            keys: The keys. If their values do not all fit, the first ones are brought.

        Returns:
            A handle whose `wait` returns how many of the values are in memory.
        """
        return self._start(self._prefetches, partial(getting.prefetch, keys=self._keys(keys)))

    def lookup(self, keys: Keys) -> int:
        """Find the longest prefix of the keys that is in memory, on disk or on another host.

        It pins nothing, so a value may be evicted before a later `get`. `lease` prevents that.

        Args:
            keys: The keys.

        Returns:
            How many keys were found before the first miss.
        """
        return self._session.lookup(self._keys(keys))

    def lease(self, keys: Keys, *, ttl_s: float = 10.0) -> PrefixLease:
        """Like `lookup`, and keep the values that it finds until a get, by any client, has them.

        Args:
            keys: The keys.
            ttl_s: After this many seconds, up to 3,600, the lease ends by itself.

        Returns:
            The lease. Its `count` is what `lookup` returns. Close it after the get.
        """
        return PrefixLease(self._session, self._keys(keys), ttl_s)

    def contains(self, keys: Keys) -> list[bool]:
        """Check which keys are in memory, on disk or on another host. It pins nothing.

        Args:
            keys: The keys.

        Returns:
            For each key, whether it was found.
        """
        return self._session.ask(self._keys(keys), messages.Contains)

    def borrow(self, keys: Keys) -> AbstractContextManager[list[Array | None]]:
        """Read values in place, with no copy. They stay pinned until the `with` block ends.

        A client on the network gets copies.

        Args:
            keys: The keys.

        Returns:
            A context manager. It gives for each key a read-only `uint8` view of its value, or None
            for a miss. Do not use the views after the block.
        """
        return getting.borrow(self._session, self._keys(keys))

    def pin(self, keys: Keys) -> list[bool]:
        """Keep values in the pool's memory until they are unpinned or removed, or the pool ends.

        Args:
            keys: The keys. Values on the disk or on other hosts are fetched first.

        Returns:
            For each key, whether it is pinned. It is not if it is missing, or if its pin would take
            memory that another tenant's share needs.
        """
        chain = self._keys(keys)
        getting.prefetch(self._session, chain)
        return self._session.ask(chain, lambda joined: messages.SetPins(joined, True))

    def unpin(self, keys: Keys) -> list[bool]:
        """Let values and their replicas be evicted again, whoever has pinned them and how often.

        Args:
            keys: The keys.

        Returns:
            For each key, whether it was pinned.
        """
        return self._session.ask(self._keys(keys), lambda joined: messages.SetPins(joined, False))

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
        return self._session.remove(self._keys(keys))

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
        return self._session.connect().call(
            messages.Invalidate(tenant_version(self.tenant, version))
        )

    def stats(self) -> dict[str, Any]:
        """Get the pool's sizes and counters.

        Returns:
            The same as `Pool.stats`. Through a tenant's own address, it shows no other tenant.

        Raises:
            PeerLostError: No pool is running at the address.
        """
        return self._session.connect().call(messages.GetStats())

    def close(self) -> None:
        """Disconnect, as soon as the running and the started calls have ended. Idempotent."""
        self._session.close()
        for background in (self._puts, self._gets, self._prefetches):
            background.close()

    def __reduce__(self) -> Any:
        return Client, (self.address, self._session.timeout_s, self.tenant)

    def _keys(self, keys: Keys) -> list[bytes]:
        return tenant_keys(self.tenant, as_keys(keys))

    def _start(self, background: Background, call: Callable[[Session], Any]) -> Work:
        self._session.check_open()
        return background.start(call)

    # These check the arguments of a call, and return what makes the call on any session.

    def _put(self, keys: Keys, values: Any, **options: Any) -> Callable[[Session], list[bool]]:
        chain = as_keys(keys)
        return partial(
            putting.put,
            keys=self._keys(chain),
            values=as_values(values, len(chain), are_targets=False),
            options=put_options(self.tenant, chain, **options),
        )

    def _get(self, keys: Keys, out: Any) -> Callable[[Session], list[bool]]:
        chain = self._keys(keys)
        return partial(
            getting.get, keys=chain, targets=as_values(out, len(chain), are_targets=True)
        )

    def _get_blocks(
        self, keys: Keys, cache: PagedCache, blocks: Sequence[int]
    ) -> Callable[[Session], int]:
        chain = as_keys(keys)
        get = self._get(chain, Blocks(cache, blocks[: len(chain)], are_targets=True))
        return lambda session: [*get(session), False].index(False)
