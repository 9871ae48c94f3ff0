"""`hixl diagnose`."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click
from rich.console import Console, RenderableType

from collectives import diagnosis
from collectives.diagnosis import Diagnosis
from collectives.diagnosis.verdict import has_job_ended, has_slowed_down
from hixl.errors import UsageError
from hixl.trace.live import NotRunningError
from launcher.commands.shared import SECONDS, follow, job_option, json_option
from launcher.terminal import render


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@json_option
@click.option(
    "--html", type=click.Path(path_type=Path), help="Also write an HTML report with charts."
)
@click.option(
    "--baseline",
    type=click.Path(path_type=Path),
    help="Also say what changed since this run of the same job.",
)
@click.option(
    "--check",
    is_flag=True,
    help="Exit with status 1 if there is a finding, or if steps are slower than in the baseline.",
)
@click.option(
    "--watch",
    is_flag=True,
    help="Repeat until the job ends, or with --check until the first finding.",
)
@click.option(
    "--interval",
    "interval_s",
    type=SECONDS,
    default=2,
    help="Seconds between updates with --watch.  [default: 2]",
)
@job_option
def diagnose(
    paths: tuple[Path, ...],
    as_json: bool,
    html: Path | None,
    baseline: Path | None,
    check: bool,
    watch: bool,
    interval_s: float,
    job: str | None,
) -> None:
    """Find slow ranks, slow links and hangs in a job.

    PATHS are files or folders of hixl dumps, DeepXTrace logs, wait matrices (JSON, CSV, npy),
    PyTorch Flight Recorder dumps or profiler traces, Ascend profiler output, or Parquet
    operation tables. Without PATHS, the command reads the job that is running on this host.

    \b
    Examples:
      hixl run -n 8 --trace out job.py && hixl diagnose out
      hixl diagnose --check --html report.html out
      hixl diagnose --baseline good bad
      hixl diagnose --watch
    """
    if job and paths:
        raise UsageError("--job selects a running job, so it cannot be used with PATHS")
    console = Console(highlight=False, soft_wrap=not sys.stdout.isatty())

    before = None if baseline is None else diagnosis.diagnose(baseline)

    def show(found: Diagnosis) -> RenderableType | str:
        found = found if before is None else found.compared_with(before)
        if html is not None:
            try:
                html.write_text(found.to_html(), "utf-8")
            except OSError as error:
                raise UsageError(f"cannot write {html}: {error.strerror}") from None
        has_found.append(bool(found.findings) or has_slowed_down(found))
        return json.dumps(found.to_dict()) if as_json else render(found, console.width)

    has_found: list[bool] = []
    if watch:
        series = _watch(paths, job, interval_s, stops_at_finding=check)
    else:
        series = iter([diagnosis.diagnose(*paths) if paths else diagnosis.diagnose_running(job)])
    follow(map(show, series), console, in_place=watch)
    sys.exit(int(check and any(has_found)))


def _watch(
    paths: tuple[Path, ...], job: str | None, interval_s: float, stops_at_finding: bool
) -> Iterator[Diagnosis]:
    """Yield each changed diagnosis. Read the ranks' memory if they run here, or else the files."""
    folder = paths[0] if len(paths) == 1 else None
    has_run, last, last_reason = False, None, ""
    while not (stops_at_finding and last and last.findings):
        found, is_running = None, False
        try:
            if folder or not paths:
                found, is_running = diagnosis.diagnose_running(job, folder), True
        except NotRunningError as error:
            reason = str(error)
        if not is_running and paths:
            try:
                found = diagnosis.diagnose(*paths)
            except UsageError as error:
                reason = str(error)
        if found is None and not has_run and reason != last_reason:
            click.echo(f"hixl: waiting: {(last_reason := reason)}", err=True)
        if found is not None and (last is None or found.to_dict() != last.to_dict()):
            yield (last := found)
        if not is_running and (has_run or (found is not None and has_job_ended(found))):
            return
        has_run |= is_running
        time.sleep(interval_s)
