"""Starting ranks so that neither they nor their children can outlive the launcher."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hixl.errors import UsageError

# Waits for its input to close, which the launcher's death does too, then kills its own group.
_GUARD = "trap '' HUP INT TERM; echo; read -r _; kill -KILL 0"


class Flock:
    """A process group of ranks, led by a guard. A rank is in it before it runs."""

    def __init__(self) -> None:
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,
        )
        assert self._guard.stdout is not None
        self._guard.stdout.readline()  # the trap is set
        self._members: list[subprocess.Popen[bytes]] = []

    def start(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cores: Sequence[int] | None,
        reads_stdin: bool,
        pass_fds: Sequence[int],
    ) -> subprocess.Popen[bytes]:
        # A terminal would stop a background group that read from it.
        inherit = reads_stdin and sys.__stdin__ is not None and not os.isatty(0)
        own_cores = os.sched_getaffinity(0)
        try:
            os.sched_setaffinity(0, cores or own_cores)  # of this thread; the child inherits it
            process = subprocess.Popen(
                command,
                env=env,
                stdin=None if inherit else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=pass_fds,
                process_group=self._guard.pid,
            )
        except OSError as error:
            raise UsageError(f"cannot start {command[0]!r}: {error.strerror}") from None
        finally:
            os.sched_setaffinity(0, own_cores)
        self._members.append(process)
        return process

    def signal(self, number: int) -> None:
        """The guard is not reaped before `close`, so the group's id cannot have been reused."""
        for process in self._members:
            if process.returncode is None and os.getpgid(process.pid) != self._guard.pid:
                os.kill(process.pid, number)  # it has made a group of its own
        with suppress(ProcessLookupError):
            os.killpg(self._guard.pid, number)
            os.killpg(self._guard.pid, signal.SIGCONT)

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        for process in (*self._members, self._guard):
            with process:  # closes its pipes, and reaps it
                pass
