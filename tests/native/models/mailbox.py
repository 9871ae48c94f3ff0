"""A ring of messages, and the bells that say when to look at it: hixl/native/mailbox.hpp.

Sizes are in cache lines. That a bell wakes its owner is shown in futex.py.
"""

from functools import partial

from tests.native.checker import (
    ACQUIRE,
    RELAXED,
    RELEASE,
    Hang,
    Load,
    Race,
    Read,
    Store,
    Update,
    Write,
    check,
)
from tests.native.quotes import quote

CPP = "hixl/native/mailbox.cpp"
RING = 4


def quotes():
    return [
        quote(
            CPP,
            "Mailbox::put(",
            own_written="at.written.load(",
            pad="nbytes > until_end ? until_end : 0",
            see_room="at.read.load(",
            complain="writer_is_stuck.store(",
            look_again="if (full()) return false",
            fill="copy(payload",
            publish="at.written.store(",
            ring_reader="ring(peer)",
        ),
        quote(
            CPP,
            "Mailbox::drain(",
            see_messages="at.written.load(",
            own_read="at.read.load(",
            deliver="deliver(peer",
            free="at.read.store(",
            see_complaint="writer_is_stuck.load(",
            take_complaint="writer_is_stuck.exchange(",
            ring_writer="ring(peer)",
        ),
        quote(CPP, "Mailbox::bell(", listen="count.load("),
        quote(CPP, "Mailbox::ring(", ring="fetch_add("),
        quote(
            "collectives/p2p/messenger.py", "def _drive(", first="listen_for_bell", then="_progress"
        ),
    ]


def ring(code, bell):
    yield Update(bell, lambda count: count + 1, code.ring)


def put(code, number, size):
    written = yield Load("written", code.own_written)
    until_end = RING - written % RING
    padding = until_end if size > until_end else 0
    end = written + padding + size
    if end - (yield Load("read", code.see_room)) > RING:
        yield Store("stuck", 1, code.complain)
        if not code.look_again or end - (yield Load("read", code.see_room)) > RING:
            return False
    if padding:
        yield Write(written % RING, (None, padding))
    for line in range(end - size, end):
        yield Write(line % RING, (number, size))
    yield Store("written", end, code.publish)
    if code.ring_reader:
        yield from ring(code, "reader's bell")
    return True


def drain(code, expected):
    written = yield Load("written", code.see_messages)
    read = yield Load("read", code.own_read)
    while read != written:
        number, size = yield Read(read % RING)
        if number is not None:
            for line in range(read, read + size):
                assert (yield Read(line % RING)) == (expected, size), "wrong bytes"
            expected += 1
        yield Store("read", read := read + size, code.free)
        is_stuck = yield Load("stuck", code.see_complaint)
        if is_stuck and (yield Update("stuck", lambda _: 0, code.take_complaint)):
            yield from ring(code, "writer's bell") if code.ring_writer else ()
    return expected


def writer(code, sizes):
    number = 0
    while number < len(sizes):
        seen = yield Load("writer's bell", code.listen)
        while number < len(sizes) and (yield from put(code, number, sizes[number])):
            number += 1
        if number < len(sizes):
            yield Load("writer's bell", ACQUIRE, until=seen.__ne__)


def reader(code, sizes):
    count = 0
    while count < len(sizes):
        seen = yield Load("reader's bell", code.listen)
        if (count := (yield from drain(code, count))) < len(sizes):
            yield Load("reader's bell", ACQUIRE, until=seen.__ne__)


def messages(code):
    for sizes in (2, 2, 2, 2), (1, 2, 2):  # the second pads the ring
        yield check(partial(writer, code, sizes), partial(reader, code, sizes), total_order=True)


MUTANTS = {
    messages: [
        ({"publish": RELAXED}, Race),
        ({"see_messages": RELAXED}, Race),
        ({"free": RELAXED}, Race),
        ({"see_room": RELAXED}, Race),
        ({"free": RELEASE}, Hang),
        ({"see_room": ACQUIRE}, Hang),
        ({"complain": RELEASE}, Hang),
        ({"see_complaint": ACQUIRE}, Hang),
        ({"listen": RELAXED, "ring": RELAXED}, Hang),
        ({"look_again": None}, Hang),
        ({"ring_reader": None}, Hang),
        ({"ring_writer": None}, Hang),
    ],
}
