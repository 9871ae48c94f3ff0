"""The listening side of an engine: it answers peers, so that the application need not."""

import hmac
import secrets
import time
from typing import Any

import zmq

from hixl._native import BATCH_BYTES, Window
from hixl.addresses import Address
from hixl.engine.inbox import Inbox, Notification
from hixl.engine.messages import (
    MAX_FRAME_BYTES,
    MAX_NAME_LENGTH,
    MAX_NOTIFICATION_BYTES,
    MAX_UNANSWERED,
    PROTOCOL,
    Accepted,
    Data,
    Describe,
    Descriptor,
    Hello,
    Notify,
    Read,
    Refused,
    Welcome,
    Write,
)
from hixl.engine.neighbour import CANARY
from hixl.engine.region import Region
from hixl.errors import HixlError, StaleHandleError, UsageError
from hixl.memory.device import current_exporter
from hixl.network import Network, receive_frames, send_frames
from hixl.settings import Settings
from hixl.trace.recorder import current_recorder

_LINGER_MS = 1000  # a peer may still be waiting to hear that its last notification arrived
_DEREGISTERED = "the region is stale: it has been deregistered"


class Server:
    def __init__(
        self, name: str, address: Address, network: Network, settings: Settings, inbox: Inbox
    ) -> None:
        self.regions: dict[int, Region] = {}
        self.named: dict[str, Region] = {}
        self._inbox = inbox
        self._staging = memoryview(bytearray(BATCH_BYTES))
        exporter = current_exporter().address() if settings.transport == "auto" else ""
        canary, process = (CANARY.ctypes.data, CANARY.tobytes()), current_recorder().process
        self._welcome = Welcome(
            0, name, settings.server_id, exporter, *canary, process.job, process.rank
        )
        # High-water marks are approximate, so leave room. Past one, a ROUTER drops its answers;
        # past the other, it stops reading heartbeats, and hangs up on a peer that is well.
        limits = {"sndhwm": 4 * MAX_UNANSWERED, "rcvhwm": 4 * MAX_UNANSWERED, "linger": _LINGER_MS}
        self.socket = network.socket(zmq.ROUTER, MAX_FRAME_BYTES, **limits, **network.heartbeats())
        try:
            address = network.listen(self.socket, address)
        except zmq.ZMQError as error:
            self.socket.close()
            raise UsageError(
                f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}"
            ) from None
        self.descriptor = Descriptor(*address, secrets.token_bytes(16))
        self._keys = [self.descriptor.key]
        if settings.secret:
            self._keys.append(network.token("engine", address))

    def answer_one(self) -> None:
        route, header, *frames = receive_frames(self.socket)
        serial = -1
        try:
            request = PROTOCOL.decode(header)
            serial = getattr(request, "serial", -1)
            answer, *data = self._answer(request, frames)
        except (HixlError, ValueError) as error:
            answer, data = Refused(serial, type(error).__name__, str(error)), []
        send_frames(self.socket, route, PROTOCOL.encode(answer), *data)

    def _answer(self, request: Any, frames: list[memoryview]) -> list[Any]:
        match request, frames:
            case Read(serial, token, spans), []:
                nbytes = _unless_shut(self._window(token, False).pack(spans, self._staging))
                return [Data(serial), self._staging[:nbytes]]
            case Write(serial, token, spans), [data]:
                _unless_shut(self._window(token, True).unpack(spans, data))
                return [Accepted(serial)]
            case Notify(serial, key, sender, descriptor, message), []:
                self._admit(key)
                if len(sender) > MAX_NAME_LENGTH or len(message) > MAX_NOTIFICATION_BYTES:
                    raise UsageError("the notification is too long")
                descriptor = Descriptor.decode(descriptor).encode()
                self._inbox.put(Notification(sender, message, descriptor))
                return [Accepted(serial)]
            case Describe(serial, key, token, name), []:
                self._admit(key)
                if region := self.regions.get(token) if token else self.named.get(name):
                    return [region._describe(serial)]
                unknown = f"it has no region named {name[:MAX_NAME_LENGTH]!r}"
                raise StaleHandleError(_DEREGISTERED if token else unknown)
            case Hello(serial, key), []:
                self._admit(key)
                return [self._welcome._replace(serial=serial)]
        raise UsageError("the message is not a request")

    def _admit(self, key: bytes) -> None:
        if not any(hmac.compare_digest(key, known) for known in self._keys):
            raise StaleHandleError("it has restarted since, or has another secret")

    def _window(self, token: int, writes: bool) -> Window:
        region = self.regions.get(token)
        if region is None or (window := region._local_window) is None:
            raise StaleHandleError(_DEREGISTERED)
        if writes and not region.writable:
            raise UsageError("the region is read-only")
        region._served_at = time.monotonic()
        return window


def _unless_shut(nbytes: int) -> int:
    if nbytes < 0:
        raise StaleHandleError(_DEREGISTERED)
    return nbytes
