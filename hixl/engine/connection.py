"""The state behind a `Peer` and a `RemoteRegion`."""

import logging
import os
import weakref
from collections.abc import Callable
from typing import NamedTuple

from hixl._native import EngineClient, Entry, Signal, Window
from hixl.base.locks import new_lock
from hixl.base.settings import Settings, parse_seconds
from hixl.engine.link import Link
from hixl.engine.local_peer import LocalPeer
from hixl.engine.messages import Accepted, Describe, Described, Hello, Notify, Welcome, as_message
from hixl.engine.transfer import Transfer
from hixl.engine.windows import REMOTE_CLOSED, open_gate, wait_until
from hixl.errors import AbortedError, HixlError, PeerLostError, StaleHandleError, UsageError
from hixl.trace.injector import current_injector
from hixl.trace.recorder import current_recorder
from hixl.trace.records import MAX_RANKS, PATHS, Kind
from hixl.transport.addresses import Address
from hixl.transport.network import Network

INHERITED = "this engine belongs to the parent process; create a new one after fork"

_log = logging.getLogger("hixl")


class EngineContext(NamedTuple):
    """What all the outgoing connections of one engine share."""

    name: str
    descriptor: bytes
    settings: Settings
    client: EngineClient
    signal: Signal  # wakes the engine's watchdog

    def timeout(self, timeout_s: float | None) -> float:
        return self.settings.timeout_s if timeout_s is None else parse_seconds(timeout_s)


class Connection:
    """An outgoing connection to another engine, and the regions that were opened through it."""

    def __init__(
        self,
        engine: EngineContext,
        network: Network,
        address: Address,
        key: bytes,
        on_failed: Callable[["Connection"], None],
    ) -> None:
        self.engine, self.address = engine, address
        self.name = ""  # of the other engine, known after the handshake
        self.rank = -1  # of the other process, if it is in the same job
        self.welcome: Welcome | None = None
        self.local_peer: LocalPeer | None = None
        self._has_probed = False  # whether the other engine is a local peer
        self._key, self._on_failed, self._pid = key, on_failed, os.getpid()
        self._lock = new_lock()
        self._regions: weakref.WeakSet[OpenedRegion] = weakref.WeakSet()
        self.link = Link(engine.client, engine.signal, network, address, self._release_regions)

    def start_handshake(self, timeout_s: float) -> Transfer:
        return self.link.request(Hello(self._key), Welcome, timeout_s)

    def finish_handshake(self, welcome: Welcome) -> None:
        self.name, self.welcome = welcome.name, welcome
        self.link.peer = f"engine {welcome.name!r}"
        if welcome.job == current_recorder().process.job and 0 <= welcome.rank < MAX_RANKS:
            self.rank = welcome.rank

    def notify(self, message: bytes | str, timeout_s: float | None) -> Transfer:
        if os.getpid() != self._pid:
            raise UsageError(INHERITED)
        engine = self.engine
        notify = Notify(self._key, engine.name, engine.descriptor, as_message(message))
        return self.link.request(notify, Accepted, engine.timeout(timeout_s), keeps_reply=False)

    def open(self, token: int, name: str, timeout_s: float | None) -> "OpenedRegion":
        """Open a region by its token, or if that is 0, by its name."""
        self.check_process()
        timeout_s, describe = self.engine.timeout(timeout_s), Describe(self._key, token, name)
        described: Described = self.link.request(describe, Described, timeout_s).wait()
        local_peer = self._find_local_peer(timeout_s)
        window = local_peer.window(described, timeout_s) if local_peer else None
        region = OpenedRegion(self, described, window)
        with self._lock:
            self._regions.add(region)
        if self.link.failure is not None:
            raise self.link.error()
        _log.debug("hixl: opened %d bytes of %s by %s", region.nbytes, self.link.peer, region.path)
        return region

    def close(self) -> None:
        if os.getpid() == self._pid:
            self.link.fail(AbortedError(f"the connection to {self.link.peer} has been closed"))

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError(INHERITED)

    def reset_after_fork(self) -> None:
        """A forked child must not count itself as a writer in its parent's gates."""
        for region in self._regions:
            region.drop_window()

    def _find_local_peer(self, timeout_s: float) -> LocalPeer | None:
        assert self.welcome is not None
        if not self._has_probed:
            found = LocalPeer.find(self.welcome, self.engine.settings, timeout_s)
            with self._lock:
                if not self._has_probed:
                    self.local_peer, self._has_probed = found, True
        return self.local_peer

    def _release_regions(self) -> None:
        self._on_failed(self)
        with self._lock:
            regions, self.local_peer, self._has_probed = list(self._regions), None, True
        for region in regions:
            region.stop_access()


class OpenedRegion:
    """This process's access to one region of a peer."""

    def __init__(self, connection: Connection, described: Described, window: Window | None) -> None:
        self.connection, self.token = connection, described.token
        self.nbytes = window.nbytes if window else described.nbytes
        self.writable = window.writable if window else described.writable
        self.path = "zmq" if not window else "mapped" if described.memory_token else "process_vm"
        self.is_closed = False
        self.gate = open_gate()  # for transfers over the network
        self.window = window  # for transfers that this process copies by itself
        # Tells the `RemoteRegion`, which holds the window too. It is weak to avoid a cycle.
        self.on_window_dropped: weakref.WeakMethod[Callable[[], None]] | None = None
        self.recorder, self.injector = current_recorder(), current_injector()
        if window is not None and self.injector is None:  # this enables the native `copy_one`
            window.trace_as(self.trace_entry(False, 0), self.trace_entry(True, 0))

    def trace_entry(self, writes: bool, nbytes: int, is_background: bool = False) -> Entry:
        return self.recorder.ring.entry(
            Kind.WRITE if writes else Kind.READ,
            self.recorder.name("write" if writes else "read"),
            path=PATHS.index(self.path),
            peer=self.connection.rank,
            nbytes=nbytes,
            detail=self.recorder.name(self.connection.name),
            is_background=is_background,
        )

    def close(self) -> None:
        self.is_closed = True
        if window := self.stop_access():
            wait_until(window.gate.is_idle, self.connection.engine.settings.timeout_s)

    def stop_access(self) -> Window | None:
        """Make running and future transfers fail. Returns the window, if there was one."""
        self.gate.shut()
        if (window := self.drop_window()) is not None:
            window.gate.shut()
        return window

    def drop_window(self) -> Window | None:
        window, self.window = self.window, None
        if self.on_window_dropped and (callback := self.on_window_dropped()):
            callback()
        return window

    def why_unusable(self) -> HixlError:
        link, local_peer = self.connection.link, self.connection.local_peer
        if self.is_closed:
            return UsageError(REMOTE_CLOSED)
        if link.failure is not None:
            return link.error()
        if local_peer is not None and local_peer.owner.is_gone():
            return PeerLostError(f"{link.peer} has died")
        return StaleHandleError(f"the region is stale: {link.peer} has deregistered it")
