"""The importer's side of sharing: turning a handle into mapped memory."""

import itertools
import math
import os
import queue
import threading
import weakref
from contextlib import suppress

from hixl import _native
from hixl.base.arrays import as_dtype
from hixl.base.codec import DecodeError
from hixl.base.fork import after_fork
from hixl.base.segment import Segment
from hixl.base.settings import parse_seconds
from hixl.errors import HixlError, StaleHandleError, UsageError, WaitTimeoutError
from hixl.memory.buffer import Block, Buffer
from hixl.memory.protocol import (
    ADDRESS_PREFIX,
    CODEC,
    MAX_MESSAGE_BYTES,
    Close,
    Handle,
    Open,
    Opened,
    Stale,
)
from hixl.transport import unix

_DEFAULT_TIMEOUT_S = 30.0
_OWNER_GONE = "the handle is stale: its owner has exited, is on another host or is another user"


class Owner:
    """A connection to one exporter. While it lasts, what was opened through it stays pinned."""

    def __init__(self, address: str, timeout_s: float) -> None:
        self._lock = threading.Lock()
        self._holds = itertools.count()
        try:
            self.socket = unix.dial("\0" + address, timeout_s)
        except TimeoutError:
            raise _silence(timeout_s) from None
        except ConnectionError:
            raise StaleHandleError(_OWNER_GONE) from None
        weakref.finalize(self, self.socket.close).atexit = False
        self.pid = unix.peer_pid(self.socket)

    def is_gone(self) -> bool:
        return unix.has_hung_up(self.socket)

    def open_block(self, token: int, timeout_s: float) -> Block:
        """Map what the token grants, and keep it pinned for as long as the block lives."""
        opened, fd = self.open(token, timeout_s)
        try:
            segment = Segment(fd, opened.segment_id, opened.writable)
            mapping = _mappings.setdefault((segment.id, opened.writable), segment.mapping)
        except BaseException:
            _releases.put(self, opened.hold)
            raise
        block = Block(mapping, opened.offset, opened.nbytes, opened.writable)
        weakref.finalize(block, _releases.put, self, opened.hold).atexit = False
        return block

    def open(self, token: int, timeout_s: float) -> tuple[Opened, int]:
        """Returns the answer and a descriptor, which the caller must close."""
        with self._lock:
            try:
                self.socket.settimeout(min(timeout_s, unix.LONGEST_S))
                self.socket.send(CODEC.encode(Open(token, hold := next(self._holds))))
                answer, fds = self._receive()
                while answer.hold != hold:  # for a caller that timed out or was interrupted
                    self._discard(answer, fds)
                    answer, fds = self._receive()
            except TimeoutError:
                raise _silence(timeout_s) from None
            except (OSError, DecodeError):
                raise StaleHandleError(_OWNER_GONE) from None
        if not isinstance(answer, Opened):
            raise StaleHandleError("the handle is stale: its buffer has been freed")
        if not fds:
            _releases.put(self, answer.hold)
            raise HixlError(
                "this process or its peer has too many open files; "
                "each communicator that is not closed holds some"
            )
        return answer, fds[0]

    def release(self, hold: int) -> None:
        with suppress(OSError):  # the owner is gone, or stalled: hanging up releases it later
            self.socket.send(CODEC.encode(Close(hold)))

    def _receive(self) -> tuple[Opened | Stale, list[int]]:
        data, fds = unix.receive(self.socket, MAX_MESSAGE_BYTES, 1)
        return CODEC.decode(data), fds

    def _discard(self, answer: object, fds: list[int]) -> None:
        for fd in fds:
            os.close(fd)
        if isinstance(answer, Opened):
            self.release(answer.hold)


def _silence(timeout_s: float) -> WaitTimeoutError:
    return WaitTimeoutError(f"the buffer's owner did not answer within {timeout_s:g} s")


class _Releases:
    """Sends `Close` from a thread, because the garbage collector must never wait on a socket."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Owner, int]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._send, name="hixl-importer", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def put(self, owner: Owner, hold: int) -> None:
        self._queue.put((owner, hold))

    def _send(self) -> None:
        while True:
            Owner.release(*self._queue.get())


# One connection for each owner and one mapping for each segment, however many buffers are open.
_owners: weakref.WeakValueDictionary[str, Owner] = weakref.WeakValueDictionary()
_mappings: weakref.WeakValueDictionary[tuple[int, bool], _native.Mapping] = (
    weakref.WeakValueDictionary()
)
_releases = _Releases()
_lock = threading.Lock()


def open_buffer(handle: bytes, *, timeout_s: float = _DEFAULT_TIMEOUT_S) -> Buffer:
    """Map another process's buffer. It stays valid even if its owner frees it or dies."""
    address, token, dtype_name, shape = _parse(handle)
    dtype, timeout_s = as_dtype(dtype_name), parse_seconds(timeout_s)
    block = connect(address, timeout_s).open_block(token, timeout_s)
    if math.prod(shape) * dtype.itemsize == block.nbytes:
        with suppress(ValueError):  # more axes, or longer ones, than NumPy allows
            return Buffer(block, shape, dtype)
    raise UsageError("the handle is damaged: its shape does not fit its buffer")


def connect(address: str, timeout_s: float) -> Owner:
    owner = _owners.get(address) or Owner(address, timeout_s)  # which may wait, so under no lock
    with _lock:
        _releases.start()
        return _owners.setdefault(address, owner)


def owner_of(handle: bytes) -> Owner:
    return connect(_parse(handle).address, _DEFAULT_TIMEOUT_S)


def open_segment(address: str, token: int, timeout_s: float) -> Segment:
    """Map a whole segment and pin nothing: its users agree by other means on who may touch it."""
    opened, fd = Owner(address, timeout_s).open(token, timeout_s)
    return Segment(fd, opened.segment_id, opened.writable)


def _parse(handle: bytes) -> Handle:
    if not isinstance(handle, bytes | bytearray | memoryview):
        raise UsageError(f"a handle is the bytes from export(), not {type(handle).__name__}")
    with suppress(DecodeError):
        parsed = CODEC.decode_with_checksum(bytes(handle[:MAX_MESSAGE_BYTES]))
        if (
            isinstance(parsed, Handle)
            and parsed.address.startswith(ADDRESS_PREFIX)
            and min(parsed.shape, default=0) >= 0
        ):
            return parsed
    raise UsageError("these bytes are not a buffer's handle, or are damaged")


@after_fork
def _reset_after_fork() -> None:
    global _releases, _lock
    _owners.clear()
    _releases, _lock = _Releases(), threading.Lock()
