"""What a `MooncakeDistributedStore` does on the pools of its store (see `segments.py`).

There is no index of all keys. A call asks one pool after another for the keys that are left.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from hixl.base.arrays import Array
from hixl.base.settings import Settings, parse_seconds
from hixl.errors import PeerLostError, UsageError
from kvpool.errors import PoolFullError
from kvpool.keys import as_keys, as_version
from kvpool.mooncake.codes import BAD_PARAMETERS, NO_SPACE, NOT_FOUND, OK
from kvpool.mooncake.config import ReplicateConfig, pin_of
from kvpool.mooncake.segments import join_store
from kvpool.pool import getting, messages, putting
from kvpool.pool.getting import Pinned
from kvpool.pool.options import PutOptions
from kvpool.pool.session import Session
from kvpool.pool.tenants import check_name
from kvpool.pool.values import Extents

LEASE_S = 10.0  # Mooncake's default
_WAIT_S = 0.1  # for free memory, if all of a pool is pinned

Lists = Sequence[Sequence[int]]


class Segment(NamedTuple):
    hostname: str
    session: Session


class Backend:
    def __init__(self, master: str, hostname: str, segment_bytes: int, tenant: str) -> None:
        self.hostname, self._tenant = hostname, "" if tenant == "default" else check_name(tenant)
        self._label = f"mooncake {tenant!r}"  # it begins every key, and is the values' version
        self._timeout_s = max(5, parse_seconds(Settings.from_environment().mooncake_timeout))
        self._known: dict[str, Segment] = {}  # by the pool's name
        self._store = join_store(master, self._tenant, hostname, segment_bytes, self._timeout_s)
        self.close = self._store.close

    def segments(self) -> list[Segment]:
        known = {
            it.name: self._known.get(it.name) or self._open(it) for it in self._store.members()
        }
        self._known = known
        return list(known.values())

    def put(self, keys: Sequence[str], values: Extents, config: Any) -> Array:
        """Return a code for each key."""
        config = _checked(keys, values, config)
        options = PutOptions(as_version(self._label), _WAIT_S, *pin_of(config))
        names, segments = self._names(keys), self.segments()
        stored_in = np.zeros((len(segments), len(keys)), bool)
        is_old = np.zeros(len(keys), bool)  # such a key keeps its value, its pin and its place
        if len(segments) > 1 or options.pin:
            is_old = self._find(segments, names, messages.Touch)
        is_wanted = (values.sizes > 0) & ~is_old
        for row, limit_bytes, info in self._places(segments, config):
            # More than this would evict the values that this call has already put there.
            left_bytes = max(info.room_bytes, info.disk_bytes) - values.sizes[stored_in[row]].sum()
            lacks_copy = is_wanted & ~stored_in[row] & (stored_in.sum(0) < config.replica_num)
            chosen = np.flatnonzero(lacks_copy & (values.sizes <= info.room_bytes))
            chosen = chosen[np.cumsum(values.sizes[chosen]) <= min(limit_bytes, left_bytes)]
            if chosen.size:
                some = [names[at] for at in chosen.tolist()], values.subset(chosen)
                with suppress(PoolFullError):
                    stored_in[row, chosen] = putting.put(segments[row].session, *some, options)
        codes = np.where(is_old | stored_in.any(0), OK, NO_SPACE)
        return np.where(values.sizes > 0, codes, BAD_PARAMETERS)

    def upsert(self, keys: Sequence[str], values: Extents, config: Any) -> Array:
        """An old value stays if no pool is large enough for the new one."""
        config = _checked(keys, values, config)
        places = self._places(self.segments(), config)
        is_too_large = values.sizes > max((info.room_bytes for _, _, info in places), default=0)
        self.remove(list(compress(keys, (values.sizes > 0) & ~is_too_large)))
        return np.where(is_too_large, NO_SPACE, self.put(keys, values, config))

    def read(self, keys: Sequence[str], use: Callable[[Pinned], object]) -> Array:
        """Lease the values, and pass them to `use`. Returns their sizes, or codes."""
        names, codes = self._names(keys), np.full(len(keys), NOT_FOUND)
        for segment in self.segments():
            if (left := np.flatnonzero(codes < 0)).size:

                def use_hits(hits: Pinned, left: Array = left) -> None:
                    use(hits := hits._replace(positions=left[hits.positions]))
                    codes[hits.positions] = hits.sizes

                getting.read(
                    segment.session, [names[at] for at in left.tolist()], use_hits, LEASE_S
                )
        return codes

    def get_into(self, keys: Sequence[str], buffers: Extents) -> Array:
        if len(keys) != len(buffers.sizes):
            raise UsageError("the keys and the buffers differ in number")

        def copy(hits: Pinned) -> None:
            fits = hits.sizes <= buffers.sizes[hits.positions]
            buffers.copy(hits.positions[fits], hits.offsets[fits], hits.pool.read, hits.sizes[fits])

        sizes = self.read(keys, copy)
        return np.where(sizes <= buffers.sizes, sizes, BAD_PARAMETERS)

    def exists(self, keys: Sequence[str], lease_s: float) -> Array:
        names = self._names(keys)
        return self._find(self.segments(), names, lambda it: messages.Contains(it, lease_s))

    def replicas(self, keys: Sequence[str]) -> Iterator[tuple[str, str, int]]:
        """Yield the key, the segment's hostname and the size, for each copy."""
        for segment in self.segments():
            found: list[Pinned] = []
            getting.read(segment.session, self._names(keys), found.append, LEASE_S)
            for hits in found:
                for position, nbytes in zip(hits.positions, hits.sizes, strict=True):
                    yield keys[position], segment.hostname, int(nbytes)

    def remove(self, keys: Sequence[str]) -> Array:
        names, codes = self._names(keys), np.full(len(keys), NOT_FOUND)
        for were_held in self._on_all(lambda it: it.remove(names)):
            codes[np.array(were_held, bool)] = OK
        return codes

    def remove_all(self) -> int:
        request = messages.Invalidate(as_version(self._label))
        return sum(self._on_all(lambda session: session.connect().call(request)))

    def _names(self, keys: Sequence[str]) -> list[bytes]:
        return as_keys([f"{self._label} {key}" for key in keys])

    def _open(self, member: messages.Member) -> Segment:
        """A member on this host is reached through its shared memory."""
        session = Session(member.name, self._timeout_s, self._tenant)
        if member.network_address:
            try:
                session.connect()
            except PeerLostError:
                session = Session(member.network_address, self._timeout_s, self._tenant)
        return Segment(member.hostname, session)

    def _find(self, segments: list[Segment], names: list[bytes], request: Any) -> Array:
        found = np.zeros(len(names), bool)
        for segment in segments:
            left = np.flatnonzero(~found)
            found[left] = segment.session.ask([names[at] for at in left.tolist()], request)
        return found

    def _places(
        self, segments: list[Segment], config: ReplicateConfig
    ) -> Iterator[tuple[int, float, messages.PoolInfo]]:
        """Yield where to try a put: a segment's index, how many bytes to put, and its sizes.

        Preferred segments come first. Then free memory is used, and only then are values evicted.
        """
        infos, free = {}, {}
        for row, (_, session) in enumerate(segments):
            with session.suppress_lost_pool():
                pool = session.connect()
                free[row] = pool.call(messages.GetFreeBytes()) if len(segments) > 1 else 0
                infos[row] = pool.info
        for hostname in (config.preferred_segment, *config.preferred_segments):
            yield from (
                (it, np.inf, infos[it]) for it in infos if segments[it].hostname == hostname
            )
        yield from (
            (it, free[it], infos[it]) for it in sorted(infos, key=lambda it: -free[it]) if free[it]
        )
        # In a random order, in which a segment comes first in proportion to its size.
        for row in sorted(infos, key=lambda it: random.expovariate(infos[it].room_bytes + 1)):
            yield row, np.inf, infos[row]

    def _on_all(self, remove: Callable[[Session], Any]) -> list[Any]:
        """A segment that cannot be reached fails a removal, unless it has left the store."""
        results = []
        for segment in self.segments():
            try:
                results.append(remove(segment.session))
            except PeerLostError:
                if segment in self.segments():
                    raise
        return results


def _checked(keys: Sequence[str], values: Extents, config: Any) -> ReplicateConfig:
    options = ReplicateConfig() if config is None else config
    if len(keys) != len(values.sizes):
        raise UsageError("the keys and the values differ in number")
    if not isinstance(options, ReplicateConfig) or options.replica_num < 1:
        raise UsageError("config must be a ReplicateConfig whose replica_num is at least 1")
    pin_of(options)  # before an upsert removes anything
    return options


def extents(addresses: Lists, sizes: Lists) -> Extents:
    """Describe values that are each made of several buffers."""
    counts = [len(each) for each in addresses]
    if counts != [len(each) for each in sizes]:
        raise UsageError("the pointers and the sizes differ in number")
    starts, lengths = (np.fromiter(chain.from_iterable(it), np.int64) for it in (addresses, sizes))
    if np.any(lengths < 0) or np.any(starts[lengths > 0] <= 0):
        raise UsageError("a pointer is null, or a size is negative")
    return Extents(starts, lengths, counts)


def one_buffer_each(values: Sequence[int]) -> Lists:
    return [[value] for value in values]
