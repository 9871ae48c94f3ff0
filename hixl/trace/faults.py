"""Parses the faults to inject (`HIXL_INJECT`). docs/diagnosis.md has the grammar."""

import math
import re
from itertools import chain
from typing import NamedTuple

from hixl.base.units import parse_bytes
from hixl.errors import UsageError

_FORMS = {
    "slow-rank": "slow-rank=5:20ms",
    "slow-link": "slow-link=2-3:5ms or slow-link=2-3:100MB/s",
    "hang": "hang=3:5",
    "kill": "kill=3:5",
    "nan": "nan=3:5",
}
_SECONDS_IN = {"us": 1e-6, "ms": 1e-3, "s": 1.0}
_NUMBER = r"[0-9]{1,7}"


class Fault(NamedTuple):
    text: str
    kind: str
    ranks: tuple[int, ...]  # for a link: the sender and the receiver
    delay_s: float = 0
    bytes_per_s: float = math.inf
    start: int = 0
    stop: float = math.inf
    every: int = 1

    def acts_at(self, step: int) -> bool:
        return self.start <= step < self.stop and (step - self.start) % self.every == 0


def parse_faults(text: str, world_size: int) -> list[Fault]:
    """Parse any number of faults, separated by spaces."""
    return [_parse(each, world_size) for each in text.split()]


def _parse(text: str, world_size: int) -> Fault:
    kind, _, rest = text.partition("=")
    if kind not in _FORMS:
        raise UsageError(f"{text!r} is not a fault: expected one of {', '.join(_FORMS)}")
    who, *parts = rest.split(":")
    try:
        runs = _link(who) if kind == "slow-link" else _rank_ranges(who)
        fault = Fault(text, kind, ())
        for part in parts:
            fault = _apply_option(fault, part)
        if kind.startswith("slow") and fault.delay_s == 0 and fault.bytes_per_s == math.inf:
            raise UsageError("it does not say how slow")
        if fault.stop <= fault.start:
            raise UsageError("it ends before it starts")
    except UsageError as error:
        raise UsageError(f"fault {text!r}: {error}; an example is {_FORMS[kind]}") from None
    if (highest := max(run[-1] for run in runs)) >= world_size:
        raise UsageError(f"fault {text!r}: the job has no rank {highest}")
    return fault._replace(ranks=tuple(dict.fromkeys(chain(*runs))))


def _link(text: str) -> list[range]:
    match = re.fullmatch(f"({_NUMBER})(?:-|->|>)({_NUMBER})", text)
    if not match or int(match[1]) == int(match[2]):
        raise UsageError(f"{text!r} is not a sender and another receiver")
    return [range(rank, rank + 1) for rank in map(int, match.groups())]


def _rank_ranges(text: str) -> list[range]:
    runs = []
    for part in text.split(","):
        match = re.fullmatch(f"({_NUMBER})(?:-({_NUMBER}))?", part)
        if not match or not (run := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise UsageError(f"{text!r} is not a list of ranks such as 1,4-7")
        runs.append(run)
    return runs


def _apply_option(fault: Fault, part: str) -> Fault:
    if not fault.kind.startswith("slow"):
        if match := re.fullmatch(f"(?:from=)?({_NUMBER})", part):
            return fault._replace(start=int(match[1]))
    elif match := re.fullmatch(rf"({_NUMBER}(?:\.[0-9]+)?)(us|ms|s)", part):
        return fault._replace(delay_s=float(match[1]) * _SECONDS_IN[match[2]])
    elif match := re.fullmatch(f"from=({_NUMBER})", part):
        return fault._replace(start=int(match[1]))
    elif match := re.fullmatch(f"until=({_NUMBER})", part):
        return fault._replace(stop=int(match[1]))
    elif (match := re.fullmatch(f"every=({_NUMBER})", part)) and int(match[1]):
        return fault._replace(every=int(match[1]))
    elif fault.kind == "slow-link" and part.endswith("/s") and (rate := parse_bytes(part[:-2])):
        return fault._replace(bytes_per_s=rate)
    raise UsageError(f"{part!r} is not a valid option for this fault")
