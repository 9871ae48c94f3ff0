"""`hixl pool`."""

import json
import signal
import sys
from pathlib import Path
from typing import Any

import click
from rich.bar import Bar
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import kvpool
from hixl.base.units import format_bytes, parse_bytes
from hixl.errors import UsageError
from kvpool.pool.index import POLICIES
from kvpool.pool.replay import Replayed, read_trace, replay
from launcher.commands.shared import BYTES, exit_cleanly_on_sigterm, json_option
from launcher.output import announce

DEFAULT_ADDRESS = "default"

_SWITCH_INTERVAL_S = 0.0002  # how long a lookup may wait for a thread that has the GIL
_TENANT_FIELDS = {"quota": "quota_bytes", "share": "share_bytes", "address": "address"}

_policy = click.option(
    "--policy", type=click.Choice(POLICIES), default="adaptive", help="The eviction policy."
)


@click.group(context_settings={"show_default": True})
def pool() -> None:
    """Run, inspect or simulate a pool of KV cache prefixes.

    \b
    Example:
      hixl pool serve --capacity 8G --disk /var/cache/kv --disk-size 100G
    """


def _parse_tenants(_: object, __: object, texts: tuple[str, ...]) -> dict[str, kvpool.Tenant]:
    tenants = {}
    for name, *parts in (text.split(",") for text in texts):
        settings: dict[str, Any] = {"users": []}
        for field, _, value in (part.partition("=") for part in parts):
            if field == "user":
                settings["users"].append(value)
            elif field in _TENANT_FIELDS:
                settings[_TENANT_FIELDS[field]] = (
                    value if field == "address" else parse_bytes(value)
                )
            else:
                raise click.BadParameter(f"{field!r} is not quota, share, address or user")
        if name in tenants or "=" in name:
            raise click.BadParameter(f"each must begin with a name of its own, unlike {name!r}")
        tenants[name] = kvpool.Tenant(**settings)
    return tenants


@pool.command()
@click.option(
    "--address",
    default=DEFAULT_ADDRESS,
    help="The name, or the socket path, that clients on this host connect to.",
)
@click.option(
    "--capacity",
    "capacity_bytes",
    type=BYTES,
    default="1G",
    help="Size of the pool in shared memory.",
)
@click.option("--preallocate", is_flag=True, help="Take all the memory at the start.")
@_policy
@click.option("--disk", metavar="FOLDER", help="Also store every value in this folder.")
@click.option("--disk-size", "disk_bytes", type=BYTES, help="Size limit of the --disk folder.")
@click.option(
    "--listen",
    metavar="HOST:PORT",
    help="Share values with the pools and clients of other hosts, at this address.",
)
@click.option(
    "--directory",
    envvar="HIXL_DIRECTORY",
    metavar="WHERE",
    help="The directory that records which host has each value: another pool's HOST:PORT, or a "
    "redis:// URL.  [default: this pool keeps the directory]",
)
@click.option("--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics at this address.")
@click.option(
    "--replicas", type=int, default=1, help="How many hosts' pools store each value by default."
)
@click.option(
    "--user",
    "users",
    multiple=True,
    help="Another user who may connect to the --address path, as any tenant. May be repeated.",
)
@click.option(
    "--tenant",
    "tenants",
    multiple=True,
    callback=_parse_tenants,
    metavar="NAME,SETTINGS",
    help="A tenant, with any of quota=SIZE, share=SIZE, address=PATH and user=USER, separated by "
    "commas. May be repeated.",
)
@click.option("--events", metavar="[HOST:]PORT", help="Publish KV events in vLLM's format here.")
@click.option("--events-replay", metavar="[HOST:]PORT", help="Send earlier events on request here.")
@click.option(
    "--drain-timeout",
    "drain_timeout_s",
    type=click.FloatRange(0, 86400, min_open=True),
    default=30,
    metavar="SECONDS",
    help="How long running calls and leases may go on after SIGTERM.",
)
def serve(drain_timeout_s: float, **options: Any) -> None:
    """Run a pool until stopped.

    The first SIGTERM lets running calls and leases end. A second one stops the pool at once.

    \b
    Examples:
      hixl pool serve --capacity 8G --disk /var/cache/kv --disk-size 100G
      hixl pool serve --listen host-b:7000 --directory host-a:7000
      hixl pool serve --address /run/hixl/pool.sock --tenant chat,share=512M
    """
    exit_cleanly_on_sigterm()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    with kvpool.Pool(**options) as running:
        stats = running.stats()
        disk = f", {stats['disk_values']} values on disk" if options["disk"] else ""
        hosts = f", for other hosts at {running.network_address}" if options["listen"] else ""
        metrics = f"\nmetrics at {running.metrics_url}" if running.metrics_url else ""
        size = format_bytes(stats["capacity_bytes"])
        events = "".join(f"\nevents at {url}" for url in running.events_urls)
        try:
            announce(f"pool at {running.address!r}: {size}{disk}{hosts}{metrics}{events}")
            while True:
                signal.pause()
        except SystemExit:
            if not running.drain(drain_timeout_s):
                announce(f"calls or leases were still running after {drain_timeout_s:g} s")


