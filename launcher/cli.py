"""The `hixl` command. Each subcommand only parses its options, calls the library and prints."""

import signal
import sys
from typing import Any

import click

from launcher.commands.bench import bench
from launcher.commands.diagnose import diagnose
from launcher.commands.doctor import doctor
from launcher.commands.pool import pool
from launcher.commands.ranktable import ranktable
from launcher.commands.run import run
from launcher.commands.serve import serve
from launcher.commands.smi import smi
from launcher.commands.trace import trace
from launcher.commands.tune import tune
from launcher.commands.weights import weights
from launcher.commands.worker import worker
from launcher.statuses import exit_after


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would exit with 1, which is also a result
            sys.exit(128 + signal.SIGPIPE)


@click.group(
    cls=_Group,
    commands=[
        run,
        diagnose,
        trace,
        smi,
        ranktable,
        weights,
        pool,
        serve,
        worker,
        bench,
        tune,
        doctor,
    ],
    context_settings={"max_content_width": 100},
)
@click.version_option(package_name="hixl")
def hixl() -> None:
    """Launch and diagnose jobs, share weights and serve models on simulated NPUs.

    \b
    Example:
      hixl run -n 4 job.py
    """


def main() -> None:
    exit_after(lambda: hixl.main(prog_name="hixl", standalone_mode=False))
