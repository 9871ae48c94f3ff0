"""Which pools make up the store of one master address, and this client's own part of it.

A client's *segment* is a pool that it runs in its own process: a *member* of the store. What the
master address names decides how the members find each other.

- A pool on this host: that pool is this host's memory, so the client adds no segment.
- A pool on the network: it lists the members that have joined it, and stores values too.
- Nothing: the members on this host find each other without a master.
"""

import os
import re
import secrets
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from hixl.base.closable import Closable
from hixl.base.settings import Settings
from hixl.errors import HixlError, PeerLostError
from hixl.transport import unix
from hixl.transport.addresses import Address, own_ip
from kvpool.keys import digest
from kvpool.mooncake.codes import log
from kvpool.pool.addresses import has_port, is_path
from kvpool.pool.connection import LocalConnection
from kvpool.pool.messages import Join, ListMembers, Member
from kvpool.pool.network_connection import NetworkConnection
from kvpool.pool.pool import Pool
from kvpool.pool.session import Session

_DIAL_TIMEOUT_S = 5.0
_REJOIN_EVERY_S = 1.0

_unclosed: set["Segments"] = set()  # a segment stays a member for as long as its pool runs


def join_store(
    master: str, tenant: str, hostname: str, segment_bytes: int, timeout_s: float
) -> "Segments":
    """Find out what the master address names, and add a segment of this size unless it is 0."""
    try:
        LocalConnection(master, timeout_s, tenant)
        is_pool_here = True
    except PeerLostError:
        if is_path(master):
            raise
        is_pool_here = False
    if is_pool_here and not _marked_pools(master):  # in this order: a member is marked first
        return WithMaster(master, hostname, 0, timeout_s)
    if _is_on_network(master):
        return WithMaster(master, hostname, segment_bytes, timeout_s)
    return WithoutMaster(master, hostname, segment_bytes, timeout_s)


class Segments(Closable):
    def members(self) -> list[Member]:
        """Return the store's pools. One whose put has returned is among them."""
        raise NotImplementedError


class WithMaster(Segments):
    def __init__(self, master: str, hostname: str, segment_bytes: int, timeout_s: float) -> None:
        self._master, self._hostname, self._segment_bytes = master, hostname, segment_bytes
        self._session = Session(master, timeout_s, "")
        self._pool: Pool | None = None
        self._joined: object = None  # the connection over which this member is listed
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._stay_joined, name="hixl-segment", daemon=True)
        if segment_bytes:
            with ExitStack() as on_failure:
                on_failure.callback(self.close)
                self._join()
                self._thread.start()
                on_failure.pop_all()

    def members(self) -> list[Member]:
        others = []
        with self._session.suppress_lost_pool():
            others = self._session.connect().call(ListMembers())
        return [Member(self._master, "", self._master), *others]

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()
        self._session.close()
        self._joined = None
        self._close_pool()

    def _join(self) -> None:
        """A segment that has not been listed may have missed removals, so it starts empty."""
        if (master := self._session.connect()) is not self._joined:
            self._close_pool()
            listen = Address(own_ip(Address.resolve(self._master), Settings.from_environment()), 0)
            self._pool = pool = Pool(self._segment_bytes, listen=str(listen), preallocate=True)
            master.call(Join(Member(pool.address, str(pool.network_address), self._hostname)))
            self._joined = master

    def _stay_joined(self) -> None:
        while not self._closed.wait(_REJOIN_EVERY_S):
            with suppress(HixlError):
                self._join()

    def _close_pool(self) -> None:
        if self._pool is not None:
            self._pool.close()


class WithoutMaster(Segments):
    """Each member binds a *marker*, a socket whose name says where its pool is.

    Reading the list of all sockets is slow. So a new member also joins every earlier one, and a
    client reads the list again only when the member that it asks about newcomers has left.
    """

    def __init__(self, master: str, hostname: str, segment_bytes: int, timeout_s: float) -> None:
        self._master, self._timeout_s = master, timeout_s
        self._earlier: list[tuple[Session, Member]] = []  # the members that were there at the scan
        with ExitStack() as stack:
            if segment_bytes:
                self._add_segment(hostname, segment_bytes, stack)
                _unclosed.add(self)
            self._resources = stack.pop_all()

    def members(self) -> list[Member]:
        with suppress(PeerLostError):
            if (earlier := self._earlier) and not any(it.has_lost_pool for it, _ in earlier):
                later = earlier[0][0].connect().call(ListMembers())
                return list({it.name: it for it in [*(x for _, x in earlier), *later]}.values())
        self._earlier = earlier = self._scan()
        return [member for _, member in earlier]

    def close(self) -> None:
        self._resources.close()
        _unclosed.discard(self)

    def _scan(self) -> list[tuple[Session, Member]]:
        found = []
        for name in _marked_pools(self._master):
            with suppress(PeerLostError):  # it is starting or ending
                listed = (session := self._session(name)).connect().call(ListMembers())
                found += [(session, member) for member in listed if member.name == name]
        return found

    def _add_segment(self, hostname: str, nbytes: int, owner: ExitStack) -> None:
        # The first member takes the master's name, so that `hixl pool stats` finds it. But it must
        # not hide a master that starts later on the network.
        unique = f"segment-{secrets.token_hex(8)}"
        name = unique if has_port(self._master) else self._master
        try:
            owner.enter_context(unix.bind(f"\0{_marker_prefix(self._master)}{name}"))
        except OSError:
            name = unique
            owner.enter_context(unix.bind(f"\0{_marker_prefix(self._master)}{name}"))
        owner.enter_context(Pool(nbytes, address=name, preallocate=True))
        request = Join(Member(name, "", hostname))

        def join(pool: str) -> None:
            owner.callback((session := self._session(pool)).close)
            with suppress(PeerLostError):
                session.connect().call(request)

        join(name)  # before the scan, so that whoever has not seen this member is told by another
        for other in set(_marked_pools(self._master)) - {name}:
            join(other)

    def _session(self, name: str) -> Session:
        return Session(name, self._timeout_s, "", is_local=True)


def _is_on_network(master: str) -> bool:
    if not has_port(master):
        return False
    try:
        NetworkConnection(master, _DIAL_TIMEOUT_S, "")
    except HixlError as error:
        if not (isinstance(error, PeerLostError) and _names_loopback(master)):
            log.warning("hixl: the store is shared only within this host: %s", error)
        return False
    return True


def _names_loopback(master: str) -> bool:
    return master.startswith(("127.", "localhost:", "[::1]:"))


def _marker_prefix(master: str) -> str:
    return f"hixl-segment/{os.geteuid()}/{digest(master.encode(), b'master', 8).hex()}/"


def _marked_pools(master: str) -> list[str]:
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    return re.findall(f" @{_marker_prefix(master)}(.+)", sockets)
