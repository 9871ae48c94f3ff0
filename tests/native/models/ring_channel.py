"""Messages through shared memory, and who sleeps for them: hixl/native/transport/ring.hpp.

Sizes are in cache lines. The first word of a line may be a record's header or part of a payload.
"""

from functools import partial

from tests.native.checker import (
    ACQUIRE,
    RELAXED,
    RELEASE,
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
from tests.native.models.wakeups import PROGRESS, ring_doorbell, sleep_on_doorbell
from tests.native.quotes import quote

CPP = "hixl/native/transport/ring.cpp"
RING, WRAP, PAYLOAD = 5, "wrap", "payload"


def quotes():
    return [
        quote(CPP, "RingChannel::fits(", spare_line="+ kCacheLine", see_room="read.load("),
        quote(
            CPP,
            "RingChannel::try_write(",
            clear_next="record_at(out_, written_).header_bytes.store(",
            fill="copy_bytes(to",
            publish="record.header_bytes.store(",
            wrap="first.header_bytes.store(",
            wake_reader="wake(out_.control->sleeping_reader)",
        ),
        quote(CPP, "RingChannel::peek(", see_message="header_bytes.load("),
        quote(
            CPP,
            "RingChannel::pop(",
            free="read.store(",
            wake_writer="wake(in_.control->sleeping_writer)",
        ),
        quote(CPP, "RingChannel::wake(", see_sleeper="sleeper.load(", take="sleeper.exchange("),
        quote(
            CPP,
            "RingChannel::watch(",
            reader_sleeps="sleeping_reader.store(",
            writer_sleeps="sleeping_writer.store(",
        ),
        quote(PROGRESS, "Progress::sleep(", watch=".watch(", try_again="advance(", sleep="ppoll("),
        quote(CPP, "RingChannel::retract(", retract="fetch_add(", fence_writes="thread_fence("),
        quote(
            CPP,
            "RingChannel::num_retracted_by_peer(",
            fence_reads="thread_fence(",
            see_retraction="num_retracted.load(",
        ),
        quote(
            "hixl/native/collectives/receiving.cpp",
            "Messenger::copy_loan(",
            copy="try_copy(",
            ask="num_retracted_by_peer()",
            accept="finish(receive)",
        ),
    ]


def wake(code, who):
    is_asleep = yield Load((who, "sleeps"), code.see_sleeper)
    if is_asleep and (yield Update((who, "sleeps"), lambda _: 0, code.take)):
        yield from ring_doorbell(who)


def until_done(code, who, announce, attempt):
    """Returns the attempt's first result that is not None."""
    while (result := (yield from attempt())) is None:
        yield Store((who, "sleeps"), 1, announce)
        if code.try_again and (result := (yield from attempt())) is not None:
            break
        yield from sleep_on_doorbell(who)
    return result


def try_write(code, written, number, size):
    until_end = RING - written % RING
    start = written + (until_end if size > until_end else 0)
    if start + size + bool(code.spare_line) - (yield Load("read", code.see_room)) > RING:
        return None
    if code.clear_next:
        yield Store(("word", (start + size) % RING), 0, code.clear_next)
    for line in range(start, start + size):
        yield Write(line % RING, number)
        if line != start:
            yield Store(("word", line % RING), PAYLOAD, RELAXED)
    yield Store(("word", start % RING), size, code.publish)
    if start != written:
        yield Store(("word", written % RING), WRAP, code.wrap)
    if code.wake_reader:
        yield from wake(code, "reader")
    return start + size


def try_read(code, read, number, expected_size):
    while (size := (yield Load(("word", read % RING), code.see_message))) == WRAP:
        read += -read % RING
    if size == 0:
        return None
    assert size == expected_size, "an old word was taken for a header"
    for line in range(read, read + size):
        assert (yield Read(line % RING)) == number, "wrong bytes"
    yield Store("read", read + size, code.free)
    if code.wake_writer:
        yield from wake(code, "writer")
    return read + size


def each_message(code, who, sizes):
    step = try_write if who == "writer" else try_read
    announce, at = getattr(code, f"{who}_sleeps"), 0
    for number, size in enumerate(sizes, 1):
        at = yield from until_done(code, who, announce, _Attempt(step, code, at, number, size))


class _Attempt(tuple):
    """Like a `partial`, but two with the same arguments are equal, so the checker merges them."""

    def __new__(cls, *call):
        return super().__new__(cls, call)

    def __call__(self):
        return self[0](*self[1:])


def messages(code):
    sizes = 2, 2, 2, 1  # the third wraps and must wait for room; the last lies on an old header
    ends = (partial(each_message, code, who, sizes) for who in ("writer", "reader"))
    yield check(*ends, total_order=True)


def lend_and_give_up(code):
    """Lent memory changes under its reader, so it is modelled as a relaxed word."""
    if (yield Choose()):
        if code.retract:
            yield Update("retracted", lambda count: count + 1, code.retract)
        yield Fence(code.fence_writes or RELAXED)
        yield Store("loan", "reused", RELAXED)


def copy_loan(code):
    copied = yield Load("loan", RELAXED)
    yield Fence(code.fence_reads or RELAXED)
    accepts = not (code.ask and (yield Load("retracted", code.see_retraction)))
    assert not accepts or copied == 0, "wrong bytes"
    return accepts


def retraction(code):
    yield (result := check(partial(lend_and_give_up, code), partial(copy_loan, code)))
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
        ({"ask": None}, Wrong),
        ({"fence_reads": None}, Wrong),
        ({"fence_writes": None}, Wrong),
    ],
}
