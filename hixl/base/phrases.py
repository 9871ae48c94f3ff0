"""Formats ranks, counts and times for error messages, findings and commands."""

from collections.abc import Iterable, Mapping
from itertools import groupby


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0, 1, 4-7`."""
    ordered, parts = sorted(ranks), []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(parts)


def ranks_by_value(values: Mapping[int, object]) -> dict[object, str]:
    """Map each distinct value to the text that names the ranks that have it."""
    holders: dict[object, list[int]] = {}
    for rank in sorted(values):
        holders.setdefault(values[rank], []).append(rank)
    return {value: name_ranks(ranks) for value, ranks in holders.items()}


def name_difference(values: Mapping[int, object]) -> str:
    """Such as "8 on ranks 0, 2; 9 on rank 1". Empty if the ranks agree."""
    holders = ranks_by_value(values)
    if len(holders) < 2:
        return ""
    return "; ".join(f"{value} on {who}" for value, who in holders.items())


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def seconds(value: float) -> str:
    """Format a duration with three significant digits, in s, ms or us."""
    for unit, name in ((1, "s"), (1e-3, "ms"), (1e-6, "us")):
        if value >= 99.5 * unit:
            return f"{value / unit:.0f} {name}"
        if value >= 0.9995 * unit:
            return f"{value / unit:.3g} {name}"
    return "0 s"


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def plain(text: str, most: int = 300) -> str:
    """Make untrusted text safe to print: one line, no control characters, limited length."""
    shown = "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text[:most])
    return f"{shown}..." if len(text) > most else shown
