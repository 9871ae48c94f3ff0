"""What several commands have in common."""

import json
import signal
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any, NoReturn

import click
from rich.console import Console, RenderableType

from hixl.base.settings import TRANSPORTS, parse_seconds
from hixl.base.units import parse_bytes
from hixl.errors import UsageError
from launcher import Job, run


class _Parsed(click.ParamType[Any]):
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        try:
            return self._parse(str(value))
        except UsageError as error:
            self.fail(str(error), param, ctx)


BYTES, SECONDS = _Parsed("size", parse_bytes), _Parsed("seconds", parse_seconds)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead.")
job_option = click.option(
    "--job", help="Which running job, as hixl smi names it.  [default: the only]"
)
model_option = click.option(
    "--model", required=True, help="A Hugging Face model's id or folder, toy, or module:function."
)
cache_option = click.option(
    "--cache", "cache_bytes", type=BYTES, default="256M", help="A worker's KV."
)


def placement_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option("--rank-table", metavar="FILE", help="Lay out the ranks by an HCCL table."),
        click.option("--rendezvous", metavar="HOST:PORT", help="Where hosts meet: rank 0's."),
        click.option("--server-id", help="Start only this server's ranks. Needs --rendezvous."),
        click.option(
            "--transport",
            type=click.Choice(TRANSPORTS),
            help="auto: shared memory within a server. zmq: ZeroMQ everywhere.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


def settings(**values: object) -> dict[str, str]:
    """The environment variables for the options that were given."""
    return {f"HIXL_{name.upper()}": str(value) for name, value in values.items() if value}


def measuring_job(
    module: str, options: Any, nprocs: int | None, transport: str | None, **placement: Any
) -> Job:
    """Each rank runs `module`, and is given the dataclass `options` as JSON."""
    return Job(
        [sys.executable, "-P", "-m", module, json.dumps(asdict(options))],
        2 if nprocs is None and placement["rank_table"] is None else nprocs,
        env=settings(transport=transport),
        prefix=False,
        **placement,
    )


def follow(views: Iterable[RenderableType], console: Console, in_place: bool) -> None:
    """Print each, or on a terminal let it replace the last. A plain string is a line of JSON."""
    for view in views:
        if isinstance(view, str):
            click.echo(view)
            continue
        with console:  # in one write, so that it does not flicker
            if in_place:
                console.clear()
            console.print(view)


def exit_cleanly_on_sigterm() -> None:
    """For a command that serves until it is stopped: what it holds is then closed in order."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())


def run_and_exit(job: Job) -> NoReturn:
    outcome = run(job)
    if outcome.report:
        click.echo(outcome.report, err=True)
    sys.exit(outcome.status)
