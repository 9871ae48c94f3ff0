"""Which ranks of a group share memory."""

from collections.abc import Sequence
from typing import TypeAlias

Ranks: TypeAlias = tuple[int, ...]


class Topology:
    """A *server* is a set of ranks that share memory. Data between servers uses the network."""

    def __init__(self, labels: Sequence[int]) -> None:
        """`labels` has one entry per rank. Ranks with the same label are on the same server."""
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
        """The rank of `server` that forwards data for `rank`. It varies, to spread the traffic."""
        return rank if self.server_of[rank] is server else server[rank % len(server)]
