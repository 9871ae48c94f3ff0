"""Threads share a transfer's batches, and none writes once any has learnt the outcome.

See `Copy` in hixl/native/engine/transfer.cpp. An aborted claim rests on this when it frees its blocks.
"""

from functools import partial

from tests.native.checker import (
    ACQ_REL,
    ACQUIRE,
    RELAXED,
    Load,
    Race,
    Read,
    Update,
    Write,
    check,
)
from tests.native.quotes import quote

CPP = "hixl/native/engine/transfer.cpp"
NUM_BATCHES = 2


def quotes():
    return [
        quote(
            CPP,
            "Copy::run(",
            count_in="++num_copying_",
            see_failure="failure_ == kDone",
            take="next_batch_++",
            copy="copy_blocks(",
            count_done="++num_copied_",
            count_out="--num_copying_",
            end="return settle()",
        ),
        quote(CPP, "Copy::stop(", fail="failure_.compare_exchange_strong(", halt="settle()"),
        quote(CPP, "Copy::settle(", settle="num_copying_ != 0", see_done="num_copied_ =="),
    ]


def add(word, amount, order):
    return Update(word, lambda count: count + amount, order)


def settle(code):
    if code.settle:
        yield Load("copying", code.settle, until=lambda count: count == 0)
    is_done = (yield Load("copied", code.see_done)) == NUM_BATCHES
    for batch in range(NUM_BATCHES):
        assert (yield Read(batch)) or not is_done, "a batch is missing"
    return is_done


def run(code):
    batch = 0
    while batch < NUM_BATCHES:
        yield add("copying", 1, code.count_in)
        has_failed = yield Load("failure", code.see_failure)
        batch = NUM_BATCHES if has_failed else (yield add("next", 1, code.take))
        if batch < NUM_BATCHES:
            yield Write(batch, "copied")
            yield add("copied", 1, code.count_done)
        yield add("copying", -1, code.count_out)
    return (yield from settle(code))


def stop(code):
    yield Update("failure", {0: "stopped"}.get, code.fail)
    return (yield from settle(code))


def finishing(code):
    yield (result := check(partial(run, code), partial(run, code), total_order=True))
    assert result.outcomes == {(True, True)}


def stopping(code):
    yield (result := check(partial(run, code), partial(stop, code), total_order=True))
    assert result.outcomes == {(True, True), (False, False)}


MUTANTS = {
    finishing: [({"settle": None}, Race)],
    stopping: [
        ({"count_in": ACQ_REL}, Race),
        ({"see_failure": ACQUIRE}, Race),
        ({"fail": ACQ_REL}, Race),
        ({"settle": ACQUIRE}, Race),
        ({"count_out": RELAXED, "count_done": RELAXED}, Race),
    ],
}
