"""The processes of a cluster's workers."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from hixl.base.settings import THREAD_VARIABLES
from hixl.errors import HixlError, UsageError

SHORTAGE_STATUS = 3  # of a worker that lacks file descriptors, threads or memory
_EXIT_S = 3.0


class WorkerProcesses:
    """By their workers' names. `setup` has the arguments that `__main__.py` reads."""

    def __init__(self, setup: dict[str, Any], num_threads: int) -> None:
        self._setup = setup
        self._env = {**dict.fromkeys(THREAD_VARIABLES, str(num_threads)), **os.environ}
        self._processes: dict[str, subprocess.Popen[str]] = {}

    def has(self, name: str) -> bool:
        return name in self._processes

    def start(self, name: str, role: str) -> None:
        process = self._processes[name] = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvpool.serving"],
            env=self._env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # Ctrl-C reaches only this process. If this process is killed while the worker is
            # paused, the kernel sends SIGHUP to the orphaned group; it would not to a session.
            process_group=0,
        )
        setup = {**self._setup, "name": name, "role": role, "path": sys.path}
        with suppress(BrokenPipeError):  # `failure` reports the reason
            print(json.dumps(setup), file=process.stdin, flush=True)

    def failure(self, name: str) -> HixlError | None:
        """Return why a worker has exited, or None if it is running."""
        if (process := self._processes.get(name)) is None or process.poll() is None:
            return None
        assert process.stdout is not None
        if process.returncode == 2:
            return UsageError(process.stdout.read().strip())
        if process.returncode == SHORTAGE_STATUS:
            return HixlError(f"worker {name!r} cannot start: {process.stdout.read()}")
        return HixlError(f"worker {name!r} ended with status {process.returncode}")

    def kill(self, name: str) -> None:
        if process := self._processes.pop(name, None):
            with suppress(OSError), process:  # closes its pipes, and reaps it
                process.kill()

    def set_paused(self, is_paused: bool) -> None:
        for process in list(self._processes.values()):
            process.send_signal(signal.SIGSTOP if is_paused else signal.SIGCONT)

    def close(self) -> None:
        """A worker exits when its stdin closes, which also happens if this process is killed."""
        for process in self._processes.values():
            with suppress(OSError):
                assert process.stdin is not None
                process.stdin.close()
        for name, process in list(self._processes.items()):
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT_S)
            finally:
                self.kill(name)
