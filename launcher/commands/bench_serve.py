"""`hixl bench serve`."""

import json
import math
import secrets
import sys
from pathlib import Path

import click

from hixl.errors import UsageError
from launcher.bench import arrivals
from launcher.bench.openai_client import OpenAiClient
from launcher.bench.serve import (
    HEADING,
    Objectives,
    format_row,
    new_figure,
    plot,
    run_load,
    summarize,
    warm_up,
)
from launcher.commands.shared import SECONDS, json_option

_DEFAULT_MIX = "128:64"


@click.command()
@click.option("--url", default="http://127.0.0.1:8000/v1", help="The base URL of the server's API.")
@click.option("--model", help="The model's name.  [default: the server's first]")
@click.option("--api-key", envvar="HIXL_API_KEY", metavar="KEY", help="The server's API key.")
@click.option("--chat", is_flag=True, help="Send text as a chat, and not token ids as a prompt.")
@click.option(
    "--rate",
    "rates",
    type=click.FloatRange(0.001),
    multiple=True,
    help="Mean number of requests a second; inf sends all at once. Repeat it for a sweep.  "
    "[default: 1, or the trace's own]",
)
@click.option(
    "--requests",
    "count",
    type=click.IntRange(1, 100_000),
    default=50,
    help="Requests for each rate.",
)
@click.option(
    "--mix",
    metavar="PROMPT:ANSWER[:SHARE]",
    multiple=True,
    help="The numbers of tokens of one kind of request, and its share of the requests. May be "
    f"repeated.  [default: {_DEFAULT_MIX}]",
)
@click.option(
    "--trace",
    type=click.Path(path_type=Path),
    help="Take the times, lengths and shared prefixes from a trace in Mooncake's format.",
)
@click.option(
    "--shrink",
    type=click.IntRange(1, arrivals.TRACE_BLOCK_TOKENS),
    default=1,
    help="Divide the trace's lengths by this.",
)
@click.option(
    "--first-token",
    type=SECONDS,
    default="2",
    help="The objective for the time to the first token.",
)
@click.option(
    "--inter-token",
    type=SECONDS,
    default="0.2",
    help="The objective for the 99th percentile of a request's times between tokens.",
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    help="Seed of the times and prompts. A server may have cached the prompts of a seed that it "
    "has seen.  [default: random]",
)
@click.option(
    "--timeout", type=SECONDS, default="300", help="A request fails after this long without data."
)
@click.option(
    "--plot",
    "plot_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw goodput and latencies against the rate, in this PNG, SVG or PDF file.",
)
@json_option
def serve(
    url: str,
    model: str | None,
    api_key: str | None,
    chat: bool,
    rates: tuple[float, ...],
    count: int,
    mix: tuple[str, ...],
    trace: Path | None,
    shrink: int,
    first_token: float,
    inter_token: float,
    seed: int | None,
    timeout: float,
    plot_path: Path | None,
    as_json: bool,
) -> None:
    """Put load on a server with OpenAI's API, and report its latencies and goodput.

    Requests arrive as a Poisson process, or as in a trace. Goodput (good/s) is the number of
    requests a second that meet both objectives. Exits with status 1 if a request failed.

    \b
    Examples:
      hixl bench serve --rate 0.5 --rate 1 --rate 2 --mix 64:128:4 --mix 1024:16:1 --plot load.png
      hixl bench serve --trace conversation_trace.jsonl --shrink 16 --rate 1
    """
    if (trace and mix) or (shrink > 1 and not trace):
        raise UsageError("--shrink is only for a --trace, and --mix only without one")
    if any(map(math.isnan, rates)):
        raise UsageError("--rate must be a number")
    if plot_path is not None:
        _check_plot(plot_path)
    seed = secrets.randbits(32) if seed is None else seed
    if trace is None:
        shapes = [arrivals.parse_shape(each) for each in mix or [_DEFAULT_MIX]]
        requests, rates = arrivals.poisson(shapes, count, seed), rates or (1,)
    else:
        requests = arrivals.read_arrivals(trace, count, shrink)

    client = OpenAiClient(url, model, api_key, chat, timeout)
    objectives, rows = Objectives(first_token, inter_token), []
    warm_up(client)
    show = (lambda _: None) if as_json else click.echo
    show(f"# {client.model!r} at {url}, seed {seed}\n{HEADING}")
    for number, load in enumerate([arrivals.at_rate(requests, r) for r in rates] or [requests]):
        rows.append(row := summarize(load, run_load(client, load, [seed, number]), objectives))
        show(format_row(row) + (f"\n# first error: {row['first_error']}" if row["failed"] else ""))
    if as_json:
        click.echo(json.dumps({"model": client.model, "seed": seed, "rows": rows}))
    if plot_path is not None:
        plot({str(client.model): rows}, objectives, plot_path)
    sys.exit(int(any(row["failed"] for row in rows)))


def _check_plot(path: Path) -> None:
    """Fail before the measurement, and not after it."""
    new_figure()
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise UsageError(f"--plot must be a .png, .svg or .pdf file in an existing folder: {path}")
