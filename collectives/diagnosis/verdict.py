"""Run all checks on the inputs, and combine their findings into a `Diagnosis`."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from collectives.diagnosis.changes import Change, StepProfile, compare_findings, compare_steps
from collectives.diagnosis.charts import Charts, Pictures, matrix_heat_maps
from collectives.diagnosis.costs import find_costs
from collectives.diagnosis.delay_causes import with_causes
from collectives.diagnosis.findings import Finding, worst_first
from collectives.diagnosis.hang_causes import with_call_site_of_nan, with_stacks
from collectives.diagnosis.hangs import find_hangs
from collectives.diagnosis.lateness import find_late_ranks
from collectives.diagnosis.links import find_slow_links
from collectives.diagnosis.matrices import WaitMatrices, find_in_matrices
from collectives.diagnosis.mismatches import find_mismatches
from collectives.diagnosis.next_steps import with_next_step
from collectives.diagnosis.non_finite import find_non_finite
from collectives.diagnosis.paths import find_slow_paths
from collectives.diagnosis.recorded_stacks import with_call_site
from collectives.diagnosis.report.page import Contents, render_page
from collectives.diagnosis.sources import load
from collectives.diagnosis.sources.hixl_dumps import timeline_of
from collectives.diagnosis.timeline import Timeline
from hixl.base.phrases import count, name_ranks, seconds
from hixl.trace.live import running_dumps


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose` or `diagnose_running`.

    Attributes:
        verdict: The summary of the worst finding, followed by the other ranks that have a finding
            of the same kind. If there are no findings, it says so.
        findings: All findings, worst first.
        sources: A line for each input, with its kind and its numbers of ranks and records.
        notes: What was missing, truncated or ignored. If there are notes, the answer is partial.
        slowdown: How many times longer the job took than it would have with the same work spread
            evenly over its ranks and steps. None if the input cannot be replayed.
        num_steps: The number of recorded steps, from the program's marks or else from the pattern
            of its calls. None if there is neither.
        changes: What differs from a baseline. None unless `compared_with` made this diagnosis.
    """

    verdict: str
    findings: list[Finding]
    sources: list[str]
    notes: list[str]
    slowdown: float | None
    num_steps: int | None
    _pictures: Pictures = field(repr=False)
    _timelines: list[Timeline] = field(repr=False)
    changes: list[Change] | None = None

    def compared_with(self, baseline: "Diagnosis") -> "Diagnosis":
        """Find what changed since another run of the same job.

        Args:
            baseline: The diagnosis of the run to compare with, usually a healthy one.

        Returns:
            This diagnosis with `changes`, and with the main ones added to its verdict.
        """
        notes = [*self.notes, *(f"in the baseline, {note}" for note in baseline.notes)]
        runs = [StepProfile(each) for each in (*_timelines_of(baseline)[:1], *self._timelines[:1])]
        of_steps: list[Change] = []
        sentences = [self.verdict] if self.findings else []
        if len(runs) < 2 or not all(run.step_s for run in runs):
            notes.append("only the findings were compared, since one of the runs shows no steps")
        elif (of_steps := compare_steps(*runs)) and of_steps[0].kind == "step_time":
            sentences += [each.summary for each in of_steps[: 1 if self.findings else 2]]
        else:
            sentences.append(f"A step takes {seconds(runs[1].step_s)}, about as in the baseline.")
        changes = [*of_steps, *compare_findings(baseline.findings, self.findings)]
        verdict = " ".join(sentences) or self.verdict
        return replace(self, verdict=verdict, notes=notes, changes=changes)

    def to_dict(self) -> dict[str, Any]:
        """Convert the diagnosis to the object that `hixl diagnose --json` prints.

        Returns:
            A dict with the keys `verdict`, `findings`, `slowdown`, `num_steps`, `sources`,
            `is_partial` and `notes`, and after a comparison `changes`. Each finding and each change
            is a dict of its fields that are not None.
        """
        findings = [_known_fields(each) for each in self.findings]
        context = {"sources": self.sources, "is_partial": bool(self.notes), "notes": self.notes}
        figures: dict[str, Any] = {"slowdown": self.slowdown, "num_steps": self.num_steps}
        if self.changes is not None:
            figures["changes"] = [_known_fields(each) for each in self.changes]
        return {"verdict": self.verdict, "findings": findings, **figures, **context}

    def to_html(self) -> str:
        """Render the diagnosis and its charts as a web page.

        Returns:
            One HTML document, of 2 MB or more. It contains its chart library, so it needs no
            other file and no network.
        """
        contents = Contents(
            verdict=self.verdict,
            has_slowed_down=has_slowed_down(self),
            findings=self.findings,
            changes=self.changes or [],
            slowdown=self.slowdown,
            num_steps=self.num_steps,
            sources=self.sources,
            notes=self.notes,
        )
        return render_page(contents, self._pictures, self._timelines)


