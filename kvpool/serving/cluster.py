"""A router, a pool and workers on this host, started and stopped together."""

import itertools
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any

from hixl.base import host
from hixl.base.clock import running_s
from hixl.base.closable import Closable
from hixl.base.settings import THREAD_VARIABLES, Settings
from hixl.base.units import GiB
from hixl.errors import HixlError, UsageError, WaitTimeoutError
from kvpool.pool.pool import Pool
from kvpool.serving.placement import ROLES
from kvpool.serving.router import Router
from kvpool.serving.worker import DEFAULT_CACHE_BYTES

SHORTAGE_STATUS = 3  # of a worker that lacks file descriptors, threads or memory
_EXIT_S = 3.0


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
        **options: Any,
    ) -> None:
        roles = ["prefill"] * prefill + ["decode"] * decode + ["both"] * both
        if not roles or not isinstance(model, str):
            raise UsageError(
                "a cluster needs a model's name, and a count for prefill, decode or both"
            )
        self._processes: dict[str, subprocess.Popen[str]] = {}
        self._pid = os.getpid()
        self._numbers = {role: itertools.count() for role in ROLES}
        self._num_threads = max(1, host.num_cores() // len(roles))
        with ExitStack() as stack:
            if pool is None and pool_bytes:
                pool = stack.enter_context(Pool(pool_bytes)).address
            stack.callback(self._stop_workers)
            self.router, self.pool_address = stack.enter_context(Router(**options)), pool
            self._setup = {"model": model, "pool": pool, "cache_bytes": cache_bytes}
            self._wait_until_joined([self._launch(role) for role in roles])
            self._resources = stack.pop_all()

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

    def close(self) -> None:
        """Fail all running requests, and stop the workers and the cluster's pool. Idempotent."""
        if os.getpid() == self._pid:
            self._resources.close()

    def _launch(self, role: str) -> str:
        name = f"{role}{next(self._numbers[role])}"
        process = self._processes[name] = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvpool.serving"],
            env={**dict.fromkeys(THREAD_VARIABLES, str(self._num_threads)), **os.environ},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C reaches only this process, which stops the workers
        )
        setup = {**self._setup, "name": name, "role": role, "path": sys.path}
        with suppress(BrokenPipeError):  # `_wait_until_joined` reports the reason
            router = self.router.descriptor.hex()
            print(json.dumps({**setup, "router": router}), file=process.stdin, flush=True)
        return name

    def _wait_until_joined(self, names: list[str]) -> None:
        timeout_s = Settings.from_environment().timeout_s
        deadline = running_s() + timeout_s
        while missing := set(names) - {worker.name for worker in self.router.workers()}:
            for name in missing:
                if (process := self._processes[name]).poll() is not None:
                    assert process.stdout is not None
                    if process.returncode == 2:
                        raise UsageError(process.stdout.read().strip())
                    if process.returncode == SHORTAGE_STATUS:
                        raise HixlError(f"worker {name!r} cannot start: {process.stdout.read()}")
                    raise HixlError(f"worker {name!r} ended with status {process.returncode}")
            if running_s() > deadline:
                raise WaitTimeoutError(f"{sorted(missing)} did not start within {timeout_s:g} s")
            time.sleep(0.02)

    def _stop_workers(self) -> None:
        """A worker exits when its stdin closes, which also happens if this process is killed."""
        for process in self._processes.values():
            with suppress(OSError):
                assert process.stdin is not None
                process.stdin.close()
        for process in self._processes.values():
            with process, suppress(subprocess.TimeoutExpired):
                try:
                    process.wait(_EXIT_S)
                finally:
                    process.kill()
