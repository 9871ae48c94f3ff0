"""What an owner of memory and its importers say to each other, over an abstract Unix socket.

An importer sends `Open` and is answered by `Opened`, with the segment's descriptor attached, or
by `Stale`. It holds the memory until it sends `Close` or its connection ends.
"""

import os
import socket
import struct
from typing import NamedTuple

from hixl.wire import Protocol

MAX_MESSAGE_BYTES = 1024
ADDRESS_PREFIX = "hixl-device-"


class Handle(NamedTuple):
    address: str  # random, so it is also the owner's incarnation
    token: int
    dtype: str
    shape: tuple[int, ...]


class Open(NamedTuple):
    token: int
    hold: int  # the importer's number for this one opening


class Opened(NamedTuple):
    segment_id: int
    offset: int
    nbytes: int
    writable: bool
    hold: int


class Stale(NamedTuple):
    hold: int


class Close(NamedTuple):
    hold: int


PROTOCOL = Protocol(Handle, Open, Opened, Stale, Close)


def peer_ids(connection: socket.socket) -> tuple[int, int]:
    """The pid, which is 0 if this namespace cannot see it, and the uid."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid


def is_same_user(connection: socket.socket) -> bool:
    """File permissions do not guard an abstract name, so both ends ask the kernel."""
    return peer_ids(connection)[1] == os.geteuid()
