"""From files to a diagnosis."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from collectives.diagnosis.charts import Charts, Pictures, matrix_pictures
from collectives.diagnosis.findings import Finding, worst_first
from collectives.diagnosis.hangs import find_hangs
from collectives.diagnosis.lateness import find_late_ranks
from collectives.diagnosis.links import find_slow_links
from collectives.diagnosis.matrices import Rounds, find_in_rounds
from collectives.diagnosis.mismatches import find_mismatches
from collectives.diagnosis.non_finite import find_non_finite
from collectives.diagnosis.page import render_page
from collectives.diagnosis.paths import find_slow_paths
from collectives.diagnosis.sources import load
from collectives.diagnosis.sources.own import timeline_of
from collectives.diagnosis.timeline import Timeline
from hixl.base.phrases import count, name_ranks
from hixl.trace.live import running_dumps


@dataclass(frozen=True)
class Diagnosis:
    verdict: str  # one sentence
    findings: list[Finding]  # worst first
    sources: list[str]
    notes: list[str]  # on whatever was missing or left out
    _pictures: Pictures = field(repr=False)
    _has_ended: bool = field(repr=False)  # as far as the dumps say

    def to_dict(self) -> dict[str, Any]:
        """What `hixl diagnose --json` prints."""
        findings = [
            {name: value for name, value in asdict(each).items() if value is not None}
            for each in self.findings
        ]
        context = {"sources": self.sources, "is_partial": bool(self.notes), "notes": self.notes}
        return {"verdict": self.verdict, "findings": findings, **context}

    def to_html(self) -> str:
        """One page, which needs no other file and runs no script."""
        return render_page(self.verdict, self.findings, self.sources, self.notes, self._pictures)


def diagnose(*paths: str | os.PathLike[str]) -> Diagnosis:
    """Of files and folders of any kind that docs/diagnosis.md lists. Others raise `UsageError`."""
    return examine(*load([Path(path) for path in paths]))


def diagnose_running(
    job: str | None = None, folder: str | os.PathLike[str] | None = None
) -> Diagnosis:
    """Of this host's part of a running job: the one named, or tracing to `folder`, or the only.

    Other hosts' latest dumps in `folder` count too.
    """
    dumps = running_dumps(job, None if folder is None else Path(folder))
    if folder is not None and any(Path(folder).glob("*.trace")):
        stored = [each for each in load([Path(folder)])[0] if isinstance(each, Timeline)]
        job, ranks = dumps[0].process.job, {dump.process.rank for dump in dumps}
        others = (dump for each in stored for dump in each.dumps.values())
        dumps += [d for d in others if d.process.job == job and d.process.rank not in ranks]
    return examine([timeline_of(dumps)], [])


def examine(inputs: list[Timeline | Rounds], notes: list[str]) -> Diagnosis:
    findings: list[Finding] = []
    sources, pictures = [], Pictures([], {})
    for each in inputs:
        if isinstance(each, Rounds):
            findings += find_in_rounds(each)
            for phase, matrices in each.phases.items():
                pictures.heat_maps.extend(matrix_pictures(phase, matrices))
            sources.append(
                f"{each.source}: {count(len(matrices[0]), 'rank')}, {count(len(matrices), 'round')}"
            )
        else:
            charts = Charts(each)
            hangs = []
            if each.shows_stalls:
                hangs = list(find_hangs(each))
                findings += [*find_non_finite(each), *find_mismatches(each), *hangs]
            delays = [*find_late_ranks(each, charts), *find_slow_links(each, charts)]
            findings += [*delays, *find_slow_paths(each)]
            heat_maps, expert_rows = charts.pictures()
            # They show only operations that ended, so beside a hang they would point elsewhere.
            pictures.heat_maps.extend(heat_maps if delays or not hangs else [])
            pictures.expert_rows.update(expert_rows)
            records = sum(len(dump.operations) for dump in each.dumps.values())
            sources.append(
                f"{each.source}: {count(len(each.dumps), 'rank')}, {count(records, 'record')}"
            )
            notes += _gaps(each)
            if each.is_too_short and not findings:
                notes.append("the ranks share too few operations to tell whether one is slow")
        notes += each.notes
    findings = worst_first(findings)
    dumps = [dump for each in inputs if isinstance(each, Timeline) for dump in each.dumps.values()]
    has_ended = bool(dumps) and all(dump.fate for dump in dumps)
    verdict = _verdict(findings, {d.process.rank: d.process.server_id for d in dumps}, bool(notes))
    return Diagnosis(verdict, findings, sources, notes, pictures, has_ended)


def _gaps(timeline: Timeline) -> list[str]:
    missing = set(range(timeline.size)) - timeline.dumps.keys()
    cut = [rank for rank, dump in timeline.dumps.items() if dump.is_cut_short]
    notes = []
    if missing:
        notes.append(f"the files of {name_ranks(missing)} are missing, out of {timeline.size}")
    if cut:
        notes.append(f"the files of {name_ranks(cut)} are truncated")
    return notes


def _verdict(findings: list[Finding], servers: dict[int, str], is_partial: bool) -> str:
    if not findings:
        where = " in what could be read" if is_partial else ""
        return f"No slow rank, slow link or hang was found{where}."
    worst = findings[0]
    alike = {each.rank for each in findings if each.kind == worst.kind and each.rank is not None}
    if len(alike) < 2 or worst.rank is None:
        return worst.summary
    server = servers.get(worst.rank, "")
    its_ranks = {rank for rank, its in servers.items() if its == server}
    is_server = len(alike) < len(servers) and alike == its_ranks
    whole = f", which is the rest of server {server!r}" if is_server else ""
    return f"{worst.summary[:-1]}; likewise {name_ranks(alike - {worst.rank})}{whole}."
