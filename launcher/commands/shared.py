"""Options and functions that several commands use."""

import json
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NoReturn

import click
from rich.console import Console, RenderableType

from hixl.base.settings import TRANSPORTS, parse_seconds
from hixl.base.units import parse_bytes
from hixl.errors import UsageError
from launcher import Job, run
from launcher.loading import NOT_DONE_STATUS
from launcher.output import lost_streams, write


class _Parsed(click.ParamType[Any]):
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            return self._parse(str(value))
        except UsageError as error:
            self.fail(str(error), param, ctx)


BYTES, SECONDS = _Parsed("size", parse_bytes), _Parsed("seconds", parse_seconds)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
job_option = click.option(
    "--job", help="The name of a running job, from `hixl smi`.  [default: the only job]"
)


def placement_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option(
            "--rank-table",
            metavar="FILE",
            help="An HCCL rank table that assigns the ranks to servers.",
        ),
        click.option(
            "--rendezvous",
            metavar="HOST:PORT",
            help="For a job on several hosts: an address on the host of rank 0.",
        ),
        click.option(
            "--server-id", help="Start only the ranks of this server. Requires --rendezvous."
        ),
        click.option(
            "--transport",
            type=click.Choice(TRANSPORTS),
            help="auto uses shared memory within a server. zmq uses ZeroMQ between all ranks.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


def settings(**values: object) -> dict[str, str]:
    """The environment variables for the options that were given."""
    return {f"HIXL_{name.upper()}": str(value) for name, value in values.items() if value}


def benchmark_job(
    module: str, options: Any, nprocs: int | None, transport: str | None, **placement: Any
) -> Job:
    """A benchmark job. Each rank runs `module`, with the dataclass `options` as a JSON argument."""
    return Job(
        [sys.executable, "-P", "-m", module, json.dumps(asdict(options))],
        2 if nprocs is None and placement["rank_table"] is None else nprocs,
        env=settings(transport=transport),
        prefix=False,
        **placement,
    )


def follow(views: Iterable[RenderableType], console: Console, in_place: bool) -> None:
    """Print each view. With `in_place`, clear the terminal first. A string is a line of JSON."""
    for view in views:
        if isinstance(view, str):
            click.echo(view)
            continue
        with console:  # one write, to avoid flicker
            if in_place:
                console.clear()
            console.print(view)


def exit_cleanly_on_sigterm() -> None:
    """Turn SIGTERM into `SystemExit`, so that a server's `with` blocks close its resources."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())


def run_and_exit(job: Job) -> NoReturn:
    outcome = run(job)
    if outcome.report:
        with suppress(OSError):
            write("stderr", f"{outcome.report}\n".encode(errors="replace"))
    sys.exit(outcome.status or (NOT_DONE_STATUS if "stdout" in lost_streams else 0))
