"""Starting ranks so that neither they nor their children can outlive the launcher."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hixl.errors import UsageError

# Reads until its input closes, which the launcher's death does too. Then it kills the groups on
# the last line, which ranks may have made for themselves, and its own.
_GUARD = (
    "trap '' HUP INT TERM; echo; while read -r line; do own=$line; done; kill -s KILL -- $own 0"
)


class ChildProcesses:
    """A process group of ranks, led by a guard. A rank is in it before it runs."""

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
        self._brief_guard()
        return process

    def reap(self, process: subprocess.Popen[bytes]) -> int:
        """The return code of a rank that has ended."""
        _signal_group(process.pid, signal.SIGKILL)  # afterwards, its id could be anyone's
        returncode = process.wait()
        self._brief_guard()
        return returncode

    def signal(self, number: int) -> None:
        """Only unreaped processes are named, so no id can have been reused."""
        for leader in (*self._unreaped(), self._guard.pid):
            _signal_group(leader, number)
            _signal_group(leader, signal.SIGCONT)

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        for process in (*self._members, self._guard):
            with process:  # closes its pipes, and reaps it
                pass

    def _unreaped(self) -> list[int]:
        return [process.pid for process in self._members if process.returncode is None]

    def _brief_guard(self) -> None:
        assert self._guard.stdin is not None
        with suppress(BrokenPipeError):  # it died with the ranks
            self._guard.stdin.write(
                " ".join(f"-{pid}" for pid in self._unreaped()).encode() + b"\n"
            )


def _signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, number)
