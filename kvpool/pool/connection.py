"""A client's line to one run of its pool, and that pool's memory as mapped here."""

import itertools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hixl.base.segment import Segment
from hixl.errors import HixlError, PeerLostError, UsageError, WaitTimeoutError
from hixl.transport import unix
from kvpool.errors import PoolFullError
from kvpool.pool.messages import CLIENTS, MAX_MESSAGE_BYTES, Hello, Refused, Release, socket_name


class Connection:
    """It closes with its last reference, so no hold that a thread is using can end under it."""

    def __init__(self, address: str, timeout_s: float) -> None:
        self._gone = f"no pool is running at {address!r}"
        self._timeout_s, self._lock = timeout_s, threading.RLock()
        self._serials = itertools.count(1)
        self._room = memoryview(bytearray(MAX_MESSAGE_BYTES))
        try:
            self._socket = unix.dial(socket_name(address), timeout_s)
            weakref.finalize(self, self._socket.close).atexit = False
            self._socket.send(CLIENTS.encode(Hello(0)))
            data, fds = unix.receive(self._socket, 100, 2)
        except TimeoutError:
            raise self._silence() from None
        except ConnectionError:
            raise PeerLostError(self._gone) from None
        segments = [Segment(fd, 0, writable=index == 0) for index, fd in enumerate(fds)]
        if len(segments) < 2:
            raise (
                HixlError("this process has too many open files")
                if data
                else PeerLostError(self._gone)
            )
        self.writable, self.readable = (each.view(each.nbytes) for each in segments)

    @property
    def is_lost(self) -> bool:
        return unix.has_hung_up(self._socket)

    @contextmanager
    def holding(self) -> Iterator[int]:
        """A serial for a request that makes a hold. However the block ends, so does the hold."""
        serial = next(self._serials)
        try:
            yield serial
        finally:
            with suppress(OSError):
                self._socket.send(CLIENTS.encode(Release(serial)))

    def ask(self, kind: Any, *fields: Any, serial: int = 0) -> Any:
        with self._lock:
            serial = serial or next(self._serials)
            try:
                self._socket.send(CLIENTS.encode(kind(serial, *fields)))
                # Earlier answers are for callers that timed out or were interrupted.
                while (answer := self._receive()).serial != serial:
                    pass
            except TimeoutError:
                raise self._silence() from None
            except OSError:
                raise PeerLostError(self._gone) from None
        if isinstance(answer, Refused):
            raise (PoolFullError if answer.is_full else UsageError)(answer.reason)
        return answer

    def _receive(self) -> Any:
        if count := self._socket.recv_into(self._room):
            return CLIENTS.decode(self._room[:count])
        raise ConnectionResetError

    def _silence(self) -> WaitTimeoutError:
        return WaitTimeoutError(f"the pool did not answer within {self._timeout_s:g} s")
