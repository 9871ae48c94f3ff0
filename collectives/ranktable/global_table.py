"""The global rank table of MindIE, MindCluster and ModelArts, read as one job.

It lists groups of servers, such as a controller, prefill instances and decode instances. A server
may appear once for each instance on it, and each instance may count its ranks from 0.
"""

from collections.abc import Sequence
from typing import NamedTuple

from collectives.ranktable.devices import DeviceCollector, read_device_id
from collectives.ranktable.dialects import Placements, read_super_pods
from collectives.ranktable.document import DuplicateChecker, Node
from collectives.ranktable.model import MAX_RANKS


class _Device(NamedTuple):
    node: Node
    rank: int | None
    server_id: str | None
    super_pod_id: str | None


def read_server_groups(group_list: Node) -> Placements:
    group_list.strict_fault("is in a global rank table, which HCCL itself does not read")
    devices = [each for group in group_list.objects() for each in _read_group(group)]
    if group_list.length() and not devices:
        group_list.fault("has no server with a device")
    if not (has_ranks := _have_unique_ranks(devices)):
        group_list.warn("has missing or repeated rank ids, so ranks follow the order of the file")

    collector, device_ids = DeviceCollector(), DuplicateChecker()
    for position, (node, rank, server_id, pod) in enumerate(devices):
        device_id = read_device_id(node["device_id"])
        device_ids.add(node["device_id"], device_id, within=server_id)
        ip = collector.device_ip(node["device_ip"], required=False)
        collector.add(
            node["rank_id"], rank if has_ranks else position, server_id, device_id, ip, pod
        )
    return collector.finish(group_list)


def _read_group(group: Node) -> list[_Device]:
    """Return its devices, ordered by their rank ids as far as those give an order."""
    server_list = group["server_list"]
    if group["server_count"].present:
        group["server_count"].check_count(server_list.length(), "in server_list")
    if server_list.value == []:
        return []
    servers = [  # a controller or a coordinator has no devices
        (server, server["server_id" if server["server_id"].present else "server_ip"].text(64))
        for server in server_list.objects()
        if server["device"].present and server["device"].value not in (None, [])
    ]
    has_pods = servers and group["super_pod_list"].length()
    pods = read_super_pods(group["super_pod_list"], servers, server_list) if has_pods else {}
    devices: list[_Device] = []
    for server, server_id in servers:
        nodes, pod = server["device"].objects(), pods.get(server_id)
        devices += _by_rank([_Device(node, _read_rank(node), server_id, pod) for node in nodes])
    return _by_rank(devices)


def _read_rank(device: Node) -> int | None:
    return device["rank_id"].number(0, MAX_RANKS - 1) if device["rank_id"].present else None


def _have_unique_ranks(devices: Sequence[_Device]) -> bool:
    return len({each.rank for each in devices} - {None}) == len(devices)


def _by_rank(devices: list[_Device]) -> list[_Device]:
    return sorted(devices, key=lambda x: x.rank or 0) if _have_unique_ranks(devices) else devices
