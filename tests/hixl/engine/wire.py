"""The frames of `native/engine/wire.hpp`, for tests that play the peer with pyzmq."""

import struct

from hixl._native import Verdict
from hixl.engine.messages import PROTOCOL

CONTROL, READ, WRITE = range(3)


def control(message):
    data = message if type(message) is bytes else PROTOCOL.encode(message)
    return [struct.pack("<3Q", CONTROL, 1, 0), data]


def transfer(kind, token, *extents):
    return struct.pack("<3Q", kind, 1, token) + b"".join(struct.pack("<2Q", *x) for x in extents)


def serial_of(request):
    return struct.unpack_from("<3Q", request)[1]


def answer(serial, verdict=0):
    return struct.pack("<2Q", verdict, serial)


def verdict_of(header):
    return Verdict(struct.unpack("<2Q", header)[0])
