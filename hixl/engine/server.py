"""The listening side of an engine: it answers peers, so that the application need not.

The native core serves reads and writes by itself. Control messages are answered here.
"""

import hmac
import secrets
from typing import Any

from hixl._native import EngineServer, Signal, Window
from hixl.base.settings import Settings
from hixl.engine.inbox import Inbox, Notification
from hixl.engine.messages import (
    CODEC,
    MAX_NAME_LENGTH,
    MAX_NOTIFICATION_BYTES,
    MAX_PAYLOAD_BYTES,
    Accepted,
    Describe,
    Descriptor,
    Hello,
    Notify,
    Refused,
    Welcome,
)
from hixl.engine.neighbour import CANARY
from hixl.engine.region import DEREGISTERED, Region
from hixl.errors import HixlError, StaleHandleError, UsageError
from hixl.memory.device import current_exporter
from hixl.trace.recorder import current_recorder
from hixl.transport.addresses import Address
from hixl.transport.network import Network

_LINGER_S = 1.0  # a peer may still be waiting to hear that its last notification arrived


class Server:
    def __init__(
        self,
        name: str,
        address: Address,
        network: Network,
        settings: Settings,
        inbox: Inbox,
        signal: Signal,
    ) -> None:
        """`signal` is raised when `answer_controls` has something to do."""
        self.regions: dict[int, Region] = {}
        self._named: dict[str, Region] = {}
        self._windows: dict[int, Window] = {}  # kept alive for the core
        self._inbox = inbox
        exporter = current_exporter().address() if settings.transport == "auto" else ""
        canary, process = (CANARY.ctypes.data, CANARY.tobytes()), current_recorder().process
        self._welcome = Welcome(
            name, settings.server_id, exporter, *canary, process.job, process.rank
        )
        transport = network.transport(MAX_PAYLOAD_BYTES, notices_cuts=True)
        try:
            listener = transport.listen(*address)
        except OSError as error:
            raise UsageError(f"cannot listen on {address}: {error.strerror}") from None
        address = Address(address.ip, listener.port)
        self._native = EngineServer(transport, listener, signal)
        self.descriptor = Descriptor(*address, secrets.token_bytes(16))
        self._keys = [self.descriptor.key]
        if settings.secret:
            self._keys.append(network.token("engine", address))

    def add(self, region: Region, name: str) -> None:
        assert region._local_window is not None
        self.regions[region._token], self._windows[region._token] = region, region._local_window
        self._native.add(region._token, region._local_window, region.writable)
        if name:
            self._named[name] = region

    def remove(self, region: Region, name: str) -> None:
        self._native.remove(region._token)
        self._windows.pop(region._token, None)
        self.regions.pop(region._token, None)
        if self._named.get(name) is region:
            del self._named[name]

    def last_served(self, region: Region) -> float:
        """When the network last carried some of it, by `time.monotonic`; 0 if never."""
        return self._native.last_served(region._token)

    def answer_controls(self) -> None:
        for connection, serial, data in self._native.take_controls():
            try:
                answer = self._answer(CODEC.decode(data))
            except (HixlError, ValueError) as error:
                answer = Refused(type(error).__name__, str(error))
            self._native.answer(connection, serial, CODEC.encode(answer))

    def close(self) -> None:
        self._native.close(_LINGER_S)

    def _answer(self, request: Any) -> Any:
        match request:
            case Notify(key, sender, descriptor, message):
                self._admit(key)
                if len(sender) > MAX_NAME_LENGTH or len(message) > MAX_NOTIFICATION_BYTES:
                    raise UsageError("the notification is too long")
                descriptor = Descriptor.decode(descriptor).encode()
                self._inbox.put(Notification(sender, message, descriptor))
                return Accepted()
            case Describe(key, token, name):
                self._admit(key)
                if region := self.regions.get(token) if token else self._named.get(name):
                    return region._describe()
                unknown = f"it has no region named {name[:MAX_NAME_LENGTH]!r}"
                raise StaleHandleError(DEREGISTERED if token else unknown)
            case Hello(key):
                self._admit(key)
                return self._welcome
        raise UsageError("the message is not a request")

    def _admit(self, key: bytes) -> None:
        if not any(hmac.compare_digest(key, known) for known in self._keys):
            raise StaleHandleError("it has restarted since, or has another secret")
