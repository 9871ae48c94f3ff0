"""`hixl bench`."""

import json
import sys
from dataclasses import replace
from typing import Any

import click

from collectives.moe import checks
from collectives.moe.exchange import CODES
from hixl.base.units import MiB
from hixl.errors import UsageError
from hixl.streams.reductions import DTYPES, OPS
from launcher.bench.moe import MoeSweep, Shape
from launcher.bench.pool import (
    LOOKUP_KEYS,
    fill_with_chains,
    lookup_seconds,
    measure_values,
    pool_process,
)
from launcher.bench.sweep import Sweep
from launcher.bench.transfer import TransferSweep
from launcher.bench.workloads import COLLECTIVES
from launcher.commands.bench_serve import serve
from launcher.commands.shared import (
    BYTES,
    benchmark_job,
    json_option,
    placement_options,
    run_and_exit,
)
from launcher.layout import count_ranks

_DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}
_COLLECTIVE_HELP = """Time {name} over a range of sizes.

The main options and the output columns are the same as in nccl-tests.

\b
Example:
  hixl bench {name} -p 4 -n 20
"""
_MEMORY_HELP = "Use ordinary arrays (host) or device buffers (device)."
_PLACEMENT = ("rank_table", "rendezvous", "server_id", "transport")

_factor = click.option(
    "-f",
    "--stepfactor",
    "factor",
    type=click.IntRange(2),
    default=4,
    help="Multiply the size by this factor at each step.",
)
_iterations = click.option(
    "-n", "--iters", "iterations", type=click.IntRange(1), default=20, help="Number of timed calls."
)
_warmups = click.option(
    "-w",
    "--warmup_iters",
    "warmups",
    type=click.IntRange(0),
    default=5,
    help="Number of calls before the timing starts.",
)
_nprocs = click.option(
    "-p", "--nprocs", type=click.IntRange(1, 1024), help="Number of ranks.  [default: 2]"
)


@click.group(context_settings={"show_default": True})
def bench() -> None:
    """Time a collective, MoE, one-sided transfers, the pool or a model server.

    The result is verified at every size. Exits with status 1 if a result is wrong.

    \b
    Examples:
      hixl bench all_reduce -p 4 -b 8 -e 64M -f 2 -n 20 -w 5
      hixl bench transfer -b 4K -e 1M --transport zmq
    """


@click.command()
@click.option("-b", "--minbytes", "min_bytes", type=BYTES, help="Smallest size.  [default: 8]")
@click.option("-e", "--maxbytes", "max_bytes", type=BYTES, help="Largest size.  [default: 64M]")
@_factor
@click.option(
    "-i",
    "--stepbytes",
    "step_bytes",
    type=BYTES,
    help="Add this to the size at each step, instead of using -f.",
)
@_iterations
@_warmups
@click.option(
    "-d",
    "--datatype",
    type=click.Choice([*DTYPES, *_DTYPE_ALIASES]),
    default="float32",
    help="Element type.",
)
@click.option(
    "-o", "--op", type=click.Choice(OPS), default="sum", help="The reduction, if there is one."
)
@click.option(
    "-r", "--root", type=click.IntRange(0), default=0, help="The root rank, if there is one."
)
@_nprocs
@click.option("--memory", type=click.Choice(["host", "device"]), default="host", help=_MEMORY_HELP)
@json_option
@placement_options
def _collective(
    min_bytes: int | None, max_bytes: int | None, datatype: str, nprocs: int | None, **options: Any
) -> None:
    placement = {name: options.pop(name) for name in _PLACEMENT}
    smallest = 8 if min_bytes is None else min_bytes
    largest = max(smallest, 64 * MiB) if max_bytes is None else max_bytes
    sweep = Sweep(
        collective=str(click.get_current_context().info_name),
        min_bytes=smallest,
        max_bytes=largest,
        dtype=_DTYPE_ALIASES.get(datatype, datatype),
        **options,
    )
    job = benchmark_job("launcher.bench", sweep, nprocs, **placement)
    sweep.check(count_ranks(job))
    run_and_exit(job)


bench.add_command(serve)
for _name in COLLECTIVES:
    _help = _COLLECTIVE_HELP.format(name=_name)
    bench.add_command(
        click.Command(_name, callback=_collective.callback, params=_collective.params, help=_help)
    )


