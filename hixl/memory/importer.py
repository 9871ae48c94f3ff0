"""The importer's side of shared buffers: turning a handle into mapped memory."""

import itertools
import math
import weakref
from contextlib import suppress

from hixl import _native, rpc
from hixl.base.arrays import as_dtype
from hixl.base.codec import DecodeError
from hixl.base.fork import after_fork
from hixl.base.segment import Segment
from hixl.base.settings import parse_seconds
from hixl.errors import PeerLostError, StaleHandleError, UsageError
from hixl.memory.buffer import Block, Buffer
from hixl.memory.protocol import (
    ADDRESS_PREFIX,
    CODEC,
    MAX_HANDLE_BYTES,
    Close,
    Handle,
    Open,
    Opened,
)

_DEFAULT_TIMEOUT_S = 30.0
_OWNER_GONE = "the handle is stale: its owner has exited, is on another host or is another user"


class Owner:
    """A connection to one exporter. What was opened through it stays allocated while it lasts."""

    def __init__(self, address: str, timeout_s: float) -> None:
        try:
            self.socket = rpc.BlockingConnection("\0" + address, "the buffer's owner", timeout_s)
        except PeerLostError:
            raise StaleHandleError(_OWNER_GONE) from None
        self.pid = self.socket.pid
        self._numbers = itertools.count()

    def is_gone(self) -> bool:
        """Return whether the owner's process has exited."""
        return self.socket.is_lost()

    def open_block(self, token: int, timeout_s: float) -> Block:
        """Map the memory that the token grants. It stays allocated while the block lives."""
        close = Close(next(self._numbers))
        try:
            segment, opened = self.open_segment(token, close.number, timeout_s)
            mapping = _mappings.setdefault((segment.id, opened.writable), segment.mapping)
            block = Block(mapping, opened.offset, opened.nbytes, opened.writable)
            weakref.finalize(block, self._send, close).atexit = False
        except BaseException:  # after a timeout or Ctrl-C, the owner may still handle the request
            self._send(close)
            raise
        return block

    def open_segment(self, token: int, number: int, timeout_s: float) -> tuple[Segment, Opened]:
        """Map the whole segment that holds the token's memory."""
        try:
            opened = self.socket.call(Open(token, number), timeout_s)
        except PeerLostError:
            raise StaleHandleError(_OWNER_GONE) from None
        return Segment(opened.fds[0], opened.segment_id, opened.writable), opened

    def _send(self, close: Close) -> None:
        self.socket.notify(close)


# One connection for each owner and one mapping for each segment, however many buffers are open.
_owners: weakref.WeakValueDictionary[str, Owner] = weakref.WeakValueDictionary()
_mappings: weakref.WeakValueDictionary[tuple[int, bool], _native.Mapping] = (
    weakref.WeakValueDictionary()
)
after_fork(_owners.clear)


def open_buffer(handle: bytes, *, timeout_s: float = _DEFAULT_TIMEOUT_S) -> Buffer:
    """Map a buffer of another process on this host, without a copy.

    The memory stays valid until the returned buffer and its views are gone, even if the owner frees
    it or exits.

    Args:
        handle: The bytes that `Buffer.export` returned in the owner's process.
        timeout_s: How long to wait for the owner's answer, in seconds.

    Returns:
        A buffer with the owner's shape and dtype. It is writable only if it was exported so.

    Raises:
        UsageError: `handle` is not a buffer's handle, or is damaged.
        StaleHandleError: The buffer has been freed, or its owner has exited, is on another host or
            is another user.
        WaitTimeoutError: The owner did not reply within `timeout_s`.
    """
    address, token, dtype_name, shape = _parse(handle)
    dtype, timeout_s = as_dtype(dtype_name), parse_seconds(timeout_s)
    block = connect(address, timeout_s).open_block(token, timeout_s)
    if math.prod(shape) * dtype.itemsize == block.nbytes:
        with suppress(ValueError):  # more axes, or longer ones, than NumPy allows
            return Buffer(block, shape, dtype)
    raise UsageError("the handle is damaged: its shape does not fit its buffer")


def connect(address: str, timeout_s: float) -> Owner:
    """Return the connection to the exporter at `address`."""
    return _owners.get(address) or _owners.setdefault(address, Owner(address, timeout_s))


def owner_of(handle: bytes) -> Owner:
    """Return the connection to the process that exported `handle`."""
    return connect(_parse(handle).address, _DEFAULT_TIMEOUT_S)


def open_segment(address: str, token: int, timeout_s: float) -> Segment:
    """Map a whole segment, without keeping any of its buffers allocated."""
    return Owner(address, timeout_s).open_segment(token, 0, timeout_s)[0]


def _parse(handle: bytes) -> Handle:
    if not isinstance(handle, bytes | bytearray | memoryview):
        raise UsageError(f"a handle is the bytes from export(), not {type(handle).__name__}")
    with suppress(DecodeError):
        parsed: Handle = CODEC.decode_with_checksum(bytes(handle[:MAX_HANDLE_BYTES]))
        if parsed.address.startswith(ADDRESS_PREFIX) and min(parsed.shape, default=0) >= 0:
            return parsed
    raise UsageError("these bytes are not a buffer's handle, or are damaged")
