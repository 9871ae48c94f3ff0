"""`hixl run`."""

import os
import shutil
import sys
from typing import Any

import click

from hixl.errors import UsageError
from launcher import Job
from launcher.commands.shared import BYTES, SECONDS, placement_options, run_and_exit, settings


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n",
    "--nprocs",
    type=click.IntRange(1, 1024),
    help="Number of ranks, all on one server.  [default: 1]",
)
@placement_options
@click.option("--ray", metavar="ADDRESS", help="Run on the Ray cluster at ADDRESS, or 'auto'.")
@click.option("-m", "--module", is_flag=True, help="Run PROGRAM as a Python module.")
@click.option("--log-dir", metavar="DIR", help="Also write each rank's output to DIR/rankN.log.")
@click.option("--trace", metavar="DIR", help="Write traces to DIR, for `hixl diagnose`.")
@click.option(
    "--inject",
    metavar="FAULT",
    multiple=True,
    help="Inject one of the faults above. May be repeated.",
)
@click.option(
    "--check-finite",
    is_flag=True,
    help="Record the first input that has NaN or infinity in the trace.",
)
@click.option("--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics at this address.")
@click.option(
    "--timeout",
    "timeout_s",
    type=SECONDS,
    help="Stop the whole job after this time, with status 124.",
)
@click.option(
    "--wait-timeout",
    type=SECONDS,
    help="Fail any wait for a peer that takes longer than this.  [default: 300]",
)
@click.option(
    "--max-restarts",
    type=click.IntRange(0),
    default=0,
    help="After a failure, restart all ranks up to this many times.  [default: 0]",
)
@click.option("--keep-going", is_flag=True, help="Keep the other ranks running when one fails.")
@click.option("--device-memory", type=BYTES, help="Memory of each device, such as 4G.")
@click.option("--npu", is_flag=True, help="Run a program written for Ascend, on simulated NPUs.")
@click.option("--strict-order", is_flag=True, help="Reduce in rank order, also across servers.")
@click.option(
    "--pin/--no-pin",
    default=True,
    help="Give each rank its own cores, if there are enough.  [default: pin]",
)
@click.option(
    "--prefix/--no-prefix",
    default=True,
    help="Start each line of output with the rank.  [default: prefix]",
)
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    program: str,
    args: tuple[str, ...],
    module: bool,
    transport: str | None,
    wait_timeout: float | None,
    device_memory: int | None,
    npu: bool,
    strict_order: bool,
    check_finite: bool,
    **options: Any,
) -> None:
    """Run a script, a module or any program as the ranks of a job.

    Options go before PROGRAM. Everything after PROGRAM is passed to it. Exits with the status of
    the first rank that fails.

    \b
    Examples:
      hixl run -n 4 job.py --steps 10
      hixl run --rank-table table.json -m my.module
      hixl run --rank-table table.json --rendezvous host-a:29400 --server-id b job.py
      hixl run --npu -n 4 train.py
      hixl run -n 16 --ray auto job.py
      hixl run -n 8 --trace out --inject slow-rank=5:20ms job.py

    \b
    Faults:
      slow-rank=5:20ms                  rank 5 is 20 ms late for each operation
      slow-rank=1,4-7:20ms              the same for several ranks
      slow-rank=5:20ms:from=50:every=4  only in every 4th step from step 50; until= sets an end
      slow-link=2-3:5ms                 data from rank 2 to rank 3 is 5 ms late
      slow-link=2-3:100MB/s             that link is limited to this rate
      hang=3:5  kill=3:5  nan=3:5       at step 5, rank 3 hangs, is killed, or gets a NaN
    """
    if {"-n", "--nprocs"} & {*args} and not (options["nprocs"] or options["rank_table"]):
        click.echo(
            f"hixl: running one rank: options after {program} are passed to that program", err=True
        )
    env = settings(
        transport=transport,
        timeout=wait_timeout,
        device_memory=device_memory,
        npu=int(npu),
        strict_order=strict_order,
        check_finite=check_finite,
    )
    run_and_exit(Job([*_command(program, module), *args], env=env, **options))


def _command(program: str, module: bool) -> list[str]:
    if module:
        return [sys.executable, "-m", program]
    if program.endswith(".py"):
        if not os.path.isfile(program):
            raise UsageError(f"there is no script {program}")
        return [sys.executable, program]
    if shutil.which(program) is None:
        raise UsageError(f"{program} is neither a .py script nor a program that can be run")
    return [program]
