"""The frames of `native/engine/wire.hpp`, for tests that play the peer with pyzmq."""

import struct

from hixl._native import ReplyCode
from hixl.engine.messages import CODEC

CONTROL, READ, WRITE = range(3)


def control(message):
    data = message if type(message) is bytes else CODEC.encode(message)
    return [struct.pack("<3Q", CONTROL, 1, 0), data]


def transfer(kind, token, *extents):
    return struct.pack("<3Q", kind, 1, token) + b"".join(struct.pack("<2Q", *x) for x in extents)


def serial_of(request):
    return struct.unpack_from("<3Q", request)[1]


def answer(serial, code=0):
    return struct.pack("<2Q", code, serial)


def verdict_of(header):
    return ReplyCode(struct.unpack("<2Q", header)[0])
