"""The checks on devices, ranks and addresses that all formats share."""

import ipaddress
from itertools import islice

from collectives.ranktable.document import DuplicateChecker, Node
from collectives.ranktable.model import MAX_RANKS, Placement
from hixl.base.phrases import name_ranks

MAX_DEVICE_ID = 1023
_MAX_HCCL_DEVICE_ID = 64


class DeviceCollector:
    """Collects a table's devices, and checks that their ranks and addresses are consistent."""

    def __init__(self) -> None:
        self._placements: list[Placement] = []
        self._rank_nodes: list[tuple[Node, int | None]] = []
        self._ranks = DuplicateChecker()
        self._addresses = DuplicateChecker(essential=False)
        self._first_address: tuple[int, str] | None = None

    def add(
        self,
        rank_node: Node,
        rank: int | None,
        server_id: str | None,
        device_id: int | None,
        device_ip: str | None = None,
        super_pod_id: str | None = None,
    ) -> None:
        """Add a device. A value is None if its fault has already been reported."""
        self._rank_nodes.append((rank_node, rank))
        self._ranks.add(rank_node, rank)
        if rank is not None and server_id is not None and device_id is not None:
            self._placements.append(Placement(rank, server_id, device_id, device_ip, super_pod_id))

    def device_ip(self, node: Node, required: bool) -> str | None:
        """Read `device_ip`. Unless `required`, it may be missing, empty or a list with commas."""
        if not node.present or node.value == "":
            if required:
                node.fault(
                    "is missing; a device needs an address when the job spans several servers"
                )
            return None
        if (text := node.text()) is None:
            return None
        for part in [text] if required else text.split(","):
            if address := check_ip(node, part if required else part.strip(), essential=True):
                self._addresses.add(node, address)
                self._first_address = self._first_address or (address.version, node.path)
                version, first = self._first_address
                if address.version != version:
                    node.strict_fault(f"is IPv{address.version}, but {first} is IPv{version}")
        return text

    def finish(self, parent: Node) -> tuple[Placement, ...]:
        """Check that the ranks are 0 to N-1, and return the placements in rank order."""
        size = len(self._rank_nodes)
        if size > MAX_RANKS:
            parent.fault(f"has {size} devices; at most {MAX_RANKS} are allowed")
        taken = {rank for _, rank in self._rank_nodes}
        unused = list(islice((rank for rank in range(size) if rank not in taken), 8))
        for node, rank in self._rank_nodes:
            if rank is not None and rank >= size:
                node.fault(
                    f"is {rank}, but the ranks of {size} devices must be 0 to {size - 1}; "
                    f"no device has {name_ranks(unused)}"
                )
        return tuple(sorted(self._placements, key=lambda placement: placement.rank))


def check_ip(
    node: Node, text: str, essential: bool = False
) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Check the syntax of an address. The address is never resolved or connected to."""
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        pass
    if text.count(".") == 3 and not text.strip("0123456789.*xX") and text.strip("0123456789."):
        return node.strict_fault(f"{node} is masked, so it is not an IP address")
    return (node.fault if essential else node.strict_fault)(f"{node} is not an IP address")


def read_device_id(node: Node, quoted: bool = True) -> int | None:
    """Read a device id. A simulated server may have more devices than HCCL allows."""
    device_id = node.number(0, MAX_DEVICE_ID, quoted)
    if device_id is not None and device_id > _MAX_HCCL_DEVICE_ID:
        node.strict_fault(f"is {device_id}, but HCCL allows at most {_MAX_HCCL_DEVICE_ID}")
    return device_id


def check_port(node: Node, quoted: bool = True) -> int | None:
    return node.number(1, 65_535, quoted, essential=False) if node.present else None
