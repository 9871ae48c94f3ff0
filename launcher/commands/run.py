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
@click.option("-n", "--nprocs", type=click.IntRange(1, 1024), help="Ranks, on one server.")
@placement_options
@click.option("--ray", metavar="ADDRESS", help="Place the ranks on a Ray cluster; or 'auto'.")
@click.option("-m", "--module", is_flag=True, help="PROGRAM is a Python module.")
@click.option("--log-dir", metavar="DIR", help="Also write each rank's output to DIR/rankN.log.")
@click.option("--trace", metavar="DIR", help="Write each rank's trace there, for hixl diagnose.")
@click.option("--inject", metavar="FAULT", multiple=True, help="Rehearse a fault; see below.")
@click.option("--check-finite", is_flag=True, help="Trace the first input with NaN or infinity.")
@click.option("--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics there.")
@click.option("--timeout", "timeout_s", type=SECONDS, help="Stop the job after this; status 124.")
@click.option("--wait-timeout", type=SECONDS, help="Fail a wait for a peer after this [300].")
@click.option("--max-restarts", type=click.IntRange(0), default=0, help="Rerun after a failure.")
@click.option("--keep-going", is_flag=True, help="Let the other ranks go on when one fails.")
@click.option("--device-memory", type=BYTES, help="Each device's capacity, such as 4G.")
@click.option("--strict-order", is_flag=True, help="Reduce in rank order across servers too.")
@click.option("--pin/--no-pin", default=True, help="Give each rank its own cores, if there are.")
@click.option("--prefix/--no-prefix", default=True, help="Begin each line with its rank.")
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    program: str,
    args: tuple[str, ...],
    module: bool,
    transport: str | None,
    wait_timeout: float | None,
    device_memory: int | None,
    strict_order: bool,
    check_finite: bool,
    **options: Any,
) -> None:
    """Run a script, a module or any program as the ranks of a job.

    Exits with the status of the first rank to fail.

    \b
    Examples:
      hixl run -n 4 job.py --steps 10
      hixl run --rank-table table.json -m my.module
      hixl run --rank-table table.json --rendezvous host-a:29400 --server-id b job.py
      hixl run -n 16 --ray auto job.py
      hixl run -n 8 --trace out --inject slow-rank=5:20ms job.py

    \b
    Faults:
      slow-rank=5:20ms                  late for each operation; ranks may be a list: 1,4-7
      slow-link=2-3:5ms                 from rank 2 to rank 3; or a cap, such as 100MB/s
      slow-rank=5:20ms:from=50:every=4  from step 50 on, in every fourth; also until=
      hang=3:5  kill=3:5  nan=3:5       rank 3, at step 5
    """
    if {"-n", "--nprocs"} & {*args} and not (options["nprocs"] or options["rank_table"]):
        click.echo(f"hixl: running one rank: what follows {program} is its own", err=True)
    env = settings(
        transport=transport,
        timeout=wait_timeout,
        device_memory=device_memory,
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