def _known_fields(item: Finding | Change) -> dict[str, Any]:
    return {name: value for name, value in asdict(item).items() if value is not None}


def _timelines_of(diagnosis: Diagnosis) -> list[Timeline]:
    return diagnosis._timelines  # noqa: SLF001


def pictures_of(diagnosis: Diagnosis) -> Pictures:
    """Return the chart data, for rendering in a terminal."""
    return diagnosis._pictures  # noqa: SLF001


def has_job_ended(diagnosis: Diagnosis) -> bool:
    """Check whether every dump records how its process ended."""
    dumps = [dump for each in _timelines_of(diagnosis) for dump in each.dumps.values()]
    return bool(dumps) and all(dump.exit_reason for dump in dumps)


def has_slowed_down(diagnosis: Diagnosis) -> bool:
    """Check whether a step takes longer than in the baseline, if there is one."""
    steps = (each for each in diagnosis.changes or () if each.kind == "step_time")
    return any((each.after or 0) > (each.before or 0) for each in steps)


def diagnose(*paths: str | os.PathLike[str]) -> Diagnosis:
    """Find slow ranks, slow links, hangs, mismatched calls and NaNs in a job's dumps.

    The kind of each file is detected from its content. A file in a folder that cannot be read is
    skipped, with a note in the result.

    Args:
        *paths: Files, or folders to search recursively. They may hold hixl dumps, PyTorch Flight
            Recorder dumps or profiler traces, Ascend profiler output, NCCL Inspector logs, logs of
            NCCL or HCCL timeouts, DeepXTrace logs, Parquet operation tables, or wait matrices in
            JSON, CSV or npy. Files may be gzipped.

    Returns:
        The diagnosis. Its `findings` are empty if no problem was found.

    Raises:
        UsageError: No path is given, a named file cannot be read, no file can be read at all, or
            there are more than 100,000 files.
    """
    return examine(*load([Path(path) for path in paths]))


def diagnose_running(
    job: str | None = None, folder: str | os.PathLike[str] | None = None
) -> Diagnosis:
    """Diagnose a job that is running on this host.

    The traces are read from the ranks' shared memory, so this also works if the job hangs.

    Args:
        job: The job's name, as `hixl smi` shows it. By default, the only running job.
        folder: The job's `--trace` folder. It selects the job, and the dumps in it are used for
            the ranks on other hosts.

    Returns:
        The diagnosis of the job up to now.

    Raises:
        UsageError: No such job is running, several jobs match, or no dump in `folder` can be read.
    """
    dumps = running_dumps(job, None if folder is None else Path(folder))
    if folder is not None and any(Path(folder).glob("*.trace")):
        stored = [each for each in load([Path(folder)])[0] if isinstance(each, Timeline)]
        job, ranks = dumps[0].process.job, {dump.process.rank for dump in dumps}
        others = (dump for each in stored for dump in each.dumps.values())
        dumps += [d for d in others if d.process.job == job and d.process.rank not in ranks]
    return examine([timeline_of(dumps)], [])