@pool.command()
@click.argument("address", default=DEFAULT_ADDRESS)
@json_option
def stats(address: str, as_json: bool) -> None:
    """Show a running pool's memory use, hits and pinned values.

    ADDRESS is the --address or --listen of `hixl pool serve`, and is `default` if omitted.

    \b
    Example:
      hixl pool stats --json
    """
    found = kvpool.connect(address, timeout_s=10).stats()
    if as_json:
        return click.echo(json.dumps(found))
    holders, tenants = found.pop("holders"), found.pop("tenants")
    asked = found["hits"] + found["misses"]
    for name, value in found.items():
        shown = format_bytes(value) if name.endswith("_bytes") else value
        label = name.removesuffix("_bytes").removeprefix("num_").replace("_", " ")
        click.echo(
            f"{label:20}{shown}" + (f" ({value / asked:.1%})" if name == "hits" and asked else "")
        )
    for owner, nbytes in holders.items():
        click.echo(f"{'held by':20}{owner!r}: {format_bytes(nbytes)}")
    for name, its in tenants.items() if tenants.keys() - {""} else ():
        sizes = (f"{x} {format_bytes(its[f'{x}_bytes'])}" for x in ("used", "share", "quota"))
        counts = (f"{x} {its[x]}" for x in ("hits", "misses", "evictions"))
        click.echo(f"{'tenant':20}{name!r}: {', '.join([*sizes, *counts])}")
    return None


@pool.command("replay")
@click.argument("trace", type=click.Path(path_type=Path))
@click.option(
    "--capacity-blocks",
    "capacities",
    type=click.IntRange(1, 2**40),
    multiple=True,
    help="Pool size to simulate, in blocks. May be repeated.  [default: a range of sizes]",
)
@_policy
@click.option(
    "--plot", type=click.Path(path_type=Path), help="Also plot the hit ratios in this image file."
)
@json_option
def replay_trace(
    trace: Path, capacities: tuple[int, ...], policy: str, plot: Path | None, as_json: bool
) -> None:
    """Compute the hit ratio that a pool would have on a request trace.

    TRACE is a JSON Lines file in Mooncake's format, and may be compressed with gzip.

    \b
    Example:
      hixl pool replay trace.jsonl --capacity-blocks 10000 --policy lru
    """
    figure, requests = plot and _new_figure(), read_trace(trace)
    num_distinct = len({key for keys in requests for key in keys})
    sizes = sorted(set(capacities) or {max(1, num_distinct >> shift) for shift in range(9)})
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        bar = progress.add_task("replaying", total=len(requests) * len(sizes))
        results = [replay(requests, size, policy, lambda: progress.advance(bar)) for size in sizes]

    if as_json:
        rows = [result._asdict() for result in results]
        click.echo(json.dumps({"policy": policy, **rows[-1], "sweep": rows}))
    else:
        click.echo(
            f"{len(requests):,} requests, {results[0].total_blocks:,} blocks, "
            f"{num_distinct:,} distinct"
        )
        _show(results)
    if plot:
        _draw(figure, results, policy, plot)


def _show(results: list[Replayed]) -> None:
    table, most = Table(box=None), max(1, *(result.hit_blocks for result in results))
    for heading in ("capacity", "hit blocks", "ratio", ""):
        table.add_column(heading, justify="right")
    for capacity, hits, total in results:
        table.add_row(
            f"{capacity:,}", f"{hits:,}", f"{hits / total:.2%}", Bar(most, 0, hits, width=40)
        )
    Console().print(table)


def _new_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("--plot needs matplotlib: pip install 'hixl[plots]'") from None
    return Figure(figsize=(6, 4), layout="constrained")


def _draw(figure: Any, results: list[Replayed], policy: str, path: Path) -> None:
    axes = figure.subplots()
    ratios = [100 * result.hit_blocks / result.total_blocks for result in results]
    axes.semilogx([result.capacity_blocks for result in results], ratios, marker="o")
    axes.set(xlabel="capacity, blocks", ylabel="hit ratio, %", title=f"{policy} policy", ylim=0)
    axes.grid(alpha=0.25)
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write {path}: {error}") from None
