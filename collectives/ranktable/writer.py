"""Write a rank table for a simulated cluster."""

import ipaddress
import json
from collections.abc import Sequence

from collectives.ranktable.devices import MAX_DEVICE_ID
from collectives.ranktable.model import MAX_RANKS
from hixl.errors import UsageError

_FIRST_ADDRESS = ipaddress.IPv4Address("127.1.0.1")  # loopback, in case a tool connects to it


def generate(devices_per_server: Sequence[int]) -> str:
    """Create a version 1.0 rank table.

    Servers are named `server0`, `server1` and so on, and ranks are numbered server by server.
    Device addresses count up from 127.1.0.1.

    Args:
        devices_per_server: The number of devices on each server, each from 1 to 1024.

    Returns:
        The table as JSON text.

    Raises:
        UsageError: There is no server, a number is out of range, or the total is above 65,536.
    """
    if not devices_per_server or not all(1 <= n <= MAX_DEVICE_ID + 1 for n in devices_per_server):
        raise UsageError(
            f"a table needs at least one server, with 1 to {MAX_DEVICE_ID + 1} devices each"
        )
    if sum(devices_per_server) > MAX_RANKS:
        raise UsageError(f"a table holds at most {MAX_RANKS} ranks")
    servers, first_rank = [], 0
    for index, count in enumerate(devices_per_server):
        devices = [
            {"device_id": str(n), "device_ip": str(_FIRST_ADDRESS + rank), "rank_id": str(rank)}
            for n, rank in enumerate(range(first_rank, first_rank + count))
        ]
        servers.append({"server_id": f"server{index}", "device": devices})
        first_rank += count
    table = {
        "status": "completed",
        "version": "1.0",
        "server_count": str(len(servers)),
        "server_list": servers,
    }
    return json.dumps(table, indent=2) + "\n"
