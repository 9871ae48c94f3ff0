"""The control messages that engines exchange. Reads and writes are in `native/engine/wire.hpp`.

The server keeps no state about its clients, so each request carries its own credential. A *key*
gives access to an engine, and a *token* gives access to one region.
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
    key: bytes  # random, so a restarted engine has another
    token: int = 0  # 0 stands for the engine itself

    @property
    def address(self) -> Address:
        return Address(self.ip, self.port)

    def encode(self) -> bytes:
        """Includes a checksum, so that a damaged copy cannot lead to another address."""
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
    """The reply to `Hello`. A local peer uses the canary to test `process_vm_readv`."""

    name: str
    server_id: str
    exporter: str  # its address; empty if the engine uses only ZeroMQ
    canary_address: int
    canary: bytes
    job: str = ""
    rank: int = -1


class Describe(NamedTuple):
    """Asks for a region by its token, or if that is 0, by its name."""

    key: bytes
    token: int
    name: str


class Described(NamedTuple):
    token: int  # the exporter gives a gate for this token
    nbytes: int
    writable: bool
    address: int
    memory_token: int  # the exporter gives the memory for this token; 0 if not device memory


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


def as_name(name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise UsageError(f"a name has 1 to {MAX_NAME_LENGTH} printable characters, unlike {name!r}")
    return name


def as_message(message: bytes | str) -> bytes:
    if not isinstance(message, str | bytes | bytearray | memoryview):
        raise UsageError(f"a notification is bytes or text, not {type(message).__name__}")
    data = message.encode(errors="replace") if isinstance(message, str) else bytes(message)
    if len(data) > MAX_NOTIFICATION_BYTES:
        raise UsageError(f"a notification holds {MAX_NOTIFICATION_BYTES} bytes, not {len(data)}")
    return data
