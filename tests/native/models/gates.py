"""Once a region has closed, no write arrives in it and no read from it succeeds.

A separate model, which does not check the code. It describes `Gate` in
hixl/native/engine/transfer.hpp, `copy_blocks` in transfer.cpp, and hixl/engine/registration.py.
The checker's memory starts as 0, so here a gate has a "shut" bit where the code has an "open" bit.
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
    Store,
    Update,
    Write,
    Wrong,
    check,
    lock,
    unlock,
)

SHUT = 16
STEPS = {
    # Gate::shut and Gate::is_idle
    "shut": SEQ_CST,
    "fence_reuse": RELEASE,
    "see_idle": SEQ_CST,
    # Gate::is_open
    "fence_reads": ACQUIRE,
    "see_open": SEQ_CST,
    # Gate::enter and Gate::leave
    "peek": SEQ_CST,
    "enter": SEQ_CST,
    "leave": RELEASE,
    # copy_blocks checks the source's gate again after the copy.
    "check_again": True,
    # A region grants a gate to a peer under its lock, and only while its own gate is open.
    "lock_to_grant": True,
    "refuse": True,
    # It shuts the peers' gates too, and waits for all writers but those that have disconnected.
    "shut_peers": True,
    "wait": True,
    "forget_dead_peers": True,
}


def shut(steps, gate):
    yield Update(gate, lambda word: word | SHUT, steps.shut)
    yield Fence(steps.fence_reuse or RELAXED)


def is_idle(word):
    return word & ~SHUT == 0


def is_open(steps, gate):
    yield Fence(steps.fence_reads or RELAXED)
    return not (yield Load(gate, steps.see_open)) & SHUT


def enter(steps, gate):
    seen = yield Load(gate, steps.peek)
    while not seen & SHUT:
        if not steps.enter:
            yield Update(gate, lambda word: word + 1, ACQUIRE)
            return True
        found = yield Update(gate, {seen: seen + 1}.get, steps.enter)
        if found == seen:
            return True
        seen = found
    return False


def write_batch(steps, gate, cell, value):
    if not (yield from enter(steps, gate)):
        return False
    yield Write(cell, value)
    yield Update(gate, lambda word: word - 1, steps.leave)
    return True


def read_batch(steps, gate):
    """Returns None on failure. The memory may change during the read, so it is a relaxed atomic."""
    if not (yield from is_open(steps, gate)):
        return None
    value = yield Load("memory", RELAXED)
    return value if not steps.check_again or (yield from is_open(steps, gate)) else None


def grant_gate(steps):
    if steps.lock_to_grant:
        yield lock("region")
    is_granted = not steps.refuse or (yield from is_open(steps, "own gate"))
    if is_granted:
        yield Store("has a peer", 1, RELEASE)
    if steps.lock_to_grant:
        yield unlock("region")
    return is_granted


def close_and_reuse(steps):
    yield lock("region")
    yield from shut(steps, "own gate")
    yield unlock("region")
    gates = ("own gate", "peer's gate")[: 1 + (yield Load("has a peer", ACQUIRE))]
    for gate in gates[1:] if steps.shut_peers else ():
        yield from shut(steps, gate)
    for gate in gates if steps.wait else ():
        yield Load(gate, steps.see_idle, until=is_idle)
    yield Write("listener's block", "reused")
    yield Write("peer's block", "reused")
    yield Store("memory", "reused", RELAXED)


def listener(steps):
    return (yield from write_batch(steps, "own gate", "listener's block", "sent"))


def writing_peer(steps):
    if not (yield from grant_gate(steps)):
        return False
    if not (yield from write_batch(steps, "peer's gate", "peer's block", "first")):
        return False
    if not (yield Choose()):
        return (yield from write_batch(steps, "peer's gate", "peer's block", "second"))
    if (yield from enter(steps, "peer's gate")):  # the peer is killed during this batch
        yield Write("peer's block", "half")
        if steps.forget_dead_peers:  # the connection ends after the peer's last store
            yield Store("peer's gate", SHUT, RELEASE)
    return False


def reading_peer(steps):
    value = (
        (yield from read_batch(steps, "peer's gate")) if (yield from grant_gate(steps)) else None
    )
    assert value != "reused", "wrong bytes"
    return value is not None


def writers(steps):
    yield (result := check(*(partial(f, steps) for f in (close_and_reuse, listener, writing_peer))))
    assert len(result.outcomes) == 4


def readers(steps):
    yield (result := check(partial(close_and_reuse, steps), partial(reading_peer, steps)))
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
        ({"forget_dead_peers": None}, Hang),
    ],
    readers: [
        ({"fence_reuse": None}, Wrong),
        ({"fence_reads": None}, Wrong),
        ({"check_again": None}, Wrong),
        ({"shut_peers": None}, Wrong),
    ],
}
