"""The listening side of an engine: it serves peers without any call by the application.

The native core serves reads and writes by itself. This module handles the control messages.
"""

import hmac
import secrets
from typing import Any

from hixl._native import EngineServer, Signal
from hixl.base.settings import Settings
from hixl.engine.inbox import Inbox, Notification
from hixl.engine.local_peer import CANARY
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
from hixl.engine.registration import Registration
from hixl.engine.windows import DEREGISTERED
from hixl.errors import HixlError, StaleHandleError, UsageError
from hixl.memory.device import current_exporter
from hixl.trace.recorder import current_recorder
from hixl.transport.addresses import Address
from hixl.transport.network import Network

_LINGER_S = 1.0  # time to send the acknowledgement of a peer's last notification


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
        """`signal` is raised when `handle_requests` has a request to handle."""
        self._regions: dict[int, Registration] = {}
        self._named: dict[str, Registration] = {}
        self._inbox = inbox
        exporter = current_exporter().address() if settings.transport == "auto" else ""
        canary, process = (CANARY.ctypes.data, CANARY.tobytes()), current_recorder().process
        self._welcome = Welcome(
            name, settings.server_id, exporter, *canary, process.job, process.rank
        )
        transport = network.transport(MAX_PAYLOAD_BYTES, detects_cuts=True)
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

    def add(self, region: Registration) -> None:
        assert region.window is not None
        self._regions[region.token] = region
        self._native.add(region.token, region.window, region.description.writable)
        if region.name:
            self._named[region.name] = region

    def remove(self, region: Registration) -> None:
        self._native.remove(region.token)
        region.window = None  # only now, because the native server does not keep it alive
        self._regions.pop(region.token, None)
        if self._named.get(region.name) is region:
            del self._named[region.name]

    def handle_requests(self) -> None:
        for connection, serial, data in self._native.take_controls():
            try:
                reply = self._handle(CODEC.decode(data))
            except (HixlError, ValueError) as error:
                reply = Refused(type(error).__name__, str(error))
            self._native.reply(connection, serial, CODEC.encode(reply))

    def close(self) -> None:
        self._native.close(_LINGER_S)

    def _handle(self, request: Any) -> Any:
        match request:
            case Notify(key, sender, descriptor, message):
                self._check_key(key)
                if len(sender) > MAX_NAME_LENGTH or len(message) > MAX_NOTIFICATION_BYTES:
                    raise UsageError("the notification is too long")
                descriptor = Descriptor.decode(descriptor).encode()
                self._inbox.put(Notification(sender, message, descriptor))
                return Accepted()
            case Describe(key, token, name):
                self._check_key(key)
                if region := self._regions.get(token) if token else self._named.get(name):
                    return region.description
                unknown = f"it has no region named {name[:MAX_NAME_LENGTH]!r}"
                raise StaleHandleError(DEREGISTERED if token else unknown)
            case Hello(key):
                self._check_key(key)
                return self._welcome
        raise UsageError("the message is not a request")

    def _check_key(self, key: bytes) -> None:
        if not any(hmac.compare_digest(key, known) for known in self._keys):
            raise StaleHandleError("it has restarted since, or has another secret")
