"""A process's connections for one set of weights: to its publisher, and to and from other hosts."""

import socket
import time
import weakref
from contextlib import suppress

from hixl import rpc
from hixl.base.settings import Settings
from hixl.errors import PeerLostError, UsageError
from hixl.rpc.messages import Reply
from hixl.transport.addresses import Address, own_ip
from hixl.weights import holders
from hixl.weights.messages import SERVICE
from hixl.weights.server import ChunkServer


class Link:
    """Get one from `link_to`. It closes with its last reference. Thread-safe.

    Attributes:
        source: The publisher's `HOST:PORT`, or empty for the publisher on this host.
    """

    def __init__(self, name: str, source: str) -> None:
        self.name, self.source, self.server = name, source, ChunkServer()
        self._endpoint = rpc.Endpoint(SERVICE, self.server.handlers)
        self._control: rpc.Connection | None = None
        self._address: str | None = None
        close_soon = rpc.current_reactor().call_soon  # the garbage collector must not block
        weakref.finalize(self, close_soon, self._endpoint.close).atexit = False

    @property
    def is_closed(self) -> bool:
        """True in a forked child."""
        return self._endpoint.is_closed

    def publisher(self) -> rpc.Connection:
        """The connection for small requests, which must not wait behind chunks."""
        if not self.source:
            return self._endpoint.connect(holders.address_of(self.name, "publisher"), _PUBLISHER)
        if self._control is None or self._control.failure is not None:
            address = Address.resolve(self.source)
            self._control = self._endpoint.connect_separately(address, _PUBLISHER)
        return self._control

    def host(self, address: str) -> rpc.Connection:
        return self._endpoint.connect(address, "the host of the weights")

    def call(self, request: rpc.Request[Reply], timeout_s: float, host: str = "") -> Reply:
        """Ask the publisher, or the host at an address."""
        connection = self.host(host) if host else self.publisher()
        try:
            return connection.call(request, timeout_s)
        except UsageError:  # a peer that ends during the handshake looks like another secret
            if (address := host or self.source) and _has_ended(Address.resolve(address)):
                raise PeerLostError(f"{connection.name} has closed or died") from None
            raise

    def listen(self) -> str:
        """Return the address at which this process serves other hosts, or "" if it cannot."""
        if self._address is None:
            self._address = ""
            with suppress(UsageError):
                ip = own_ip(Address.resolve(self.source), Settings.from_environment())
                self._endpoint.listen_tcp(Address(ip, 0))
                self._address = str(self._endpoint.address)
        return self._address


_PUBLISHER = "the publisher"
_CLOSING_S = 0.2  # a process that ends may close its connections before its listener
_PROBE_S = 1.0
_links: weakref.WeakValueDictionary[tuple[str, str], Link] = weakref.WeakValueDictionary()


def _has_ended(address: Address) -> bool:
    time.sleep(_CLOSING_S)
    try:
        socket.create_connection(address, _PROBE_S).close()
    except OSError:
        return True
    return False


def link_to(name: str, source: str) -> Link:
    if (link := _links.get((name, source))) is None or link.is_closed:
        link = _links[name, source] = Link(name, source)
    return link
