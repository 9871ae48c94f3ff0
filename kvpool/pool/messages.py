"""The requests that a pool handles: from its clients, and from the pools of other hosts.

Keys and versions are sent concatenated, and lists of numbers as little-endian int64.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from hixl import rpc
from hixl.base.arrays import Array
from hixl.errors import UsageError

MAX_KEYS = 4096  # in one message; clients split longer batches
MAX_NAME_BYTES = 64
ABSENT, PRESENT = -1, -2  # in place of an offset


def socket_name(address: str) -> str:
    """Return the abstract Unix socket of a pool. Each user has separate names."""
    if (
        not isinstance(address, str)
        or not address.isprintable()
        or not 0 < len(address.encode()) <= MAX_NAME_BYTES
    ):
        raise UsageError(
            f"a pool's address must be text of 1 to {MAX_NAME_BYTES} bytes, unlike {address!r}"
        )
    return f"\0hixl-pool/{os.geteuid()}/{address}"


def pack(numbers: Sequence[int] | Any) -> bytes:
    return np.asarray(numbers, "<i8").tobytes()


def unpack(data: bytes) -> Array:
    return np.frombuffer(data, "<i8")


# From a client; `service.py` has the handlers. A *hold* is a set of pins and reservations
# (see `store.py`). The client chooses its number.


class MapMemory(rpc.Request[rpc.WithFds]):
    """The reply has a writable and a read-only descriptor of the pool's memory."""


class Lookup(rpc.Request[int]):
    """The reply is how many of the first keys are stored."""

    keys: bytes


class Contains(rpc.Request[list[bool]]):
    keys: bytes


class Pin(rpc.Request[bytes]):
    """The reply has each value's offset or `ABSENT`, and then each value's size."""

    hold: int
    keys: bytes


class Reserve(rpc.Request[bytes]):
    """The reply has for each key the offset to write at, `PRESENT`, or `ABSENT` for no room."""

    hold: int
    keys: bytes
    sizes: bytes
    version: bytes


class Commit(rpc.Request[None]):
    """Publish the values that were written after a `Reserve`, and release its hold."""

    hold: int


class Release(rpc.Message):
    hold: int


class Remove(rpc.Request[list[bool]]):
    keys: bytes


class Invalidate(rpc.Request[int]):
    version: bytes


class GetStats(rpc.Request[dict[str, Any]]):
    pass


# From another pool; `federation.py` has the handlers. In the directory, a pool's *id* is its
# HOST:PORT, a slash, and a random part that changes when the pool restarts.


Counts = dict[str, int]  # how many removals of each pool's id; see `removal_log.py`


class Update(rpc.Request[bool]):
    """The reply is whether the directory knew the pool. `reset` first removes all its keys."""

    pool_id: str
    added: bytes
    removed: bytes
    reset: bool


class Locate(rpc.Request[dict[str, bytes]]):
    """The reply has, for each pool's id, one bit per key."""

    keys: bytes


class PinnedForPeer(rpc.Message):
    region: bytes  # the descriptor of the pool's memory
    offsets: bytes
    sizes: bytes
    versions: bytes
    counts: Counts  # from before the values were pinned


class PinForPeer(rpc.Request[PinnedForPeer]):
    hold: int
    keys: bytes


class Unpin(rpc.Request[None]):
    """A reply proves that the connection, and so the pins, have lasted until now."""

    hold: int


class Listing(rpc.Message):
    age_s: float  # for how long the directory has been running
    addresses: list[str]  # of all pools that may have a lease
    counts: Counts  # the highest that any pool has reported


class CheckIn(rpc.Request[Listing]):
    """Renew a pool's place in the directory's list, and report the removals that it knows."""

    address: str
    counts: Counts


class LoggedRemoval(rpc.Message):
    origin: str
    number: int
    keys: bytes
    version: bytes  # unless it is empty, all values of this version are removed


class GetRemovals(rpc.Request[list[LoggedRemoval]]):
    """The reply has the removals that follow `counts`, as far as the pool still has them."""

    counts: Counts


class CatchUp(rpc.Request[bool]):
    """Get the sender's removals. The reply is whether the pool has now reached `counts`."""

    counts: Counts
