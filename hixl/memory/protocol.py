"""The messages between the owner of device memory (the exporter) and its importers.

An importer sends `Open`, and gets the segment's file descriptor. The owner keeps that memory
allocated until the importer sends `Close` or its connection ends.
"""

from typing import NamedTuple

from hixl import rpc
from hixl.base.codec import Codec

ADDRESS_PREFIX = "hixl-device-"
MAX_HANDLE_BYTES = 1024


class Handle(NamedTuple):
    """What `Buffer.export` encodes."""

    address: str  # random, so it never names a later process
    token: int
    dtype: str
    shape: tuple[int, ...]


CODEC = Codec(Handle)


class Opened(rpc.WithFds):
    segment_id: int
    offset: int
    nbytes: int
    writable: bool


class Open(rpc.Request[Opened]):
    token: int
    number: int  # chosen by the importer, for its `Close`


class Close(rpc.Message):
    number: int
