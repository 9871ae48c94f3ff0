"""Ticks, slots, traded lanes, loans and desertion: hixl/native/collectives/lockstep.hpp."""

from functools import partial
from itertools import product

from tests.native.checker import (
    RELAXED,
    Fence,
    Load,
    Race,
    Read,
    Store,
    Write,
    Wrong,
    check,
)
from tests.native.quotes import quote

FOLDER = "hixl/native/collectives"
LOCKSTEP, WITHIN = f"{FOLDER}/lockstep.cpp", f"{FOLDER}/within.cpp"


def quotes():
    return [
        quote(LOCKSTEP, "Lockstep::slot(", alternate="(2 * rank + tick_ % 2)"),
        quote(LOCKSTEP, "Lockstep::lanes(", trade="size_ == 2 ? (rank + tick_) % 2 : 2 * rank +"),
        quote(LOCKSTEP, "Lockstep::pair_lane(", swap="is_traded_ ? writer * size_ + reader :"),
        quote(LOCKSTEP, "Lockstep::post(", post="slot(rank_).tick.store("),
        quote(LOCKSTEP, "Lockstep::has_posted(", look="theirs.load("),
        quote(LOCKSTEP, "Lockstep::desert(", tell="deserter.store(", fence_writes="thread_fence("),
        quote(LOCKSTEP, "Lockstep::deserter(", fence_reads="thread_fence(", ask="deserter.load("),
        quote(
            WITHIN,
            "WithinServer::advance(",
            offer="offer(run, round, range)",
            meet="lockstep_.have_all_posted()",
            compare="if (!run.is_agreed_so_far) break",
            take="!take(run, round, ",
            stay="is_any_lent ? lockstep_.deserter()",
            trade_after="lockstep_.trade()",
        ),
        quote(WITHIN, "WithinServer::take(", read_own_array="if (rank == topology_.rank)"),
        quote(f"{FOLDER}/executor.cpp", "Executor::advance(", return_loans="return_loans()"),
        quote(f"{FOLDER}/communicator.cpp", "Communicator::cancel(", desert="lockstep.desert()"),
        quote(
            "hixl/native/moe/shuffle.cpp",
            "Combine::run_columns(",
            stage_rows="stage(staged,",
            meet_for_rows="lap.meet()",
            weigh_rows="kernels.weigh(",
            trade_after_rows="if (pairs) lockstep.trade()",
        ),
    ]


def slot(code, rank, tick):
    return 2 * rank + (tick % 2 if code.alternate else 0)


def places(code, size, kind, writer, readers, tick, is_traded):
    if kind == "pairs":
        return [(kind, writer, each) if is_traded else (kind, each, writer) for each in readers]
    if kind == "lanes" and size == 2:
        return [(kind, (writer + tick) % 2)]
    return [(kind, writer if kind == "loan" else slot(code, writer, tick))]


def meet(code, size, me, tick, may_give_up=False):
    """Returns whether all have come."""
    yield Store(("tick", slot(code, me, tick)), tick, code.post)
    for peer in set(range(size)) - {me}:
        word = "tick", slot(code, peer, tick)
        if not may_give_up:
            yield Load(word, code.look, until=tick.__eq__)
        elif (yield Load(word, code.look)) != tick:
            return False
    return True


def run_calls(code, size, calls, me):
    """A call says where its payload lies. In a "mismatch", the ranks differ in that too."""
    tick, is_traded, peers = 0, False, tuple(set(range(size)) - {me})
    for call in calls:
        tick += 1
        kind = ("loan", "lanes", "pairs")[me] if call == "mismatch" else call
        for cell in places(code, size, kind, me, peers, tick, is_traded):
            yield Write(cell, (me, tick))
        yield Write(("digest", slot(code, me, tick)), kind)
        yield from meet(code, size, me, tick)

        agreed = True
        for rank in range(size if code.compare else 0):
            agreed &= (yield Read(("digest", slot(code, rank, tick)))) == kind
        if not agreed:
            assert call == "mismatch", "a mismatch that was none"
            continue
        for rank in peers if code.read_own_array else range(size):
            (cell,) = places(code, size, kind, rank, [me], tick, is_traded)
            assert (yield Read(cell)) == (rank, tick), "wrong bytes"
        is_traded ^= kind == "pairs" and bool(code.trade_after)
        if kind == "loan" and code.return_loans:
            tick += 1
            yield from meet(code, size, me, tick)


def lend_or_desert(code, size, me):
    """A deserter's memory changes under its readers, so it is modelled as relaxed words."""
    stays = yield from meet(code, size, me, 1, may_give_up=True)
    if stays:
        is_intact = True
        for peer in set(range(size)) - {me}:
            is_intact &= (yield Load(("loan", peer), RELAXED)) == 0
        yield Fence(code.fence_reads or RELAXED)
        stays = not (code.stay and (yield Load("deserter", code.ask)))
    if stays:
        assert is_intact, "wrong bytes"
        stays = yield from meet(code, size, me, 2, may_give_up=True)
    if not stays and code.desert:
        yield Store("deserter", 1, code.tell)
        yield Fence(code.fence_writes or RELAXED)
    yield Store(("loan", me), "reused", RELAXED)
    return stays


def ranks(program, code, size, *arguments):
    return [partial(program, code, size, *arguments, me) for me in range(size)]


def two_ranks(code):
    for calls in product(["lanes", "loan", "nook", "mismatch"], repeat=3):
        yield check(*ranks(run_calls, code, 2, calls))


def three_ranks(code):
    yield check(*ranks(run_calls, code, 3, ("lanes", "mismatch", "lanes", "loan", "loan", "nook")))


def pair_lanes(code):
    yield check(
        *ranks(run_calls, code, 3, ("pairs", "pairs", "mismatch", "pairs", "lanes", "pairs"))
    )


def desertion(code):
    for size in 2, 3:
        yield (result := check(*ranks(lend_or_desert, code, size)))
        assert {(True,) * size, (False,) * size} <= result.outcomes


MUTANTS = {
    two_ranks: [
        ({"post": RELAXED}, Race),
        ({"look": RELAXED}, Race),
        ({"alternate": None}, Race),
        ({"read_own_array": None}, Race),
        ({"return_loans": None}, Race),
        ({"compare": None}, Wrong),
    ],
    three_ranks: [({"post": RELAXED}, Race), ({"alternate": None}, Race)],
    pair_lanes: [({"post": RELAXED}, Race), ({"trade_after": None}, Race)],
    desertion: [
        ({"desert": None}, Wrong),
        ({"stay": None}, Wrong),
        ({"fence_reads": None}, Wrong),
        ({"fence_writes": None}, Wrong),
    ],
}
