"""A lease frees its blocks once, and no hand-over gains by that a wrong byte: kvpool/handover.

The holder may abort at any moment, which is also what expiry does. Each claim has a gate of its
own; how it came by that is in gates.py.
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
from tests.native.quotes import quote

LEASE, CLAIM = "kvpool/handover/lease.py", "kvpool/handover/claim.py"


def quotes():
    return [
        *gates.quotes(),
        quote(LEASE, "def _end(", lock="with self._lock", demote="not self._release() and error"),
        quote(
            LEASE,
            "def _release(",
            shut_regions="._shut()",
            fence="close(_FENCE_S)",
            only_once="if not self._is_released",
            free="_cache.release(",
        ),
        quote(LEASE, "def _review(", retry="self._is_over and self._release()"),
        quote(CLAIM, "def wait(", await_transfers="transfer.wait()", read_seal="ticket.seal"),
        quote(CLAIM, "def finish(", await_before_telling="self.wait()", tell="Finished("),
    ]


def release(code, claims, reuse):
    """Under the lease's lock. Returns false while a writer is stalled."""
    if not (code.only_once and (yield Read("is released"))):
        for gate in claims if code.shut_regions else ():
            yield from gates.shut(code, gate)
        for gate in claims if code.fence else ():
            if not gates.is_idle((yield Load(gate, code.see_idle))):
                return False
        assert not (yield Read("is released")), "the blocks are freed twice"
        yield Write("is released", True)
        yield from reuse()
    return True


def end(code, claims, reuse, outcome):
    """Returns the lease's outcome, which is the first that anyone gave it."""
    if code.lock:
        yield lock("lease")
    if not (yield from release(code, claims, reuse)) and code.demote:
        outcome = "lost"
    outcome = (yield Read("outcome")) or outcome
    yield Write("outcome", outcome)
    if code.lock:
        yield unlock("lease")
    return outcome


def use_blocks():
    for claim in "claim", "stale claim":
        yield Read(("block", claim))


def push(code, claim):
    has_landed = yield from gates.write_batch(code, claim, ("block", claim), "kv")
    is_finished = has_landed or not code.await_before_telling
    yield Store(("mail", claim), "finished" if is_finished else "abandoned", RELEASE)


def hear_of_push(code, claims):
    news = yield Load(("mail", "claim"), ACQUIRE, until=bool)
    outcome = yield from end(code, claims, use_blocks, "done" if news == "finished" else "lost")
    if outcome == "done":
        assert (yield Read(("block", "claim"))) == "kv", "wrong bytes"
        yield from use_blocks()
    if code.retry:  # until it succeeds, which it must once all writers have left
        for gate in claims:
            yield Load(gate, code.see_idle, until=gates.is_idle)
        yield from end(code, claims, use_blocks, "lost")
    yield lock("lease")
    assert (yield Read("is released")), "the blocks are never freed"
    yield unlock("lease")
    return outcome


def aborted_push(code):
    abort = partial(end, code, ("claim",), use_blocks, "lost")
    result = check(partial(hear_of_push, code, ("claim",)), partial(push, code, "claim"), abort)
    yield result
    assert {outcome[0] for outcome in result.outcomes} == {"done", "lost"}


def push_beside_a_stale_one(code):
    claims = "claim", "stale claim"
    result = check(partial(hear_of_push, code, claims), *(partial(push, code, c) for c in claims))
    yield result
    assert {outcome[0] for outcome in result.outcomes} == {"done", "lost"}


def overwrite_blocks():
    yield Store("memory", "reused", RELAXED)


def copier(code):
    value = yield from gates.read_batch(code, "cache's gate")  # which stays open
    yield Store("pulled", (value,), RELEASE)


def pull(code):
    if code.await_transfers:
        yield Load("pulled", ACQUIRE, until=bool)
    is_sealed = not code.read_seal or (yield from gates.is_open(code, "seal"))
    [value] = yield Load("pulled", ACQUIRE, until=bool)
    assert not (is_sealed and value == "reused"), "wrong bytes"
    return is_sealed


def aborted_pull(code):
    abort = partial(end, code, ("seal",), overwrite_blocks, "lost")
    yield (result := check(partial(pull, code), partial(copier, code), abort, abort))
    assert {outcome[0] for outcome in result.outcomes} == {True, False}


MUTANTS = {
    aborted_push: [
        ({"shut_regions": None}, Race),
        ({"fence": None}, Race),
        ({"lock": None}, Race),
        ({"only_once": None}, Wrong),
    ],
    push_beside_a_stale_one: [({"demote": None}, Race), ({"retry": None}, Wrong)],
    aborted_pull: [
        ({"read_seal": None}, Wrong),
        ({"await_transfers": None}, Wrong),
        ({"shut_regions": None}, Wrong),
        ({"fence_reuse": None}, Wrong),
        ({"fence_reads": None}, Wrong),
    ],
}
