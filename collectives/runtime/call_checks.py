"""Looking at a call that is slow or has failed: whether to give it up, and with which error.

Each review returns if the call has succeeded or may go on. Otherwise it raises, and the call then
touches no memory any more.
"""

import time

from collectives.runtime.group import Group
from collectives.runtime.signatures import explain_mismatch
from hixl._native import CHECK_INTERVAL_S, MAX_PENDING, CollectiveCall, Failure, MessagesCall
from hixl.errors import (
    AbortedError,
    HixlError,
    MismatchError,
    PeerLostError,
    UsageError,
    WaitTimeoutError,
)
from hixl.trace.records import Status

# A collective that still moves is left to finish: a faster rank may have finished it, and aborted.
_STALLED_S = CHECK_INTERVAL_S / 2


def review_collective(group: Group, call: CollectiveCall) -> None:
    if not call.has_ended():
        try:
            peer, idle_s = call.waiting()
            if not call.has_begun:
                group.raise_if_failed()
            elif peer >= 0 and idle_s >= _STALLED_S:
                group.check(peer, idle_s)
        except HixlError:
            if call.cancel():
                raise
    if call.has_ended() and not call.has_succeeded():
        if call.is_mismatch:
            raise explain_mismatch(group, call)
        call.raise_error()
        raise _closed(group)


def review_messages(group: Group, call: MessagesCall, not_before: float = 0.0) -> None:
    """A transfer's timeout runs from its last progress, or from the time `not_before`."""
    errors: dict[int, HixlError] = {}
    if not call.has_ended() and _hopeless_transfers(group, call, not_before):
        call.core.sweep()  # what a peer sent before it went still counts
        if errors := _hopeless_transfers(group, call, not_before):
            call.cancel()
    if not call.has_ended() or call.has_succeeded():
        return
    failure, culprit, reason = call.failure()
    if failure is not Failure.CANCELLED or not errors:
        errors = {culprit: _explain(group, call, failure, culprit, reason)}
    for index in range(len(call)):
        if index in errors:
            group.journal.end(call.entry(index), errors[index])
        call.entry(index).end(Status.FAILED)
    raise errors.pop(min(errors))


def describe(call: MessagesCall, index: int) -> str:
    is_send, peer, tag = call.describe(index)
    who = "any rank" if peer < 0 else f"rank {peer}"
    return f"{'send to' if is_send else 'recv from'} {who} (tag {tag})"


def _hopeless_transfers(
    group: Group, call: MessagesCall, not_before: float
) -> dict[int, HixlError]:
    longest_s = time.monotonic() - not_before
    return {
        index: error
        for index, idle_s in call.waiting()
        if (error := _reason_to_give_up(group, call, index, min(idle_s, longest_s)))
    }


def _reason_to_give_up(
    group: Group, call: MessagesCall, index: int, idle_s: float
) -> HixlError | None:
    if error := group.error():
        return error
    _, peer, _ = call.describe(index)
    peers = [peer] if peer >= 0 else [rank for rank in range(group.size) if rank != group.rank]
    if peers and all(_has_said_all(group, call, each) for each in peers):
        return group.loss(describe(call, index), peers)
    if group.session.is_disconnected:
        return PeerLostError(f"{describe(call, index)} failed: lost the job's coordinator")
    if idle_s > group.timeout_s:
        doing = f"{describe(call, index)} in group {group.name!r}"
        return WaitTimeoutError(f"{doing} timed out after {group.timeout_s:g} s", peers)
    return None


def _has_said_all(group: Group, call: MessagesCall, peer: int) -> bool:
    """It has gone, and all that it had sent has come."""
    if not group.departure(peer):
        return False
    num_sent = group.left[peer].messages_sent[group.rank] if peer in group.left else 0
    return call.core.num_received(peer) >= num_sent


def _explain(
    group: Group, call: MessagesCall, failure: Failure, culprit: int, reason: str
) -> HixlError:
    match failure:
        case Failure.MISMATCH:
            return MismatchError(reason)
        case Failure.GIVEN_UP:
            _, peer, _ = call.describe(culprit)
            return AbortedError(f"{describe(call, culprit)} failed: rank {peer} gave it up", [peer])
        case Failure.TOO_MANY:
            return UsageError(f"more than {MAX_PENDING} sends and receives would be pending")
        case Failure.BROKEN:
            group.fail(HixlError(reason))
    return _closed(group)


def _closed(group: Group) -> HixlError:
    return group.error() or AbortedError(f"the communicator of group {group.name!r} is closed")
