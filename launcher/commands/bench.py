"""`hixl bench`."""

import json
import sys
from dataclasses import asdict
from typing import Any

import click

from hixl.reductions import DTYPES, OPS
from launcher import Job
from launcher.bench.sweep import Sweep
from launcher.bench.workloads import COLLECTIVES
from launcher.commands.shared import BYTES, placement_options, run_and_exit, settings
from launcher.layout import count_ranks

_DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}


@click.command(context_settings={"show_default": True})
@click.argument("collective", type=click.Choice(COLLECTIVES))
@click.option("-b", "--minbytes", "min_bytes", type=BYTES, help="Smallest size.  [default: 8]")
@click.option("-e", "--maxbytes", "max_bytes", type=BYTES, help="Largest size.  [default: 64M]")
@click.option("-f", "--stepfactor", "factor", type=click.IntRange(2), default=4)
@click.option("-i", "--stepbytes", "step_bytes", type=BYTES, help="Add this, instead of -f.")
@click.option("-n", "--iters", "iterations", type=click.IntRange(1), default=20)
@click.option("-w", "--warmup_iters", "warmups", type=click.IntRange(0), default=5)
@click.option("-d", "--datatype", type=click.Choice([*DTYPES, *_DTYPE_ALIASES]), default="float32")
@click.option("-o", "--op", type=click.Choice(OPS), default="sum")
@click.option("-r", "--root", type=click.IntRange(0), default=0)
@click.option("-p", "--nprocs", type=click.IntRange(1, 1024), help="Ranks.  [default: 2]")
@click.option("--memory", type=click.Choice(["host", "device"]), default="host")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, instead of a table.")
@placement_options
def bench(
    min_bytes: int | None,
    max_bytes: int | None,
    datatype: str,
    nprocs: int | None,
    rank_table: str | None,
    rendezvous: str | None,
    server_id: str | None,
    transport: str | None,
    **options: Any,
) -> None:
    """Time a collective, with the main flags and the columns of nccl-tests. Every size is verified.

    \b
    Example:
      hixl bench all_reduce -p 4 -b 8 -e 64M -f 2 -n 20 -w 5
    """
    smallest = 8 if min_bytes is None else min_bytes
    largest = max(smallest, 64 << 20) if max_bytes is None else max_bytes
    sweep = Sweep(
        min_bytes=smallest,
        max_bytes=largest,
        dtype=_DTYPE_ALIASES.get(datatype, datatype),
        **options,
    )
    job = Job(
        [sys.executable, "-P", "-m", "launcher.bench", json.dumps(asdict(sweep))],
        2 if nprocs is None and rank_table is None else nprocs,
        rank_table=rank_table,
        rendezvous=rendezvous,
        server_id=server_id,
        env=settings(transport=transport),
        prefix=False,
    )
    sweep.check(count_ranks(job))
    run_and_exit(job)
