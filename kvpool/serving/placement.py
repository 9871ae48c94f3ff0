"""Choosing workers. It sends nothing, and handles only counts and keys."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from hixl import rpc
from kvpool.serving.messages import Join

ROLES = ("prefill", "decode", "both")
LEAVING = "leaving"
_MAX_REMEMBERED_KEYS = 16_384


@dataclass(eq=False)
class Member:
    """A worker, as its router knows it."""

    join: Join
    role: str
    connection: rpc.Connection
    used_blocks: int = 0
    keys: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # that it has computed

    def remember(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):
            self.keys[key] = None
            self.keys.move_to_end(key)
        while len(self.keys) > _MAX_REMEMBERED_KEYS:
            self.keys.popitem(last=False)

    def num_lacking(self, keys: Sequence[bytes]) -> int:
        return len(keys) - sum(1 for _ in takewhile(self.keys.__contains__, keys))


def decoders(members: Iterable[Member]) -> list[Member]:
    """With none left, the prefill workers stand in."""
    staying = [member for member in members if member.role != LEAVING]
    return [member for member in staying if member.role != "prefill"] or staying


def choose_prefiller(
    candidates: Sequence[Member], keys: Sequence[bytes], queued_blocks: Counter[Member | None]
) -> Member | None:
    """The one that should be done soonest: a prefix that it has computed is work saved."""
    return min(
        candidates,
        key=lambda member: queued_blocks[member] + member.num_lacking(keys),
        default=None,
    )


def choose_move(loads: dict[Member, int]) -> tuple[Member, Member] | None:
    """From the fullest decoder to the emptiest, if one request would make them more even."""
    if not loads:
        return None
    fullest, emptiest = max(loads, key=loads.__getitem__), min(loads, key=loads.__getitem__)
    return (fullest, emptiest) if loads[fullest] - loads[emptiest] > 1 else None
