"""How a job ended, and which rank caused its failure."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from collectives.bootstrap.messages import Exited
from hixl.base.phrases import name_ranks
from hixl.errors import HixlError

TIMEOUT_STATUS = 124


@dataclass(frozen=True)
class Outcome:
    """The result of a job.

    Attributes:
        status: The exit status of `hixl run`. It is 0 on success, 124 after the time limit, and
            otherwise the status of `failed_rank`. A signal gives 128 plus its number.
        failed_rank: The first rank that failed for a reason of its own. None on success, or if a
            signal, the time limit or the loss of the coordinator stopped the job.
        report: The text that `hixl run` prints at the end, with the failed rank's traceback.
            Empty on success.
        failures: How each failed rank ended, such as `{2: "was killed by SIGKILL"}`.
    """

    status: int
    failed_rank: int | None = None
    report: str = ""
    failures: Mapping[int, str] = field(default_factory=dict)


class JobError(HixlError):
    """A job started by `spawn` failed without a Python exception to raise in the caller.

    For example, a rank was killed or exited without a result, or the job exceeded its time limit.

    Args:
        message: What went wrong.
        outcome: The result of the job.

    Attributes:
        outcome: The result of the job, or None if it is not known.
    """

    def __init__(self, message: str, outcome: Outcome | None = None) -> None:
        super().__init__(message)
        self.outcome = outcome


def status_of(returncode: int) -> tuple[int, str]:
    """Convert a `Popen` return code to a shell's exit status and a description."""
    if returncode >= 0:
        return returncode, f"exited with status {returncode}"
    try:
        name = signal.Signals(-returncode).name
    except ValueError:
        name = f"signal {-returncode}"
    return 128 - returncode, f"was killed by {name}"


def outcome_of(exits: Sequence[Exited], servers: Sequence[str]) -> Outcome:
    """Blame the first rank that failed for its own reason, or else the first that failed."""
    failures = [each for each in exits if each.status]
    if not failures:
        return Outcome(0)
    cause = min(failures, key=lambda each: each.is_secondary)
    where = f" (server {servers[cause.rank]})" if len(set(servers)) > 1 else ""
    lines = ["", "=" * 72]
    if others := [each.rank for each in failures if each is not cause]:
        lines.append(f"hixl: {name_ranks(others)} failed or had to be stopped afterwards")
    lines.append(f"hixl: the first to fail was rank {cause.rank}{where}, which {cause.reason}")
    # If a signal killed the rank, its last output is not the cause, unless it is a crash report.
    if cause.last_output and (cause.status < 128 or "Fatal Python error" in cause.last_output):
        lines += ["-" * 72, cause.last_output]
    return Outcome(
        cause.status, cause.rank, "\n".join(lines), {each.rank: each.reason for each in failures}
    )
