"""A latency and bandwidth model of a large cluster, run on the real plans. Nothing is measured."""

from collections import Counter
from typing import NamedTuple

from collectives.runtime import tuning
from collectives.runtime.links import SLOT_BYTES
from collectives.runtime.topology import Topology
from hixl import _native
from hixl.base.units import KiB, MiB

NUM_SERVERS, RANKS_PER_SERVER = 64, 8
SIZE = NUM_SERVERS * RANKS_PER_SERVER
LABELS = [rank // RANKS_PER_SERVER for rank in range(SIZE)]
LATENCY_S = 50e-6
MESSAGE_S = 5e-6  # a rank's CPU time to send or receive one message
RANK_BYTES_PER_S, SERVER_BYTES_PER_S, MEMORY_BYTES_PER_S = 2e9, 12.5e9, 5e9
TICK_S = 2e-6
_WHOLE, _NOTHING = -1, -2  # a place's piece; see native/collectives/plan.hpp


class Forecast(NamedTuple):
    seconds: float
    connections: int  # of the busiest rank
    nbytes: int  # of memory, on the rank that needs most


def plans_for(operation, nbytes):
    size_class = max(0, nbytes - 1).bit_length()
    algorithm = tuning.default_table(Topology(LABELS))[operation][size_class].algorithm
    arguments = _native.Operation[operation], _native.Algorithm[algorithm], 0, False
    return [_native.make_plan(_native.Topology(rank, LABELS), *arguments) for rank in range(SIZE)]


def forecast(operation, nbytes):
    """Rounds run one after another, and each lasts as long as its slowest rank or server."""
    plans = plans_for(operation, nbytes)
    piece = nbytes // (plans[0].num_pieces or (1 if operation == "all_reduce" else SIZE))
    window = piece if plans[0].is_relayed else min(piece, _native.window_bytes(SIZE))
    num_windows = -(-piece // window) if window else 1

    def length(place):
        whole = piece if operation == "all_gather" else nbytes
        return {_WHOLE: whole, _NOTHING: 0}.get(place.piece, piece)

    seconds, peers, in_flight = 0, [set() for _ in plans], 0
    for rounds in zip(*(plan.rounds for plan in plans), strict=True):
        if not rounds[0].is_across:
            most = max(sum(length(s.target) * s.count for s in each.steps) for each in rounds)
            seconds += num_windows * TICK_S + most / MEMORY_BYTES_PER_S
            continue
        by_rank, by_server, num_messages = Counter(), Counter(), Counter()
        for rank, each in enumerate(rounds):
            for way, transfers in enumerate((each.sends, each.receives)):
                by_rank[way, rank] = sum(length(transfer.place) for transfer in transfers)
                by_server[way, LABELS[rank]] += by_rank[way, rank]
                num_messages[rank] += len(ends := {transfer.peer for transfer in transfers})
                peers[rank] |= ends
        most = max(by_rank.values())
        seconds += LATENCY_S + num_windows * max(num_messages.values()) * MESSAGE_S
        seconds += max(most / RANK_BYTES_PER_S, max(by_server.values()) / SERVER_BYTES_PER_S)
        in_flight = max(in_flight, 2 * most // num_windows)  # a window out, and one in

    connections = max(map(len, peers))
    if not plans[0].has_opening:
        seconds += forecast("all_reduce", 0).seconds
    depth = min(num_windows, 1 + sum(each.is_across for each in plans[0].rounds))
    scratch = depth * window * max(plan.num_slots for plan in plans)
    return Forecast(seconds, connections, 3 * SLOT_BYTES + scratch + in_flight)


def model():
    cases = [
        *(("all_reduce", nbytes) for nbytes in (8, 8 * KiB, 64 * KiB, 16 * MiB, 1024 * MiB)),
        ("all_gather", 512 * MiB),
        ("broadcast", 1024 * MiB),
        ("all_to_all", 32 * MiB),
    ]
    return {case: forecast(*case) for case in cases}
