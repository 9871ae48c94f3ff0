"""Another engine as this one sees it, and the regions opened there."""

import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from hixl._native import EngineClient, Entry, Signal, Window
from hixl.base.closable import Closable
from hixl.base.settings import Settings, parse_seconds
from hixl.engine.link import Link
from hixl.engine.messages import (
    MAX_NAME_LENGTH,
    MAX_NOTIFICATION_BYTES,
    Accepted,
    Describe,
    Described,
    Hello,
    Notify,
    Welcome,
)
from hixl.engine.neighbour import Neighbour
from hixl.engine.region import REMOTE_CLOSED, open_gate, wait_until
from hixl.engine.transfer import Transfer
from hixl.errors import AbortedError, HixlError, PeerLostError, StaleHandleError, UsageError
from hixl.trace.injector import current_injector
from hixl.trace.recorder import current_recorder
from hixl.trace.records import MAX_RANKS, PATHS, Kind
from hixl.transport.addresses import Address
from hixl.transport.network import Network

_log = logging.getLogger("hixl")


class Home(NamedTuple):
    """What a peer needs of the engine that connects to it."""

    name: str
    descriptor: bytes
    settings: Settings
    client: EngineClient
    signal: Signal
    forget: Callable[["Peer"], None]

    def timeout(self, timeout_s: float | None) -> float:
        return self.settings.timeout_s if timeout_s is None else parse_seconds(timeout_s)


