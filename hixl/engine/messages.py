"""The control messages that engines exchange. Reads and writes are in `native/engine/wire.hpp`.

A listener remembers nothing about its callers: each request brings its own proof. A *key* admits
to an engine, and a *token* to one region.
"""

import ipaddress
from contextlib import suppress
from typing import NamedTuple

from hixl._native import BATCH_BYTES
from hixl.base.codec import Codec, DecodeError
from hixl.base.units import KiB
from hixl.errors import UsageError
from hixl.transport.addresses import Address

MAX_PAYLOAD_BYTES = BATCH_BYTES
MAX_NOTIFICATION_BYTES = 256 * KiB
MAX_NAME_LENGTH = 256
_MAX_DESCRIPTOR_BYTES = 256


class Descriptor(NamedTuple):
    ip: str
    port: int
    key: bytes  # random, so it is also the engine's incarnation
    token: int = 0  # 0 stands for the engine itself

    @property
    def address(self) -> Address:
        return Address(self.ip, self.port)

    def encode(self) -> bytes:
        """With a checksum, so that damage cannot send a peer to another address."""
        return CODEC.encode_with_checksum(self)

    @classmethod
    def decode(cls, data: bytes) -> "Descriptor":
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError(f"a descriptor is bytes, not {type(data).__name__}")
        with suppress(DecodeError, ValueError):
            found = CODEC.decode_with_checksum(bytes(data[:_MAX_DESCRIPTOR_BYTES]))
            if isinstance(found, cls) and 0 < found.port < 65536:
                ipaddress.ip_address(found.ip)
                return found
        raise UsageError("these bytes are not an engine's or a region's descriptor, or are damaged")


class Hello(NamedTuple):
    key: bytes


class Welcome(NamedTuple):
    name: str
    server_id: str
    exporter: str  # empty if the engine wants ZeroMQ alone
    canary_address: int
    canary: bytes
    job: str = ""
    rank: int = -1


class Describe(NamedTuple):
    """By token, or if that is 0, by name."""

    key: bytes
    token: int
    name: str


class Described(NamedTuple):
    token: int  # at the exporter, it opens a gate
    nbytes: int
    writable: bool
    address: int
    memory_token: int  # at the exporter, it maps the region; 0 for ordinary memory


class Notify(NamedTuple):
    key: bytes
    sender: str
    sender_descriptor: bytes
    message: bytes


class Accepted(NamedTuple):
    pass


class Refused(NamedTuple):
    error: str  # the name of a class in hixl.errors
    reason: str


CODEC = Codec(Descriptor, Hello, Welcome, Describe, Described, Notify, Accepted, Refused)
