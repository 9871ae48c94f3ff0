"""No sleeper misses its wake-up: hixl/native/base/wait.hpp and collectives/lockstep.hpp.

Here a sleep has no end, so a lost wake-up is a hang. In the code it would cost up to a second.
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

WAIT, LOCKSTEP = "hixl/native/base/wait.hpp", "hixl/native/collectives/lockstep.cpp"
PROGRESS = "hixl/native/transport/progress.cpp"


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
        quote("hixl/native/transport/progress.hpp", "void raise(", ring="++count_", tell="wake("),
        quote(
            LOCKSTEP,
            "Lockstep::post(",
            post="tick.store(",
            glance="slept_in[tick_ % 2].load(",
            wake_peers="wake_sleepers()",
        ),
        quote(
            LOCKSTEP,
            "Lockstep::wake_sleepers(",
            see_sleeper="theirs.load(",
            take_sleeper="theirs.compare_exchange_strong(",
        ),
        quote(
            LOCKSTEP,
            "Lockstep::watch(",
            name_awaited="sleeps_for[rank_].store(",
            say_asleep="slept_in[tick_ % 2].store(",
        ),
        quote(LOCKSTEP, "Lockstep::has_posted(", look="theirs.load("),
        quote(PROGRESS, "Progress::sleep(", watch=".watch(", try_again="advance(", sleep="ppoll("),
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


def ring(code):
    yield Update("word", lambda count: count + 1, code.ring)
    yield from wake(code)


def ring_doorbell(owner):
    yield Update(("doorbell", owner), lambda _: 1, RELEASE)


def sleep_on_doorbell(owner):
    """Until it has been rung, since the last sleep."""
    yield Update(("doorbell", owner), lambda _: 0, ACQUIRE, until=bool)


def meet(code, size, num_ticks, me):
    peers = tuple(rank for rank in range(size) if rank != me)
    for tick in range(1, num_ticks + 1):
        yield Store(("tick", me, tick % 2), tick, code.post)
        is_anyone_asleep = (yield Load(("slept in", tick % 2), code.glance)) == tick
        for peer in peers if is_anyone_asleep and code.wake_peers else ():
            word = "sleeps for", peer
            if (yield Load(word, code.see_sleeper)) != me + 1:
                continue
            if (yield Update(word, {me + 1: 0}.get, code.take_sleeper)) == me + 1:
                yield from ring_doorbell(peer)
        for peer in peers:
            while (yield Load(("tick", peer, tick % 2), code.look)) != tick:
                yield Store(("sleeps for", me), peer + 1, code.name_awaited)
                yield Store(("slept in", tick % 2), tick, code.say_asleep)
                if code.try_again and (yield Load(("tick", peer, tick % 2), code.look)) == tick:
                    break
                yield from sleep_on_doorbell(me)


def ticks(code):
    for size, num_ticks in (2, 2), (3, 1):
        ranks = (partial(meet, code, size, num_ticks, me) for me in range(size))
        yield check(*ranks, total_order=True)


def signals(code):
    ringer = partial(ring, code)
    yield check(ringer, ringer, partial(sleep_until, code, 2), total_order=True)


MUTANTS = {
    ticks: [
        ({"post": RELEASE}, Hang),
        ({"glance": ACQUIRE}, Hang),
        ({"look": ACQUIRE}, Hang),
        ({"say_asleep": RELEASE}, Hang),
        ({"try_again": None}, Hang),
        ({"wake_peers": None}, Hang),
    ],
    signals: [
        ({"ring": ACQ_REL}, Hang),
        ({"count": ACQUIRE}, Hang),
        ({"announce": RELAXED}, Hang),
        ({"compare": None}, Hang),
        ({"wake": None}, Hang),
    ],
}
