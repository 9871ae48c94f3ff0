"""Checks of a slow or failed call: whether to stop it, and which error to raise.

A check returns if the call has succeeded or may continue. Otherwise the check raises, and from
then on the call touches no memory.
"""

from collectives.runtime.group import Group
from collectives.runtime.signatures import explain_mismatch
from hixl._native import CHECK_INTERVAL_S, MAX_PENDING, CollectiveCall, Failure, MessagesCall
from hixl.base.clock import running_part_s, running_s
from hixl.errors import (
    AbortedError,
    HixlError,
    MismatchError,
    PeerLostError,
    UsageError,
    WaitTimeoutError,
)
from hixl.trace.records import Status

# A collective that still makes progress may finish even if the group has failed, because a faster
# rank may have finished the same collective before it aborted.
_STALLED_S = CHECK_INTERVAL_S / 2


def check_collective(group: Group, call: CollectiveCall) -> None:
    if not call.has_ended():
        try:
            peer, idle_s = call.waiting()
            if not call.has_begun:
                group.raise_if_failed()
            elif peer >= 0 and idle_s >= _STALLED_S:
                group.check(peer, running_part_s(idle_s))
        except HixlError:
            if call.cancel():
                raise
    if call.has_ended() and not call.has_succeeded():
        if call.is_mismatch:
            raise explain_mismatch(group, call)
        call.raise_error()
        raise _closed_error(group)


def check_messages(
    group: Group, call: MessagesCall, timeout_start: float, is_cancelled: bool
) -> None:
    """A transfer's timeout counts from its last progress, or from `timeout_start` if later."""
    errors: dict[int, HixlError] = {}
    if not call.has_ended() and _transfer_errors(group, call, timeout_start, is_cancelled):
        call.core.sweep()  # first receive what has arrived, also from peers that have since exited
        if errors := _transfer_errors(group, call, timeout_start, is_cancelled):
            call.cancel()
    if not call.has_ended() or call.has_succeeded():
        return
    failure, failed_index, reason = call.failure()
    if failure is not Failure.CANCELLED or not errors:
        errors = {failed_index: _explain(group, call, failure, failed_index, reason)}
    for index in range(len(call)):
        if index in errors:
            group.trace.end(call.entry(index), errors[index])
        call.entry(index).end(Status.FAILED)
    raise errors.pop(min(errors))


def describe(call: MessagesCall, index: int) -> str:
    is_send, peer, tag = call.describe(index)
    who = "any rank" if peer < 0 else f"rank {peer}"
    return f"{'send to' if is_send else 'recv from'} {who} (tag {tag})"


def _transfer_errors(
    group: Group, call: MessagesCall, timeout_start: float, is_cancelled: bool
) -> dict[int, HixlError]:
    """The error of each pending transfer that must stop, by its index in the call."""
    max_idle_s = running_s() - timeout_start
    waiting = ((index, running_part_s(idle_s)) for index, idle_s in call.waiting())
    return {
        index: error
        for index, idle_s in waiting
        if (error := _transfer_error(group, call, index, min(idle_s, max_idle_s), is_cancelled))
    }


def _transfer_error(
    group: Group, call: MessagesCall, index: int, idle_s: float, is_cancelled: bool
) -> HixlError | None:
    if error := group.error():
        return error
    if is_cancelled:
        return AbortedError(f"{describe(call, index)} was cancelled", [group.rank])
    _, peer, _ = call.describe(index)
    peers = [peer] if peer >= 0 else [rank for rank in range(group.size) if rank != group.rank]
    if peers and all(_will_send_nothing_more(group, call, each) for each in peers):
        return group.peer_lost_error(describe(call, index), peers)
    if group.session.is_disconnected:
        return PeerLostError(f"{describe(call, index)} failed: lost the job's coordinator")
    if idle_s > group.timeout_s:
        operation = f"{describe(call, index)} in group {group.name!r}"
        return WaitTimeoutError(f"{operation} timed out after {group.timeout_s:g} s", peers)
    return None


def _will_send_nothing_more(group: Group, call: MessagesCall, peer: int) -> bool:
    """Whether the peer has exited, and all the messages that it sent have arrived."""
    if not group.exit_reason(peer):
        return False
    num_sent = group.left[peer].messages_sent[group.rank] if peer in group.left else 0
    return call.core.num_received(peer) >= num_sent


def _explain(
    group: Group, call: MessagesCall, failure: Failure, index: int, reason: str
) -> HixlError:
    match failure:
        case Failure.MISMATCH:
            return MismatchError(reason)
        case Failure.CANCELLED_BY_PEER:
            _, peer, _ = call.describe(index)
            cause = f"rank {peer} cancelled its matching call, or that call failed"
            return AbortedError(f"{describe(call, index)} failed: {cause}", [peer])
        case Failure.TOO_MANY:
            return UsageError(f"more than {MAX_PENDING} sends and receives would be pending")
        case Failure.BROKEN:
            group.fail(HixlError(reason))
    return _closed_error(group)


def _closed_error(group: Group) -> HixlError:
    return group.error() or AbortedError(f"the communicator of group {group.name!r} is closed")
