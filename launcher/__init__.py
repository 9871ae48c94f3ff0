"""Start the ranks of a job, and supervise them until they end."""

# ruff: noqa: E402
import sys

from launcher.conflicts import require_own_hixl
from launcher.loading import is_command, report_load_error

if is_command():
    sys.excepthook = report_load_error
require_own_hixl()  # must run before anything imports `hixl`

from launcher.job import Job
from launcher.outcome import JobError, Outcome
from launcher.spawning import spawn
from launcher.supervisor import run

__all__ = ["Job", "JobError", "Outcome", "run", "spawn"]
