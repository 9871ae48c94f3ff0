"""The checker allows what C++ allows, and no more, in the well-known litmus tests."""

from functools import partial

import pytest

from tests.native.checker import (
    ACQUIRE,
    RELAXED,
    RELEASE,
    SEQ_CST,
    Fence,
    Hang,
    Load,
    Race,
    Read,
    Store,
    Update,
    Write,
    check,
)


def in_turn(*operations):
    values = ()
    for operation in operations:
        if (value := (yield operation)) is not None:
            values += (value,)
    return values


def outcomes(*threads):
    result = check(*(partial(in_turn, *thread) for thread in threads), total_order=True)
    return {sum(outcome, ()) for outcome in result.outcomes}


@pytest.mark.parametrize(
    ("before", "store", "load", "after", "may_be_stale"),
    [
        (RELAXED, RELEASE, ACQUIRE, RELAXED, False),
        (RELEASE, RELAXED, RELAXED, ACQUIRE, False),
        (RELAXED, RELEASE, RELAXED, RELAXED, True),
        (RELAXED, RELAXED, ACQUIRE, ACQUIRE, True),
    ],
)
def test_message_passing(before, store, load, after, may_be_stale):
    sender = Store("data", 1, RELAXED), Fence(before), Store("flag", 1, store)
    receiver = Load("flag", load), Fence(after), Load("data", RELAXED)
    assert ((1, 0) in outcomes(sender, receiver)) == may_be_stale


@pytest.mark.parametrize(
    ("store", "fence", "load", "may_both_miss"),
    [
        (SEQ_CST, RELAXED, SEQ_CST, False),
        (RELAXED, SEQ_CST, RELAXED, False),
        (RELEASE, RELAXED, SEQ_CST, True),
        (SEQ_CST, RELAXED, ACQUIRE, True),
    ],
)
def test_store_buffering(store, fence, load, may_both_miss):
    threads = [(Store(a, 1, store), Fence(fence), Load(b, load)) for a, b in ("xy", "yx")]
    assert ((0, 0) in outcomes(*threads)) == may_both_miss


@pytest.mark.parametrize(("order", "may_disagree"), [(ACQUIRE, True), (SEQ_CST, False)])
def test_independent_reads_of_independent_writes(order, may_disagree):
    writers = [[Store(word, 1, SEQ_CST)] for word in "xy"]
    readers = [(Load(a, order), Load(b, order)) for a, b in ("xy", "yx")]
    assert ((1, 0, 1, 0) in outcomes(*writers, *readers)) == may_disagree


def test_a_word_never_goes_back_in_time():
    seen = outcomes([Store("x", 1, RELAXED)], [Load("x", RELAXED), Load("x", RELAXED)])
    assert seen == {(0, 0), (0, 1), (1, 1)}


def test_an_update_passes_a_release_on():
    sender = Write("data", 1), Store("flag", 1, RELEASE)
    relay = [Update("flag", {1: 2}.get, RELAXED, until=bool)]
    receiver = Load("flag", ACQUIRE, until=(2).__eq__), Read("data")
    assert outcomes(sender, relay, receiver) == {(1, 2, 1)}


def test_a_read_must_be_released_before_the_next_write():
    with pytest.raises(Race):
        outcomes(
            [Read("data"), Store("flag", 1, RELAXED)],
            [Load("flag", ACQUIRE, until=bool), Write("data", 1)],
        )


def test_a_thread_is_followed_through_nested_loops():
    def count():
        for _ in range(20):
            yield from in_turn(Fence(RELAXED), Fence(RELAXED))
        return "the end"

    assert check(count) == ({("the end",)}, 41)


def test_a_hang_comes_with_the_run_that_led_to_it():
    with pytest.raises(Hang, match=r"thread 0: Store\(x, 1"):
        outcomes([Store("x", 1, RELEASE), Load("y", ACQUIRE, until=bool)])
