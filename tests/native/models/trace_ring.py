"""A reader of the trace ring never gets a partly overwritten record.

A separate model, which does not check the code. It describes `Entry` in
hixl/native/trace/trace.hpp, and the reader in hixl/trace/ring.py. The writer never waits for the
reader, so a record's fields are modelled as relaxed atomics.
"""

from functools import partial

from tests.native.checker import RELAXED, RELEASE, SEQ_CST, Fence, Load, Store, Wrong, check

CAPACITY = 2
STEPS = {
    # Entry::begin
    "before_overwriting": RELEASE,
    "count": RELEASE,
    # Entry::add_wait
    "before_overwriting_wait": RELEASE,
    "count_wait": RELEASE,
    # Entry::rewrite
    "status": RELEASE,
    # The reader has a fence after each read. It reads the statuses first, and the count again last.
    "fence": SEQ_CST,
    "statuses": True,
    "count_again": True,
}


def append(before_overwriting, count):
    for number in range(CAPACITY + 1):
        yield Fence(before_overwriting or RELAXED)
        yield Store(("record", number % CAPACITY), f"record {number}", RELAXED)
        yield Store("count", number + 1, count)


def pread(steps, *words):
    values = ()
    for word in words:
        values += ((yield Load(word, RELAXED)),)
    yield Fence(steps.fence or RELAXED)
    return values


def read_oldest(steps):
    (stop,) = yield from pread(steps, "count")
    oldest = max(0, stop - CAPACITY)
    (record,) = yield from pread(steps, ("record", oldest % CAPACITY))
    (count,) = (yield from pread(steps, "count")) if steps.count_again else (0,)
    if is_kept := count + 1 - CAPACITY <= oldest < stop:
        assert record == f"record {oldest}", "a torn record"
    return is_kept


def end(steps):
    yield Store("end", 1, RELAXED)
    yield Store("status", 1, steps.status)


def read_ending(steps):
    first = (yield from pread(steps, "status")) if steps.statuses else None
    has_end, is_over = yield from pread(steps, "end", "status")
    assert has_end or not (first[0] if first else is_over), (
        "a record has ended, but has no end time"
    )


def overwriting(steps):
    for orders in (
        (steps.before_overwriting, steps.count),
        (steps.before_overwriting_wait, steps.count_wait),
    ):
        yield (result := check(partial(append, *orders), partial(read_oldest, steps)))
        assert (None, True) in result.outcomes


def ending(steps):
    yield check(partial(end, steps), partial(read_ending, steps))


MUTANTS = {
    overwriting: [
        ({"count": RELAXED}, Wrong),
        ({"count_wait": RELAXED}, Wrong),
        ({"before_overwriting": None}, Wrong),
        ({"before_overwriting_wait": None}, Wrong),
        ({"fence": None}, Wrong),
        ({"count_again": None}, Wrong),
    ],
    ending: [({"status": RELAXED}, Wrong), ({"fence": None}, Wrong), ({"statuses": None}, Wrong)],
}
