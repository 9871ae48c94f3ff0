"""Rounds within a server: translated once into a native program. See `native/executor.hpp`."""

from collections import Counter, deque
from collections.abc import Sequence
from itertools import chain

from collectives.executors.elements import Elements
from collectives.group import Group
from collectives.plans.model import Move, Place, Ranks, Round
from hixl import _native
from hixl.memory.importer import open_segment
from hixl.memory.segment import Segment, round_up
from hixl.units import KiB, MiB

# All measured with `hixl bench`.
SLOT_BYTES = 1 * MiB
_MAX_LANE_BYTES = 256 * KiB  # so that a pass stays in a core's own cache
_LEND_FROM_BYTES = 128 * KiB  # below this, the closing tick costs more than the copy it saves
# Two ranks trade lanes, which moves a cached line between cores half as often as lending an
# array that is then overwritten. Below this, lending saves a quarter where the cores share a cache,
# but takes twice as long where they do not.
_TWO_LEND_FROM_BYTES = 4 * MiB
_PAIR_LANES_FROM_BYTES = 256  # smaller offers lie closer together in a slot
_STREAM_FROM_BYTES = 16 * MiB  # written by a whole server in one call

_MAX_BORROWED_SEGMENTS = 1024


class WithinServer:
    def __init__(
        self, group: Group, server: Ranks, shared: Segment, exporters: Sequence[str], crowded: bool
    ) -> None:
        """`exporters` gives, by rank, where each lends its device memory."""
        self._group, self._server, self._exporters = group, server, exporters
        self._index = {rank: index for index, rank in enumerate(server)}
        self._borrowed: dict[int, _native.Mapping] = {}
        # One of these may be an operand of the running step, which has one for each peer.
        self._evicted: deque[_native.Mapping] = deque(maxlen=len(server))
        self.executor = _native.Executor(
            shared.mapping,
            self._index[group.rank],
            server,
            SLOT_BYTES,
            crowded,
            group.steps,
            lambda index, waited_s: group.check(server[index], waited_s),
            lambda index, segment_id: self.borrow(server[index], segment_id),
        )

    def compile(self, rounds: Sequence[Round], elements: Elements, window: int) -> _native.Program:
        """All that shapes the slots is derived from the plan, so the server's ranks agree on it."""
        local = [[move for move in each.moves if move.targets[0] in self._index] for each in rounds]
        wanted = round_up(max(1, window * elements.itemsize), 16)
        pair_bytes = self.executor.pair_bytes if wanted >= _PAIR_LANES_FROM_BYTES else 0
        pairs = [pair_bytes > 0 and _suits_pair_lanes(moves, len(self._server)) for moves in local]
        compiled = [
            self._translate(moves, in_pairs, elements, window)
            for moves, in_pairs in zip(local, pairs, strict=True)
        ]
        num_lanes = max(1, *(num_lanes for _, num_lanes in compiled))
        room = min(_MAX_LANE_BYTES, SLOT_BYTES // num_lanes // 64 * 64)
        room = min(room, pair_bytes) if any(pairs) else room
        lane_bytes = wanted if wanted < 64 else min(round_up(wanted, 64), room)

        written = sum(move.length * len(move.targets) for move in chain(*local)) * elements.itemsize
        overwrites = len(rounds) > 1 and len(self._server) == 2
        lend_from = _TWO_LEND_FROM_BYTES if overwrites else _LEND_FROM_BYTES
        return _native.Program(
            self.executor,
            rounds=[native for native, _ in compiled],
            chunk=lane_bytes // elements.itemsize,
            lane_bytes=lane_bytes,
            num_lanes=num_lanes,
            num_ranks=self._group.size,
            lends=wanted * num_lanes >= lend_from,
            # A reduction has just read the lines that it writes, so they are in the cache anyway.
            streams=written >= _STREAM_FROM_BYTES and not elements.kernels,
        )

    def borrow(self, peer: int, segment_id: int) -> int:
        """Where a peer's segment lies here. Keeping an old mapping costs only address space."""
        mapping = self._borrowed.pop(segment_id, None)
        if mapping is None:
            with self._group.blaming(peer):
                segment = open_segment(self._exporters[peer], segment_id, self._group.timeout_s)
            mapping = segment.mapping
        if len(self._borrowed) >= _MAX_BORROWED_SEGMENTS:
            self._evicted.append(self._borrowed.pop(next(iter(self._borrowed))))
            self.executor.forget_borrowed()
        self._borrowed[segment_id] = mapping
        return mapping.address

    def close(self) -> None:
        del self.executor  # its callbacks form a cycle that the garbage collector cannot see
        self._borrowed.clear()
        self._evicted.clear()

    def _translate(
        self, moves: list[Move], in_pairs: bool, elements: Elements, window: int
    ) -> tuple[_native.Round, int]:
        """This rank's offers and steps, and the most offers that any rank makes."""

        def native(place: Place) -> _native.Place:
            return _native.Place(place.space, elements.byte_offset(place, window))

        me, lanes = self._group.rank, dict.fromkeys(self._server, 0)
        offers, steps, itemsize = [], [], elements.itemsize
        for sources, source, targets, target, length, stage in moves:
            lane = dict.fromkeys(sources, self._index[targets[0]]) if in_pairs else lanes
            if me in targets:
                operands = [
                    _native.Source(self._index[rank], lane[rank], native(source))
                    for rank in sources
                ]
                if stage is None:
                    step = _native.Step(native(target), length, operands[0], itemsize)
                else:
                    step = _native.Step(native(target), length, operands, elements.kernels[stage])
                steps.append(step)
            for rank in sources:
                if targets != (rank,):
                    if rank == me:
                        offers.append(_native.Offer(native(source), length, itemsize, lane[me]))
                    lanes[rank] += 1
        return _native.Round(offers, steps, in_pairs), max(lanes.values())


def _suits_pair_lanes(moves: list[Move], size: int) -> bool:
    """Each offer must have one reader, who gets nothing else from that rank.

    A pair lane is a rank's share of a slot, so it pays only where a slot would be shared out too.
    """
    offers = [(rank, m.targets) for m in moves for rank in m.sources if m.targets != (rank,)]
    most = max(Counter(rank for rank, _ in offers).values(), default=0)
    is_pairwise = all(len(to) == 1 for _, to in offers) and len(set(offers)) == len(offers)
    return is_pairwise and 2 * most >= size
