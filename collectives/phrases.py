"""Wording that several error messages share."""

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
    """Each distinct value, with the names of the ranks that have it."""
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
