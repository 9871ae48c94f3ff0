"""Find slow ranks, slow links and hangs in hixl's dumps and in the files of other tools."""

from collectives.diagnosis.changes import Change
from collectives.diagnosis.findings import Finding
from collectives.diagnosis.perfetto import export_timeline
from collectives.diagnosis.verdict import Diagnosis, diagnose, diagnose_running

__all__ = ["Change", "Diagnosis", "Finding", "diagnose", "diagnose_running", "export_timeline"]
