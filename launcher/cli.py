"""The `hixl` command. Each subcommand only parses its options, calls the library and prints."""

import signal
import sys

import click

from hixl.errors import HixlError, UsageError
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


@click.group(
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
    try:
        sys.exit(hixl.main(prog_name="hixl", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except HixlError as error:
        click.echo(f"hixl: {error}", err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
