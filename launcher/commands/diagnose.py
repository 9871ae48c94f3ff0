"""`hixl diagnose` and `hixl trace`."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from rich.console import Console, Group, RenderableType
from rich.text import Text

from collectives import diagnosis
from collectives.diagnosis import Diagnosis
from collectives.diagnosis.charts import TRANSIT, HeatMap, shade
from collectives.diagnosis.findings import count, plain
from hixl.errors import UsageError
from hixl.trace import dump_job
from hixl.trace.live import NotRunningError
from launcher.commands.shared import SECONDS, follow, json_option

_MAX_FINDINGS = 10
_GLYPHS = "·░▒▓█"

_job = click.option("--job", help="Which running job, as hixl smi names it.  [default: the only]")


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path))
@json_option
@click.option("--html", type=click.Path(path_type=Path), help="Also write one page with pictures.")
@click.option("--check", is_flag=True, help="Exit with 1 if anything is found.")
@click.option("--watch", is_flag=True, help="Follow a running job until it ends.")
@click.option("--interval", "interval_s", type=SECONDS, default=2, help="Of --watch.  [default: 2]")
@_job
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
        return json.dumps(found.to_dict()) if as_json else Group(*_lines(found, console))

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


def _lines(found: Diagnosis, console: Console) -> Iterator[RenderableType]:
    yield Text(found.verdict, "bold red" if found.findings else "bold green")
    for note in found.notes:
        yield Text(f"Partial answer: {plain(note, 2000)}.", "yellow")
    for number, finding in enumerate(found.findings[:_MAX_FINDINGS], 1):
        is_said = finding.summary == found.verdict
        yield Text.assemble(
            f"\n{number}. ", (finding.kind, "bold"), f": {finding.summary}" * (not is_said)
        )
        for line in finding.evidence:
            yield Text(f"   - {line}")
    if (more := len(found.findings) - _MAX_FINDINGS) > 0:
        yield Text(f"\nAnd {count(more, 'more finding')}, which --json lists.")
    is_of_links = any(each.kind in ("slow_link", "slow_receiver") for each in found.findings)
    for heat_map in found._pictures.heat_maps:
        is_wanted = heat_map.title != TRANSIT or is_of_links
        if is_wanted and heat_map.rows == heat_map.columns and heat_map.most:
            yield from _heat_map(heat_map, console.width)
    yield Text(f"\nFrom {'; '.join(found.sources)}", "dim")


def _heat_map(heat_map: HeatMap, width: int) -> Iterator[Text]:
    """Glyphs carry it too, for a terminal or a log that has no colours."""
    margin, most = max(map(len, heat_map.rows)), heat_map.most
    cell = int(np.clip((width - margin - 1) // len(heat_map.columns), 1, 3))
    axes = f"rows: {heat_map.row_title}; columns: {heat_map.column_title}"
    yield Text(f"\n{plain(heat_map.title)} ({axes}; {_GLYPHS[-1]} is {heat_map.text(most)})")
    firsts = [label.partition("-")[0] for label in heat_map.columns]
    every = -(-(len(firsts[-1]) + 1) // cell)
    yield Text(" " * (margin + 1) + "".join(x.ljust(every * cell) for x in firsts[::every]), "dim")
    for label, values in zip(heat_map.rows, heat_map.values, strict=True):
        line = Text(f"{label:>{margin}} ", no_wrap=True)
        for value in values:
            glyph = "?" if np.isnan(value) else _GLYPHS[round(value / most * (len(_GLYPHS) - 1))]
            line.append((glyph * min(cell, 2)).ljust(cell), shade(max(value, most / 4), most))
        yield line


@click.group()
def trace() -> None:
    """Take dumps from a running job, and turn dumps into a timeline.

    \b
    Example:
      hixl trace dump out && hixl trace export out -o timeline.json
    """


@trace.command()
@click.argument("folder", type=click.Path(path_type=Path))
@_job
def dump(folder: Path, job: str | None) -> None:
    """Write the traces of a running job to FOLDER, even if it hangs."""
    click.echo(f"wrote {count(len(dump_job(folder, job)), 'dump')} to {folder}")


@trace.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("-o", "--output", default="timeline.json", show_default=True, help="May end in .gz.")
def export(paths: tuple[Path, ...], output: str) -> None:
    """Write one timeline of all ranks, for Perfetto."""
    for note in diagnosis.export_timeline(*paths, output=output):
        click.echo(f"hixl: {plain(note, 2000)}", err=True)
    click.echo(f"wrote {output}")
