"""Recognise a pipeline from who sends to whom."""

from collections import defaultdict

import numpy as np

from collectives.diagnosis.timeline import Timeline

_MIN_MESSAGES = 4  # fewer are part of the start-up


def pipeline_stages(timeline: Timeline) -> list[tuple[int, ...]]:
    """Return the ranks of each stage, or no stages if the job is not a pipeline.

    In a pipeline, the messages join the ranks into chains of equal length, in the order of their
    numbers. With interleaved stages, the two ends of a chain exchange messages too.
    """
    neighbours: dict[int, set[int]] = defaultdict(set)
    for rank, trace in timeline.traces.items():
        peers = trace.operations["peer"][trace.is_message]
        for peer, count in zip(*np.unique(peers, return_counts=True), strict=True):
            if count >= _MIN_MESSAGES and peer >= 0 and peer != rank:
                neighbours[rank].add(int(peer))
                neighbours[int(peer)].add(rank)
    chains = [_chain_from(rank, neighbours) for rank in neighbours if rank < min(neighbours[rank])]
    if len(set(map(len, chains))) != 1 or sum(map(len, chains)) != len(neighbours):
        return []
    return list(zip(*sorted(chains), strict=True))


def _chain_from(first: int, neighbours: dict[int, set[int]]) -> list[int]:
    """Return an empty list if a rank has other neighbours than a chain allows."""
    chain = [first]
    while later := [peer for peer in neighbours[chain[-1]] if peer > chain[-1]]:
        if len(later) > (2 if chain == [first] else 1):
            return []
        chain.append(min(later))
    return chain if neighbours[first] <= {chain[1], chain[-1]} else []
