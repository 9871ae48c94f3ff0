"""`hixl weights`."""

import json
import math
import queue
import signal
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hixl.base.units import format_bytes
from hixl.errors import HixlError
from hixl.weights import Publisher, attach, published
from hixl.weights.hub import locate_checkpoint
from hixl.weights.publisher import latest_manifest
from launcher.commands.shared import exit_cleanly_on_sigterm, json_option
from launcher.output import announce, print_message
from launcher.statuses import explain


@click.group()
def weights() -> None:
    """Share a model's weights between processes.

    \b
    Example:
      hixl weights serve HuggingFaceTB/SmolLM2-135M-Instruct --name smol
    """


@weights.command()
@click.argument("path_or_model")
@click.option(
    "--name", help="The name that readers pass to `attach`.  [default: the model id or file name]"
)
@click.option(
    "--listen", metavar="HOST:PORT", help="Serve the weights to other hosts at this address."
)
def serve(path_or_model: str, name: str | None, listen: str | None) -> None:
    """Publish a checkpoint in shared memory until stopped.

    PATH_OR_MODEL is a safetensors file, a folder of such files, or a Hugging Face model id. On
    SIGUSR1, the files are read again and published as the next version.

    \b
    Example:
      hixl weights serve checkpoint/ --name policy --listen host-a:7200
    """
    if name is None:
        path = Path(path_or_model)
        name = path.absolute().name.partition(".safetensors")[0] if path.exists() else path_or_model
    reloads: queue.SimpleQueue[None] = queue.SimpleQueue()
    signal.signal(signal.SIGUSR1, lambda *_: reloads.put(None))
    exit_cleanly_on_sigterm()
    with Publisher(name, listen=listen) as publisher:
        publisher.publish(locate_checkpoint(path_or_model))
        where = f", to other hosts at {publisher.address}" if listen else ""
        while True:
            latest = latest_manifest(publisher)
            _print_serving(name, latest.version, len(latest.names), latest.nbytes, where)
            reloads.get()
            try:
                publisher.publish(locate_checkpoint(path_or_model))
            except (HixlError, OSError, MemoryError) as error:  # the old version stays
                print_message(explain(error)[0])


@weights.command()
@click.argument("name")
@click.argument("source", metavar="HOST:PORT")
def mirror(name: str, source: str) -> None:
    """Keep a local copy of another host's weights until stopped.

    Copies each new version of NAME from the publisher at HOST:PORT.

    \b
    Example:
      hixl weights mirror smol host-a:7200
    """
    exit_cleanly_on_sigterm()
    attached = attach(name, source=source, timeout_s=math.inf)
    while True:
        _print_serving(name, attached.version, len(attached), attached.nbytes, f", from {source}")
        attached = attached.wait_for_newer(math.inf)


@weights.command("list")
@json_option
def list_weights(as_json: bool) -> None:
    """List the weight versions that your processes hold on this host.

    \b
    Example:
      hixl weights list --json
    """
    listings = published()
    if as_json:
        return click.echo(json.dumps({"weights": [each._asdict() for each in listings]}))
    if not listings:
        return click.echo("No weights are published on this host.")
    table = Table("name", "version", "tensors", "size", "holders", "publisher", box=None)
    table.columns[0].overflow = "fold"
    for name, version, num_tensors, nbytes, num_holders, has_publisher in listings:
        cells = name, version, num_tensors, format_bytes(nbytes), num_holders
        table.add_row(*(Text(str(cell)) for cell in cells), "running" if has_publisher else "none")
    return Console().print(table)


def _print_serving(name: str, version: int, num_tensors: int, nbytes: int, where: str) -> None:
    contents = f"{num_tensors} tensors, {format_bytes(nbytes)}"
    announce(f"serving {name!r}, version {version} ({contents}){where}")
