"""The pool behind a `MooncakeDistributedStore`, and puts and gets of raw pointers."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from hixl.base.arrays import Array
from hixl.base.settings import Settings
from hixl.errors import PeerLostError, UsageError
from kvpool.errors import PoolFullError
from kvpool.keys import as_keys, as_version
from kvpool.mooncake.codes import BAD_PARAMETERS, NO_SPACE, NOT_FOUND, OK
from kvpool.pool import getting, putting
from kvpool.pool.client import connect
from kvpool.pool.options import PutOptions
from kvpool.pool.pool import Pool
from kvpool.pool.session import Session
from kvpool.pool.values import Extents

_WAIT_S = 0.1  # for free memory, if all of the pool is pinned

Lists = Sequence[Sequence[int]]


class Backend:
    """A client of the pool at `address`. With a capacity, it starts that pool if none runs."""

    def __init__(self, address: str, capacity_bytes: int, tenant: str, pool: Pool | None) -> None:
        self.version = f"mooncake {tenant!r}"  # so that `remove_all` affects only this tenant
        self._address, self._capacity_bytes = address, capacity_bytes
        self.pool = pool  # that this store runs, perhaps since an earlier `setup`
        self._start_pool()
        self.client = connect(address)
        self._session = Session(address, Settings.from_environment().timeout_s, "")

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()

    def keys(self, keys: Sequence[str]) -> list[bytes]:
        return as_keys([f"{self.version} {key}" for key in keys])

    def put(self, keys: Sequence[str], addresses: Lists, sizes: Lists) -> Array:
        """Return a code for each key."""
        values = _extents(keys, addresses, sizes)
        codes = np.where(values.sizes > 0, NO_SPACE, BAD_PARAMETERS)
        chosen = np.flatnonzero((values.sizes > 0) & (values.sizes <= self._capacity()))
        names, values = self.keys([keys[at] for at in chosen.tolist()]), values.subset(chosen)
        with suppress(PoolFullError):
            are_held = putting.put(
                self._session, names, values, PutOptions(as_version(self.version), _WAIT_S)
            )
            codes[chosen[np.array(are_held, bool)]] = OK
        return codes

    def get(self, keys: Sequence[str], addresses: Lists, capacities: Lists) -> Array:
        """Return for each key the size of its value, or a code."""
        buffers, codes = _extents(keys, addresses, capacities), np.full(len(keys), NOT_FOUND)

        def copy(hits: getting.Pinned) -> None:
            fits = hits.sizes <= buffers.sizes[hits.positions]
            buffers.copy(hits.positions[fits], hits.offsets[fits], hits.pool.read, hits.sizes[fits])
            codes[hits.positions] = np.where(fits, hits.sizes, BAD_PARAMETERS)

        getting.read(self._session, self.keys(keys), copy)
        return codes

    def _start_pool(self) -> None:
        if self._capacity_bytes:
            with suppress(UsageError):  # another process runs the pool
                self.pool = Pool(self._capacity_bytes, address=self._address)

    def _capacity(self) -> int:
        """Return the pool's size. If the pool's process has ended, first start a new pool."""
        try:
            return self._session.connect().info.room_bytes
        except PeerLostError:
            self._start_pool()
            return self._session.connect().info.room_bytes


def _extents(keys: Sequence[str], addresses: Lists, sizes: Lists) -> Extents:
    counts = [len(each) for each in addresses]
    if len(counts) != len(keys) or counts != [len(each) for each in sizes]:
        raise UsageError("the keys, the pointers and the sizes differ in number")
    starts, lengths = (np.fromiter(chain(*each), np.int64) for each in (addresses, sizes))
    if np.any(lengths < 0) or np.any(starts[lengths > 0] <= 0):
        raise UsageError("a pointer is null, or a size is negative")
    return Extents(starts, lengths, counts)
