"""A reader of the trace ring gets no torn record: hixl/native/trace/trace.hpp and hixl/trace/ring.py.

The writer never waits for it, so a record's fields are modelled as relaxed words.
"""

from functools import partial

from tests.native.checker import RELAXED, Fence, Load, Store, Wrong, check
from tests.native.quotes import quote

HPP, READER = "hixl/native/trace/trace.hpp", "hixl/trace/ring.py"
CAPACITY = 2


def quotes():
    return [
        quote(
            HPP,
            "void begin(",
            own_count="operations.load(",
            before_lapping="thread_fence(",
            write="slot(index_) = operation",
            count="operations.store(",
        ),
        quote(
            HPP,
            "void add_wait(",
            own_waits="waits.load(",
            before_lapping_wait="thread_fence(",
            write_wait="ring_->waits[",
            count_wait="waits.store(",
        ),
        quote(HPP, "void rewrite(", age="operations.load(", end="record.end =", status=".store("),
        quote(READER, "def _pread(", read="os.pread(", call_fence="_native.fence("),
        quote("hixl/native/trace/bind_trace.cpp", '"fence"', fence="thread_fence("),
        quote(
            READER,
            "def _latest(",
            first_count='self.head()["counts"]',
            statuses='read()["status"]',
            records="records = read()",
            first_statuses='records["status"] = statuses',
            count_again='self.head()["counts"][counter]) + 1 - capacity',
        ),
    ]


def append(before_lapping, count):
    for number in range(CAPACITY + 1):
        yield Fence(before_lapping or RELAXED)
        yield Store(("record", number % CAPACITY), f"record {number}", RELAXED)
        yield Store("count", number + 1, count)


def pread(code, *words):
    values = ()
    for word in words:
        values += ((yield Load(word, RELAXED)),)
    yield Fence(code.fence or RELAXED)
    return values


def read_oldest(code):
    (stop,) = yield from pread(code, "count")
    oldest = max(0, stop - CAPACITY)
    (record,) = yield from pread(code, ("record", oldest % CAPACITY))
    (count,) = (yield from pread(code, "count")) if code.count_again else (0,)
    if is_kept := count + 1 - CAPACITY <= oldest < stop:
        assert record == f"record {oldest}", "a torn record"
    return is_kept


def end(code):
    yield Store("end", 1, RELAXED)
    yield Store("status", 1, code.status)


def read_ending(code):
    first = (yield from pread(code, "status")) if code.statuses else None
    has_end, is_over = yield from pread(code, "end", "status")
    assert has_end or not (first[0] if first else is_over), "over, but with no end"


def lapping(code):
    for orders in (code.before_lapping, code.count), (code.before_lapping_wait, code.count_wait):
        yield (result := check(partial(append, *orders), partial(read_oldest, code)))
        assert (None, True) in result.outcomes


def ending(code):
    yield check(partial(end, code), partial(read_ending, code))


MUTANTS = {
    lapping: [
        ({"count": RELAXED}, Wrong),
        ({"count_wait": RELAXED}, Wrong),
        ({"before_lapping": None}, Wrong),
        ({"before_lapping_wait": None}, Wrong),
        ({"fence": None}, Wrong),
        ({"count_again": None}, Wrong),
    ],
    ending: [({"status": RELAXED}, Wrong), ({"fence": None}, Wrong), ({"statuses": None}, Wrong)],
}
