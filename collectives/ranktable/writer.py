"""Writing a table for a simulated cluster."""

import ipaddress
import json
from collections.abc import Sequence

from collectives.ranktable.model import MAX_RANKS
from collectives.ranktable.roster import MAX_DEVICE_ID
from hixl.errors import UsageError

_FIRST_ADDRESS = ipaddress.IPv4Address("127.1.0.1")  # a label, and harmless if taken for more


def generate(devices_per_server: Sequence[int]) -> str:
    """A version 1.0 table, as JSON, with a server for each entry."""
    if not devices_per_server or not all(1 <= n <= MAX_DEVICE_ID + 1 for n in devices_per_server):
        raise UsageError(f"a table needs a server, and each needs 1 to {MAX_DEVICE_ID + 1} devices")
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
