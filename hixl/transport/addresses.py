"""IP addresses and ports, and choosing the address of this host that peers should use."""

import encodings.idna  # noqa: F401  (if a shortage fails its first use, Python never tries again)
import ipaddress
import logging
import socket
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import psutil

from hixl.base.clock import running_s
from hixl.base.settings import Settings
from hixl.base.work import Promise, join
from hixl.errors import UsageError

LOOPBACK = "127.0.0.1"
_RESOLVE_AGAIN_S = 0.2

_log = logging.getLogger("hixl")
_joined: "Address | None" = None  # the last rendezvous off loopback that this process has joined


class _UnknownHostError(UsageError):
    """The resolver does not know the name, or does not answer. That may change."""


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
            kind = _UnknownHostError if isinstance(error, socket.gaierror) else UsageError
            raise kind(f"cannot resolve the host in {text!r}: {error}") from None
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


def resolve_rendezvous(text: str, settings: Settings, timeout_s: float) -> Address:
    """Read a job's `HOST:PORT`, and wait for the name to resolve.

    In Kubernetes, a pod's name resolves only some time after the pod has started. And on a host,
    its own name often resolves to a loopback address, which other hosts cannot use.
    """
    host = text.rpartition(":")[0].strip("[]")
    with suppress(ValueError):
        ipaddress.ip_address(host)
        return Address.resolve(text)
    address = _resolve_when_known(text, timeout_s)
    if address.is_loopback and "localhost" not in host.lower():
        return outside_address(address.port, settings) or address
    return address


def _resolve_when_known(text: str, timeout_s: float) -> Address:
    deadline, error = running_s() + timeout_s, None
    while (left_s := deadline - running_s()) > 0:
        # On a thread, because a resolver that does not answer blocks for its own timeout.
        lookup = Promise().run_in_thread(partial(Address.resolve, text), "hixl-resolve")
        if not join(lookup, left_s):
            break
        if not isinstance(lookup.error(), _UnknownHostError):
            address: Address = lookup.wait()
            return address
        if error is None:
            _log.warning("hixl: %s. Trying again for up to %g s", lookup.error(), timeout_s)
        error = lookup.error()
        time.sleep(_RESOLVE_AGAIN_S)
    cause = error or f"cannot resolve the host in {text!r}: the resolver does not answer"
    raise UsageError(f"{cause} (tried for {timeout_s:g} s)")


def outside_address(port: int, settings: Settings) -> Address | None:
    """Return where other hosts can reach this one, or None if it has only loopback."""
    try:
        address = Address(host_ip(settings, None), port)
    except UsageError:
        if settings.ip or settings.interface:
            raise
        return None
    return None if address.is_loopback else address


def is_of_this_host(address: Address) -> bool:
    own = (each.address for addresses in psutil.net_if_addrs().values() for each in addresses)
    return address.is_loopback or address.ip in own


def note_joined(rendezvous: Address) -> None:
    """A job may turn out to span hosts although this process's variables name loopback."""
    global _joined
    if not rendezvous.is_loopback:
        _joined = rendezvous


def listen_address(listen: str | None, settings: Settings) -> Address:
    """Return where a service listens: at `listen`, else on the job's network, else on loopback."""
    if listen is None:
        job = Address(LOOPBACK, 0)
        if text := settings.rendezvous:
            job = _joined or resolve_rendezvous(text, settings, settings.join_timeout_s)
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
    names, is_exact = tuple(pattern.lstrip("^=").replace(",", " ").split()), "=" in pattern[:2]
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
