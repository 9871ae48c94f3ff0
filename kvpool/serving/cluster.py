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
from hixl.base.closable import Closable
from hixl.base.settings import THREAD_VARIABLES, Settings
from hixl.base.units import GiB
from hixl.errors import HixlError, UsageError, WaitTimeoutError
from kvpool.pool.pool import Pool
from kvpool.serving.placement import ROLES
from kvpool.serving.router import Router
from kvpool.serving.worker import DEFAULT_CACHE_BYTES

_EXIT_S = 3.0


class Cluster(Closable):
    """Starts so many workers of each role, each a process that calls `load_model(model)`.

    Prefixes are shared through a pool of `pool_bytes`, or the running one at `pool`; with 0 bytes,
    none is reused. The other options are those of its `router`.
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
            stack.callback(self._reap)
            self.router, self.pool_address = stack.enter_context(Router(**options)), pool
            self._setup = {"model": model, "pool": pool, "cache_bytes": cache_bytes}
            self._await([self._launch(role) for role in roles])
            self._resources = stack.pop_all()

    def add_worker(self, role: str) -> str:
        """Returns its name, once it has joined."""
        if role not in ROLES:
            raise UsageError(f"role is {role!r}, but must be one of {', '.join(ROLES)}")
        self._await([name := self._launch(role)])
        return name

    def close(self) -> None:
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
            start_new_session=True,  # Ctrl-C is for this process, which then ends them
        )
        setup = {**self._setup, "name": name, "role": role, "path": sys.path}
        with suppress(BrokenPipeError):  # `_await` will say why
            router = self.router.descriptor.hex()
            print(json.dumps({**setup, "router": router}), file=process.stdin, flush=True)
        return name

    def _await(self, names: list[str]) -> None:
        timeout_s = Settings.from_environment().timeout_s
        deadline = time.monotonic() + timeout_s
        while absent := set(names) - {worker.name for worker in self.router.workers()}:
            for name in absent:
                if (process := self._processes[name]).poll() is not None:
                    if process.returncode == 2 and process.stdout is not None:
                        raise UsageError(process.stdout.read().strip())
                    raise HixlError(f"worker {name!r} ended with status {process.returncode}")
            if time.monotonic() > deadline:
                raise WaitTimeoutError(f"{sorted(absent)} did not start within {timeout_s:g} s")
            time.sleep(0.02)

    def _reap(self) -> None:
        """A worker ends when its input does, so also if this process is killed."""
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
