"""A client's steps of a put: reserve memory in the pool, copy the values there, and commit."""

from contextlib import ExitStack, suppress

import msgspec
import numpy as np

from hixl.base.arrays import Array
from kvpool.errors import PoolFullError
from kvpool.pool import messages
from kvpool.pool.connection import Connection
from kvpool.pool.disk_files import footprint
from kvpool.pool.messages import ABSENT, KEYS_PER_COPY, pack, unpack
from kvpool.pool.options import PutOptions
from kvpool.pool.retries import Retries
from kvpool.pool.session import Session, split_batch
from kvpool.pool.values import Values


def put(session: Session, keys: list[bytes], values: Values, options: PutOptions) -> list[bool]:
    """Returns for each key whether it is stored as the options ask."""
    retries, stored = Retries(options.wait_s), np.zeros(len(keys), bool)
    with session.suppress_lost_pool():
        while True:
            try:
                _Put(session.connect(), keys, values, options, stored).run()
                break
            except PoolFullError:
                if retries.is_over:
                    raise
            retries.pause()
    return stored.tolist()


class _Put:
    """One try. A *round* stores as many values as the memory holds at once."""

    def __init__(
        self,
        pool: Connection,
        keys: list[bytes],
        values: Values,
        options: PutOptions,
        stored: Array,
    ) -> None:
        self._pool, self._keys, self._values, self._options = pool, keys, values, options
        self._stored = stored

    def run(self) -> None:
        """Raises `PoolFullError` only if it has stored nothing."""
        left, disk_bytes = self._round(np.arange(len(self._keys))), self._pool.info.disk_bytes
        if not (left.size and disk_bytes):
            return
        # What a round has committed is on the disk, so the next round may evict it from memory.
        left = left[np.cumsum([footprint(n) for n in self._values.sizes])[left] <= disk_bytes]
        with suppress(PoolFullError):
            while left.size and len(later := self._round(left)) < len(left):
                left = later
        for start, joined in reversed(list(split_batch(self._keys))):  # the first is evicted last
            are_there = self._pool.call(messages.Touch(joined))
            self._stored[start : start + len(are_there)] &= are_there

    def _round(self, wanted: Array) -> Array:
        """Store the values at these positions. Returns those for which there was no room."""
        pool, reserved, left = self._pool, [], wanted[:0]
        places = np.full(len(wanted), ABSENT)
        with ExitStack() as holds:
            for start in range(0, len(wanted), KEYS_PER_COPY):
                part, hold = wanted[start : start + KEYS_PER_COPY], holds.enter_context(pool.hold())
                try:
                    offsets = self._reserve(hold, part)
                except PoolFullError:
                    if not start:
                        raise
                    left = wanted[start:]  # the earlier keys of this batch have filled the pool
                    break
                reserved.append((hold, part))
                places[start : start + len(part)] = offsets
                if ABSENT in offsets:
                    left = np.concatenate([part[offsets == ABSENT], wanted[start + len(part) :]])
                    break
            self._values.copy(wanted[places >= 0], places[places >= 0], pool.write)
            for hold, part in reversed(reserved):
                self._stored[part] = pool.call(self._options.commit(hold))
        return left

    def _reserve(self, hold: int, part: Array) -> Array:
        pool, options, positions = self._pool, self._options, part.tolist()
        keys, sizes = b"".join(map(self._keys.__getitem__, positions)), self._values.sizes[part]
        offsets = unpack(pool.call(messages.Reserve(hold, keys, pack(sizes), options.version)))
        if options.blocks and pool.info.has_events:
            for position, at in enumerate(positions):
                pool.notify(
                    msgspec.structs.replace(options.blocks[at], hold=hold, position=position)
                )
        return offsets
