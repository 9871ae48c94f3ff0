"""Messages between processes: named tuples, packed with msgpack and checked on arrival.

A message is the array `[VERSION, kind, *fields]`. A field is annotated with `bool`, `int`,
`float`, `str`, `bytes`, or `tuple[X, ...]` of those.
"""

import zlib
from typing import Any, NamedTuple, get_args

import msgpack

from hixl.errors import HixlError

VERSION = 1

_SHORT_ARRAY = 256


class WireError(HixlError):
    """The bytes are not a message of the protocol that was expected."""


class Protocol:
    """A set of message types. Their order is part of the format: add new ones at the end."""

    def __init__(self, *types: type[NamedTuple]) -> None:
        self._kinds = {cls: kind for kind, cls in enumerate(types)}
        self._schemas = [(cls, tuple(cls.__annotations__.values())) for cls in types]

    def encode(self, message: Any) -> bytes:
        return msgpack.packb((VERSION, self._kinds[type(message)], *message))

    def seal(self, message: Any) -> bytes:
        """With a checksum, for a message that users carry by channels of their own."""
        body = self.encode(message)
        return body + zlib.crc32(body).to_bytes(4)

    def unseal(self, data: bytes) -> Any:
        if zlib.crc32(data[:-4]).to_bytes(4) != data[-4:]:
            raise WireError("the checksum is wrong")
        return self.decode(data[:-4])

    def decode(self, data: bytes | memoryview) -> Any:
        try:
            version, kind, *values = _unpack(data)
        except (ValueError, TypeError, msgpack.UnpackException):
            raise WireError("the bytes are not a hixl message") from None
        if version != VERSION:
            raise WireError(f"the message is not of wire version {VERSION}")
        if type(kind) is not int or not 0 <= kind < len(self._schemas):
            raise WireError("the message is of an unknown kind")
        cls, schema = self._schemas[kind]
        if tuple(map(type, values)) != schema and not (
            len(values) == len(schema) and all(map(conforms, values, schema))
        ):
            raise WireError(f"the fields are not those of a {cls.__name__}")
        return cls._make(values)


def _unpack(data: bytes | memoryview) -> Any:
    """msgpack allocates an array when it reads its length, and arrays nest a thousand deep.

    So a long one is believed only after a pass that allocates nothing has found all its items.
    """
    try:
        return msgpack.unpackb(data, use_list=False, max_array_len=_SHORT_ARRAY)
    except ValueError:
        scout = msgpack.Unpacker(max_buffer_size=len(data))
        scout.feed(data)
        scout.skip()
        return msgpack.unpackb(data, use_list=False)


def conforms(value: Any, annotation: Any) -> bool:
    if type(value) is tuple and (parameters := get_args(annotation)):
        return all(conforms(item, parameters[0]) for item in value)
    return type(value) is annotation
