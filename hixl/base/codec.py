"""Typed values as bytes: MessagePack, checked against the type annotations by msgspec.

`Codec` is for values that are stored in shared memory or passed on as opaque bytes, such as handles
and tickets. Requests between processes use `hixl.rpc`, which calls `encode` and `decode`.
"""

import zlib
from functools import cache
from typing import Any

import msgspec

from hixl.errors import HixlError

VERSION = 2  # of all messages. Processes that talk to each other must have the same one

Bytes = bytes | memoryview | msgspec.Raw


class DecodeError(HixlError):
    """The bytes are not a value of the expected type."""


def _builtin(value: Any) -> object:
    """msgspec does not encode subclasses of the built-in types, such as `numpy.str_`."""
    kinds: tuple[type, ...] = str, bytes, int, float
    for kind in kinds:
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"a message cannot hold a {type(value).__name__}")


encode = msgspec.msgpack.Encoder(enc_hook=_builtin).encode
_decoder = cache(msgspec.msgpack.Decoder)


def decode(data: Bytes, kind: Any) -> Any:
    """Return `data` as a value of the type `kind`, or raise `DecodeError`."""
    try:
        return _decoder(kind).decode(data)
    except (ValueError, RecursionError) as error:
        raise DecodeError(f"the bytes are not a hixl message: {error}") from None


class Codec:
    """Encodes a value of any of the given types as `[VERSION, class name, fields]`."""

    def __init__(self, *types: type) -> None:
        self._types = {kind.__name__: kind for kind in types}

    def encode(self, value: object) -> bytes:
        return encode((VERSION, type(value).__name__, value))

    def decode(self, data: Bytes) -> Any:
        version, name, fields = decode(data, tuple[int, str, msgspec.Raw])
        if version != VERSION:
            raise DecodeError(f"the message has format version {version}, not {VERSION}")
        if name not in self._types:
            raise DecodeError(f"the message has the unknown type {name!r:.40}")
        return decode(fields, self._types[name])

    def encode_with_checksum(self, value: object) -> bytes:
        """For bytes that users pass on themselves, which may be damaged on the way."""
        body = self.encode(value)
        return body + zlib.crc32(body).to_bytes(4)

    def decode_with_checksum(self, data: bytes) -> Any:
        if zlib.crc32(data[:-4]).to_bytes(4) != data[-4:]:
            raise DecodeError("the checksum is wrong")
        return self.decode(data[:-4])
