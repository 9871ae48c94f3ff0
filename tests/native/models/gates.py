"""Once a region has closed, no write lands and no read succeeds.

See hixl/native/engine/transfer.hpp and hixl/engine/region.py. Memory starts as 0 here, so a gate's word
has a bit for being shut where the code has one for being open.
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
    Store,
    Update,
    Write,
    Wrong,
    check,
    lock,
    unlock,
)
from tests.native.quotes import quote

HPP, REGION = "hixl/native/engine/transfer.hpp", "hixl/engine/region.py"
SHUT = 16


def quotes():
    return [
        quote(HPP, "void shut(", shut="fetch_and(", fence_reuse="thread_fence("),
        quote(HPP, "bool is_idle(", see_idle="word_.load("),
        quote(HPP, "bool is_open(", fence_reads="thread_fence(", see_open="word_.load("),
        quote(HPP, "bool enter(", peek="word_.load(", enter="compare_exchange_weak("),
        quote(HPP, "void leave(", leave="fetch_sub("),
        quote(
            "hixl/native/engine/transfer.cpp",
            "int copy_blocks(",
            look_first="!source.is_open() || !target.enter()",
            copy="copy_mapped(",
            count_out="target.leave()",
            look_again="source.is_open() ? outcome : kShut",
        ),
        quote(REGION, "def __init__(", forget_the_dead="WeakSet()"),
        quote(REGION, "def close(", shut_all="._shut()", wait="gate.is_idle()"),
        quote(
            REGION,
            "def _shut(",
            lock_to_shut="with self._lock",
            shut_own="self._gate.shut()",
            shut_peers="in self._gates()",
        ),
        quote(
            REGION,
            "def _grant_gate(",
            lock_to_grant="with self._lock",
            refuse="if not self._gate.is_open()",
            remember="_peer_gates.add(",
        ),
    ]


def shut(code, gate):
    yield Update(gate, lambda word: word | SHUT, code.shut)
    yield Fence(code.fence_reuse or RELAXED)


def is_idle(word):
    return word & ~SHUT == 0


def is_open(code, gate):
    yield Fence(code.fence_reads or RELAXED)
    return not (yield Load(gate, code.see_open)) & SHUT


def enter(code, gate):
    seen = yield Load(gate, code.peek)
    while not seen & SHUT:
        if not code.enter:
            yield Update(gate, lambda word: word + 1, ACQUIRE)
            return True
        found = yield Update(gate, {seen: seen + 1}.get, code.enter)
        if found == seen:
            return True
        seen = found
    return False


def write_batch(code, gate, cell, value):
    if not (yield from enter(code, gate)):
        return False
    yield Write(cell, value)
    yield Update(gate, lambda word: word - 1, code.leave)
    return True


def read_batch(code, gate):
    """Gives None for a failure. The memory may change under it, so that is a relaxed word."""
    if not (yield from is_open(code, gate)):
        return None
    value = yield Load("memory", RELAXED)
    return value if not code.look_again or (yield from is_open(code, gate)) else None


def grant_gate(code):
    if code.lock_to_grant:
        yield lock("region")
    is_granted = not code.refuse or (yield from is_open(code, "own gate"))
    if is_granted:
        yield Store("has a peer", 1, RELEASE)
    if code.lock_to_grant:
        yield unlock("region")
    return is_granted


def close_and_reuse(code):
    yield lock("region")
    yield from shut(code, "own gate")
    yield unlock("region")
    gates = ("own gate", "peer's gate")[: 1 + (yield Load("has a peer", ACQUIRE))]
    for gate in gates[1:] if code.shut_peers else ():
        yield from shut(code, gate)
    for gate in gates if code.wait else ():
        yield Load(gate, code.see_idle, until=is_idle)
    yield Write("listener's block", "reused")
    yield Write("peer's block", "reused")
    yield Store("memory", "reused", RELAXED)


def listener(code):
    return (yield from write_batch(code, "own gate", "listener's block", "sent"))


def writing_peer(code):
    if not (yield from grant_gate(code)):
        return False
    if not (yield from write_batch(code, "peer's gate", "peer's block", "first")):
        return False
    if not (yield Choose()):
        return (yield from write_batch(code, "peer's gate", "peer's block", "second"))
    if (yield from enter(code, "peer's gate")):  # and is killed
        yield Write("peer's block", "half")
        if code.forget_the_dead:  # when the connection ends, which is after its last store
            yield Store("peer's gate", SHUT, RELEASE)
    return False


def reading_peer(code):
    value = (yield from read_batch(code, "peer's gate")) if (yield from grant_gate(code)) else None
    assert value != "reused", "wrong bytes"
    return value is not None


def writers(code):
    yield (result := check(*(partial(f, code) for f in (close_and_reuse, listener, writing_peer))))
    assert len(result.outcomes) == 4


def readers(code):
    yield (result := check(partial(close_and_reuse, code), partial(reading_peer, code)))
    assert len(result.outcomes) == 2


MUTANTS = {
    writers: [
        ({"leave": RELAXED}, Race),
        ({"see_idle": RELAXED}, Race),
        ({"enter": None}, Race),
        ({"wait": None}, Race),
        ({"shut_peers": None}, Race),
        ({"refuse": None}, Race),
        ({"lock_to_grant": None}, Race),
        ({"forget_the_dead": None}, Hang),
    ],
    readers: [
        ({"fence_reuse": None}, Wrong),
        ({"fence_reads": None}, Wrong),
        ({"look_again": None}, Wrong),
        ({"shut_peers": None}, Wrong),
    ],
}