@bench.command()
@click.option(
    "--tokens",
    "token_counts",
    type=click.IntRange(1),
    multiple=True,
    default=[128, 2048],
    help="Number of tokens on each rank. May be repeated.",
)
@click.option(
    "--hidden", type=click.IntRange(1, checks.MAX_HIDDEN), default=Shape.hidden, help="Hidden size."
)
@click.option(
    "--top-k", type=click.IntRange(1, 32), default=Shape.top_k, help="Experts for each token."
)
@click.option(
    "--experts",
    "num_experts",
    type=click.IntRange(1, 1 << 16),
    default=Shape.num_experts,
    help="Total number of experts.",
)
@click.option(
    "-d",
    "--datatype",
    "dtype",
    type=click.Choice(checks.DTYPES),
    default=Shape.dtype,
    help="Element type of the tokens.",
)
@click.option("--quantize", type=click.Choice(CODES), help="Send the tokens in this 8-bit format.")
@click.option(
    "--memory",
    type=click.Choice(["host", "device"]),
    default="host",
    help="Put the experts' output in an ordinary array (host) or a device buffer (device).",
)
@_iterations
@_warmups
@_nprocs
@json_option
@placement_options
def moe(nprocs: int | None, **options: Any) -> None:
    """Time MoE dispatch and combine.

    For comparison, it also times a plain copy of as many bytes as the two calls write.

    \b
    Example:
      hixl bench moe -p 4 --tokens 128 --quantize fp8
    """
    placement = {name: options.pop(name) for name in _PLACEMENT}
    sweep = MoeSweep(**options)
    job = benchmark_job("launcher.bench.moe", sweep, nprocs, **placement)
    sweep.check(count_ranks(job))
    run_and_exit(job)


@bench.command()
@click.option(
    "-b", "--minbytes", "min_bytes", type=BYTES, default="4K", help="Smallest block size."
)
@click.option(
    "-e", "--maxbytes", "max_bytes", type=BYTES, help="Largest block size.  [default: 1M]"
)
@_factor
@click.option(
    "--blocks",
    "num_blocks",
    type=click.IntRange(1),
    help="Number of blocks in a batch.  [default: enough for 64M, at most 16384]",
)
@_iterations
@_warmups
@click.option(
    "--memory", type=click.Choice(["host", "device"]), default="device", help=_MEMORY_HELP
)
@json_option
@placement_options
def transfer(min_bytes: int, max_bytes: int | None, **options: Any) -> None:
    """Time reads and writes of scattered blocks between two processes.

    \b
    Example:
      hixl bench transfer -b 4K -e 1M --transport zmq
    """
    placement = {name: options.pop(name) for name in _PLACEMENT}
    sweep = TransferSweep(
        min_bytes, max(min_bytes, MiB) if max_bytes is None else max_bytes, **options
    )
    sweep.check()
    job = benchmark_job("launcher.bench.transfer", sweep, None, **placement)
    if (size := count_ranks(job)) != 2:
        raise UsageError(f"the transfer benchmark needs 2 ranks, and the table has {size}")
    run_and_exit(replace(job, pin=False))  # the engine copies on a second thread


@bench.command()
@click.option(
    "-b", "--minbytes", "min_bytes", type=BYTES, default="64K", help="Smallest value size."
)
@click.option(
    "-e", "--maxbytes", "max_bytes", type=BYTES, help="Largest value size.  [default: 1M]"
)
@_factor
@_iterations
@json_option
def pool(
    min_bytes: int, max_bytes: int | None, factor: int, iterations: int, as_json: bool
) -> None:
    """Time batched puts, gets and lookups on a pool in another process.

    \b
    Example:
      hixl bench pool -b 64K -e 1M
    """
    largest = max(min_bytes, MiB) if max_bytes is None else max_bytes
    if not 0 < min_bytes <= largest <= 256 * MiB:
        raise UsageError("-b must be at least 1, and -e must be between -b and 256M")
    show, rows, size = (lambda _: None) if as_json else click.echo, [], min_bytes
    show(f"#{'value (B)':>11}{'values':>8}{'put GB/s':>10}{'get GB/s':>10}{'#wrong':>8}")
    while size <= largest:
        rows.append(row := measure_values(size, min(max(1, 64 * MiB // size), 4096), iterations))
        show("{:12}{:8}{:10.2f}{:10.2f}{:8}".format(*row.values()))
        size *= factor
    with pool_process(MiB) as (client, _):
        lookup_us = 1e6 * lookup_seconds(client, fill_with_chains(client, 4096), 1000)
    show(f"# a lookup of {LOOKUP_KEYS} keys: {lookup_us:.0f} us")
    wrong = sum(row["wrong"] for row in rows)
    if as_json:
        click.echo(json.dumps({"rows": rows, "lookup_us": lookup_us, "wrong": wrong}))
    sys.exit(int(wrong > 0))
