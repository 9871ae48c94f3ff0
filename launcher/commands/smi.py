"""`hixl smi`."""

import json
import time
from collections.abc import Iterator
from itertools import islice, pairwise

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hixl.base.phrases import plain, seconds
from hixl.base.units import format_bytes
from hixl.trace import DeviceStatus, devices
from launcher.commands.shared import SECONDS, follow, json_option

_FIRST_INTERVAL_S = 0.25
_HEADINGS = "Job", "Rank", "Device", "PID", "Process", "Memory", "CPU", "Traffic", "Operation"

_Row = tuple[DeviceStatus, float, float]  # status, CPU use in percent, bytes per second


@click.command()
@json_option
@click.option("--watch", is_flag=True, help="Refresh the list until Ctrl-C.")
@click.option(
    "--interval",
    "interval_s",
    type=SECONDS,
    default=1,
    help="Time between refreshes with --watch.  [default: 1]",
)
def smi(as_json: bool, watch: bool, interval_s: float) -> None:
    """List your running devices on this host.

    Shows each device's memory, CPU use, traffic and current operation, and the rank that it is
    waiting for.

    \b
    Example:
      hixl smi --watch
    """
    console = Console()
    console.width = console.width if console.is_terminal else 200
    series = islice(_rates(interval_s), None if watch else 1)
    follow(map(_json if as_json else _table, series), console, in_place=watch)


def _samples(interval_s: float) -> Iterator[tuple[float, list[DeviceStatus]]]:
    pause_s = min(interval_s, _FIRST_INTERVAL_S)
    while True:
        yield time.monotonic(), devices()
        time.sleep(pause_s)
        pause_s = interval_s


def _rates(interval_s: float) -> Iterator[list[_Row]]:
    for (then, earlier), (now, later) in pairwise(_samples(interval_s)):
        before = {each.pid: each for each in earlier}
        pairs = [(before.get(each.pid, each), each) for each in later]
        yield [
            (
                new,
                100 * (new.cpu_s - old.cpu_s) / (now - then),
                (new.traffic_bytes - old.traffic_bytes) / (now - then),
            )
            for old, new in pairs
        ]


def _json(rows: list[_Row]) -> str:
    listed = [
        {**each._asdict(), "cpu_percent": cpu, "bytes_per_s": rate} for each, cpu, rate in rows
    ]
    return json.dumps({"devices": listed})


def _table(rows: list[_Row]) -> Table | Text:
    if not rows:
        return Text("No device is running.")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in _HEADINGS:
        table.add_column(heading, overflow="fold", no_wrap=heading in ("Job", "Rank", "PID", "CPU"))
    for each, cpu, rate in rows:
        cells = (
            each.job or "-",
            "-" if each.rank is None else each.rank,
            f"{each.server_id}:{each.device_id}".removeprefix(":"),
            each.pid,
            each.command,
            f"{format_bytes(each.device_used_bytes)} / {format_bytes(each.device_capacity_bytes)}",
            f"{cpu:.0f}%",
            f"{format_bytes(int(rate))}/s",
            _activity(each),
        )
        table.add_row(*(Text(plain(str(cell))) for cell in cells))
    return table


def _activity(status: DeviceStatus) -> str:
    if status.operation is None:
        return "none yet"
    name = status.operation
    if status.sequence is not None:
        name += f" {status.sequence}"
    if status.group not in (None, "world"):
        name += f" in {status.group}"
    if not status.is_running:
        return f"{seconds(status.for_s)} since {name}"
    waiting = "" if status.waiting_for is None else f", waiting for rank {status.waiting_for}"
    return f"{name} for {seconds(status.for_s)}{waiting}"
