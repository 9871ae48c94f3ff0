"""`hixl trace`."""

from pathlib import Path

import click

from collectives import diagnosis
from hixl.base.phrases import count, plain
from hixl.trace import dump_job
from launcher.commands.shared import job_option


@click.group()
def trace() -> None:
    """Save the traces of a running job, or export them as a timeline.

    \b
    Example:
      hixl trace dump out && hixl trace export out -o timeline.json
    """


@trace.command()
@click.argument("folder", type=click.Path(path_type=Path))
@job_option
def dump(folder: Path, job: str | None) -> None:
    """Write the traces of a running job to FOLDER, even if the job hangs.

    \b
    Example:
      hixl trace dump out
    """
    click.echo(f"wrote {count(len(dump_job(folder, job)), 'dump')} to {folder}")


@trace.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    default="timeline.json",
    show_default=True,
    help="The file to write. It is gzipped if its name ends in .gz.",
)
def export(paths: tuple[Path, ...], output: str) -> None:
    """Export dumps as one timeline of all ranks, which Perfetto opens.

    PATHS are files or folders, as for `hixl diagnose`.

    \b
    Example:
      hixl trace export out -o timeline.json.gz
    """
    for note in diagnosis.export_timeline(*paths, output=output):
        click.echo(f"hixl: {plain(note, 2000)}", err=True)
    click.echo(f"wrote {output}")
