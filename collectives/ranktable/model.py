"""What a rank table says, whichever dialect it said it in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hixl.errors import UsageError

MAX_RANKS = 65_536


class Fault(NamedTuple):
    path: str  # such as $.server_list[0].device[2].rank_id
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"


class RankTableError(UsageError):
    def __init__(self, message: str, faults: Sequence[Fault] = ()) -> None:
        super().__init__(message)
        self.faults = tuple(faults)


@dataclass(frozen=True)
class Placement:
    """The server's name and the device's address are labels: nothing dials or resolves them."""

    rank: int
    server_id: str
    device_id: int
    device_ip: str | None = None
    super_pod_id: str | None = None


@dataclass(frozen=True)
class RankTable:
    format: str  # 1.0, 1.2, 2.0, legacy-cloud or legacy-lab
    ranks: tuple[Placement, ...]  # by rank
    warnings: tuple[Fault, ...] = ()

    @property
    def servers(self) -> dict[str, list[Placement]]:
        """In the order of their first ranks."""
        servers: dict[str, list[Placement]] = {}
        for placement in self.ranks:
            servers.setdefault(placement.server_id, []).append(placement)
        return servers
