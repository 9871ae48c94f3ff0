"""`hixl bench serve`: sends requests at their times, and summarizes their latencies."""

import math
import time
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hixl.base.work import Promise
from hixl.errors import HixlError, UsageError
from launcher.bench.arrivals import Arrival, rate_of
from launcher.bench.openai_client import OpenAiClient, Timing

Row = dict[str, Any]  # the figures of one load, as `--json` prints them

PERCENTILES = 50, 90, 99
HEADING = (
    f"#{'':37}{'first token (ms)':^24}{'between tokens (ms)':^24}\n"
    f"#{'rate/s':>8}{'done':>6}{'failed':>7}{'tokens/s':>9}{'good/s':>7}"
    + "".join(f"{f'p{n}':>8}" for n in PERCENTILES * 2)
)


class Objectives(NamedTuple):
    first_token_s: float
    inter_token_s: float  # for the 99th percentile of one request's times between tokens


def warm_up(client: OpenAiClient) -> None:
    client.connect()
    if error := client.complete([33] * 4, 2, time.monotonic()).error:
        raise HixlError(f"a first, short request to {client.url} failed: {error}")


def _checksum(text: str) -> int:
    """If an answer ends within a character, some servers write U+FFFD, and others nothing."""
    return zlib.crc32(text.rstrip("\ufffd").encode(errors="replace"))


def run_load(
    client: OpenAiClient, arrivals: Sequence[Arrival], seed: Sequence[int]
) -> list[Timing]:
    """A request's time counts from when it was due, so a late client hides no latency."""
    requests, start = [], None
    for number, arrival in enumerate(arrivals):
        prompt = arrival.prompt(seed, number)
        start = start or time.monotonic()
        time.sleep(max(0, start + arrival.at_s - time.monotonic()))
        complete = partial(client.complete, prompt, arrival.answer_tokens, start + arrival.at_s)
        requests.append(Promise().run_in_thread(complete, "hixl-request"))
    return [request.wait() for request in requests]


def summarize(
    arrivals: Sequence[Arrival], timings: Sequence[Timing], objectives: Objectives
) -> Row:
    done = [timing for timing in timings if timing.error is None]
    firsts_s = [timing.times[0] - timing.sent_at for timing in done]
    gaps_s = [np.diff(timing.times) for timing in done]
    num_good = sum(
        first_s <= objectives.first_token_s
        and (not len(gaps) or bool(np.percentile(gaps, 99) <= objectives.inter_token_s))
        for first_s, gaps in zip(firsts_s, gaps_s, strict=True)
    )
    ended_at = max([timings[-1].sent_at, *(timing.times[-1] for timing in done)])
    duration_s = ended_at - timings[0].sent_at or math.inf
    return {
        "rate": rate if (rate := rate_of(arrivals)) < math.inf else None,
        "done": len(done),
        "failed": len(timings) - len(done),
        "tokens_per_s": sum(timing.num_tokens for timing in done) / duration_s,
        "goodput": num_good / duration_s,
        "within_objectives": num_good / len(timings),
        "first_token_s": _percentiles(firsts_s),
        "inter_token_s": _percentiles(np.concatenate([[], *gaps_s])),
        "first_error": next((timing.error for timing in timings if timing.error), None),
        "checksums": [_checksum(timing.text) for timing in timings],
    }


def format_row(row: Row) -> str:
    times_s = [*row["first_token_s"].values(), *row["inter_token_s"].values()]
    counts = f"{row['rate'] or math.inf:9.2f}{row['done']:6}{row['failed']:7}"
    cells = ("-" if seconds is None else f"{1000 * seconds:.1f}" for seconds in times_s)
    times = "".join(f" {cell:>7}" for cell in cells)
    return f"{counts}{row['tokens_per_s']:9.1f}{row['goodput']:7.2f}{times}"


def new_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("a plot needs matplotlib: pip install 'hixl[plots]'") from None
    return Figure(figsize=(11, 3.6), layout="constrained")


def plot(servers: Mapping[str, Sequence[Row]], objectives: Objectives, path: Path) -> None:
    """Draw each server's goodput and latencies against the rate of requests."""
    figure = new_figure()
    goodput, *latencies = figure.subplots(1, 3, sharex=True)
    titles = {"first_token_s": "Time to first token", "inter_token_s": "Time between tokens"}
    for number, (name, given) in enumerate(servers.items()):
        rows = sorted((row for row in given if row["rate"]), key=lambda row: row["rate"])
        rates, style = [row["rate"] for row in rows], {"color": f"C{number}", "marker": "."}
        goodput.plot(
            rates, [row["goodput"] for row in rows], label=name.replace("$", r"\$"), **style
        )
        for panel, key in zip(latencies, titles, strict=True):
            for percentile, line in (("p50", "-"), ("p99", "--")):
                times_ms = [1000 * (row[key][percentile] or math.nan) for row in rows]
                panel.semilogy(rates, times_ms, linestyle=line, **style)
    goodput.set(title="Goodput", ylabel="Requests/s within both objectives", ylim=0)
    for panel, title, objective_s in zip(latencies, titles.values(), objectives, strict=True):
        panel.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.minorticks_off()
        panel.axhline(1000 * objective_s, color="grey", linestyle=":")
        panel.set(title=title, ylabel="ms; dashed: p99; dotted: objective")
    for panel in figure.axes:
        panel.set_xlabel("Requests sent a second")
        panel.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=len(servers), frameon=False)
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None


def _percentiles(values: Any) -> dict[str, float | None]:
    return {f"p{n}": float(np.percentile(values, n)) if len(values) else None for n in PERCENTILES}
