"""A group of ranks: its members, each member's progress, and whether a wait should continue.

A *step* is one collective call. The set-up of the group is step 0. Ranks are numbered within the
group. After a step has failed on any rank, the ranks cannot be synchronized again. So the group
then fails on all of them, with the error of the first rank.
"""

import time
from collections.abc import Sequence
from typing import Any

from collectives.bootstrap.messages import (
    Failed,
    FailureCauses,
    Gather,
    Gathered,
    Left,
    Missing,
    Position,
    Probe,
)
from collectives.bootstrap.session import OnNotice, Session
from collectives.runtime.tracing import GroupTrace
from hixl._native import CHECK_INTERVAL_S
from hixl.base.clock import running_s
from hixl.base.phrases import name_ranks, ranks_by_value
from hixl.errors import (
    AbortedError,
    HixlError,
    MismatchError,
    PeerLostError,
    WaitTimeoutError,
)

_ERRORS = {error.__name__: error for error in (AbortedError, PeerLostError, WaitTimeoutError)}
_PROBE_TIMEOUT_S = 0.5
_LATE_CALLBACK = (
    "a future's callback called a collective, but was attached after a later collective or "
    "get_future(), so the ranks' orders may differ; attach it right after get_future()"
)
_SKIPPED_CALLBACK = (
    "a future's callback called a collective after it had been blocked, and later collectives had "
    "stopped waiting for it, so the ranks' orders may differ"
)


