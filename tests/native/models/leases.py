"""A lease frees its blocks exactly once, and no hand-over delivers wrong bytes because of that.

A separate model, which does not check the code. It describes kvpool/handover/lease.py and
claim_state.py. The lease's holder may abort at any moment. Expiry, cancellation and a disconnection
act like an abort. Each claim has a gate of its own; gates.py models how it gets the gate.
"""

from functools import partial

from tests.native.checker import (
    ACQUIRE,
    RELAXED,
    RELEASE,
    Load,
    Race,
    Read,
    Store,
    Write,
    Wrong,
    check,
    lock,
    unlock,
)
from tests.native.models import gates

STEPS = gates.STEPS | {
    # Ending a lease: under its lock, and as a failure if a writer still keeps the blocks in use.
    "lock": True,
    "demote": True,
    # Releasing its blocks: once, and after the gates are shut and the writers have left.
    "only_once": True,
    "shut_regions": True,
    "fence": True,
    # A timer tries a failed release again.
    "retry": True,
    # A claim waits for its transfers before it reads the guard, and before it notifies the lease.
    "await_transfers": True,
    "read_guard": True,
    "await_before_notifying": True,
}


def release(steps, claims, reuse):
    """Runs under the lease's lock. Returns False while a writer is stalled."""
    if not (steps.only_once and (yield Read("is released"))):
        for gate in claims if steps.shut_regions else ():
            yield from gates.shut(steps, gate)
        for gate in claims if steps.fence else ():
            if not gates.is_idle((yield Load(gate, steps.see_idle))):
                return False
        assert not (yield Read("is released")), "the blocks are freed twice"
        yield Write("is released", True)
        yield from reuse()
    return True


def end(steps, claims, reuse, outcome):
    """Returns the lease's outcome, which the first caller decides."""
    if steps.lock:
        yield lock("lease")
    if not (yield from release(steps, claims, reuse)) and steps.demote:
        outcome = "lost"
    outcome = (yield Read("outcome")) or outcome
    yield Write("outcome", outcome)
    if steps.lock:
        yield unlock("lease")
    return outcome


def use_blocks():
    for claim in "claim", "stale claim":
        yield Read(("block", claim))


def push(steps, claim):
    has_landed = yield from gates.write_batch(steps, claim, ("block", claim), "kv")
    is_finished = has_landed or not steps.await_before_notifying
    yield Store(("message", claim), "finished" if is_finished else "abandoned", RELEASE)


def receive_push(steps, claims):
    message = yield Load(("message", "claim"), ACQUIRE, until=bool)
    outcome = yield from end(steps, claims, use_blocks, "done" if message == "finished" else "lost")
    if outcome == "done":
        assert (yield Read(("block", "claim"))) == "kv", "wrong bytes"
        yield from use_blocks()
    if steps.retry:  # a retry must succeed once all writers have left
        for gate in claims:
            yield Load(gate, steps.see_idle, until=gates.is_idle)
        yield from end(steps, claims, use_blocks, "lost")
    yield lock("lease")
    assert (yield Read("is released")), "the blocks are never freed"
    yield unlock("lease")
    return outcome


def aborted_push(steps):
    abort = partial(end, steps, ("claim",), use_blocks, "lost")
    result = check(partial(receive_push, steps, ("claim",)), partial(push, steps, "claim"), abort)
    yield result
    assert {outcome[0] for outcome in result.outcomes} == {"done", "lost"}


def push_beside_a_stale_push(steps):
    claims = "claim", "stale claim"
    result = check(partial(receive_push, steps, claims), *(partial(push, steps, c) for c in claims))
    yield result
    assert {outcome[0] for outcome in result.outcomes} == {"done", "lost"}


def overwrite_blocks():
    yield Store("memory", "reused", RELAXED)


def copier(steps):
    value = yield from gates.read_batch(steps, "cache's gate")  # this gate stays open
    yield Store("pulled", (value,), RELEASE)


def pull(steps):
    if steps.await_transfers:
        yield Load("pulled", ACQUIRE, until=bool)
    is_guard_open = not steps.read_guard or (yield from gates.is_open(steps, "guard"))
    [value] = yield Load("pulled", ACQUIRE, until=bool)
    assert not (is_guard_open and value == "reused"), "wrong bytes"
    return is_guard_open


def aborted_pull(steps):
    abort = partial(end, steps, ("guard",), overwrite_blocks, "lost")
    yield (result := check(partial(pull, steps), partial(copier, steps), abort, abort))
    assert {outcome[0] for outcome in result.outcomes} == {True, False}


MUTANTS = {
    aborted_push: [
        ({"shut_regions": None}, Race),
        ({"fence": None}, Race),
        ({"lock": None}, Race),
        ({"only_once": None}, Wrong),
    ],
    push_beside_a_stale_push: [({"demote": None}, Race), ({"retry": None}, Wrong)],
    aborted_pull: [
        ({"read_guard": None}, Wrong),
        ({"await_transfers": None}, Wrong),
        ({"shut_regions": None}, Wrong),
        ({"fence_reuse": None}, Wrong),
        ({"fence_reads": None}, Wrong),
    ],
}
