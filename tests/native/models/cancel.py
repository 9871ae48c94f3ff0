"""Threads share a transfer's batches, and no thread writes once any thread knows the outcome.

A separate model, which does not check the code. It describes `Copy` in
hixl/native/engine/transfer.cpp. An aborted KV claim relies on this when it frees its blocks.
"""

from functools import partial

from tests.native.checker import (
    ACQ_REL,
    ACQUIRE,
    RELAXED,
    SEQ_CST,
    Load,
    Race,
    Read,
    Update,
    Write,
    check,
)

NUM_BATCHES = 2
STEPS = {
    # Copy::run
    "count_in": SEQ_CST,
    "see_failure": SEQ_CST,
    "take": SEQ_CST,
    "count_done": SEQ_CST,
    "count_out": SEQ_CST,
    # Copy::stop
    "fail": SEQ_CST,
    # Copy::settle
    "settle": SEQ_CST,
    "see_done": SEQ_CST,
}


def add(word, amount, order):
    return Update(word, lambda count: count + amount, order)


def settle(steps):
    if steps.settle:
        yield Load("copying", steps.settle, until=lambda count: count == 0)
    is_done = (yield Load("copied", steps.see_done)) == NUM_BATCHES
    for batch in range(NUM_BATCHES):
        assert (yield Read(batch)) or not is_done, "a batch is missing"
    return is_done


def run(steps):
    batch = 0
    while batch < NUM_BATCHES:
        yield add("copying", 1, steps.count_in)
        has_failed = yield Load("failure", steps.see_failure)
        batch = NUM_BATCHES if has_failed else (yield add("next", 1, steps.take))
        if batch < NUM_BATCHES:
            yield Write(batch, "copied")
            yield add("copied", 1, steps.count_done)
        yield add("copying", -1, steps.count_out)
    return (yield from settle(steps))


def stop(steps):
    yield Update("failure", {0: "stopped"}.get, steps.fail)
    return (yield from settle(steps))


def finishing(steps):
    yield (result := check(partial(run, steps), partial(run, steps), total_order=True))
    assert result.outcomes == {(True, True)}


def stopping(steps):
    yield (result := check(partial(run, steps), partial(stop, steps), total_order=True))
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
