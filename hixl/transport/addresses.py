"""IP addresses and ports, and choosing the address of this host that peers should use."""

import ipaddress
import socket
from contextlib import suppress
from typing import NamedTuple

import psutil

from hixl.base.settings import Settings
from hixl.errors import UsageError

LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    ip: str
    port: int

    @classmethod
    def resolve(cls, text: str) -> "Address":
        """Read `HOST:PORT` or `[IPV6]:PORT`."""
        host, _, port = text.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
            raise UsageError(f"{text!r} is not an address of the form HOST:PORT")
        try:
            found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise UsageError(f"cannot resolve the host in {text!r}: {error}") from None
        _, _, _, _, (ip, *_) = min(found)  # IPv4 before IPv6
        return cls(str(ip), int(port))

    @classmethod
    def numeric(cls, ip: str, port: int) -> "Address":
        """Check an address without resolving anything. Raises `ValueError` if it is not valid."""
        if not 0 < port < 65536:
            raise ValueError(f"{port} is not a port")
        return cls(str(ipaddress.ip_address(ip)), port)

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if self.is_ipv6 else f"{self.ip}:{self.port}"

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.ip

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if self.is_ipv6 else socket.AF_INET

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.ip).is_loopback


def listen_address(listen: str | None, settings: Settings) -> Address:
    """Return where a service listens: at `listen`, else on the job's network, else on loopback."""
    if listen is None:
        job = Address.resolve(settings.rendezvous) if settings.rendezvous else Address(LOOPBACK, 0)
        return Address(own_ip(job, settings), 0)
    if (address := Address.resolve(str(listen))).ip in ("0.0.0.0", "::"):
        raise UsageError(f"listen must be an address that peers can connect to, not {address}")
    return address


def own_ip(other: Address, settings: Settings) -> str:
    """Return the IP to listen on in a job whose rendezvous is `other`. Loopback stays loopback."""
    if not other.is_loopback:
        return host_ip(settings, other.ip)
    is_chosen = settings.ip and ipaddress.ip_address(settings.ip).is_loopback
    return settings.ip if is_chosen else other.ip


def host_ip(settings: Settings, other: str | None) -> str:
    """Return this host's IP: the configured one, the one on the route to `other`, or the first."""
    if settings.ip:
        with socket.socket(Address(settings.ip, 0).family) as probe:
            try:
                probe.bind((settings.ip, 0))
            except OSError:
                source = settings.sources.get("ip", "HIXL_IP")
                raise UsageError(f"{source}: {settings.ip} is not this host's address") from None
        return settings.ip
    if other and not settings.interface and not (target := _resolved(other)).is_loopback:
        with socket.socket(target.family, socket.SOCK_DGRAM) as probe, suppress(OSError):
            probe.connect(target)  # which sends no packet
            return str(probe.getsockname()[0])
    return _ip_of_interface(settings)


def _resolved(host: str) -> Address:
    return Address.resolve(f"[{host}]:9")


def _ip_of_interface(settings: Settings) -> str:
    """The setting has HCCL's syntax: name prefixes, which `^` excludes and `=` makes exact."""
    pattern = settings.interface or "^lo"
    names, is_exact = tuple(pattern.lstrip("^=").split(",")), "=" in pattern[:2]
    are_up = [
        name for name, state in psutil.net_if_stats().items() if "up" in state.flags.split(",")
    ]
    found = [
        (name.startswith(("lo", "docker")), each.family, name, each.address)
        for name, addresses in psutil.net_if_addrs().items()
        if name in are_up
        and (name in names if is_exact else name.startswith(names)) != (pattern[0] == "^")
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6) and "%" not in each.address
    ]
    if not found:
        source = settings.sources.get("interface", "HIXL_INTERFACE")
        raise UsageError(
            f"{source}: no interface that has an address matches {pattern!r}; "
            f"these are up: {', '.join(are_up)}"
        )
    return min(found)[-1]
