"""Pins that belong to the pool, and so outlast the client that has asked for them."""

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from enum import IntEnum

from kvpool.pool.index import Entry, Index, taken_bytes


class PinKind(IntEnum):
    HARD = 1  # never evicted
    SOFT = 2  # evicted only if nothing else can be
    READ = 3  # Mooncake's lease on a value that has been read. Not evicted until it ends


class Pins:
    """The store's lock guards it. A timed pin ends at the first `expire` after its time.

    `with_disk` says that the disk has every value too, so a READ pin may be given up for room.
    """

    def __init__(self, index: Index, capacity_bytes: int, alignment: int, with_disk: bool) -> None:
        self._index, self._capacity_bytes, self._alignment = index, capacity_bytes, alignment
        self._ends = {kind: OrderedDict[Entry, float]() for kind in PinKind}  # the oldest first
        self._weak_kinds = [PinKind.READ, PinKind.SOFT] if with_disk else [PinKind.SOFT]
        self._hard_bytes: Counter[str] = Counter()  # by tenant

    @property
    def can_give_up(self) -> bool:
        return any(self._ends[kind] for kind in self._weak_kinds)

    def add(self, kind: PinKind, chain: Sequence[Entry], seconds: float) -> None:
        """Pin entries of the index, or renew their pins. A hard pin may be refused."""
        ends = self._ends[kind]
        end = math.inf if kind is PinKind.HARD else time.monotonic() + seconds
        for entry in self._charge_hard_pins(chain) if kind is PinKind.HARD else reversed(chain):
            if ends.pop(entry, None) is None:
                self._index.pin([entry])
            ends[entry] = end

    def has(self, kind: PinKind, entry: Entry) -> bool:
        return self._ends[kind].get(entry, 0) > time.monotonic()

    def entries(self, kind: PinKind) -> list[Entry]:
        return list(self._ends[kind])

    def drop(self, kind: PinKind, entry: Entry) -> None:
        if self._ends[kind].pop(entry, None) is not None:
            self._index.unpin([entry])
            if kind is PinKind.HARD:
                self._hard_bytes[entry.tenant] -= taken_bytes(entry.nbytes, self._alignment)

    def drop_all(self, entry: Entry) -> None:
        for kind in self._ends:
            self.drop(kind, entry)

    def expire(self) -> None:
        now = time.monotonic()
        for kind, ends in self._ends.items():
            while ends and ends[oldest := next(iter(ends))] <= now:
                self.drop(kind, oldest)

    def num_weak(self, entry: Entry) -> int:
        """Count the entry's *weak* pins: those that may end early, to make room."""
        return sum(entry in self._ends[kind] for kind in self._weak_kinds)

    def weakly_pinned(self) -> Iterator[Entry]:
        """Yield the entries that have only weak pins, the oldest pin first."""
        for kind in self._weak_kinds:
            yield from (entry for entry in self._ends[kind] if entry.pins == self.num_weak(entry))

    def _charge_hard_pins(self, chain: Sequence[Entry]) -> Iterator[Entry]:
        """Yield the entries that need a pin, until one would take what another's share needs."""
        shares = Counter({name: each.share_bytes for name, each in self._index.limits.items()})
        claimed_bytes = (self._hard_bytes | shares).total()
        for entry in (each for each in chain if each not in self._ends[PinKind.HARD]):
            nbytes = taken_bytes(entry.nbytes, self._alignment)
            unused_share = max(shares[entry.tenant] - self._hard_bytes[entry.tenant], 0)
            claimed_bytes += max(nbytes - unused_share, 0)
            if claimed_bytes > self._capacity_bytes:
                return
            self._hard_bytes[entry.tenant] += nbytes
            yield entry
