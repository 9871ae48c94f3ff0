"""The directory, which lists the pools, their keys, and how many removals there have been.

The pools rebuild all of it if it restarts. The keys are only a hint, and those of a pool that is
silent for `TTL_S` are dropped. Every method may raise `HixlError`.
"""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from hixl import rpc
from hixl.base.arrays import Array
from hixl.errors import HixlError, PeerLostError
from hixl.transport.addresses import Address
from kvpool.keys import split
from kvpool.pool.messages import CheckIn, Counts, Listing, Locate, Update
from kvpool.pool.removal_log import merged

TTL_S = 10
TIMEOUT_S = 2.0
LEASE_S = 2.0  # see `removal_sync.py`
LISTED_S = 2 * LEASE_S  # after a check-in


class DirectoryDownError(HixlError):
    """The directory's host refuses connections to it. Unlike a timeout, this is no partition."""


def lease_clock_s() -> float:
    """A lease ends also while its process is stopped, or its host is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def address_of(pool_id: str) -> str:
    return pool_id.partition("/")[0]


class Directory(Protocol):
    def update(self, update: Update) -> bool:
        """Returns False if the directory did not know the pool, which must resend all its keys."""

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        """Return, for the id of every pool, a bool for each key."""

    def check_in(self, request: CheckIn) -> Listing:
        """List the pool, merge its counts, and read the listing, all in one step."""


class LocalDirectory:
    """The directory in this pool's own process. `Federation` removes a lost pool's keys."""

    def __init__(self) -> None:
        self._keys: dict[str, set[bytes]] = {}
        self._started_at = lease_clock_s()
        self._listed_until: dict[str, float] = {}  # by address
        self._counts: Counts = {}
        self._lock = threading.Lock()

    def update(self, update: Update) -> bool:
        with self._lock:
            if update.reset:
                self._keys[update.pool_id] = set()
            if (keys := self._keys.get(update.pool_id)) is not None:
                keys.update(split(update.added))
                keys.difference_update(split(update.removed))
            return keys is not None

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        with self._lock:
            return {
                pool_id: np.fromiter(map(held.__contains__, keys), bool, len(keys))
                for pool_id, held in self._keys.items()
            }

    def check_in(self, request: CheckIn) -> Listing:
        with self._lock:
            now = lease_clock_s()
            listed = {each: until for each, until in self._listed_until.items() if until > now}
            self._listed_until = {**listed, request.address: now + LISTED_S}
            self._counts = merged(self._counts, request.counts)
            return Listing(now - self._started_at, list(self._listed_until), self._counts)

    def remove(self, pool_id: str) -> None:
        with self._lock:
            self._keys.pop(pool_id, None)


class RemoteDirectory:
    """The directory in another pool's process."""

    def __init__(self, address: Address, connect: Callable[[str], rpc.Connection]) -> None:
        self._address, self._connect = address, partial(connect, str(address))

    def update(self, update: Update) -> bool:
        return self._connect().call(update, TIMEOUT_S)

    def locate(self, keys: Sequence[bytes]) -> dict[str, Array]:
        found = self._connect().call(Locate(b"".join(keys)), TIMEOUT_S)
        return {
            pool_id: np.unpackbits(np.frombuffer(bits, np.uint8), count=len(keys)).astype(bool)
            for pool_id, bits in found.items()
        }

    def check_in(self, request: CheckIn) -> Listing:
        try:
            return self._connect().call(request, TIMEOUT_S)
        except PeerLostError as error:
            if _is_refused(self._address):
                raise DirectoryDownError(f"no directory runs at {self._address}") from None
            raise PeerLostError(f"the directory cannot be reached: {error}") from None


def _is_refused(address: Address) -> bool:
    """ZeroMQ does not say why a connection has failed, so this makes one of its own."""
    try:
        socket.create_connection(address, TIMEOUT_S).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
