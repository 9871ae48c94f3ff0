"""No sleeper misses its wake-up: hixl/native/wait.hpp.

Here a nap has no end, so a lost wake-up is a hang. In the code it would cost 50 ms.
"""

from functools import partial

from tests.native.checker import (
    ACQ_REL,
    ACQUIRE,
    RELAXED,
    RELEASE,
    SEQ_CST,
    Hang,
    Load,
    Store,
    Update,
    check,
)
from tests.native.quotes import quote

WAIT = "hixl/native/wait.hpp"


def quotes():
    return [
        quote(WAIT, "void wake(", count="sleepers.load(", wake="FUTEX_WAKE, INT_MAX"),
        quote(
            WAIT,
            "bool nap(",
            announce="sleepers.fetch_add(",
            compare="FUTEX_WAIT, old",
            withdraw="sleepers.fetch_sub(",
            awake="word.load(",
        ),
        quote(
            "hixl/native/executor.cpp",
            "Executor::meet(",
            post="mine.tick.store(",
            glance="sleepers.load(",
            wake_peers="wake(mine.tick",
        ),
        quote("hixl/native/mailbox.cpp", "Mailbox::ring(", ring="fetch_add(", wake_owner="wake("),
    ]


def wake(code):
    if (yield Load("sleepers", code.count)) and code.wake:
        yield Update("wake-ups", lambda count: count + 1, RELEASE)


def sleep_until(code, wanted):
    seen = 0
    while seen < wanted:
        yield Update("sleepers", lambda count: count + 1, code.announce)
        wake_ups = yield Load("wake-ups", ACQUIRE)  # with the next line, FUTEX_WAIT
        if not code.compare or (yield Load("word", SEQ_CST)) == seen:
            yield Load("wake-ups", ACQUIRE, until=wake_ups.__lt__)
        yield Update("sleepers", lambda count: count - 1, code.withdraw)
        seen = yield Load("word", code.awake)


def post(code, num_ticks):
    for tick in range(1, num_ticks + 1):
        yield Store("word", tick, code.post)
        if (yield Load("sleepers", code.glance)):
            yield from wake(code)


def ring(code):
    yield Update("word", lambda count: count + 1, code.ring)
    yield from wake(code)


def ticks(code):
    for num_ticks, num_sleepers in (2, 1), (1, 2):
        sleepers = [partial(sleep_until, code, num_ticks)] * num_sleepers
        yield check(partial(post, code, num_ticks), *sleepers, total_order=True)


def bells(code):
    ringer = partial(ring, code)
    yield check(ringer, ringer, partial(sleep_until, code, 2), total_order=True)


MUTANTS = {
    ticks: [
        ({"post": RELEASE}, Hang),
        ({"glance": ACQUIRE}, Hang),
        ({"announce": RELAXED}, Hang),
        ({"compare": None}, Hang),
        ({"wake": None}, Hang),
    ],
    bells: [({"ring": ACQ_REL}, Hang), ({"count": ACQUIRE}, Hang)],
}
