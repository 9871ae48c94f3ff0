"""The owner's side of sharing: a thread that hands out descriptors to holders of a token."""

import os
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from hixl.base.codec import DecodeError
from hixl.base.segment import Segment
from hixl.errors import UsageError
from hixl.memory.protocol import (
    ADDRESS_PREFIX,
    CODEC,
    MAX_MESSAGE_BYTES,
    Close,
    Open,
    Opened,
    Stale,
)
from hixl.transport import unix


class Grant(NamedTuple):
    """What a token opens. `pin` is kept alive for as long as an importer holds the grant."""

    segment: Segment
    writable: bool
    offset: int = 0
    nbytes: int = 0
    pin: object = None


class Exporter:
    def __init__(self) -> None:
        self._grants: dict[int, Grant | Callable[[], Grant | None]] = {}
        self._held: dict[socket.socket, dict[int, object]] = {}  # pins, by importer and hold
        self._listener: socket.socket | None = None
        self._address = ADDRESS_PREFIX + secrets.token_hex(12)
        self._start_lock = threading.Lock()

    def grant(self, grant: Grant | Callable[[], Grant | None], token: int | None = None) -> int:
        """A function is called for each importer, to make it a grant of its own."""
        token = token or secrets.randbits(64)
        self._grants[token] = grant
        return token

    def revoke(self, token: int) -> None:
        """Refuse further opens. Those who have opened it keep what they have."""
        self._grants.pop(token, None)

    def segment(self, segment_id: int) -> Segment:
        """One of the device's, which are granted under their own ids."""
        if not isinstance(grant := self._grants.get(segment_id), Grant):
            raise UsageError("this memory is the parent process's; open a handle of it instead")
        return grant.segment

    def address(self) -> str:
        """Where importers connect. The first call starts the service."""
        with self._start_lock:
            if self._listener is None:
                listener = unix.listen("\0" + self._address)
                selector = selectors.PollSelector()
                selector.register(listener, selectors.EVENT_READ)
                self._listener = listener
                threading.Thread(
                    target=self._serve, args=(listener, selector), name="hixl-exporter", daemon=True
                ).start()
        return self._address

    def _serve(self, listener: socket.socket, selector: selectors.BaseSelector) -> None:
        while True:
            for key, _ in selector.select():
                if key.fileobj is listener:
                    self._admit(listener, selector)
                elif not self._answer(key.data):
                    selector.unregister(key.data)
                    del self._held[key.data]
                    key.data.close()

    def _admit(self, listener: socket.socket, selector: selectors.BaseSelector) -> None:
        try:
            importer = unix.accept(listener)
        except OSError:  # out of descriptors: the importer stays queued until one is free
            time.sleep(0.05)
            return
        if importer is not None:
            importer.setblocking(False)
            self._held[importer] = {}
            selector.register(importer, selectors.EVENT_READ, importer)

    def _answer(self, importer: socket.socket) -> bool:
        """Returns whether the connection goes on."""
        held = self._held[importer]
        try:
            match CODEC.decode(importer.recv(MAX_MESSAGE_BYTES)):
                case Open(token, hold):
                    known = self._grants.get(token)
                    if grant := known() if callable(known) else known:
                        held[hold] = grant.pin
                        _send_grant(importer, grant, hold)
                    else:
                        importer.send(CODEC.encode(Stale(hold)))
                case Close(hold):
                    held.pop(hold, None)
                case _:
                    return False
        except (OSError, DecodeError):
            return False
        return True


def _send_grant(importer: socket.socket, grant: Grant, hold: int) -> None:
    try:
        fd = grant.segment.reopen(grant.writable)
    except OSError:
        # Out of descriptors. Hanging up would unpin all that this importer holds.
        fd = None
    reply = Opened(grant.segment.id, grant.offset, grant.nbytes, grant.writable, hold)
    try:
        socket.send_fds(importer, [CODEC.encode(reply)], [] if fd is None else [fd])
    finally:
        if fd is not None:
            os.close(fd)
