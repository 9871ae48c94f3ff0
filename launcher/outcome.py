"""How a job ended, and whose fault that was."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from collectives.bootstrap.messages import Exited
from hixl.base.phrases import name_ranks
from hixl.errors import HixlError

TIMEOUT_STATUS = 124


@dataclass(frozen=True)
class Outcome:
    """`status` is what `hixl run` exits with. `report` is empty on success."""

    status: int
    failed_rank: int | None = None
    report: str = ""
    failures: Mapping[int, str] = field(default_factory=dict)  # how each failed rank ended


class JobError(HixlError):
    """A spawned job ended without an exception that could be raised in its place."""

    def __init__(self, message: str, outcome: Outcome | None = None) -> None:
        super().__init__(message)
        self.outcome = outcome


def status_of(returncode: int) -> tuple[int, str]:
    """As a shell gives it, and in words."""
    if returncode >= 0:
        return returncode, f"exited with status {returncode}"
    try:
        name = signal.Signals(-returncode).name
    except ValueError:
        name = f"signal {-returncode}"
    return 128 - returncode, f"was killed by {name}"


def judge(exits: Sequence[Exited], servers: Sequence[str]) -> Outcome:
    """Blame the first rank that failed of its own accord, or failing that, the first to fail."""
    failures = [each for each in exits if each.status]
    if not failures:
        return Outcome(0)
    cause = min(failures, key=lambda each: each.is_secondary)
    where = f" (server {servers[cause.rank]})" if len(set(servers)) > 1 else ""
    lines = ["", "=" * 72]
    if others := [each.rank for each in failures if each is not cause]:
        lines.append(f"hixl: {name_ranks(others)} failed or had to be stopped afterwards")
    lines.append(f"hixl: the first to fail was rank {cause.rank}{where}, which {cause.how}")
    # Before a signal, ordinary output would only look like the cause.
    if cause.last_output and (cause.status < 128 or "Fatal Python error" in cause.last_output):
        lines += ["-" * 72, cause.last_output]
    return Outcome(
        cause.status, cause.rank, "\n".join(lines), {each.rank: each.how for each in failures}
    )
