"""`Engine`: registered regions, connections to peers, and an inbox of notifications."""

import atexit
import itertools
import os
import re
import socket
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hixl._native import EngineClient, copy_one
from hixl.base.arrays import forbid_resizing
from hixl.base.closable import Closable
from hixl.base.fork import after_fork
from hixl.base.locks import is_interrupting, new_lock, signal_safe
from hixl.base.native_work import Watchdog
from hixl.base.settings import Settings, parse_seconds, parse_transport
from hixl.base.work import Work
from hixl.engine.connection import INHERITED, EngineContext
from hixl.engine.connector import CLOSED, Connector, with_secret
from hixl.engine.direct import Copier
from hixl.engine.inbox import Inbox, Notification
from hixl.engine.messages import Descriptor, as_name
from hixl.engine.peer import Peer, RemoteRegion, connection_of
from hixl.engine.prepared import PreparedTransfer
from hixl.engine.region import Region, registration_of, stop_access
from hixl.engine.registration import Registration
from hixl.engine.server import Server
from hixl.engine.transfer import FINISHED, Transfer
from hixl.engine.windows import as_memory
from hixl.errors import PeerLostError, StaleHandleError, UsageError, WaitTimeoutError
from hixl.transport.addresses import Address, listen_address
from hixl.transport.network import Network, disown_sockets, end_context, new_context

_EXIT_TIMEOUT_S = 1.0

_numbers = itertools.count()
_open_engines: dict["Engine", tuple[Address, Connector]] = {}  # with what a forked child resets


