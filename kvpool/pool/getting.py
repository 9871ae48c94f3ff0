"""A client's steps of a get: have the pool pin the values, copy them, and release them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from hixl.base.arrays import Array
from hixl.errors import UsageError
from kvpool.pool import messages
from kvpool.pool.connection import Connection
from kvpool.pool.messages import KEYS_PER_COPY, NO_ROOM, unpack
from kvpool.pool.retries import Retries
from kvpool.pool.session import Session
from kvpool.pool.values import Values

_WAIT_S = 1.0  # for memory that other calls hold, to bring values from a slower tier into it


class Pinned(NamedTuple):
    """Some of a batch's hits."""

    pool: Connection
    positions: Array  # in the batch
    offsets: Array
    sizes: Array


def get(session: Session, keys: list[bytes], targets: Values) -> list[bool]:
    def copy(hits: Pinned) -> None:
        if (wrong := np.flatnonzero(hits.sizes != targets.sizes[hits.positions])).size:
            position, nbytes = hits.positions[wrong[0]], hits.sizes[wrong[0]]
            expected = targets.sizes[position]
            raise UsageError(f"value {position} has {nbytes} bytes, but its output has {expected}")
        targets.copy(hits.positions, hits.offsets, hits.pool.read)

    return read(session, keys, copy)


def read(
    session: Session, keys: list[bytes], use: Callable[[Pinned], object], read_pin_s: float = 0
) -> list[bool]:
    """Pass all hits to `use` while they are pinned. Returns whether each key was found.

    If the values do not fit into memory together, those that have been used make room for the rest.
    """
    found, wanted = np.zeros(len(keys), bool), np.arange(len(keys))
    with session.suppress_lost_pool():
        pool, retries = session.connect(), Retries(_WAIT_S)
        while wanted.size:
            left, parts, may_retry = wanted[:0], [], not retries.is_over
            with ExitStack() as holds:
                for hits, no_room, later in _pin(pool, holds, keys, wanted, read_pin_s, may_retry):
                    parts += [hits[1:]] if hits.positions.size else []
                    if no_room.size and (parts or may_retry):
                        left = np.concatenate([no_room, later])
                        break
                if parts:
                    use(hits := Pinned(pool, *map(np.concatenate, zip(*parts, strict=True))))
                    found[hits.positions] = True
                    retries = Retries(_WAIT_S)
            if left.size and not parts:
                retries.pause()
            wanted = left
    return found.tolist()


@contextmanager
def borrow(session: Session, keys: list[bytes]) -> Iterator[list[Array | None]]:
    views: list[Array | None] = [None] * len(keys)
    with ExitStack() as holds:
        with session.suppress_lost_pool():
            for hits, _, _ in _pin(session.connect(), holds, keys, np.arange(len(keys))):
                found = hits.pool.views(hits.offsets, hits.sizes)
                for position, view in zip(hits.positions, found, strict=True):
                    views[position] = view
        yield views


def prefetch(session: Session, keys: list[bytes]) -> int:
    """Bring values into the pool's memory until it is full. Returns how many are there."""
    count = 0
    with session.suppress_lost_pool(), ExitStack() as holds:
        wanted = np.arange(len(keys))
        for hits, no_room, _ in _pin(session.connect(), holds, keys, wanted, is_get=False):
            count += len(hits.positions)
            if no_room.size:
                break
    return count


def _pin(
    pool: Connection,
    holds: ExitStack,
    keys: list[bytes],
    wanted: Array,
    read_pin_s: float = 0,
    may_retry: bool = False,
    is_get: bool = True,
) -> Iterator[tuple[Pinned, Array, Array]]:
    """For each request, yield its hits, its positions that had no room, and those not yet asked."""
    for start in range(0, len(wanted), KEYS_PER_COPY):
        part, hold = wanted[start : start + KEYS_PER_COPY], holds.enter_context(pool.hold())
        joined = b"".join(map(keys.__getitem__, part.tolist()))
        reply = pool.call(messages.Pin(hold, joined, read_pin_s, is_get, may_retry))
        offsets, sizes = unpack(reply).reshape(2, -1)
        are_hits = offsets >= 0
        hits = Pinned(pool, part[are_hits], offsets[are_hits], sizes[are_hits])
        yield hits, part[offsets == NO_ROOM], wanted[start + len(part) :]
