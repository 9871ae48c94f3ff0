"""The `hixl` command. Each subcommand only parses its options, calls the library and prints."""

import signal
import sys
from collections import UserDict
from importlib import import_module
from typing import Any

import click

from launcher.loading import report_load_error
from launcher.statuses import exit_after

_NAMES = "run diagnose trace smi ranktable weights pool serve worker bench tune doctor"


class _Subcommands(UserDict[str, Any]):
    """Imports a subcommand when it is used. Importing all would add a third to the start-up."""

    def __getitem__(self, name: str) -> click.Command:
        module = self.data[name]
        try:
            command: click.Command = getattr(import_module(module), name)
        except Exception as error:
            report_load_error(type(error), error, None)
        return command


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would exit with 1, which is also a result
            sys.exit(128 + signal.SIGPIPE)


@click.group(
    cls=_Group,
    commands=_Subcommands({name: f"launcher.commands.{name}" for name in _NAMES.split()}),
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