def as_name(name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise UsageError(f"a name has 1 to {MAX_NAME_LENGTH} printable characters, unlike {name!r}")
    return name


def as_message(message: bytes | str) -> bytes:
    if not isinstance(message, str | bytes | bytearray | memoryview):
        raise UsageError(f"a notification is bytes or text, not {type(message).__name__}")
    data = message.encode(errors="replace") if isinstance(message, str) else bytes(message)
    if len(data) > MAX_NOTIFICATION_BYTES:
        raise UsageError(f"a notification holds {MAX_NOTIFICATION_BYTES} bytes, not {len(data)}")
    return data


class Peer(Closable):
    """A link to another engine; get it from `Engine.connect` or `RemoteRegion.peer`."""

    def __init__(self, home: Home, network: Network, address: Address, key: bytes) -> None:
        self.name = ""  # until it has answered
        self.address = str(address)
        self._rank = -1  # if it is of this process's job
        self._home, self._key, self._pid = home, key, os.getpid()
        self._lock = threading.RLock()  # a signal handler may close the peer
        self._regions: weakref.WeakSet[RemoteRegion] = weakref.WeakSet()
        self._welcome: Welcome | None = None
        self._neighbour: Neighbour | None = None
        self._has_looked = False  # for the neighbour
        self._link = Link(home.client, home.signal, network, address, self._on_failed)

    def __repr__(self) -> str:
        state = "connected" if self.is_connected else "disconnected"
        return f"<hixl.Peer {self.name!r} at {self.address}, {state}>"

    @property
    def is_connected(self) -> bool:
        return self._welcome is not None and self._link.failure is None

    def open(self, name: str, *, timeout_s: float | None = None) -> "RemoteRegion":
        """The region that the peer last registered under `name`."""
        return self._open(0, as_name(name), self._home.timeout(timeout_s))

    def notify(self, message: bytes | str, *, timeout_s: float | None = None) -> Transfer:
        """Put a message in the peer's inbox, after all that were given to this method before."""
        self._check_process()
        home, data = self._home, as_message(message)
        notify = Notify(self._key, home.name, home.descriptor, data)
        return self._link.ask(notify, Accepted, home.timeout(timeout_s), keeps_answer=False)

    def close(self) -> None:
        """Fail what is pending, and close the regions opened here. Twice is harmless."""
        if os.getpid() == self._pid:
            self._link.fail(AbortedError(f"the link to {self._link.peer} has been closed"))

    def _greet(self, timeout_s: float) -> Transfer:
        return self._link.ask(Hello(self._key), Welcome, timeout_s)

    def _meet(self, welcome: Welcome) -> None:
        self.name, self._welcome = welcome.name, welcome
        self._link.peer = f"engine {welcome.name!r}"
        if welcome.job == current_recorder().process.job and 0 <= welcome.rank < MAX_RANKS:
            self._rank = welcome.rank

    def _open(self, token: int, name: str, timeout_s: float) -> "RemoteRegion":
        self._check_process()
        describe = Describe(self._key, token, name)
        described: Described = self._link.ask(describe, Described, timeout_s).wait()
        neighbour = self._find_neighbour(timeout_s)
        window = neighbour.window(described, timeout_s) if neighbour else None
        region = RemoteRegion(self, described, window)
        with self._lock:
            self._regions.add(region)
        if self._link.failure is not None:
            raise self._link.error()
        _log.debug("hixl: opened %r", region)
        return region

    def _find_neighbour(self, timeout_s: float) -> Neighbour | None:
        assert self._welcome is not None
        if not self._has_looked:
            found = Neighbour.find(self._welcome, self._home.settings, timeout_s)
            with self._lock:
                if not self._has_looked:
                    self._neighbour, self._has_looked = found, True
        return self._neighbour

    def _on_failed(self) -> None:
        self._home.forget(self)
        with self._lock:
            regions, self._neighbour, self._has_looked = list(self._regions), None, True
        for region in regions:
            region._shut()

    def _disown(self) -> None:
        """In a forked child, which must not count itself into its parent's gates."""
        for region in self._regions:
            region._remote_window = None

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError("this engine is the parent process's; make a new one")


class RemoteRegion(Closable):
    """A peer's region. Its `path` is "mapped", "process_vm" or "zmq"."""

    def __init__(self, peer: Peer, described: Described, window: Window | None) -> None:
        self.peer = peer
        self.nbytes = window.nbytes if window else described.nbytes
        self.writable = window.writable if window else described.writable
        self.path = "zmq" if not window else "mapped" if described.memory_token else "process_vm"
        self._token, self._closed = described.token, False
        self._gate = open_gate()  # for transfers over the network
        self._remote_window = window  # native/engine/bind_transfer.cpp reads this
        self._recorder, self._injector = current_recorder(), current_injector()
        if window is not None and self._injector is None:
            window.trace_as(self._entry(False, 0), self._entry(True, 0))

    def __repr__(self) -> str:
        return f"<hixl.RemoteRegion of {self.nbytes} bytes at {self.peer.name!r}, by {self.path}>"

    def close(self) -> None:
        """Let go of it. Transfers under way fail. Twice is harmless."""
        self._closed = True
        if window := self._shut():
            wait_until(window.gate.is_idle, self.peer._home.settings.timeout_s)

    def __reduce__(self) -> Any:
        raise UsageError("a remote region cannot be pickled; send the descriptor, and open that")

    def _entry(self, writes: bool, nbytes: int, is_background: bool = False) -> Entry:
        return self._recorder.ring.entry(
            Kind.WRITE if writes else Kind.READ,
            self._recorder.name("write" if writes else "read"),
            path=PATHS.index(self.path),
            peer=self.peer._rank,
            nbytes=nbytes,
            detail=self._recorder.name(self.peer.name),
            is_background=is_background,
        )

    def _shut(self) -> Window | None:
        self._gate.shut()
        window, self._remote_window = self._remote_window, None
        if window is not None:
            window.gate.shut()
        return window

    def _why_unusable(self) -> HixlError:
        link, neighbour = self.peer._link, self.peer._neighbour
        if self._closed:
            return UsageError(REMOTE_CLOSED)
        if link.failure is not None:
            return link.error()
        if neighbour is not None and neighbour.owner.is_gone():
            return PeerLostError(f"{link.peer} has died")
        return StaleHandleError(f"the region is stale: {link.peer} has deregistered it")
