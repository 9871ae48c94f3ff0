"""The requests that a pool handles: from its clients, and from the pools of other hosts.

Keys and versions are sent concatenated, and lists of numbers as little-endian int64.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hixl import rpc
from hixl.base.arrays import Array
from kvpool.pool.pins import PinKind

MAX_KEYS = 4096  # in one message; clients split longer batches
KEYS_PER_COPY = 128  # in one message of a put or a get, which delays other clients by under 1 ms
ABSENT, PRESENT = -1, -2  # in place of an offset
NO_ROOM = -3  # a slower tier may have the value, but it does not fit into memory now


def pack(numbers: Sequence[int] | Any) -> bytes:
    return np.asarray(numbers, "<i8").tobytes()


def unpack(data: bytes) -> Array:
    return np.frombuffer(data, "<i8")


# From a client; `service.py` lists the handlers. A *hold* is a set of pins and reservations
# (see `hold.py`). The client chooses its number.


class PoolInfo(rpc.Message):
    tenant: str  # that the client has become
    room_bytes: int  # the most that its values can take in memory
    disk_bytes: int  # and on the disk, or 0
    has_events: bool


class MappedMemory(rpc.WithFds):
    """It has a writable and a read-only descriptor of the tenant's segment."""

    info: PoolInfo


class MapMemory(rpc.Request[MappedMemory]):
    """The first request of a client on the pool's host."""

    tenant: str = ""


class OpenedMemory(rpc.Message):
    region: bytes  # the descriptor of the tenant's segment, valid while this connection lasts
    info: PoolInfo


class OpenMemory(rpc.Request[OpenedMemory]):
    """The first request of a client on the network."""

    tenant: str


class Lookup(rpc.Request[int]):
    """The reply is how many of the first keys are stored."""

    keys: bytes


class LeasePrefix(rpc.Request[int]):
    """Like `Lookup`. The values that it counts stay until the hold's release, or for `ttl_s`."""

    hold: int
    keys: bytes
    ttl_s: float


class Contains(rpc.Request[list[bool]]):
    keys: bytes
    read_pin_s: float = 0  # unless it is 0, the values get a `PinKind.READ` for this long


class Touch(rpc.Request[list[bool]]):
    """Like `Contains` on this host alone. The disk counts the values as just used."""

    keys: bytes


class Pin(rpc.Request[bytes]):
    """The reply has each value's offset, `ABSENT` or `NO_ROOM`, and then each value's size."""

    hold: int
    keys: bytes
    read_pin_s: float = 0
    is_get: bool = True  # otherwise it is a prefetch, which counts no hits
    may_retry: bool = False  # whether the client asks again for the keys that have `NO_ROOM`


class Reserve(rpc.Request[bytes]):
    """The reply has for each key the offset to write at, `PRESENT`, or `ABSENT` for no room."""

    hold: int
    keys: bytes
    sizes: bytes
    version: bytes


class Describe(rpc.Message):
    """What KV events should say of one block of a `Reserve`. It comes before the `Commit`."""

    hold: int
    position: int
    hash: bytes | int
    parent_hash: bytes | int | None
    token_ids: bytes
    lora_name: str | None


class Commit(rpc.Request[list[bool]]):
    """Publish the values that were written after a `Reserve`, and release its hold.

    The reply says for each key whether it is stored, with the pin and the replicas that were asked.
    """

    hold: int
    pin: PinKind | None = None
    pin_s: float = 0  # of a soft pin
    replicas: int = 0  # 0 for the pool's default
    waits_for_directory: bool = True


class SetPins(rpc.Request[list[bool]]):
    """Add or drop hard pins. The reply says which keys have one afterwards, or had one before."""

    keys: bytes
    is_pinned: bool


class Release(rpc.Message):
    hold: int


class Remove(rpc.Request[list[bool]]):
    keys: bytes


class Invalidate(rpc.Request[int]):
    version: bytes


class GetStats(rpc.Request[dict[str, Any]]):
    pass


class GetFreeBytes(rpc.Request[int]):
    """The reply is how much the client can store in memory without an eviction."""


class Member(rpc.Message):
    """A pool that a Mooncake client runs as its segment; see `mooncake/segments.py`."""

    name: str
    network_address: str  # or empty
    hostname: str


class Join(rpc.Request[None]):
    """List a member for as long as this connection lasts."""

    member: Member


class ListMembers(rpc.Request[list[Member]]):
    pass


# From another pool; `peer_service.py` has the handlers. In the directory, a pool's *id* is its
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
    tenant: str


class LeaseForPeer(rpc.Request[list[bool]]):
    """The reply says which values stay until `Unpin`, or for `ttl_s`."""

    hold: int
    keys: bytes
    tenant: str
    ttl_s: float


class HasForPeer(rpc.Request[list[bool]]):
    """It replaces `Locate` while the directory is not running."""

    keys: bytes


class GetPoolId(rpc.Request[str]):
    pass


class Replicated(rpc.Message):
    pool_id: str
    stored: list[bool]


class Replicate(rpc.Request[Replicated]):
    """Fetch values from the pool `source_id`, and store them as a put would."""

    source_id: str
    keys: bytes
    tenant: str
    is_pinned: bool
    replicas: int  # how many pools should have the values
    others: list[str]  # the ids of further pools that have them


class UnpinReplicas(rpc.Request[None]):
    """Drop the values' hard pins."""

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
