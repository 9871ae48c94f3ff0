"""What an owner of memory and its importers say to each other, over an abstract Unix socket.

An importer sends `Open` and is answered by `Opened`, with the segment's descriptor attached, or
by `Stale`. It holds the memory until it sends `Close` or its connection ends.
"""

from typing import NamedTuple

from hixl.base.codec import Codec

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


CODEC = Codec(Handle, Open, Opened, Stale, Close)
