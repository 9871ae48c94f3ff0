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
from hixl.errors import UsageError
from hixl.trace.live import NotRunningError
from launcher.commands.shared import SECONDS, follow, job_option, json_option
from launcher.terminal import render


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@json_option
@click.option("--html", type=click.Path(path_type=Path), help="Also write one page with pictures.")
@click.option("--check", is_flag=True, help="Exit with 1 if anything is found.")
@click.option("--watch", is_flag=True, help="Follow a running job until it ends.")
@click.option("--interval", "interval_s", type=SECONDS, default=2, help="Of --watch.  [default: 2]")
@job_option
def diagnose(
    paths: tuple[Path, ...],
    as_json: bool,
    html: Path | None,
    check: bool,
    watch: bool,
    interval_s: float,
    job: str | None,
) -> None:
    """Find the slow rank, the slow link or the hang.

    PATHS are files or folders of hixl's dumps, DeepXTrace logs, wait matrices (JSON, CSV, npy),
    PyTorch Flight Recorder dumps or profiler traces, or Ascend profiler output. With none, it
    looks at the job that is running on this host.

    \b
    Examples:
      hixl run -n 8 --trace out job.py && hixl diagnose out
      hixl diagnose --check --html report.html out
      hixl diagnose --watch
    """
    if job and paths:
        raise UsageError("--job chooses a running job, so it goes without PATHS")
    console = Console(highlight=False, soft_wrap=not sys.stdout.isatty())

    def show(found: Diagnosis) -> RenderableType | str:
        if html is not None:
            try:
                html.write_text(found.to_html(), "utf-8")
            except OSError as error:
                raise UsageError(f"cannot write {html}: {error.strerror}") from None
        has_found.append(bool(found.findings))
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
    """From the ranks' memory if they run here, and otherwise from the files as they change."""
    folder = paths[0] if len(paths) == 1 else None
    has_run, last, excuse = False, None, ""
    while not (stops_at_finding and last and last.findings):
        found, is_running = None, False
        try:
            if folder or not paths:
                found, is_running = diagnosis.diagnose_running(job, folder), True
        except NotRunningError as error:
            why = str(error)
        if not is_running and paths:
            try:
                found = diagnosis.diagnose(*paths)
            except UsageError as error:
                why = str(error)
        if found is None and not has_run and why != excuse:
            click.echo(f"hixl: waiting: {(excuse := why)}", err=True)
        if found is not None and (last is None or found.to_dict() != last.to_dict()):
            yield (last := found)
        if not is_running and (has_run or (found is not None and found._has_ended)):
            return
        has_run |= is_running
        time.sleep(interval_s)
