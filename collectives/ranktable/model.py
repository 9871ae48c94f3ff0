"""The contents of a rank table, independent of its format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hixl.errors import UsageError

MAX_RANKS = 65_536


class Fault(NamedTuple):
    """A problem in a rank table. Warnings have this type too.

    Attributes:
        path: The JSON path of the value, such as `$.server_list[0].device[2].rank_id`. It is `$`
            for a problem with the whole file.
        message: What is wrong with the value.
    """

    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"


class RankTableError(UsageError):
    """A rank table cannot be read, or is invalid.

    Args:
        message: The error's text, which lists the faults.
        faults: The problems that were found.

    Attributes:
        faults: A tuple of up to 1,000 `Fault`s. It is empty if the file cannot be read or is too
            large.
    """

    def __init__(self, message: str, faults: Sequence[Fault] = ()) -> None:
        super().__init__(message)
        self.faults = tuple(faults)


@dataclass(frozen=True)
class Placement:
    """The server and the device of one rank.

    The server id and the address are only labels. hixl never resolves, binds or connects to them.

    Attributes:
        rank: The rank in the job, from 0.
        server_id: The name of the server. In version 2.0, the `net_instance_id` of layer 0.
        device_id: The number of the device on its server, from 0 to 1023.
        device_ip: The device's address as the table gives it, or None if there is none.
        super_pod_id: The super pod of the server. None unless the table lists super pods.
    """

    rank: int
    server_id: str
    device_id: int
    device_ip: str | None = None
    super_pod_id: str | None = None


@dataclass(frozen=True)
class RankTable:
    """A valid rank table, as `load` and `parse` return it.

    Attributes:
        format: `"1.0"`, `"1.2"`, `"2.0"`, `"legacy-cloud"`, `"legacy-lab"` or `"global"`.
        ranks: The placement of each rank, indexed by rank.
        warnings: The problems that did not make the table invalid. After 1,000 of them, a last
            warning says that the rest are not listed.
    """

    format: str
    ranks: tuple[Placement, ...]
    warnings: tuple[Fault, ...] = ()

    @property
    def servers(self) -> dict[str, list[Placement]]:
        """The placements for each server id. Servers are ordered by their lowest rank."""
        servers: dict[str, list[Placement]] = {}
        for placement in self.ranks:
            servers.setdefault(placement.server_id, []).append(placement)
        return servers
