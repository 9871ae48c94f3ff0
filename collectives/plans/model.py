"""The vocabulary of plans.

A *plan* is a sequence of rounds for a whole group; each rank reads its own part out of it. A
*round* is a set of moves over one kind of link. All of a round's sources are read before any of
its targets is written.

Executors bound their memory by taking a *window* of every move through all the rounds, then the
next. So element i of a move may depend only on element i of earlier moves.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, IntEnum, StrEnum
from functools import cached_property
from typing import NamedTuple, TypeAlias

from hixl.reductions import Stage

Ranks: TypeAlias = tuple[int, ...]


class Link(StrEnum):
    SHM = "shm"
    ZMQ = "zmq"


class Space(IntEnum):
    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2


class Place(NamedTuple):
    space: Space
    offset: int = 0  # in elements; in scratch, in windows


class Move(NamedTuple):
    """Combine `source` on each of `sources`, in that order, into `target` on each of `targets`."""

    sources: Ranks
    source: Place
    targets: Ranks
    target: Place
    length: int
    stage: Stage | None = None  # None copies from a single source


class Round(NamedTuple):
    link: Link
    moves: list[Move]


class Opening(Enum):
    """How the ranks learn, before any output is written, that all made the same call."""

    BARRIER = "a barrier runs first, and carries the call's digest"
    BUILT_IN = "the plan's rounds have the barrier's shape, and carry the digest themselves"


@dataclass(frozen=True)
class Plan:
    rounds: list[Round]
    opening: Opening = Opening.BARRIER

    @cached_property
    def longest(self) -> int:
        return max((move.length for _, moves in self.rounds for move in moves), default=0)


class Topology:
    """A *server* is a set of ranks that share memory. Everything else crosses ZeroMQ."""

    def __init__(self, servers: Iterable[Iterable[int]]) -> None:
        self.servers = tuple(sorted(tuple(sorted(server)) for server in servers))
        self.server_of = {rank: server for server in self.servers for rank in server}
        self.size = len(self.server_of)
        self.ranks = tuple(range(self.size))
        self.leaders = tuple(server[0] for server in self.servers)

    @property
    def is_one_server(self) -> bool:
        return len(self.servers) == 1

    @property
    def is_hierarchical(self) -> bool:
        return 1 < len(self.servers) < self.size

    def link(self, rank: int, peer: int) -> Link:
        return Link.SHM if self.server_of[rank] is self.server_of[peer] else Link.ZMQ

    def proxy(self, server: Ranks, rank: int) -> int:
        """Who acts for `rank` on `server`. Spreading this duty spreads the network traffic."""
        return rank if self.server_of[rank] is server else server[rank % len(server)]