def examine(inputs: list[Timeline | WaitMatrices], notes: list[str]) -> Diagnosis:
    """Run all checks on loaded inputs. `notes` holds the notes from loading, and is extended."""
    findings: list[Finding] = []
    sources, pictures = [], Pictures()
    slowdown: float | None = None
    num_steps: int | None = None
    for each in inputs:
        if isinstance(each, WaitMatrices):
            findings += (in_matrices := list(find_in_matrices(each)))
            for phase, matrices in each.phases.items():
                pictures.heat_maps += matrix_heat_maps(phase, matrices, in_matrices)
            sources.append(
                f"{each.source}: {count(len(matrices[0]), 'rank')}, {count(len(matrices), 'round')}"
            )
        else:
            charts = Charts(each)
            if each.can_show_hangs:
                mismatches = list(find_mismatches(each))
                hangs, graph = find_hangs(each, mismatches)
                findings += (with_call_site_of_nan(x, each) for x in find_non_finite(each))
                findings += with_stacks([*mismatches, *hangs], each)
                pictures.wait_graphs.extend([graph] if graph else [])
            late, links = find_late_ranks(each, charts), find_slow_links(each, charts)
            delays, own_slowdown = find_costs(each, late, links)
            slowdown, num_steps = slowdown or own_slowdown, num_steps or each.num_steps or None
            findings += (with_call_site(x, each) for x in with_causes(delays, each))
            findings += find_slow_paths(each)
            pictures.heat_maps += charts.heat_maps(delays)
            pictures.add_expert_rows(each)
            records = sum(len(dump.operations) for dump in each.dumps.values())
            sources.append(
                f"{each.source}: {count(len(each.dumps), 'rank')}, {count(records, 'record')}"
            )
            notes += _missing_data_notes(each)
            if each.is_too_short and not findings:
                notes.append("there are too few common operations to decide whether a rank is slow")
        notes += each.notes
    findings = [with_next_step(each) for each in worst_first(findings)]
    if findings:  # any other map would suggest a wrong rank, as the waits before a hang do
        pictures.heat_maps = [each for each in pictures.heat_maps if each.shows_a_finding]
    timelines = [each for each in inputs if isinstance(each, Timeline)]
    dumps = [dump for each in timelines for dump in each.dumps.values()]
    verdict = _verdict(findings, {d.process.rank: d.process.server_id for d in dumps}, bool(notes))
    return Diagnosis(verdict, findings, sources, notes, slowdown, num_steps, pictures, timelines)


def _missing_data_notes(timeline: Timeline) -> list[str]:
    missing = set(range(timeline.size)) - timeline.dumps.keys()
    cut = [rank for rank, dump in timeline.dumps.items() if dump.is_cut_short]
    notes = []
    if timeline.is_from_logs:
        notes.append(
            "a log shows only the ranks that timed out before the job was ended, and may not show "
            "the highest ranks; the Flight Recorder shows all"
        )
    elif missing and timeline.has_all_ranks:
        notes.append(
            f"there is no file for {name_ranks(missing)} (the job has {timeline.size} ranks)"
        )
    if cut:
        notes.append(f"the data of {name_ranks(cut)} is truncated")
    return notes


def _verdict(findings: list[Finding], servers: dict[int, str], is_partial: bool) -> str:
    if not findings:
        where = " in the available data" if is_partial else ""
        return f"No slow rank, slow link or hang was found{where}."
    worst = findings[0]
    same_kind = {
        each.rank for each in findings if each.kind == worst.kind and each.rank is not None
    }
    if len(same_kind) < 2 or worst.rank is None:
        return worst.summary
    server = servers.get(worst.rank, "")
    server_ranks = {rank for rank, server_id in servers.items() if server_id == server}
    is_server = len(same_kind) < len(servers) and same_kind == server_ranks
    others = name_ranks(same_kind - {worst.rank})
    whole = f", so all ranks of server {server!r} are affected" if is_server else ""
    return f"{worst.summary} The same problem was found on {others}{whole}."
