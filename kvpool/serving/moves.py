"""Chooses which running requests move to other workers. The dispatcher holds its lock meanwhile.

A *tail* is the last requests of a batch. Once consolidated, they have their workers to themselves.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from kvpool.paged.spec import decode_spec
from kvpool.serving.placement import WorkerState
from kvpool.serving.request_state import RequestState

_MAX_TAIL_SHARE = 0.5  # of a worker's cache. The rest is for the answers to grow


def loads(states: Collection[RequestState]) -> Counter[WorkerState | None]:
    """Count the requests that each worker decodes."""
    return Counter(state.decoder for state in states)


def unreserved(
    states: Collection[RequestState], decoders: Sequence[WorkerState]
) -> list[WorkerState]:
    """Return the decoders that are not reserved for a tail."""
    reserved = {state.tail_worker for state in states}
    return [each for each in decoders if each not in reserved]


def drain(
    worker: WorkerState, states: Collection[RequestState], decoders: Sequence[WorkerState]
) -> bool:
    """Start moving requests off a dismissed worker. Returns whether it has none left."""
    involved = [state for state in states if worker in (state.decoder, state.source)]
    others = unreserved(states, decoders) or decoders
    for state in involved:
        if state.is_movable and others:
            state.move(min(others, key=loads(states).__getitem__))
    return not involved


def rebalance(states: Collection[RequestState], decoders: Sequence[WorkerState]) -> None:
    """Move the shortest requests from the busiest decoder to the idlest, until they are even."""
    counts, decoders = loads(states), unreserved(states, decoders)
    while decoders:
        busiest, idlest = (pick(decoders, key=counts.__getitem__) for pick in (max, min))
        movable = [
            state
            for state in states
            if state.decoder is busiest and state.is_movable and state.tail_worker is None
        ]
        if counts[busiest] - counts[idlest] <= 1 or not movable:
            return
        min(movable, key=lambda state: state.length).move(idlest)
        counts.update({busiest: -1, idlest: 1})


def choose_tail_workers(
    tail: Sequence[RequestState],
    states: Collection[RequestState],
    decoders: Sequence[WorkerState],
    num_workers: int,
) -> None:
    """Set each request's `tail_worker`. A request stays where it is if that worker has room.

    The workers that have an earlier tail are chosen first, and then those with most of this one.
    """
    if not decoders:
        return
    spec = decode_spec(decoders[0].join.spec)
    for state in tail:
        state.tail_worker = None
    earlier = [state for state in states if state.tail_worker in decoders]
    counts, own = Counter(state.tail_worker for state in earlier), loads(tail)
    room = {each: _MAX_TAIL_SHARE * each.join.num_blocks for each in decoders}
    for state in earlier:
        assert state.tail_worker is not None
        room[state.tail_worker] -= spec.blocks_for(state.length)
    ranked = sorted(decoders, key=lambda each: (counts[each], own[each]), reverse=True)
    chosen, spare = ranked[:num_workers], ranked[num_workers:]
    for state in sorted(tail, key=lambda state: state.decoder not in chosen):
        needed = spec.blocks_for(state.length)
        if spare and all(room[each] < needed for each in chosen):
            chosen.append(spare.pop(0))
        state.tail_worker = worker = min(
            [each for each in chosen if room[each] >= needed] or chosen,
            key=lambda each: (each is not state.decoder, counts[each]),
        )
        room[worker] -= needed
        counts[worker] += 1


def consolidate(states: Collection[RequestState], decoders: Sequence[WorkerState]) -> None:
    """Start moving each request of a tail to its worker, unless it is waiting for a hand-over."""
    for state in states:
        if (worker := state.tail_worker) is None or worker is state.decoder:
            continue
        if worker not in decoders:  # it has left, or has changed its role
            state.tail_worker = None
        elif state.is_movable:
            state.move(worker)
