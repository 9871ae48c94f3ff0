"""A router, a pool and workers on this host, started and stopped together."""

import itertools
import os
import time
from contextlib import ExitStack, closing
from typing import Any

from hixl.base import host
from hixl.base.clock import running_s
from hixl.base.closable import Closable
from hixl.base.locks import signal_safe
from hixl.base.settings import Settings
from hixl.base.units import GiB
from hixl.errors import HixlError, UsageError, WaitTimeoutError
from kvpool.pool.pool import Pool
from kvpool.serving.follower import Follower
from kvpool.serving.placement import ROLES
from kvpool.serving.processes import WorkerProcesses
from kvpool.serving.restarts import Restarter
from kvpool.serving.router import Router, dispatcher_of
from kvpool.serving.worker import DEFAULT_CACHE_BYTES, DEFAULT_CHUNK_TOKENS


class Cluster(Closable):
    """A router, a pool and worker processes on this host, started and stopped together.

    The constructor returns when all workers have joined the router.

    Args:
        model: The model's name. Each worker passes it to `load_model`.
        prefill: How many workers only compute prompts.
        decode: How many workers generate tokens from the KV of a prefill worker.
        both: How many workers do both.
        pool: The address of a running pool, through which the workers share prefixes.
        pool_bytes: Without `pool`, the size of a new pool. With 0, no prefix is reused.
        cache_bytes: The size of each worker's KV cache.
        chunk_tokens: As for `Worker`: the most prompt tokens that one step computes.
        weights: As for `Worker`: the name of a publisher whose versions the workers load.
        restart: Whether to start a lost worker again, with the same name and role. The delay is
            0.5 seconds, and doubles up to 30 while the worker keeps failing.
        **options: The arguments of the `Router`.

    Attributes:
        router: The `Router`, to which requests are submitted.
        pool_address: The pool's address, or None if there is no pool.

    Raises:
        UsageError: An argument is not valid, no worker is asked for, or the model cannot be loaded.
        WaitTimeoutError: A worker did not join within `HIXL_TIMEOUT`.
        HixlError: A worker exited before it joined.
    """

    def __init__(
        self,
        model: str,
        *,
        prefill: int = 0,
        decode: int = 0,
        both: int = 0,
        pool: str | None = None,
        pool_bytes: int = GiB,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        chunk_tokens: int = DEFAULT_CHUNK_TOKENS,
        weights: str | None = None,
        restart: bool = False,
        **options: Any,
    ) -> None:
        roles = ["prefill"] * prefill + ["decode"] * decode + ["both"] * both
        if not roles or not isinstance(model, str):
            raise UsageError(
                "a cluster needs a model's name, and a count for prefill, decode or both"
            )
        self._pid, self._timeout_s = os.getpid(), Settings.from_environment().timeout_s
        self._numbers = {role: itertools.count() for role in ROLES}
        self._restarter: Restarter | None = None
        with ExitStack() as stack:
            if pool is None and pool_bytes:
                pool = stack.enter_context(Pool(pool_bytes)).address
            if weights is not None:  # for workers that start after the publisher has ended
                stack.enter_context(closing(Follower(weights)))
            after_router = stack.enter_context(ExitStack())
            self.router, self.pool_address = stack.enter_context(Router(**options)), pool
            setup = {
                "router": self.router.descriptor.hex(),
                "model": model,
                "pool": pool,
                "cache_bytes": cache_bytes,
                "chunk_tokens": chunk_tokens,
                "weights": weights,
            }
            processes = WorkerProcesses(setup, max(1, host.num_cores() // len(roles)))
            self._processes = after_router.enter_context(closing(processes))
            self._wait_until_joined([self._launch(role) for role in roles])
            if restart:
                restarter = Restarter(dispatcher_of(self.router), processes, self._timeout_s)
                self._restarter = stack.enter_context(closing(restarter))
            self._resources = stack.pop_all()

    @property
    def failure(self) -> HixlError | None:
        """With `restart`, an error while no worker is left and each has failed to start 3 times."""
        return self._restarter.failure if self._restarter else None

    def add_worker(self, role: str) -> str:
        """Start another worker, and wait until it has joined.

        Args:
            role: "prefill", "decode" or "both".

        Returns:
            The worker's name, such as "decode1".

        Raises:
            UsageError: `role` is not valid, or the worker cannot load the model or join.
            WaitTimeoutError: The worker did not join within `HIXL_TIMEOUT`.
            HixlError: The worker exited before it joined.
        """
        if role not in ROLES:
            raise UsageError(f"role is {role!r}, but must be one of {', '.join(ROLES)}")
        self._wait_until_joined([name := self._launch(role)])
        return name

    @signal_safe
    def close(self) -> None:
        """Fail all running requests, and stop the workers and the cluster's pool. Idempotent."""
        if os.getpid() == self._pid:
            self._resources.close()

    def _launch(self, role: str) -> str:
        self._processes.start(name := f"{role}{next(self._numbers[role])}", role)
        return name

    def _wait_until_joined(self, names: list[str]) -> None:
        deadline = running_s() + self._timeout_s
        while missing := set(names) - {worker.name for worker in self.router.workers()}:
            for name in missing:
                if failure := self._processes.failure(name):
                    raise failure
            if running_s() > deadline:
                late = f"{sorted(missing)} did not start within {self._timeout_s:g} s"
                raise WaitTimeoutError(late)
            time.sleep(0.02)


def processes_of(cluster: Cluster) -> WorkerProcesses:
    """Get the processes of the cluster's workers."""
    return cluster._processes  # noqa: SLF001
