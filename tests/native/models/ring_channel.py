"""Messages pass through a shared-memory ring intact, and both ends wake up when they should.

A separate model, which does not check the code. It describes hixl/native/transport/ring.cpp,
`Progress::sleep` in progress.cpp, and `Messenger::copy_loan` in collectives/receiving.cpp.
Sizes are in cache lines. The first word of a line may be a record's header or part of a payload.
"""

from functools import partial

from tests.native.checker import (
    ACQUIRE,
    RELAXED,
    RELEASE,
    SEQ_CST,
    Choose,
    Fence,
    Hang,
    Load,
    Race,
    Read,
    Store,
    Update,
    Write,
    Wrong,
    check,
)
from tests.native.models.wakeups import ring_doorbell, sleep_on_doorbell

RING, WRAP, PAYLOAD = 5, "wrap", "payload"
STEPS = {
    # RingChannel::fits
    "spare_line": True,
    "see_room": SEQ_CST,
    # RingChannel::try_write
    "clear_next": RELAXED,
    "publish": SEQ_CST,
    "wrap": SEQ_CST,
    "wake_reader": True,
    # RingChannel::peek and RingChannel::pop
    "see_message": SEQ_CST,
    "free": SEQ_CST,
    "wake_writer": True,
    # RingChannel::wake
    "see_sleeper": SEQ_CST,
    "take": SEQ_CST,
    # RingChannel::watch. Progress::sleep then tries once more before it sleeps.
    "reader_sleeps": SEQ_CST,
    "writer_sleeps": SEQ_CST,
    "try_again": True,
    # RingChannel::retract
    "retract": SEQ_CST,
    "fence_writes": RELEASE,
    # RingChannel::num_retracted_by_peer, which Messenger::copy_loan calls after its copy
    "check_retraction": True,
    "fence_reads": ACQUIRE,
    "see_retraction": SEQ_CST,
}


def wake(steps, who):
    is_asleep = yield Load((who, "sleeps"), steps.see_sleeper)
    if is_asleep and (yield Update((who, "sleeps"), lambda _: 0, steps.take)):
        yield from ring_doorbell(who)


def until_done(steps, who, announce, attempt):
    """Returns the attempt's first result that is not None."""
    while (result := (yield from attempt())) is None:
        yield Store((who, "sleeps"), 1, announce)
        if steps.try_again and (result := (yield from attempt())) is not None:
            break
        yield from sleep_on_doorbell(who)
    return result


def try_write(steps, written, number, size):
    until_end = RING - written % RING
    start = written + (until_end if size > until_end else 0)
    if start + size + bool(steps.spare_line) - (yield Load("read", steps.see_room)) > RING:
        return None
    if steps.clear_next:
        yield Store(("word", (start + size) % RING), 0, steps.clear_next)
    for line in range(start, start + size):
        yield Write(line % RING, number)
        if line != start:
            yield Store(("word", line % RING), PAYLOAD, RELAXED)
    yield Store(("word", start % RING), size, steps.publish)
    if start != written:
        yield Store(("word", written % RING), WRAP, steps.wrap)
    if steps.wake_reader:
        yield from wake(steps, "reader")
    return start + size


def try_read(steps, read, number, expected_size):
    while (size := (yield Load(("word", read % RING), steps.see_message))) == WRAP:
        read += -read % RING
    if size == 0:
        return None
    assert size == expected_size, "an old word was taken for a header"
    for line in range(read, read + size):
        assert (yield Read(line % RING)) == number, "wrong bytes"
    yield Store("read", read + size, steps.free)
    if steps.wake_writer:
        yield from wake(steps, "writer")
    return read + size


def each_message(steps, who, sizes):
    step = try_write if who == "writer" else try_read
    announce, at = getattr(steps, f"{who}_sleeps"), 0
    for number, size in enumerate(sizes, 1):
        at = yield from until_done(steps, who, announce, _Attempt(step, steps, at, number, size))


class _Attempt(tuple):
    """Like a `partial`, but two with the same arguments are equal, so the checker merges them."""

    def __new__(cls, *call):
        return super().__new__(cls, call)

    def __call__(self):
        return self[0](*self[1:])


def messages(steps):
    sizes = 2, 2, 2, 1  # the third wraps and must wait for room; the last reuses an old header
    ends = (partial(each_message, steps, who, sizes) for who in ("writer", "reader"))
    yield check(*ends, total_order=True)


def lend_and_give_up(steps):
    """Lent memory may change during the read, so it is modelled as a relaxed atomic."""
    if (yield Choose()):
        if steps.retract:
            yield Update("retracted", lambda count: count + 1, steps.retract)
        yield Fence(steps.fence_writes or RELAXED)
        yield Store("loan", "reused", RELAXED)


def copy_loan(steps):
    copied = yield Load("loan", RELAXED)
    yield Fence(steps.fence_reads or RELAXED)
    accepts = not (steps.check_retraction and (yield Load("retracted", steps.see_retraction)))
    assert not accepts or copied == 0, "wrong bytes"
    return accepts


def retraction(steps):
    yield (result := check(partial(lend_and_give_up, steps), partial(copy_loan, steps)))
    assert result.outcomes == {(None, True), (None, False)}


MUTANTS = {
    messages: [
        ({"publish": RELAXED}, Race),
        ({"see_message": RELAXED}, Race),
        ({"free": RELAXED}, (Race, Hang)),
        ({"see_room": RELAXED}, (Race, Hang)),
        ({"clear_next": None}, (Wrong, Race)),
        ({"spare_line": None}, (Wrong, Hang)),
        ({"publish": RELEASE}, Hang),
        ({"wrap": RELEASE}, Hang),
        ({"free": RELEASE}, Hang),
        ({"see_sleeper": ACQUIRE}, Hang),
        ({"reader_sleeps": RELEASE}, Hang),
        ({"writer_sleeps": RELEASE}, Hang),
        ({"try_again": None}, Hang),
        ({"wake_reader": None}, Hang),
        ({"wake_writer": None}, Hang),
    ],
    retraction: [
        ({"retract": None}, Wrong),
        ({"check_retraction": None}, Wrong),
        ({"fence_reads": None}, Wrong),
        ({"fence_writes": None}, Wrong),
    ],
}
