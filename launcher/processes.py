"""Starts ranks so that neither they nor their children can outlive the launcher."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hixl.errors import UsageError

# The guard is a shell that reads its stdin until the launcher closes it or dies. Then it kills its
# own process group, and the groups on the last line that it read: a rank may have created its own.
_GUARD = (
    "trap '' HUP INT TERM TSTP; echo; "
    "while read -r line; do own=$line; done; kill -s KILL -- $own 0"
)


class ChildProcesses:
    """The ranks, in one process group that the guard leads. A rank joins it before `exec`."""

    def __init__(self) -> None:
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            process_group=0,
        )
        assert self._guard.stdout is not None
        self._guard.stdout.readline()  # wait until the guard ignores signals
        self._ranks: list[subprocess.Popen[bytes]] = []

    def start(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cores: Sequence[int] | None,
        reads_stdin: bool,
        pass_fds: Sequence[int],
    ) -> subprocess.Popen[bytes]:
        # A background process group that reads from a terminal is stopped with SIGTTIN.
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
        self._ranks.append(process)
        self._update_guard()
        return process

    def reap(self, process: subprocess.Popen[bytes]) -> int:
        """Return the return code of a rank that has ended, and kill its own process group."""
        _signal_group(process.pid, signal.SIGKILL)  # before `wait`, which frees the pid for reuse
        returncode = process.wait()
        self._update_guard()
        return returncode

    def signal(self, number: int) -> None:
        """Signal all ranks. Reaped ranks are skipped, because their pids may have been reused."""
        for leader in (*self._unreaped(), self._guard.pid):
            _signal_group(leader, number)
            _signal_group(leader, signal.SIGCONT)

    def set_paused(self, is_paused: bool) -> None:
        """Stop or continue all ranks. The guard keeps running, in case the launcher is killed."""
        _signal_group(self._guard.pid, signal.SIGTSTP if is_paused else signal.SIGCONT)
        for leader in self._unreaped():  # SIGTSTP would not stop a rank that has its own session
            _signal_group(leader, signal.SIGSTOP if is_paused else signal.SIGCONT)

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        for process in (*self._ranks, self._guard):
            with process:  # closes its pipes, and reaps it
                pass

    def _unreaped(self) -> list[int]:
        return [process.pid for process in self._ranks if process.returncode is None]

    def _update_guard(self) -> None:
        assert self._guard.stdin is not None
        with suppress(BrokenPipeError):  # the guard was killed together with the ranks
            self._guard.stdin.write(
                " ".join(f"-{pid}" for pid in self._unreaped()).encode() + b"\n"
            )


def _signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, number)