class Group:
    def __init__(self, session: Session, name: str, members: Sequence[int], timeout_s: float):
        """Wait for the other `members` (world ranks), which must pass the same `name`."""
        self.session, self.name, self.members = session, name, tuple(members)
        self.rank, self.size = self.members.index(session.party), len(members)
        self.timeout_s = timeout_s
        self.step_timeout_s: float | None = None  # replaces it for steps, but not for messages
        traced = tuple(session.ranks_in_trace.get(member, member) for member in self.members)
        self.trace = GroupTrace(name, traced, self.rank)
        self.steps = self.trace.steps
        self.failure: Failed | None = None
        self.left: dict[int, Left] = {}  # by rank, for those that have closed the communicator
        self._positions: dict[int, Position] = {}
        self._failed_by: int | None = None  # set if another rank reported the failure
        self._reported_causes: tuple[int, ...] = ()
        self.id = 0
        try:
            self.id = self._gather(f"{name} of {self.members}", b"", self._on_notice).serial
        except BaseException as error:
            self.trace.end_step_with(error)
            raise
        self.trace.set_group_id(self.id)

    def exchange(self, topic: str, value: bytes) -> list[bytes]:
        """Gather one value from every rank, in rank order, through the coordinator."""
        reply = self._gather(f"{topic} in {self.id}", value)
        values = dict(zip(reply.parties, reply.values, strict=True))
        return [values[member] for member in self.members]

    def check(self, peer: int, waited_s: float) -> None:
        """Raise if there is a reason to stop waiting for `peer` in the current step."""
        self._raise_if_step_cannot_finish()
        if waited_s > (timeout_s := self.step_timeout_s or self.timeout_s):
            raise self._explain_timeout(peer, timeout_s)

    def simulate_wait(self, peer: int, seconds: float) -> None:
        """Sleep, with the same checks and trace records as a real wait for `peer`."""
        since = running_s()
        while (left_s := since + seconds - running_s()) > 0:
            time.sleep(min(left_s, CHECK_INTERVAL_S))
            self.trace.still_waiting(peer)
            self.check(peer, running_s() - since)

    def error(self) -> HixlError | None:
        """The error with which the group has failed, if any. Each call makes a new exception."""
        if self.failure is None:
            return None
        _, kind, message, ranks = self.failure
        if self._failed_by is not None:
            self._report_causes(ranks if kind == PeerLostError.__name__ else [self._failed_by])
        return _ERRORS.get(kind, AbortedError)(message, ranks)

    def raise_if_failed(self) -> None:
        if error := self.error():
            raise error

    def fail(self, cause: BaseException) -> None:
        """Fail the group on every rank. Only the first failure counts."""
        if self.failure is not None:
            return
        if not isinstance(cause, AbortedError | PeerLostError | WaitTimeoutError):
            reason = f"{type(cause).__name__}: {cause}".removesuffix(": ")
            cause = AbortedError(f"rank {self.rank} left {self._step()}: {reason}", [self.rank])
        self._set_failure(Failed(self.id, type(cause).__name__, str(cause), cause.ranks))
        self._notify_peers(self.failure)

    def abort(self, reason: str) -> None:
        message = f"rank {self.rank} aborted group {self.name!r}: {reason}"
        self.fail(AbortedError(message, [self.rank]))

    def abort_if_out_of_order(self) -> None:
        """Call this before a collective. It could otherwise meet another one on the other ranks."""
        if self.steps.is_out_of_order():
            self.abort(_LATE_CALLBACK if self.steps.is_in_callback() else _SKIPPED_CALLBACK)

    def fail_locally(self, why: str = "is closed") -> None:
        """Fail the group on this rank only. Peers may still be finishing the last step."""
        message = f"the communicator of group {self.name!r} {why}"
        self._set_failure(Failed(self.id, AbortedError.__name__, message, (self.rank,)))

    def end_step_with(self, error: BaseException) -> None:
        if isinstance(error, MismatchError):
            self.steps.done += 1  # all ranks stopped at the same point, so all can continue
        else:
            self.fail(error)
        self.trace.end_step_with(error)

    def leave(self, messages_sent: Sequence[int]) -> None:
        self._notify_peers(Left(self.id, self.steps.done, tuple(messages_sent)))
        self.session.unsubscribe(self.id)

    def exit_reason(self, rank: int) -> str | None:
        """How a rank died or left, as a phrase that follows "rank 3". None if it is still there."""
        if lost := self.session.lost.get(self.members[rank]):
            return lost.reason
        return "closed the communicator" if rank in self.left else None

    def peer_lost_error(self, operation: str, ranks: Sequence[int]) -> PeerLostError:
        """If possible, leaves out the ranks that exited only because another rank had failed."""
        lost = list(self.session.lost.values())
        secondary = {each.party for each in lost if each.is_secondary}
        ranks = [rank for rank in ranks if self.members[rank] not in secondary] or ranks
        self._report_causes(ranks)
        reasons = "; ".join(f"{self._name_rank(rank)} {self.exit_reason(rank)}" for rank in ranks)
        return PeerLostError(f"{operation} failed: {reasons}", ranks)

    def find_survivors(self, key: str) -> list[int]:
        """Wait until every member has called this with `key` or died. Returns those that called."""
        reply = self.session.gather(Gather(key, self.members, b""), self.timeout_s)
        if isinstance(reply, Missing):
            raise self._absent_error(f"shrinking group {self.name!r}", reply)
        return sorted(map(self.members.index, reply.parties))

    def _name_rank(self, rank: int) -> str:
        member = self.members[rank]
        return f"rank {rank}" + ("" if member == rank else f" (world rank {member})")

    def _set_failure(self, failure: Failed) -> None:
        self.failure, self.steps.has_failed = self.failure or failure, True

    def _report_causes(self, ranks: Sequence[int]) -> None:
        """Inform the coordinator that if this rank fails now, `ranks` are the real cause."""
        if (causes := tuple(self.members[rank] for rank in ranks)) != self._reported_causes:
            self._reported_causes = causes
            self.session.send(FailureCauses(causes))

    def _step(self) -> str:
        if self.steps.begun <= 0:
            return f"the set-up of group {self.name!r}"
        return f"{self.steps.operation} (step {self.steps.begun} of group {self.name!r})"

    def _raise_if_step_cannot_finish(self) -> None:
        # Read the exits before the failure. A rank reports a failure before it exits, so in this
        # order the failure that explains an exit is never missed.
        gone = [rank for rank in range(self.size) if self.exit_reason(rank)]
        self.raise_if_failed()
        # A rank that closed the communicator has sent all its data for the steps that it finished.
        step = max(0, self.steps.begun)
        if missing := [r for r in gone if r not in self.left or self.left[r].steps_done < step]:
            raise self.peer_lost_error(self._step(), missing)
        self.session.check()

    def _gather(self, key: str, value: bytes, on_notice: OnNotice | None = None) -> Gathered:
        request = Gather(key, self.members, value)
        reply = self.session.gather(request, self.timeout_s, self._check_gather, on_notice)
        if isinstance(reply, Missing):
            raise self._absent_error(self._step(), reply)
        if missing := [r for r, member in enumerate(self.members) if member not in reply.parties]:
            self.session.unsubscribe(reply.serial)
            time.sleep(CHECK_INTERVAL_S)  # gives the launcher time to report how they exited
            raise self.error() or self.peer_lost_error(self._step(), missing)
        return reply

    def _check_gather(self) -> None:
        self.trace.still_waiting(None)
        self._raise_if_step_cannot_finish()

    def _absent_error(self, operation: str, reply: Missing) -> WaitTimeoutError:
        absent = [self.members.index(party) for party in reply.parties]
        message = f"timed out after {self.timeout_s:g} s: {name_ranks(absent)} never joined"
        return WaitTimeoutError(f"{operation} {message}", absent)

    def _explain_timeout(self, peer: int, timeout_s: float) -> HixlError:
        """Ask every rank for its position, because `peer` may itself be waiting for another."""
        positions = self._positions = {self.rank: self._position()}
        self._notify_peers(Probe(self.id))
        deadline = running_s() + _PROBE_TIMEOUT_S
        while len(positions) + len(self.left) < self.size and running_s() < deadline:
            time.sleep(CHECK_INTERVAL_S / 10)
        if error := self.error():
            return error

        ranks = range(self.size)
        states = {rank: self._describe_position(rank) for rank in ranks}
        late = [r for r, p in list(positions.items()) if p.steps_begun < self.steps.begun]
        silent = [rank for rank in ranks if rank not in positions and rank not in self.left]
        causes = []
        if late:
            causes.append(f"{name_ranks(late)} never entered it")
        if silent:
            causes.append(f"no reply from {name_ranks(silent)}")
        cause = "; ".join(causes) or f"no data arrived from {self._name_rank(peer)}"
        lines = [f"{self._step()} timed out after {timeout_s:g} s: {cause}"]
        lines += [f"  {who}: {state}" for state, who in ranks_by_value(states).items()]
        return WaitTimeoutError("\n".join(lines), sorted(late + silent) or [peer])

    def _describe_position(self, rank: int) -> str:
        if (position := self._positions.get(rank)) is None:
            return self.exit_reason(rank) or "stopped, unreachable, or holding the GIL"
        _, begun, done, operation = position
        return f"{'finished' if done == begun else 'in'} step {begun} ({operation})"

    def _position(self) -> Position:
        return Position(self.id, self.steps.begun, self.steps.done, self.steps.operation)

    def _notify_peers(self, notice: Any) -> None:
        self.session.notify((m for m in self.members if m != self.session.party), notice)

    def _on_notice(self, sender: int, notice: Any) -> None:
        rank = self.members.index(sender)
        match notice:
            case Failed() if self.failure is None:
                self._failed_by = rank
                self._set_failure(notice)
            case Left():
                self.left[rank] = notice
            case Probe(group):  # may arrive before this rank knows the group's id
                self.session.notify([sender], self._position()._replace(group=group))
            case Position():
                self._positions[rank] = notice
