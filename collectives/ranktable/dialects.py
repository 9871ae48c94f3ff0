"""One reader for each rank table format. Like HCCL, the readers ignore unknown keys."""

from collections import Counter

from collectives.ranktable.devices import DeviceCollector, check_ip, check_port, read_device_id
from collectives.ranktable.document import DuplicateChecker, Node
from collectives.ranktable.model import MAX_RANKS, Placement

Placements = tuple[Placement, ...]


def read_servers(root: Node, version: str) -> Placements:
    """Read version 1.0 or 1.2: a list of servers, each with its devices."""
    collector, server_list = DeviceCollector(), root["server_list"]
    if not server_list.present and root["prefill_device_list"].present:
        server_list.fault("is missing: this is a prefill/decode device list, not an HCCL table")
        return ()
    if root["server_count"].present and server_list.length():
        root["server_count"].check_count(server_list.length(), "in server_list")

    servers = [(server, server["server_id"].text(64)) for server in server_list.objects()]
    has_pods = version == "1.2" and root["super_pod_list"].present
    pods = read_super_pods(root["super_pod_list"], servers, server_list) if has_pods else {}
    needs_ip = len(set(pods.values())) > 1 if has_pods else len(servers) > 1

    server_ids, device_ids = DuplicateChecker(), DuplicateChecker()
    host_ports, super_devices = DuplicateChecker(essential=False), DuplicateChecker(essential=False)
    for server, server_id in servers:
        server_ids.add(server["server_id"], server_id)
        _check_optional_ip(server["host_ip"])
        pod = pods.get(server_id)
        for device in server["device"].objects():
            rank = device["rank_id"].number(0, MAX_RANKS - 1)
            device_id = read_device_id(device["device_id"])
            device_ids.add(device["device_id"], device_id, within=server.path)
            ip = collector.device_ip(device["device_ip"], needs_ip)
            collector.add(device["rank_id"], rank, server_id, device_id, ip, pod)
            check_port(device["device_port"])
            host_ports.add(device["host_port"], check_port(device["host_port"]), server.path)
            if version == "1.2":
                _check_optional_ip(device["backup_device_ip"])
                check_port(device["backup_device_port"])
            if has_pods:
                node = device["super_device_id"]
                super_devices.add(node, node.number(0, (1 << 32) - 1, essential=False), pod)
    return collector.finish(server_list)


def read_super_pods(
    pod_list: Node, servers: list[tuple[Node, str | None]], server_list: Node
) -> dict[str | None, str | None]:
    """Return the super pod id for each server id."""
    known = {server_id for _, server_id in servers}
    pods: dict[str | None, str | None] = {}
    pod_ids, members = DuplicateChecker(), DuplicateChecker()
    for pod in pod_list.objects():
        pod_ids.add(pod["super_pod_id"], pod_id := pod["super_pod_id"].text(128))
        for member in pod["server_list"].objects():
            members.add(node := member["server_id"], server_id := node.text(64))
            pods[server_id] = pod_id
            if server_id is not None and server_id not in known:
                node.fault(f"{node} is not in {server_list.path}")
    for server, server_id in servers:
        if server_id is not None and server_id not in pods:
            server["server_id"].fault(f"{server['server_id']} is in no super pod")
    return pods


def _check_optional_ip(node: Node) -> None:
    if node.present and (text := node.text(essential=False, may_be_empty=True)):
        check_ip(node, text)


def read_rank_list(root: Node) -> Placements:
    """Read version 2.0. It lists no servers, so each layer-0 network instance counts as one."""
    collector, rank_list, local_ids = DeviceCollector(), root["rank_list"], DuplicateChecker()
    if rank_list.length():
        root["rank_count"].check_count(rank_list.length(), "in rank_list", quoted=False)
    for entry in rank_list.objects():
        rank = entry["rank_id"].number(0, MAX_RANKS - 1, quoted=False)
        device_id = read_device_id(entry["device_id"], quoted=False)
        local_id = entry["local_id"].number(0, 64, quoted=False, essential=False)
        check_port(entry["device_port"], quoted=False)
        check_port(entry["host_port"], quoted=False)
        server_id, address = _read_levels(entry["level_list"])
        # A network instance can span hosts, so `device_id` may repeat in it, but not `local_id`.
        local_ids.add(entry["local_id"], local_id, within=server_id)
        collector.add(entry["rank_id"], rank, server_id, device_id, address)
    return collector.finish(rank_list)


