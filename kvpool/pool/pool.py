"""The pool: its tiers, and the endpoints that serve its clients."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hixl import rpc
from hixl.base.closable import Closable
from hixl.base.fork import after_fork
from hixl.base.locks import signal_safe
from hixl.base.settings import parse_seconds
from hixl.errors import UsageError
from hixl.trace.metrics import MetricsServer
from kvpool.pool.addresses import bind, user_ids
from kvpool.pool.counters import stats_metrics
from kvpool.pool.draining import drain
from kvpool.pool.events import Events
from kvpool.pool.federation import Federation
from kvpool.pool.repair import Repair
from kvpool.pool.replication import check_replicas
from kvpool.pool.service import Service
from kvpool.pool.space import ALIGNMENT
from kvpool.pool.tenants import Tenant, Tenants
from kvpool.pool.tiers import Tiers

_unclosed: dict["Pool", tuple[Tiers, Events | None]] = {}


class Pool(Closable):
    """A key-value store in shared memory, for the processes of this host and for other hosts.

    It serves clients in the background until it is closed. It takes memory as it fills, and evicts
    values when it is full. Use `connect` to put and get values.

    Args:
        capacity_bytes: The most memory that values may take, from 64 to 2^46 bytes.
        address: What clients pass to `connect`: a name of 1 to 64 bytes, or the path of a socket
            file, which begins with `/` or `./`. By default a random name.
        policy: The eviction policy: "adaptive" or "lru".
        disk: A folder in which every value is also stored. It must be new, empty or a pool's.
        disk_bytes: The most space that `disk` may take. Required with `disk`.
        listen: The `HOST:PORT` at which the pools and clients of other hosts reach this pool.
            Values are transferred through another, free port of that host.
        directory: Where the pools list their keys: a pool's `HOST:PORT`, or a Redis URL. By default
            this pool holds the directory. It needs `listen`.
        metrics: A port or a `HOST:PORT` at which to serve metrics to Prometheus.
        users: Names or ids of other users who may connect to `address`, as any tenant. The address
            must be a path.
        tenants: The quota, share and own address of each tenant that needs any, by its name.
        replicas: How many pools store each value, unless its put says otherwise. More than one
            needs `listen`.
        events: A port or a `HOST:PORT` at which to publish KV events in vLLM's format.
        events_replay: A port or a `HOST:PORT` at which subscribers can ask for earlier events.
        preallocate: Whether to take all the memory now. That makes the first puts faster. With
            `tenants` it has no effect.

    Attributes:
        address: What clients on this host pass to `connect`.
        network_address: The `HOST:PORT` at which it listens, or None without `listen`.
        metrics_url: The URL of the metrics, or None without `metrics`.
        events_urls: The ZeroMQ addresses of `events` and `events_replay`, as far as they are given.

    Raises:
        UsageError: An argument is not valid, or an address, a port or the folder is in use.
    """

    def __init__(
        self,
        capacity_bytes: int,
        *,
        address: str | None = None,
        policy: str = "adaptive",
        disk: str | os.PathLike[str] | None = None,
        disk_bytes: int | None = None,
        listen: str | None = None,
        directory: str | None = None,
        metrics: int | str | None = None,
        users: Sequence[int | str] = (),
        tenants: Mapping[str, Tenant] | None = None,
        replicas: int = 1,
        events: int | str | None = None,
        events_replay: int | str | None = None,
        preallocate: bool = False,
    ) -> None:
        _check_size("capacity_bytes", capacity_bytes)
        if (disk is None) != (disk_bytes is None):
            raise UsageError("a disk tier needs both its folder and its size")
        if disk_bytes is not None:
            _check_size("disk_bytes", disk_bytes)
        if listen is None and (directory is not None or check_replicas(replicas) > 1):
            needs = "a directory" if directory is not None else "replicas"
            raise UsageError(f"a pool with {needs} must also listen, so that others can reach it")
        if events is None and events_replay is not None:
            raise UsageError("a replay of events needs the events themselves")
        self.address = f"pool-{secrets.token_hex(8)}" if address is None else address
        known = Tenants({} if tenants is None else tenants, int(capacity_bytes))
        # For each address, the one tenant that it is for, and the other users that it admits.
        access: list[tuple[str, str | None, set[int]]] = [(self.address, None, user_ids(users))]
        for name, tenant in known.private.items():
            if tenant.address is not None:
                access.append((tenant.address, name, user_ids(tenant.users)))

        with ExitStack() as stack:
            sockets = [bind(where, admitted, stack) for where, _, admitted in access]
            folder = None if disk is None else Path(disk).absolute()
            tiers = Tiers(int(capacity_bytes), policy, folder, disk_bytes or 0, known)
            stack.callback(tiers.close)
            if preallocate:
                tiers.memory.grow_to(tiers.store.space.capacity_bytes)
            publisher = None if events is None else Events(tiers, events, events_replay)
            if publisher is not None:
                stack.callback(publisher.close)
            federation = None if listen is None else Federation(tiers, listen, directory)
            if federation is not None:
                stack.callback(federation.close)
            service = Service(tiers, federation, publisher, check_replicas(replicas))
            self._parts: tuple[Tiers, Service] | None = tiers, service
            if federation is not None and service.replication is not None:
                federation.start(service.network_handlers(), service.on_disconnect)
                Repair(tiers, federation, service.replication).start()
            for bound, (_, only_tenant, admitted) in zip(sockets, access, strict=True):
                handlers = service.local_handlers(only_tenant)
                endpoint = stack.enter_context(
                    rpc.Endpoint("pool", handlers, service.on_disconnect)
                )
                endpoint.listen_unix(bound, admitted)
            stack.callback(tiers.store.freeze)  # runs first, while the clients are still connected
            self.metrics_url: str | None = None
            if metrics is not None:
                self.metrics_url = stack.enter_context(MetricsServer(metrics, self._metrics)).url
            self._resources = stack.pop_all()
        self.network_address = federation and federation.address
        self.events_urls = publisher.urls if publisher else []
        _unclosed[self] = tiers, publisher

    def __repr__(self) -> str:
        return f"<kvpool.Pool at {self.address!r}>"

    def stats(self) -> dict[str, Any]:
        """Get the pool's sizes, and its counters since it started.

        Returns:
            A dict. For memory, it has `policy`, `capacity_bytes`, `used_bytes`, `pinned_bytes` and
            `num_values`. For the disk, it has `disk_capacity_bytes`, `disk_used_bytes`,
            `disk_values` and `disk_failures`. Gets count their keys in `hits` (of all tiers),
            `disk_hits`, `remote_hits` and `misses`, and lookups in `lookups`, `lookup_disk_hits`,
            `lookup_remote_hits` and `lookup_misses`. The other counters are `evictions`,
            `put_bytes` and `got_bytes`. `num_clients` counts the connections, and `holders` maps up
            to 100 processes to the bytes that they pin. `tenants` has for each tenant the counters,
            `used_bytes`, `disk_used_bytes`, `share_bytes` and `quota_bytes`.

        Raises:
            UsageError: The pool is closed.
        """
        return self._open_parts()[1].stats(None)

    def drain(self, timeout_s: float = 30.0) -> bool:
        """Take no new work, let the running work end, and then close the pool.

        Lookups miss and puts store nothing from now on. Gets go on until the leases and the running
        calls have ended. Pinned values are copied to another pool, if there is one.

        Args:
            timeout_s: The longest time to wait, in seconds.

        Returns:
            Whether all work had ended in time.

        Raises:
            UsageError: The pool is closed, or the timeout is not positive.
        """
        parts, timeout_s = self._open_parts(), parse_seconds(timeout_s)
        with self:
            return drain(*parts, timeout_s)

    @signal_safe
    def close(self) -> None:
        """Stop serving. Clients then get misses, but can still read borrowed values. Idempotent."""
        if _unclosed.pop(self, None) is not None:
            self._resources.close()
            self._parts = None

    def _open_parts(self) -> tuple[Tiers, Service]:
        if self._parts is None:
            raise UsageError("the pool is closed")
        return self._parts

    def _metrics(self) -> Iterator[Any]:
        yield from stats_metrics(self.address, self.stats())
        yield self._open_parts()[1].counters.latency_metric(self.address)


def _check_size(name: str, nbytes: Any) -> None:
    if not hasattr(nbytes, "__index__") or not ALIGNMENT <= nbytes <= 2**46:
        raise UsageError(f"{name} must be an integer from {ALIGNMENT} to 2^46, not {nbytes!r}")


@after_fork
def _reset_after_fork() -> None:
    """An inherited lock would keep the next pool out of the disk's folder."""
    for tiers, events in _unclosed.values():
        if events is not None:
            events.disown()
        if tiers.disk is not None:
            tiers.disk.close()
    _unclosed.clear()
