"""The engine: registered regions, links to peers, and an inbox."""

import atexit
import itertools
import os
import re
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import zmq

from hixl._native import CHECK_INTERVAL_S, EngineClient, copy_one
from hixl.base.arrays import forbid_resizing
from hixl.base.closable import Closable
from hixl.base.fork import after_fork
from hixl.base.native_work import Watchdog
from hixl.base.settings import Settings, parse_seconds, parse_transport
from hixl.base.work import Promise, Work, when_done
from hixl.engine.direct import Copier
from hixl.engine.inbox import Inbox, Notification
from hixl.engine.link import Link
from hixl.engine.messages import Descriptor
from hixl.engine.peer import Home, Peer, RemoteRegion, as_name
from hixl.engine.prepared import PreparedTransfer
from hixl.engine.region import Region, as_memory
from hixl.engine.server import Server
from hixl.engine.transfer import FINISHED, Transfer
from hixl.errors import PeerLostError, StaleHandleError, UsageError, WaitTimeoutError
from hixl.transport.addresses import LOOPBACK, Address, own_ip
from hixl.transport.network import (
    Network,
    Socket,
    disown_listeners,
    end_context,
    new_context,
)
from hixl.transport.secret import shared_secret

_EXIT_TIMEOUT_S = 1.0
_REDIALS = 4  # a process that dies can hang up twice: on a connection, and on its listener's queue

_numbers = itertools.count()
_unclosed: set["Engine"] = set()


