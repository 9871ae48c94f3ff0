"""The pool: its tiers, and the endpoint that serves this host's clients."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hixl import rpc
from hixl.base.closable import Closable
from hixl.base.fork import after_fork
from hixl.errors import UsageError
from hixl.trace.metrics import MetricsServer, family
from hixl.transport import unix
from kvpool.pool.federation import Federation
from kvpool.pool.messages import socket_name
from kvpool.pool.service import Service
from kvpool.pool.store import ALIGNMENT
from kvpool.pool.tiers import Tiers

_COUNTERS = "hits", "misses", "disk_hits", "remote_hits", "put_bytes", "got_bytes"
_MAX_HOLDERS_SHOWN = 100

_unclosed: dict["Pool", Tiers] = {}


class Pool(Closable):
    """A key-value store in shared memory, for all processes of this user on this host.

    It serves clients in the background until it is closed. It takes memory as it fills, and evicts
    values when it is full. Use `connect` to put and get values.

    Args:
        capacity_bytes: The most memory that values may take, from 64 to 2^46 bytes.
        address: The name that clients pass to `connect`, of 1 to 64 bytes. By default a random one.
        policy: The eviction policy: "adaptive" or "lru".
        disk: A folder in which every value is also stored. It must be new, empty or a pool's.
        disk_bytes: The most space that `disk` may take. Required with `disk`.
        listen: The `HOST:PORT` at which the pools of other hosts reach this pool. Values are
            transferred through another, free port of that host.
        directory: Where the pools list their keys: a pool's `HOST:PORT`, or a Redis URL. By default
            this pool holds the directory. It needs `listen`.
        metrics: A port or a `HOST:PORT` at which to serve `stats` to Prometheus.

    Attributes:
        address: The name that clients pass to `connect`.
        network_address: The `HOST:PORT` at which it listens, or None without `listen`.
        metrics_url: The URL of the metrics, or None without `metrics`.

    Raises:
        UsageError: An argument is not valid, or the address, a port or the folder is in use.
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
    ) -> None:
        _check_size("capacity_bytes", capacity_bytes)
        if (disk is None) != (disk_bytes is None):
            raise UsageError("a disk tier needs both its folder and its size")
        if disk_bytes is not None:
            _check_size("disk_bytes", disk_bytes)
        if directory is not None and listen is None:
            raise UsageError(
                "a pool with a directory must also listen, so that others can reach it"
            )
        self.address = f"pool-{secrets.token_hex(8)}" if address is None else address
        self._policy = policy

        with ExitStack() as stack:
            try:
                bound = stack.enter_context(unix.bind(socket_name(self.address)))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                raise UsageError(f"a pool is already running at {self.address!r}") from None
            folder = None if disk is None else Path(disk).absolute()
            tiers = Tiers(int(capacity_bytes), policy, folder, disk_bytes or 0)
            stack.callback(tiers.close)
            federation = None if listen is None else Federation(tiers, listen, directory)
            if federation is not None:
                stack.callback(federation.close)
            service = Service(tiers, federation, self.stats)
            self._parts: tuple[Tiers, Service] | None = tiers, service
            endpoint = rpc.Endpoint("pool", service.handlers, service.on_disconnect)
            stack.enter_context(endpoint)
            stack.callback(tiers.store.freeze)  # runs first, while the clients are still connected
            self.metrics_url: str | None = None
            if metrics is not None:
                self.metrics_url = stack.enter_context(MetricsServer(metrics, self._metrics)).url
            endpoint.listen_unix(bound)
            self._resources = stack.pop_all()
        self.network_address = federation and federation.address
        _unclosed[self] = tiers

    def __repr__(self) -> str:
        return f"<kvpool.Pool at {self.address!r}>"

    def stats(self) -> dict[str, Any]:
        """Get the pool's sizes, and its counters since it started.

        Returns:
            A dict. For memory, it has `policy`, `capacity_bytes`, `used_bytes`, `pinned_bytes` and
            `num_values`. For the disk, it has `disk_capacity_bytes`, `disk_used_bytes`,
            `disk_values` and `disk_failures`. The counters are `hits` (in all tiers), `disk_hits`,
            `remote_hits`, `misses`, `evictions`, `put_bytes` and `got_bytes`. `num_clients` counts
            the connected clients, and `holders` maps up to 100 processes to the bytes that they
            pin.

        Raises:
            UsageError: The pool is closed.
        """
        if self._parts is None:
            raise UsageError("the pool is closed")
        tiers, service = self._parts
        store, disk, counts = tiers.store, tiers.disk, tiers.counts()
        return {
            "policy": self._policy,
            "capacity_bytes": store.capacity_bytes,
            "used_bytes": store.used_bytes,
            "pinned_bytes": store.index.pinned_bytes,
            "num_values": len(store.index.entries),
            **{name: counts[name] for name in _COUNTERS},
            "evictions": store.num_evictions,
            "disk_capacity_bytes": disk.capacity_bytes if disk else 0,
            "disk_used_bytes": disk.used_bytes if disk else 0,
            "disk_values": len(disk.index.entries) if disk else 0,
            "disk_failures": disk.num_failures if disk else 0,
            "num_clients": len(service.clients),
            "holders": dict(list(store.holders().items())[:_MAX_HOLDERS_SHOWN]),
        }

    def close(self) -> None:
        """Stop serving. Clients then get misses, but can still read borrowed values. Idempotent."""
        if _unclosed.pop(self, None) is not None:
            self._resources.close()
            self._parts = None

    def _metrics(self) -> Iterator[Any]:
        for name, value in self.stats().items():
            if isinstance(value, int):
                suffix = "_total" if name in (*_COUNTERS, "evictions", "disk_failures") else ""
                metric = family(
                    f"pool_{name.removeprefix('num_')}{suffix}",
                    f"The pool's {name.replace('_', ' ')}",
                    "pool",
                )
                metric.add_metric([self.address], value)
                yield metric


def _check_size(name: str, nbytes: Any) -> None:
    if not hasattr(nbytes, "__index__") or not ALIGNMENT <= nbytes <= 2**46:
        raise UsageError(f"{name} must be an integer from {ALIGNMENT} to 2^46, not {nbytes!r}")


@after_fork
def _reset_after_fork() -> None:
    """An inherited lock would keep the next pool out of the disk's folder."""
    for tiers in _unclosed.values():
        if tiers.disk is not None:
            tiers.disk.close()
    _unclosed.clear()
