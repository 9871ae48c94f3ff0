"""No sleeping thread misses its wake-up.

A separate model, which does not check the code. It describes hixl/native/base/wait.hpp,
collectives/lockstep.cpp, and `Progress::sleep` in transport/progress.cpp. Here a sleep has no time
limit, so a lost wake-up is a hang. In the code it would cost up to a second.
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

STEPS = {
    # Signal::raise in progress.hpp, and `wake` in wait.hpp
    "ring": SEQ_CST,
    "count": SEQ_CST,
    "wake": True,
    # `futex_wait` in wait.hpp. FUTEX_WAIT compares the word with its old value.
    "announce": SEQ_CST,
    "compare": True,
    "withdraw": SEQ_CST,
    "awake": ACQUIRE,
    # Lockstep::post and Lockstep::has_posted
    "post": SEQ_CST,
    "see_any_sleeper": SEQ_CST,
    "wake_peers": True,
    "poll": SEQ_CST,
    # Lockstep::wake_sleepers
    "see_sleeper": SEQ_CST,
    "take_sleeper": SEQ_CST,
    # Lockstep::watch. Progress::sleep then tries once more before it sleeps.
    "store_awaited": SEQ_CST,
    "store_asleep": SEQ_CST,
    "try_again": True,
}


def wake(steps):
    if (yield Load("sleepers", steps.count)) and steps.wake:
        yield Update("wake-ups", lambda count: count + 1, RELEASE)


def sleep_until(steps, wanted):
    seen = 0
    while seen < wanted:
        yield Update("sleepers", lambda count: count + 1, steps.announce)
        wake_ups = yield Load("wake-ups", ACQUIRE)  # with the next line, FUTEX_WAIT
        if not steps.compare or (yield Load("word", SEQ_CST)) == seen:
            yield Load("wake-ups", ACQUIRE, until=wake_ups.__lt__)
        yield Update("sleepers", lambda count: count - 1, steps.withdraw)
        seen = yield Load("word", steps.awake)


def ring(steps):
    yield Update("word", lambda count: count + 1, steps.ring)
    yield from wake(steps)


def ring_doorbell(owner):
    yield Update(("doorbell", owner), lambda _: 1, RELEASE)


def sleep_on_doorbell(owner):
    """Returns at once if the doorbell has been rung since the last sleep."""
    yield Update(("doorbell", owner), lambda _: 0, ACQUIRE, until=bool)


def barrier(steps, size, num_ticks, me):
    peers = tuple(rank for rank in range(size) if rank != me)
    for tick in range(1, num_ticks + 1):
        yield Store(("tick", me, tick % 2), tick, steps.post)
        is_anyone_asleep = (yield Load(("slept in", tick % 2), steps.see_any_sleeper)) == tick
        for peer in peers if is_anyone_asleep and steps.wake_peers else ():
            word = "sleeps for", peer
            if (yield Load(word, steps.see_sleeper)) != me + 1:
                continue
            if (yield Update(word, {me + 1: 0}.get, steps.take_sleeper)) == me + 1:
                yield from ring_doorbell(peer)
        for peer in peers:
            while (yield Load(("tick", peer, tick % 2), steps.poll)) != tick:
                yield Store(("sleeps for", me), peer + 1, steps.store_awaited)
                yield Store(("slept in", tick % 2), tick, steps.store_asleep)
                if steps.try_again and (yield Load(("tick", peer, tick % 2), steps.poll)) == tick:
                    break
                yield from sleep_on_doorbell(me)


def ticks(steps):
    for size, num_ticks in (2, 2), (3, 1):
        ranks = (partial(barrier, steps, size, num_ticks, me) for me in range(size))
        yield check(*ranks, total_order=True)


def signals(steps):
    ringer = partial(ring, steps)
    yield check(ringer, ringer, partial(sleep_until, steps, 2), total_order=True)


MUTANTS = {
    ticks: [
        ({"post": RELEASE}, Hang),
        ({"see_any_sleeper": ACQUIRE}, Hang),
        ({"poll": ACQUIRE}, Hang),
        ({"store_asleep": RELEASE}, Hang),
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
