"""What clients say to their pool, and what pools say to each other and to their directory.

Keys and versions travel joined end to end, and numbers as little-endian int64.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hixl.base.arrays import Array
from hixl.base.codec import Codec
from hixl.base.units import KiB
from hixl.errors import UsageError

MAX_KEYS = 4096  # in one message; clients split longer batches
MAX_MESSAGE_BYTES = 192 * KiB
MAX_NAME_BYTES = 64
ABSENT, PRESENT = -1, -2  # in place of an offset


def socket_name(address: str) -> str:
    """A pool's address names an abstract Unix socket, apart from other users' pools."""
    if (
        not isinstance(address, str)
        or not address.isprintable()
        or not 0 < len(address.encode()) <= MAX_NAME_BYTES
    ):
        raise UsageError(
            f"a pool's address is text of 1 to {MAX_NAME_BYTES} bytes, unlike {address!r}"
        )
    return f"\0hixl-pool/{os.geteuid()}/{address}"


def pack(numbers: Sequence[int] | Any) -> bytes:
    return np.asarray(numbers, "<i8").tobytes()


def unpack(data: bytes) -> Array:
    return np.frombuffer(data, "<i8")


# A client's request is answered under its serial, which also names the hold that it makes.


class Hello(NamedTuple):
    """Answered with a writable and a read-only descriptor of the pool's memory."""

    serial: int


class Lookup(NamedTuple):
    serial: int
    keys: bytes


class Contains(NamedTuple):
    serial: int
    keys: bytes


class Pin(NamedTuple):
    serial: int
    keys: bytes


class Reserve(NamedTuple):
    serial: int
    keys: bytes
    sizes: bytes
    version: bytes


class Commit(NamedTuple):
    serial: int
    hold: int


class Release(NamedTuple):
    """It has no answer."""

    hold: int


class Remove(NamedTuple):
    serial: int
    keys: bytes


class Invalidate(NamedTuple):
    serial: int
    version: bytes


class Describe(NamedTuple):
    serial: int


class Numbers(NamedTuple):
    serial: int
    numbers: bytes


class Described(NamedTuple):
    serial: int
    json: str


class Refused(NamedTuple):
    serial: int
    is_full: bool
    reason: str


CLIENTS = Codec(
    Hello,
    Lookup,
    Pin,
    Reserve,
    Commit,
    Release,
    Remove,
    Invalidate,
    Describe,
    Numbers,
    Described,
    Refused,
    Contains,
)


# Between hosts. A *member* is a pool's HOST:PORT, a slash, and its incarnation.


class Update(NamedTuple):
    """Answered with whether the directory knew the member. `anew` first forgets all of it."""

    member: str
    added: bytes
    removed: bytes
    anew: bool


class Locate(NamedTuple):
    keys: bytes


class Located(NamedTuple):
    members: tuple[str, ...]
    holdings: tuple[bytes, ...]  # for each member, a bit for each key


class Lend(NamedTuple):
    keys: bytes


class Lent(NamedTuple):
    loan: int
    region: bytes
    offsets: bytes
    sizes: bytes
    versions: bytes


class Return(NamedTuple):
    """Answered with whether the loan had lasted until then."""

    loan: int


class Forget(NamedTuple):
    keys: bytes
    version: bytes  # empty for none


class Verdict(NamedTuple):
    yes: bool


POOLS = Codec(Update, Locate, Located, Lend, Lent, Return, Forget, Verdict)
