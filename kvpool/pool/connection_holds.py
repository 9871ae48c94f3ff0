"""The holds that each connection has in the store. They last no longer than the connection."""

from collections import defaultdict
from functools import partial

from hixl import rpc
from hixl.errors import UsageError
from kvpool.keys import KEY_BYTES, split
from kvpool.pool.hold import Hold
from kvpool.pool.messages import MAX_KEYS
from kvpool.pool.store import Store

MAX_LEASE_S = 3600


def split_keys(joined: bytes) -> list[bytes]:
    """Return the keys of a request, after checking their length and number."""
    if len(joined) % KEY_BYTES or len(joined) > MAX_KEYS * KEY_BYTES:
        raise UsageError(f"a request has up to {MAX_KEYS} keys of {KEY_BYTES} bytes each")
    return split(joined)


def check_ttl(ttl_s: float) -> float:
    if not isinstance(ttl_s, int | float) or not 0 < ttl_s <= MAX_LEASE_S:
        raise UsageError(f"a lease lasts for more than 0 and up to {MAX_LEASE_S} s, not {ttl_s!r}")
    return float(ttl_s)


class Holds:
    """It needs no lock, because the messages of one connection are handled one at a time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._holds: defaultdict[rpc.Connection, dict[int, Hold]] = defaultdict(dict)

    def add(self, connection: rpc.Connection, number: int, hold: Hold) -> Hold:
        if self._holds[connection].setdefault(number, hold) is not hold:
            self._store.release(hold)
            raise UsageError(f"hold {number} is already in use")
        return hold

    def release_later(self, connection: rpc.Connection, number: int, delay_s: float) -> None:
        hold = self.get(connection, number)
        timer = rpc.current_reactor().call_later(delay_s, partial(self.release, connection, number))
        hold.on_release.append(timer.cancel)

    def get(self, connection: rpc.Connection, number: int) -> Hold:
        if (hold := self._holds[connection].get(number)) is None:
            raise UsageError(f"there is no hold {number}")
        return hold

    def release(self, connection: rpc.Connection, number: int) -> None:
        if hold := self._holds[connection].pop(number, None):
            self._store.release(hold)

    def release_all(self, connection: rpc.Connection) -> None:
        for hold in self._holds.pop(connection, {}).values():
            self._store.release(hold)