def _read_levels(level_list: Node) -> tuple[str | None, str | None]:
    """Return the first level's instance id, and the first address on any level."""
    instances: list[str | None] = []
    addresses: list[str | None] = []
    previous = -1
    for level in level_list.objects(max_length=8):
        is_first = not instances
        layer = level["net_layer"].number(0, 7, quoted=False, essential=is_first)
        if layer is not None and is_first and layer != 0:
            level["net_layer"].fault(f"must be 0 on the first level, not {layer}")
        elif layer is not None and layer <= previous:
            level["net_layer"].strict_fault(
                f"must increase from level to level, but {layer} follows {previous}"
            )
        previous = previous if layer is None else layer
        instances.append(level["net_instance_id"].text(1024, essential=is_first))
        kinds = ("TOPO_FILE_DESC",) if is_first else ("TOPO_FILE_DESC", "CLOS")
        if level["net_type"].value not in kinds:
            level["net_type"].strict_fault(level["net_type"].must_be(" or ".join(kinds)))
        addresses += map(
            _read_address, level["rank_addr_list"].objects(max_length=24, essential=False)
        )
    return next(iter(instances), None), next(iter(addresses), None)


def _read_address(entry: Node) -> str | None:
    kind, address = str(entry["addr_type"].value).upper(), entry["addr"].text(256, essential=False)
    if kind not in ("EID", "IPV4", "IPV6"):
        entry["addr_type"].strict_fault(entry["addr_type"].must_be("EID, IPV4 or IPV6"))
    elif kind != "EID" and address:
        ip = check_ip(entry["addr"], address)
        if ip and f"IPV{ip.version}" != kind:
            entry["addr"].strict_fault(f"{entry['addr']} is not an {kind} address")
    ports = entry["ports"].value
    if not (isinstance(ports, list) and len(ports) <= 16 and all(type(p) is str for p in ports)):
        entry["ports"].strict_fault(entry["ports"].must_be('a list of up to 16 "die/port" strings'))
    return address


def read_groups(root: Node, lab: bool) -> Placements:
    """Read a legacy table. The instances of all its groups form one job."""
    collector, group_list = DeviceCollector(), root["group_list"]
    if group_list.length():
        root["group_count"].check_count(group_list.length(), "in group_list")
    if lab and (location := root["para_plane_nic_location"]).value != "device":
        location.strict_fault(location.must_be('"device"'))
    pod_names, device_ids = DuplicateChecker(essential=False), DuplicateChecker()
    devices = [
        each for group in group_list.objects() for each in _read_group(group, lab, pod_names)
    ]

    per_server = Counter(server_id for _, server_id, _, _ in devices)
    if not lab:  # this dialect has no rank ids: ranks are ordered by server id, then device id
        devices.sort(key=lambda each: (each[1] or "", each[3] or 0))
    for position, (instance, server_id, device, device_id) in enumerate(devices):
        rank_node = instance["rank_id"] if lab else device
        rank = rank_node.number(0, MAX_RANKS - 1) if lab else position
        ip = collector.device_ip(device["device_ip"], required=len(per_server) > 1)
        device_ids.add(device["device_id"], device_id, within=server_id)
        collector.add(rank_node, rank, server_id, device_id, ip)
    for server_id, count in per_server.items():
        if lab and server_id is not None and count not in (1, 2, 4, 8, 16):
            group_list.strict_fault(
                f"server {server_id!r} has {count} devices, not 1, 2, 4, 8 or 16"
            )
    return collector.finish(group_list)


def _read_group(
    group: Node, lab: bool, pod_names: DuplicateChecker
) -> list[tuple[Node, str | None, Node, int | None]]:
    """Return each device's instance, server id, node and device id."""
    group["group_name"].text(essential=False, may_be_empty=True)
    devices = []
    for instance in group["instance_list"].objects():
        server_id = instance["server_id"].text(64)
        if not lab:
            pod_names.add(instance["pod_name"], instance["pod_name"].text(essential=False))
        elif instance["devices"].length() > 1:
            instance["devices"].fault("must hold one device: an instance has one rank_id")
        for device in instance["devices"].objects():
            devices.append((instance, server_id, device, read_device_id(device["device_id"])))
    if devices:
        group["instance_count"].check_count(group["instance_list"].length(), "in instance_list")
        group["device_num" if lab else "device_count"].check_count(len(devices), "in the group")
        if lab:
            group["server_num"].check_count(len({each[1] for each in devices}), "in the group")
    return devices
