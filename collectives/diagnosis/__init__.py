"""Finding the slow rank, the slow link or the hang, from hixl's dumps and from other tools'."""

from collectives.diagnosis.findings import Finding
from collectives.diagnosis.perfetto import export_timeline
from collectives.diagnosis.verdict import Diagnosis, diagnose, diagnose_running

__all__ = ["Diagnosis", "Finding", "diagnose", "diagnose_running", "export_timeline"]
