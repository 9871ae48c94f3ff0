"""A latency and bandwidth model of a large cluster, run on the real plans. Nothing is measured."""

from collections import Counter
from typing import NamedTuple

from collectives.executors.composite import window_bytes
from collectives.executors.within import SLOT_BYTES
from collectives.plans import algorithms
from collectives.plans.model import Link, Opening, Space, Topology

from hixl.units import KiB, MiB

NUM_SERVERS, RANKS_PER_SERVER = 64, 8
LATENCY_S = 50e-6
MESSAGE_S = 15e-6  # of a rank's own time, to send one or to receive one
RANK_BYTES_PER_S, SERVER_BYTES_PER_S, MEMORY_BYTES_PER_S = 1e9, 12.5e9, 5e9
TICK_S = 2e-6


class Forecast(NamedTuple):
    seconds: float
    connections: int  # of the busiest rank
    nbytes: int  # of memory, on the fullest rank


def forecast(topology, plan):
    """Plans here count bytes. Rounds take turns, and each ends with its slowest rank or server."""
    is_opening = plan.opening is Opening.BUILT_IN
    window = plan.longest if is_opening else min(plan.longest, window_bytes(topology.size))
    num_windows = -(-plan.longest // window) if window else 1
    seconds, links, in_flight = 0, set(), 0
    for link, moves in plan.rounds:
        flows, in_window = Counter(), Counter()
        for move in moves:
            for pair in ((s, t) for s in move.sources for t in move.targets if s != t):
                flows[pair] += move.length
                in_window[pair[1]] += min(move.length, window)
        received, sent, messages, by_server = Counter(), Counter(), Counter(), Counter()
        for (source, target), nbytes in flows.items():
            sent[source] += nbytes
            received[target] += nbytes
            messages.update((source, target))
            for end, rank in enumerate((source, target)):
                by_server[end, topology.server_of[rank][0]] += nbytes
        if link is Link.SHM:
            seconds += num_windows * TICK_S + max(received.values()) / MEMORY_BYTES_PER_S
            continue
        most = max(*sent.values(), *received.values())
        seconds += num_windows * (LATENCY_S + max(messages.values()) * MESSAGE_S)
        seconds += max(most / RANK_BYTES_PER_S, max(by_server.values()) / SERVER_BYTES_PER_S)
        links |= flows.keys()
        in_flight = max(in_flight, 2 * max(in_window.values()))  # a window out, and one in

    if not is_opening:
        seconds += forecast(topology, barrier := algorithms.barrier(topology)).seconds
        links |= {
            (s, t)
            for each in barrier.rounds
            for move in each.moves
            for s in move.sources
            for t in move.targets
            if each.link is Link.ZMQ and s != t
        }
    targets = (move.target for each in plan.rounds for move in each.moves)
    scratch = window * len({t.offset for t in targets if t.space is Space.SCRATCH})
    # Each rank writes only the scratch of the pieces that it is the proxy for.
    scratch //= 1 if is_opening else RANKS_PER_SERVER
    connections = max(Counter(rank for pair in links for rank in pair).values())
    return Forecast(seconds, connections, 2 * SLOT_BYTES + scratch + in_flight)


def model():
    size = NUM_SERVERS * RANKS_PER_SERVER
    topology = Topology(range(at, at + RANKS_PER_SERVER) for at in range(0, size, RANKS_PER_SERVER))
    plans = {
        **{
            ("all_reduce", n): algorithms.all_reduce(topology, n, 1, strict=False)
            for n in (8, 32 * KiB, 64 * KiB, 16 * MiB, 1024 * MiB)
        },
        ("all_gather", 512 * MiB): algorithms.all_gather(topology, [MiB] * size),
        ("broadcast", 1024 * MiB): algorithms.broadcast(topology, 1024 * MiB, 0),
        ("all_to_all", 32 * MiB): algorithms.all_to_all(topology, [[64 * KiB] * size] * size),
    }
    return {case: forecast(topology, plan) for case, plan in plans.items()}
