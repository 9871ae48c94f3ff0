"""Starting and supervising the ranks of a job."""

from launcher.job import Job
from launcher.outcome import JobError, Outcome
from launcher.spawning import spawn
from launcher.supervisor import run

__all__ = ["Job", "JobError", "Outcome", "run", "spawn"]
