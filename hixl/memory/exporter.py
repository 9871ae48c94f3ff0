"""The owner's side of shared buffers: it sends a segment's descriptor to whoever has a token."""

import secrets
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from hixl import rpc
from hixl.base.segment import Segment
from hixl.errors import HixlError, StaleHandleError, UsageError
from hixl.memory.protocol import ADDRESS_PREFIX, Close, Open, Opened
from hixl.transport import unix


class Grant(NamedTuple):
    """The memory that a token opens. `pin` is kept alive while an importer has it open."""

    segment: Segment
    writable: bool
    offset: int = 0
    nbytes: int = 0
    pin: object = None


class Exporter:
    def __init__(self) -> None:
        self._grants: dict[int, Grant | Callable[[], Grant | None]] = {}
        self._pins: defaultdict[rpc.Connection, dict[int, object]] = defaultdict(dict)
        self._address = ""
        self._start_lock = threading.Lock()

    def grant(self, grant: Grant | Callable[[], Grant | None], token: int | None = None) -> int:
        """Return the token. If `grant` is a function, it makes a new grant for each importer."""
        token = token or secrets.randbits(64)
        self._grants[token] = grant
        return token

    def revoke(self, token: int) -> None:
        """Refuse further opens. Importers that have opened the token keep their memory."""
        self._grants.pop(token, None)

    def segment(self, segment_id: int) -> Segment:
        """Return one of the device's segments. Each is granted with its id as the token."""
        if not isinstance(grant := self._grants.get(segment_id), Grant):
            raise UsageError("this memory is the parent process's; open a handle of it instead")
        return grant.segment

    def address(self) -> str:
        """Return where importers connect. The first call starts listening."""
        with self._start_lock:
            if not self._address:
                address = ADDRESS_PREFIX + secrets.token_hex(12)
                handlers: rpc.Handlers = {Open: self._open, Close: self._close}
                endpoint = rpc.Endpoint("exporter", handlers, self._on_disconnect)
                endpoint.listen_unix(unix.bind("\0" + address))
                self._address = address
        return self._address

    def _open(self, importer: rpc.Connection, request: Open) -> Opened:
        known = self._grants.get(request.token)
        if not (grant := known() if callable(known) else known):
            raise StaleHandleError("the handle is stale: its buffer has been freed")
        try:
            fd = grant.segment.reopen(grant.writable)
        except OSError:
            raise HixlError(
                "the buffer's owner has too many open files; each open communicator holds some"
            ) from None
        self._pins[importer][request.number] = grant.pin
        return Opened([fd], grant.segment.id, grant.offset, grant.nbytes, grant.writable)

    def _close(self, importer: rpc.Connection, message: Close) -> None:
        self._pins[importer].pop(message.number, None)

    def _on_disconnect(self, importer: rpc.Connection) -> None:
        self._pins.pop(importer, None)
