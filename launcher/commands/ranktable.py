"""`hixl ranktable`."""

import json
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import click

from collectives.ranktable import Fault, RankTable, RankTableError, generate, load
from hixl.base.phrases import count, name_ranks
from hixl.errors import UsageError


@click.group()
def ranktable() -> None:
    """Check and write HCCL rank tables.

    \b
    Example:
      hixl ranktable generate --servers 2 -o table.json && hixl ranktable check table.json
    """


@ranktable.command()
@click.option("--strict", is_flag=True, help="Refuse everything that HCCL would refuse.")
@click.option("--json", "as_json", is_flag=True, help="Print the ranks, or the faults, as JSON.")
@click.argument("file")
def check(file: str, strict: bool, as_json: bool) -> None:
    """Check a rank table, and show its servers and ranks or list its faults.

    FILE is the table, or - for standard input. The exit status is 2 if the table has faults.

    \b
    Example:
      hixl ranktable check --strict table.json
    """
    try:
        table = load("/dev/stdin" if file == "-" else file, strict=strict)
    except RankTableError as error:
        if as_json:
            faults = error.faults or [Fault("$", str(error))]  # the file could not be read
            click.echo(json.dumps({"faults": [fault._asdict() for fault in faults]}))
        raise
    for warning in table.warnings:
        click.echo(f"hixl: warning: {warning}", err=True)
    if as_json:
        ranks = [asdict(placement) for placement in table.ranks]
        warnings = [warning._asdict() for warning in table.warnings]
        click.echo(json.dumps({"format": table.format, "ranks": ranks, "warnings": warnings}))
    else:
        _draw(table)


@ranktable.command("generate")
@click.option(
    "--servers",
    type=click.IntRange(1, 65_536),
    default=1,
    show_default=True,
    help="Number of servers.",
)
@click.option(
    "--devices",
    type=click.IntRange(1, 64),
    default=8,
    show_default=True,
    help="Number of devices on each server.",
)
@click.option(
    "-o",
    "--output",
    type=Path,
    help="Write to this file, which must not exist, instead of printing.",
)
def generate_table(servers: int, devices: int, output: Path | None) -> None:
    """Write a version 1.0 table for a simulated cluster.

    \b
    Example:
      hixl ranktable generate --servers 2 --devices 4 -o table.json
    """
    text = generate([devices] * servers)
    if output is None:
        click.echo(text, nl=False)
        return
    try:
        output.touch(exist_ok=False)
        try:
            output.write_text(text)
        except OSError:
            output.unlink()  # so that the command can be repeated
            raise
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None


def _draw(table: RankTable) -> None:
    # Imported here, so that `hixl run` starts sooner. `Text` keeps rich from parsing a name as
    # markup.
    from rich.console import Console
    from rich.text import Text
    from rich.tree import Tree

    servers = table.servers
    title = f"{count(len(table.ranks), 'rank')} on {count(len(servers), 'server')}"
    tree = Tree(Text.assemble((title, "bold"), f" (format {table.format})"))
    by_pod = sorted(servers.items(), key=lambda server: server[1][0].super_pod_id or "")
    for pod, members in groupby(by_pod, lambda server: server[1][0].super_pod_id):
        parent = tree if pod is None else tree.add(Text(f"super pod {pod}", "magenta"))
        for server_id, placements in members:
            ranks = name_ranks(each.rank for each in placements)
            branch = parent.add(Text.assemble((f"server {server_id}", "cyan"), f": {ranks}"))
            for each in placements:
                line = f"rank {each.rank:<3} device {each.device_id:<2} "
                branch.add(Text.assemble(line, (each.device_ip or "", "dim")))
    Console().print(tree)
