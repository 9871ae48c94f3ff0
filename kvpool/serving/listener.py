"""The HTTP server's listening socket, which waits quietly while there is no free descriptor.

After a failed `accept`, asyncio stops accepting for a second. But first it tries again up to 2,048
times, and each failure logs a traceback and schedules another such round.
"""

import logging
import socket
from typing import Any

from hixl.base.shortage import find_shortage
from hixl.transport.addresses import Address

_log = logging.getLogger("hixl")


class Listener(socket.socket):
    def __init__(self, address: Address) -> None:
        super().__init__(fileno=socket.create_server(address, family=address.family).detach())
        self._has_just_failed = self._has_warned = False
        logging.getLogger("asyncio").addFilter(_is_about_anything_else)

    def accept(self) -> tuple[socket.socket, Any]:
        if self._has_just_failed:
            self._has_just_failed = False
            raise BlockingIOError  # ends asyncio's round
        try:
            return super().accept()
        except BlockingIOError:  # no client waits any more
            self._has_warned = False
            raise
        except OSError as error:
            if shortage := find_shortage(error):
                if not self._has_warned:
                    _log.warning("hixl: new clients must wait: %s", shortage)
                self._has_just_failed = self._has_warned = True
            raise


def _is_about_anything_else(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("socket.accept() out of system resource")
