"""Which ranks of a group share memory."""

from collections.abc import Sequence
from typing import TypeAlias

Ranks: TypeAlias = tuple[int, ...]


class Topology:
    """A *server* is a set of ranks that share memory. Everything else crosses the network."""

    def __init__(self, labels: Sequence[int]) -> None:
        """The ranks of a server are those with the same label."""
        self.labels, self.size = list(labels), len(labels)
        self.ranks = tuple(range(self.size))
        by_label: dict[int, list[int]] = {}
        for rank, label in enumerate(labels):
            by_label.setdefault(label, []).append(rank)
        self.servers = tuple(map(tuple, by_label.values()))
        self.server_of = {rank: server for server in self.servers for rank in server}

    @property
    def is_one_server(self) -> bool:
        return len(self.servers) == 1

    def shares_memory(self, rank: int, peer: int) -> bool:
        return self.server_of[rank] is self.server_of[peer]

    def proxy(self, server: Ranks, rank: int) -> int:
        """Who acts for `rank` on `server`. Spreading this duty spreads the network traffic."""
        return rank if self.server_of[rank] is server else server[rank % len(server)]
