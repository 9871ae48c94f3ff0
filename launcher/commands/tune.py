"""The `hixl tune` command."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from collectives.runtime import tuning
from hixl.base.settings import Settings
from hixl.base.units import GiB, KiB
from hixl.errors import UsageError
from launcher.bench.tune import Tuning
from launcher.commands.shared import BYTES, benchmark_job, placement_options, run_and_exit
from launcher.layout import count_ranks


@click.command(context_settings={"show_default": True})
@click.option(
    "-p", "-n", "--nprocs", type=click.IntRange(2, 1024), help="Number of ranks.  [default: 2]"
)
@click.option(
    "-e", "--maxbytes", "max_bytes", type=BYTES, default="16M", help="Largest size to measure."
)
@click.option(
    "--repeats", type=click.IntRange(1), default=7, help="How often to time each implementation."
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The tuning file.  [default: HIXL_TUNING, or hixl/tuning.json in the cache folder]",
)
@placement_options
def tune(
    nprocs: int | None, max_bytes: int, repeats: int, output: Path | None, **placement: Any
) -> None:
    """Find the fastest implementation of each collective at each size, and store the result.

    Later jobs use the stored table for groups with the same number of ranks on each server.

    \b
    Example:
      hixl tune -p 4
    """
    if not KiB <= max_bytes <= GiB:
        raise UsageError(f"-e must be from 1K to 1G, not {max_bytes} bytes")
    settings = Settings.from_environment()
    if output is None and tuning.is_off(settings):
        raise UsageError("HIXL_TUNING is off, so give the file to write with -o")
    path = (output or tuning.table_path(settings)).absolute()
    tuning.check_storable(path)
    job = benchmark_job(
        "launcher.bench.tune", Tuning(max_bytes, repeats, str(path)), nprocs, **placement
    )
    if count_ranks(job) < 2:
        raise UsageError("a group of one rank has nothing to tune")
    run_and_exit(replace(job, env={**job.env, "HIXL_TUNING": "off"}))
