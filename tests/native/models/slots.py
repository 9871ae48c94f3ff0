"""Ranks of one server exchange data through slots, lanes and loans without races.

A separate model, which does not check the code. It describes lockstep.cpp and within.cpp in
hixl/native/collectives, and `Combine::run_columns` in hixl/native/moe/shuffle.cpp.
lockstep.hpp defines the terms.
"""

from functools import partial
from itertools import product

from tests.native.checker import (
    ACQUIRE,
    RELAXED,
    RELEASE,
    SEQ_CST,
    Fence,
    Load,
    Race,
    Read,
    Store,
    Write,
    Wrong,
    check,
)

STEPS = {
    # Lockstep::slot alternates between a rank's two slots.
    "alternate": True,
    # Lockstep::post and Lockstep::has_posted
    "post": SEQ_CST,
    "poll": SEQ_CST,
    # Lockstep::abandon, which Communicator::cancel calls
    "abandon": True,
    "store_abandoned": SEQ_CST,
    "fence_writes": RELEASE,
    # Lockstep::abandoned_by, which WithinServer::advance calls after it has read lent memory
    "check_abandoned": True,
    "fence_reads": ACQUIRE,
    "load_abandoned": SEQ_CST,
    # WithinServer::advance compares the digests first, and swaps the pair lanes last.
    "compare": True,
    "swap_after": True,
    # WithinServer::take reads this rank's own data from its array, and not from its lane.
    "read_own_array": True,
    # Executor::advance ends with one more tick if memory was lent.
    "return_loans": True,
}


def slot(steps, rank, tick):
    return 2 * rank + (tick % 2 if steps.alternate else 0)


def places(steps, size, kind, writer, readers, tick, is_swapped):
    if kind == "pairs":
        return [(kind, writer, each) if is_swapped else (kind, each, writer) for each in readers]
    if kind == "lanes" and size == 2:
        return [(kind, (writer + tick) % 2)]
    return [(kind, writer if kind == "loan" else slot(steps, writer, tick))]


def barrier(steps, size, me, tick, may_give_up=False):
    """Returns whether all ranks have posted the tick."""
    yield Store(("tick", slot(steps, me, tick)), tick, steps.post)
    for peer in set(range(size)) - {me}:
        word = "tick", slot(steps, peer, tick)
        if not may_give_up:
            yield Load(word, steps.poll, until=tick.__eq__)
        elif (yield Load(word, steps.poll)) != tick:
            return False
    return True


def run_calls(steps, size, calls, me):
    """Each call names where its payload lies. In a "mismatch", each rank uses another place."""
    tick, is_swapped, peers = 0, False, tuple(set(range(size)) - {me})
    for call in calls:
        tick += 1
        kind = ("loan", "lanes", "pairs")[me] if call == "mismatch" else call
        for cell in places(steps, size, kind, me, peers, tick, is_swapped):
            yield Write(cell, (me, tick))
        yield Write(("digest", slot(steps, me, tick)), kind)
        yield from barrier(steps, size, me, tick)

        agreed = True
        for rank in range(size if steps.compare else 0):
            agreed &= (yield Read(("digest", slot(steps, rank, tick)))) == kind
        if not agreed:
            assert call == "mismatch", "a false mismatch"
            continue
        for rank in peers if steps.read_own_array else range(size):
            (cell,) = places(steps, size, kind, rank, [me], tick, is_swapped)
            assert (yield Read(cell)) == (rank, tick), "wrong bytes"
        is_swapped ^= kind == "pairs" and bool(steps.swap_after)
        if kind == "loan" and steps.return_loans:
            tick += 1
            yield from barrier(steps, size, me, tick)


def lend_or_abandon(steps, size, me):
    """A rank that gives up reuses its memory at once, so that is modelled as relaxed atomics."""
    continues = yield from barrier(steps, size, me, 1, may_give_up=True)
    if continues:
        is_intact = True
        for peer in set(range(size)) - {me}:
            is_intact &= (yield Load(("loan", peer), RELAXED)) == 0
        yield Fence(steps.fence_reads or RELAXED)
        continues = not (steps.check_abandoned and (yield Load("abandoned", steps.load_abandoned)))
    if continues:
        assert is_intact, "wrong bytes"
        continues = yield from barrier(steps, size, me, 2, may_give_up=True)
    if not continues and steps.abandon:
        yield Store("abandoned", 1, steps.store_abandoned)
        yield Fence(steps.fence_writes or RELAXED)
    yield Store(("loan", me), "reused", RELAXED)
    return continues


def ranks(program, steps, size, *arguments):
    return [partial(program, steps, size, *arguments, me) for me in range(size)]


def two_ranks(steps):
    for calls in product(["lanes", "loan", "inline", "mismatch"], repeat=3):
        yield check(*ranks(run_calls, steps, 2, calls))


def three_ranks(steps):
    yield check(
        *ranks(run_calls, steps, 3, ("lanes", "mismatch", "lanes", "loan", "loan", "inline"))
    )


def pair_lanes(steps):
    yield check(
        *ranks(run_calls, steps, 3, ("pairs", "pairs", "mismatch", "pairs", "lanes", "pairs"))
    )


def abandonment(steps):
    for size in 2, 3:
        yield (result := check(*ranks(lend_or_abandon, steps, size)))
        assert {(True,) * size, (False,) * size} <= result.outcomes


MUTANTS = {
    two_ranks: [
        ({"post": RELAXED}, Race),
        ({"poll": RELAXED}, Race),
        ({"alternate": None}, Race),
        ({"read_own_array": None}, Race),
        ({"return_loans": None}, Race),
        ({"compare": None}, Wrong),
    ],
    three_ranks: [({"post": RELAXED}, Race), ({"alternate": None}, Race)],
    pair_lanes: [({"post": RELAXED}, Race), ({"swap_after": None}, Race)],
    abandonment: [
        ({"abandon": None}, Wrong),
        ({"check_abandoned": None}, Wrong),
        ({"fence_reads": None}, Wrong),
        ({"fence_writes": None}, Wrong),
    ],
}