class Engine(Closable):
    """Reads and writes peers' memory, and lets peers use its own. Safe from any thread.

    It listens on loopback, or in a job of several hosts on the job's network, unless `listen`
    gives a `HOST:PORT`, where port 0 is any. It serves until it is closed or the process ends.
    `transport` and `timeout_s` default to the environment's settings.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        listen: str | None = None,
        transport: str | None = None,
        timeout_s: float | None = None,
    ) -> None:
        default_name = f"{socket.gethostname()}/{os.getpid()}/{next(_numbers)}"
        self.name = as_name(default_name if name is None else name)
        if listen is None and re.fullmatch(r"[\d.]+:\d+", self.name):
            raise UsageError(f"an engine's first argument is its name; use listen={name!r}")
        settings = Settings.from_environment()
        if transport is not None:
            settings = replace(settings, transport=parse_transport(transport))
        if timeout_s is not None:
            settings = replace(settings, timeout_s=parse_seconds(timeout_s))
        address = _where_to_listen(listen, settings)
        self._settings, self._pid = settings, os.getpid()
        self._lock = threading.RLock()
        self._peers: dict[tuple[Address, bytes], Peer] = {}
        self._links: set[Link] = set()  # until they have failed, and nothing on them is pending
        self._inbox = Inbox()
        self._context: zmq.Context[Socket] = new_context()

        keyed = self._with_secret() if listen or not address.is_loopback else settings
        network = Network(address, keyed, self._context)
        self._watchdog = Watchdog("hixl-engine", self._review)
        signal = self._watchdog.signal
        self._server = Server(self.name, address, network, keyed, self._inbox, signal)
        self.address = str(self._server.descriptor.address)
        self.descriptor = self._server.descriptor.encode()
        self._copier, client = Copier(), EngineClient(signal)
        self._home = Home(self.name, self.descriptor, settings, client, signal, self._forget_peer)
        self._watchdog.start()
        _unclosed.add(self)

    def __repr__(self) -> str:
        return f"<hixl.Engine {self.name!r} at {self.address}>"

    def register(self, memory: Any, *, writable: bool | None = None, name: str = "") -> Region:
        """Offer a device buffer or any contiguous array to peers, until the region is closed.

        Peers may write it if this process may, unless `writable` is False. Regions may overlap.
        With a `name`, a connected peer needs no descriptor to open it.
        """
        array = as_memory(memory)
        forbid_resizing(memory)
        if writable and not array.flags.writeable:
            raise UsageError("a read-only array cannot be registered as writable")
        writable = array.flags.writeable if writable is None else bool(writable)
        name = name and as_name(name)
        server = self._server

        def forget(region: Region) -> None:
            with self._lock:
                server.remove(region, name)

        self._check_open()
        with self._lock:
            self._check_open()
            region = Region(array, writable, server.descriptor, self._settings.timeout_s, forget)
            server.add(region, name)
        return region

    def open(self, descriptor: bytes, *, timeout_s: float | None = None) -> RemoteRegion:
        """Reach a peer's region by the fastest path that works, connecting if need be."""
        if not (token := Descriptor.decode(descriptor).token):
            raise UsageError("this is an engine's descriptor; open() needs a region's")
        peer = self.connect(descriptor, timeout_s=timeout_s)
        try:
            return peer._open(token, "", self._home.timeout(timeout_s))
        except PeerLostError as error:
            raise StaleHandleError(f"the descriptor is stale: {error}") from None

    def connect(self, where: bytes | str, *, timeout_s: float | None = None) -> Peer:
        """The engine behind any descriptor of its, or at a `HOST:PORT` with the same secret."""
        peer: Peer = self.start_connect(where, timeout_s=timeout_s).wait()
        return peer

    def start_connect(self, where: bytes | str, *, timeout_s: float | None = None) -> Work:
        """The non-blocking form of `connect`."""
        work = Promise()
        self._greet(where, self._home.timeout(timeout_s), work, _REDIALS)
        return work

    def peers(self) -> list[Peer]:
        """Those that this engine has connected to, and not lost."""
        return [peer for peer in list(self._peers.values()) if peer.is_connected]

    def read(
        self,
        local: Any,
        local_offsets: Any,
        remote: RemoteRegion,
        remote_offsets: Any,
        nbytes: Any,
        *,
        notify: bytes | str | None = None,
        timeout_s: float | None = None,
    ) -> Transfer:
        """Copy blocks of `remote` into `local`, which is a region or any contiguous array.

        The offsets and lengths are in bytes. Each is an integer or an array of them, and they
        broadcast against each other. The peer gets `notify` only after all bytes have moved. The
        transfer fails if it has not ended after `timeout_s`.
        """
        is_plain = notify is None and timeout_s is None
        if is_plain and copy_one(local, local_offsets, remote, remote_offsets, nbytes, False):
            return FINISHED
        prepared = self.prepare_read(local, local_offsets, remote, remote_offsets, nbytes)
        return prepared.post(notify=notify, timeout_s=timeout_s)

    def write(
        self,
        local: Any,
        local_offsets: Any,
        remote: RemoteRegion,
        remote_offsets: Any,
        nbytes: Any,
        *,
        notify: bytes | str | None = None,
        timeout_s: float | None = None,
    ) -> Transfer:
        """Copy blocks of `local` into `remote`. See `read`."""
        is_plain = notify is None and timeout_s is None
        if is_plain and copy_one(local, local_offsets, remote, remote_offsets, nbytes, True):
            return FINISHED
        prepared = self.prepare_write(local, local_offsets, remote, remote_offsets, nbytes)
        return prepared.post(notify=notify, timeout_s=timeout_s)

    def prepare_read(
        self, local: Any, local_offsets: Any, remote: RemoteRegion, remote_offsets: Any, nbytes: Any
    ) -> PreparedTransfer:
        """Check a `read` now, to post it later, as often as needed."""
        blocks = local, local_offsets, remote, remote_offsets, nbytes
        return PreparedTransfer(self._copier, False, *blocks)

    def prepare_write(
        self, local: Any, local_offsets: Any, remote: RemoteRegion, remote_offsets: Any, nbytes: Any
    ) -> PreparedTransfer:
        blocks = local, local_offsets, remote, remote_offsets, nbytes
        return PreparedTransfer(self._copier, True, *blocks)

    def receive(self, timeout_s: float | None = None) -> Notification:
        """Wait for the oldest unread notification."""
        return self._inbox.take(0 if timeout_s == 0 else self._home.timeout(timeout_s))

    async def receive_async(self) -> Notification:
        """The same for a coroutine, with no time limit. Cancelling it loses no notification."""
        while True:
            await self._inbox.arrival()
            with suppress(WaitTimeoutError):  # another took it
                return self._inbox.take(0)

    def notifications(self) -> list[Notification]:
        """Take all unread notifications, oldest first. Never blocks."""
        return self._inbox.take_all()

    def close(self, timeout_s: float | None = None) -> None:
        """Fail what is pending, and close every link and region. Twice is harmless."""
        timeout_s = self._home.timeout(timeout_s)
        if os.getpid() != self._pid:
            return
        with self._lock:
            was_open = self in _unclosed
            _unclosed.discard(self)
            regions = list(self._server.regions.values())
        if was_open:
            self._close_links()
            self._inbox.close()
        for region in regions:
            region._shut()
        if was_open:
            self._copier.close()
            end_context(self._context)
        for region in regions:
            region.close(timeout_s)

    def _check_open(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError("this engine is the parent process's; make a new one")
        if self._is_closed():
            raise UsageError("the engine is closed")

    def _is_closed(self) -> bool:
        return self not in _unclosed

    def _with_secret(self) -> Settings:
        return replace(self._settings, secret=shared_secret(self._settings.secret))

    def _dial(self, where: bytes | str) -> Peer:
        """It can be notified at once, before it has been greeted."""
        self._check_open()
        if isinstance(where, str):
            address, key = Address.resolve(where), b""
        else:
            descriptor = Descriptor.decode(where)
            address, key = descriptor.address, descriptor.key
        with self._lock:
            self._check_open()
            if (peer := self._peers.get((address, key))) is None or peer._link.failure:
                settings = self._settings if key and address.is_loopback else self._with_secret()
                network = Network(address, settings, self._context)
                peer = Peer(self._home, network, address, key or network.token("engine", address))
                self._peers[address, key] = peer
                self._links.add(peer._link)
                self._home.signal.raise_()  # in case it has failed already
        return peer

    def _greet(self, where: bytes | str, timeout_s: float, work: Promise, num_redials: int) -> None:
        peer, since = self._dial(where), time.monotonic()

        def fail(error: BaseException) -> None:
            # A stranger hangs up every time. One that was dying is gone by the next, or is back.
            is_hang_up = isinstance(error, PeerLostError) and not peer._link.found_nobody
            if is_hang_up and isinstance(where, str) and num_redials:
                left_s = max(since + timeout_s - time.monotonic(), CHECK_INTERVAL_S)
                with suppress(UsageError):  # the engine has closed
                    return self._greet(peer.address, left_s, work, num_redials - 1)
            return work.fail(_explain_refusal(error, where, peer))

        def conclude() -> None:
            if error := greeting.error():
                if isinstance(error, StaleHandleError):  # which only its answer can be
                    peer.close()
                fail(error)
            else:
                peer._meet(greeting.wait())
                work.succeed(peer)

        if peer.is_connected:
            return work.succeed(peer)
        try:
            greeting = peer._greet(timeout_s)
        except PeerLostError as error:  # the link has failed already
            return fail(error)
        return when_done(greeting, conclude)

    def _forget_peer(self, peer: Peer) -> None:
        with self._lock:
            self._peers = {key: known for key, known in self._peers.items() if known is not peer}

    def _review(self) -> bool:
        self._server.answer_controls()
        for link in list(self._links):
            link.review()
            if link.failure is not None and not link.exchanges:
                self._links.discard(link)
        return any(link.exchanges for link in list(self._links))

    def _close_links(self) -> None:
        for peer in list(self._peers.values()):
            peer.close()
        self._home.client.close()
        self._watchdog.close()
        self._server.close()


def _where_to_listen(listen: str | None, settings: Settings) -> Address:
    if listen is None:
        job = Address.resolve(settings.rendezvous) if settings.rendezvous else Address(LOOPBACK, 0)
        return Address(own_ip(job, settings), 0)
    if (address := Address.resolve(str(listen))).ip in ("0.0.0.0", "::"):
        raise UsageError(f"listen must be an address that peers can dial, not {address}")
    return address


def _explain_refusal(error: BaseException, where: bytes | str, peer: Peer) -> BaseException:
    address = peer.address
    if not isinstance(error, PeerLostError | StaleHandleError):
        return error
    if isinstance(where, str):
        if peer._link.found_nobody:
            return PeerLostError(f"nothing listens at {address}")
        return UsageError(
            f"{address} hung up: it is no engine, or its secret or encryption differs"
        )
    return StaleHandleError(
        f"the descriptor is stale: its engine, at {address}, has closed or restarted, "
        "cannot be reached from here, or has another secret"
    )


@atexit.register
def _close_all() -> None:
    for engine in list(_unclosed):
        with suppress(WaitTimeoutError):
            engine.close(_EXIT_TIMEOUT_S)


@after_fork
def _reset_after_fork() -> None:
    if _unclosed:
        disown_listeners([engine._server.descriptor.address for engine in _unclosed])
    for engine in _unclosed:
        for peer in engine._peers.values():
            peer._disown()
    _unclosed.clear()