class Engine(Closable):
    """Reads and writes the memory of peers, and lets peers read and write registered memory.

    An engine serves its peers in the background until it is closed or the process ends. All
    methods are thread-safe. A forked child must create its own engine.

    Args:
        name: What peers call this engine: 1 to 256 printable characters. The default is made of
            the host name and the process id.
        listen: The `HOST:PORT` to listen on, where port 0 means any free port. The default is
            loopback, or in a job of several hosts, this host's address on the job's network.
        transport: `"auto"`, or `"zmq"` to use sockets even on one host. The default is
            `HIXL_TRANSPORT`.
        timeout_s: The default timeout of all calls, in seconds. The default is `HIXL_TIMEOUT`.

    Attributes:
        name: The engine's name.
        address: The `HOST:PORT` on which the engine listens.
        descriptor: Bytes that another engine passes to `connect`.

    Raises:
        UsageError: An argument is invalid, or the engine cannot listen on the address.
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
        address = listen_address(listen, settings)
        self._pid, self._lock = os.getpid(), new_lock()
        self._regions: set[Region] = set()
        self._inbox, self._zmq_context = Inbox(), new_context()

        keyed = with_secret(settings) if listen or not address.is_loopback else settings
        network = Network(address, keyed, self._zmq_context)
        self._watchdog = Watchdog("hixl-engine", self._check)
        signal = self._watchdog.signal
        self._server = Server(self.name, address, network, keyed, self._inbox, signal)
        self.address = str(self._server.descriptor.address)
        self.descriptor = self._server.descriptor.encode()
        self._copier, client = Copier(), EngineClient(signal)
        self._context = EngineContext(self.name, self.descriptor, settings, client, signal)
        self._connector = Connector(self._context, self._zmq_context)
        self._watchdog.start()
        _open_engines[self] = self._server.descriptor.address, self._connector

    def __repr__(self) -> str:
        return f"<hixl.Engine {self.name!r} at {self.address}>"

    def register(self, memory: Any, *, writable: bool | None = None, name: str = "") -> Region:
        """Let peers use some memory. The engine keeps it alive until the region is closed.

        Args:
            memory: A device buffer, or any contiguous array or CPU tensor. Regions may overlap.
                A registered tensor can never be resized again.
            writable: Whether peers may write it. By default they may, unless it is read-only.
            name: Lets any connected peer open the region with `Peer.open`. A later region with
                the same name replaces this one under that name.

        Returns:
            The region. Send its `descriptor` to the peers.

        Raises:
            UsageError: `memory` is not a contiguous array, it is read-only although `writable` is
                True, or the engine is closed.
        """
        array = as_memory(memory)
        forbid_resizing(memory)
        if writable and not array.flags.writeable:
            raise UsageError("a read-only array cannot be registered as writable")
        writable = array.flags.writeable if writable is None else bool(writable)
        name, timeout_s = name and as_name(name), self._context.settings.timeout_s
        self._check_open()  # also before the lock, which a forked child may have inherited locked
        with self._lock:
            self._check_open()
            registration = Registration(array, writable, name)
            region = Region(registration, self._server.descriptor, timeout_s, self._forget_region)
            self._server.add(registration)
            self._regions.add(region)
        return region

    def open(self, descriptor: bytes, *, timeout_s: float | None = None) -> RemoteRegion:
        """Open a peer's region by the fastest path that works. Connects first if necessary.

        Args:
            descriptor: The `Region.descriptor` of the peer's region.
            timeout_s: How long to wait for each reply, in seconds. The default is the engine's
                timeout.

        Returns:
            The region, to pass to `read` and `write`.

        Raises:
            StaleHandleError: The region is closed, or its engine has ended or is unreachable.
            WaitTimeoutError: The peer did not reply in time.
            UsageError: The bytes are not a region's descriptor, or this engine is closed.
        """
        if not (token := Descriptor.decode(descriptor).token):
            raise UsageError("this is an engine's descriptor; open() needs a region's")
        peer = self.connect(descriptor, timeout_s=timeout_s)
        try:
            return RemoteRegion(peer, connection_of(peer).open(token, "", timeout_s))
        except PeerLostError as error:
            raise StaleHandleError(f"the descriptor is stale: {error}") from None

    def connect(self, where: bytes | str, *, timeout_s: float | None = None) -> Peer:
        """Connect to another engine, or reuse the existing connection.

        Args:
            where: The descriptor of the other engine or of one of its regions, or its
                `HOST:PORT`. For an address, both engines must have the same shared secret.
            timeout_s: How long to wait, in seconds. The default is the engine's timeout.

        Returns:
            The connected peer.

        Raises:
            StaleHandleError: The descriptor's engine has ended, restarted or is unreachable.
            PeerLostError: Nothing listens at the address.
            WaitTimeoutError: The peer did not reply in time.
            UsageError: `where` is malformed, the program at the address is not an engine with
                the same secret, or this engine is closed.
        """
        peer: Peer = self.start_connect(where, timeout_s=timeout_s).wait()
        return peer

    def start_connect(self, where: bytes | str, *, timeout_s: float | None = None) -> Work:
        """Start `connect` in the background.

        Args:
            where: As for `connect`.
            timeout_s: As for `connect`.

        Returns:
            A handle whose `wait` returns the `Peer`, or raises what `connect` raises. Cancelling
            it ends only the wait, because other calls may share the connection.

        Raises:
            UsageError: `where` is malformed, or this engine is closed.
        """
        self._check_open()
        return self._connector.start_connect(where, timeout_s)

    def peers(self) -> list[Peer]:
        """List the engine's outgoing connections.

        Returns:
            The peers that this engine has connected to, and that are still connected.
        """
        return [peer for peer in self._connector.peers() if peer.is_connected]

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
        """Start copying blocks from a peer's region into local memory.

        The offsets and `nbytes` are integers or arrays of integers, and broadcast against each
        other. Blocks move in any order, so their targets must not overlap.

        Args:
            local: A `Region`, or any contiguous array, tensor or device buffer.
            local_offsets: Where each block starts in `local`, in bytes.
            remote: The peer's region, from `open` or `Peer.open`.
            remote_offsets: Where each block starts in `remote`, in bytes.
            nbytes: The length of each block, in bytes.
            notify: A message for the peer's inbox, of at most 256 KiB. It is sent after all the
                bytes have moved, and never if the transfer fails.
            timeout_s: The transfer fails after this many seconds. The default is the engine's
                timeout.

        Returns:
            The handle of the transfer. Errors that come from the peer are raised by its `wait`.

        Raises:
            UsageError: A block lies outside its region, the target is read-only, or a region is
                closed. No byte has moved.
            QueueFullError: Too many transfers are already waiting.
            AbortedError: This process has closed the connection.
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
        """Start copying blocks from local memory into a peer's region.

        The offsets and `nbytes` are integers or arrays of integers, and broadcast against each
        other. Blocks move in any order, so their targets must not overlap.

        Args:
            local: A `Region`, or any contiguous array, tensor or device buffer.
            local_offsets: Where each block starts in `local`, in bytes.
            remote: The peer's region, from `open` or `Peer.open`.
            remote_offsets: Where each block starts in `remote`, in bytes.
            nbytes: The length of each block, in bytes.
            notify: A message for the peer's inbox, of at most 256 KiB. It is sent after all the
                bytes have moved, and never if the transfer fails.
            timeout_s: The transfer fails after this many seconds. The default is the engine's
                timeout.

        Returns:
            The handle of the transfer. Errors that come from the peer are raised by its `wait`.

        Raises:
            UsageError: A block lies outside its region, the target is read-only, or a region is
                closed. No byte has moved.
            QueueFullError: Too many transfers are already waiting.
            AbortedError: This process has closed the connection.
        """
        is_plain = notify is None and timeout_s is None
        if is_plain and copy_one(local, local_offsets, remote, remote_offsets, nbytes, True):
            return FINISHED
        prepared = self.prepare_write(local, local_offsets, remote, remote_offsets, nbytes)
        return prepared.post(notify=notify, timeout_s=timeout_s)

    def prepare_read(
        self, local: Any, local_offsets: Any, remote: RemoteRegion, remote_offsets: Any, nbytes: Any
    ) -> PreparedTransfer:
        """Check the blocks of a `read` once, to start it later.

        Args:
            local: A `Region`, or any contiguous array, tensor or device buffer.
            local_offsets: Where each block starts in `local`, in bytes.
            remote: The peer's region, from `open` or `Peer.open`.
            remote_offsets: Where each block starts in `remote`, in bytes.
            nbytes: The length of each block, in bytes.

        Returns:
            An object whose `post` starts the transfer, any number of times.

        Raises:
            UsageError: A block lies outside its region, the target is read-only, or `local` is a
                closed region.
        """
        blocks = local, local_offsets, remote, remote_offsets, nbytes
        return PreparedTransfer(self._copier, False, *blocks)

    def prepare_write(
        self, local: Any, local_offsets: Any, remote: RemoteRegion, remote_offsets: Any, nbytes: Any
    ) -> PreparedTransfer:
        """Check the blocks of a `write` once, to start it later.

        Args:
            local: A `Region`, or any contiguous array, tensor or device buffer.
            local_offsets: Where each block starts in `local`, in bytes.
            remote: The peer's region, from `open` or `Peer.open`.
            remote_offsets: Where each block starts in `remote`, in bytes.
            nbytes: The length of each block, in bytes.

        Returns:
            An object whose `post` starts the transfer, any number of times.

        Raises:
            UsageError: A block lies outside its region, the target is read-only, or `local` is a
                closed region.
        """
        blocks = local, local_offsets, remote, remote_offsets, nbytes
        return PreparedTransfer(self._copier, True, *blocks)

    def receive(self, timeout_s: float | None = None) -> Notification:
        """Take a notification from the inbox, and wait for one if it is empty.

        Args:
            timeout_s: How long to wait, in seconds; 0 does not wait. The default is the engine's
                timeout.

        Returns:
            The oldest unread notification.

        Raises:
            WaitTimeoutError: No notification arrived in time.
            AbortedError: The engine is closed, and its inbox is empty.
        """
        return self._inbox.take(0 if timeout_s == 0 else self._context.timeout(timeout_s))

    async def receive_async(self) -> Notification:
        """Like `receive`, in a coroutine and with no timeout. Cancelling loses no notification.

        Returns:
            The oldest unread notification.

        Raises:
            AbortedError: The engine is closed, and its inbox is empty.
        """
        while True:
            await self._inbox.arrival()
            with suppress(WaitTimeoutError):  # another receiver was faster
                return self._inbox.take(0)

    def notifications(self) -> list[Notification]:
        """Empty the inbox. Never blocks.

        Returns:
            All unread notifications, oldest first.
        """
        return self._inbox.take_all()

    def close(self, timeout_s: float | None = None) -> None:
        """Fail all pending operations, and close every connection and region. Idempotent.

        Args:
            timeout_s: How long to wait for each region's writers, in seconds. The default is the
                engine's timeout.

        Raises:
            WaitTimeoutError: A peer is stalled in a write to a region. Call `close` again.
        """
        timeout_s = self._context.timeout(timeout_s)
        if os.getpid() != self._pid:
            return
        if is_interrupting():  # the rest may come later, but the memory must be safe now
            for region in list(self._regions):
                region.close(timeout_s)
        self._close(timeout_s)

    @signal_safe
    def _close(self, timeout_s: float) -> None:
        with self._lock:
            was_open = _open_engines.pop(self, None) is not None
            regions = list(self._regions)
        if was_open:
            self._connector.close()
            self._watchdog.close()
            self._server.close()
            self._inbox.close()
        for region in regions:
            stop_access(region)
        if was_open:
            self._copier.close()
            end_context(self._zmq_context)
        for region in regions:
            region.close(timeout_s)

    def _check_open(self) -> None:
        if self not in _open_engines:
            raise UsageError(CLOSED if os.getpid() == self._pid else INHERITED)

    def _forget_region(self, region: Region) -> None:
        with self._lock:
            self._server.remove(registration_of(region))
            self._regions.discard(region)

    def _check(self) -> bool:
        self._server.handle_requests()
        return self._connector.check()


@atexit.register
def _close_all() -> None:
    for engine in list(_open_engines):
        with suppress(WaitTimeoutError):
            engine.close(_EXIT_TIMEOUT_S)


@after_fork
def _reset_after_fork() -> None:
    if _open_engines:
        disown_sockets([address for address, _ in _open_engines.values()])
    for _, connector in _open_engines.values():
        for peer in connector.peers():
            connection_of(peer).reset_after_fork()
    _open_engines.clear()
