"""A group: who is in it, how far each has come, and whether a wait should go on.

A *step* is one collective call; the set-up is step 0. Ranks are numbered within the group. Once
a step fails on any rank the ranks are out of step for good, so the group fails on all of them,
with the first rank's error.
"""

import time
from collections.abc import Sequence
from typing import Any

from collectives.bootstrap.messages import Absent, Failed, Left, Meet, Met, Position, Probe, Victim
from collectives.bootstrap.session import OnNotice, Session
from collectives.runtime.journal import Journal
from hixl._native import CHECK_INTERVAL_S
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


class Group:
    def __init__(self, session: Session, name: str, members: Sequence[int], timeout_s: float):
        """Meet the other `members`, given as world ranks, who must use the same `name`."""
        self.session, self.name, self.members = session, name, tuple(members)
        self.rank, self.size = self.members.index(session.party), len(members)
        self.timeout_s = timeout_s
        self.journal = Journal(name, self.members, self.rank)
        self.steps = self.journal.steps
        self.failure: Failed | None = None
        self.left: dict[int, Left] = {}
        self._positions: dict[int, Position] = {}
        self._failed_by: int | None = None  # if it was another rank
        self._blamed: tuple[int, ...] = ()
        self.id = 0
        try:
            self.id = self._meet(f"{name} of {self.members}", b"", self._on_notice).serial
        except BaseException as error:
            self.journal.end_step_with(error)
            raise
        self.journal.meet(self.id)

    def exchange(self, topic: str, value: bytes) -> list[bytes]:
        """Every rank's value, by rank, through the coordinator."""
        met = self._meet(f"{topic} in {self.id}", value)
        values = dict(zip(met.parties, met.values, strict=True))
        return [values[member] for member in self.members]

    def check(self, peer: int, waited_s: float) -> None:
        """Raise if there is a reason to stop waiting for `peer` in the current step."""
        self._raise_if_hopeless()
        if waited_s > self.timeout_s:
            raise self._explain_timeout(peer)

    def pause(self, peer: int, seconds: float) -> None:
        """Wait for `peer` for just so long, as on a slow link."""
        since = time.monotonic()
        while (left_s := since + seconds - time.monotonic()) > 0:
            time.sleep(min(left_s, CHECK_INTERVAL_S))
            self.journal.still_waiting(peer)
            self.check(peer, time.monotonic() - since)

    def error(self) -> HixlError | None:
        """What the group failed with, if it has. Each call gives a new exception."""
        if self.failure is None:
            return None
        _, kind, message, ranks = self.failure
        if self._failed_by is not None:
            self._blame(ranks if kind == PeerLostError.__name__ else [self._failed_by])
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
        self._tell_peers(self.failure)

    def end_step_with(self, error: BaseException) -> None:
        if isinstance(error, MismatchError):
            self.steps.done += 1  # all ranks stopped at the same point, so all can go on
        else:
            self.fail(error)
        self.journal.end_step_with(error)

    def seal(self, why: str = "is closed") -> None:
        """Fail the group on this rank alone. Peers may still be finishing the last step."""
        message = f"the communicator of group {self.name!r} {why}"
        self._set_failure(Failed(self.id, AbortedError.__name__, message, (self.rank,)))

    def leave(self, messages_sent: Sequence[int]) -> None:
        self._tell_peers(Left(self.id, self.steps.done, tuple(messages_sent)))
        self.session.forget(self.id)

    def departure(self, rank: int) -> str | None:
        """How a rank went, if it has."""
        if lost := self.session.lost.get(self.members[rank]):
            return lost.how
        return "closed the communicator" if rank in self.left else None

    def loss(self, doing: str, ranks: Sequence[int]) -> PeerLostError:
        """Names those that went of their own accord, rather than those that followed them."""
        followers = {
            party for party, _, is_secondary in list(self.session.lost.values()) if is_secondary
        }
        ranks = [rank for rank in ranks if self.members[rank] not in followers] or ranks
        self._blame(ranks)
        fates = "; ".join(f"{self.describe(rank)} {self.departure(rank)}" for rank in ranks)
        return PeerLostError(f"{doing} failed: {fates}", ranks)

    def describe(self, rank: int) -> str:
        member = self.members[rank]
        return f"rank {rank}" + ("" if member == rank else f" (world rank {member})")

    def _set_failure(self, failure: Failed) -> None:
        self.failure, self.steps.has_failed = self.failure or failure, True

    def _blame(self, ranks: Sequence[int]) -> None:
        if (blamed := tuple(self.members[rank] for rank in ranks)) != self._blamed:
            self._blamed = blamed
            self.session.send(Victim(blamed))

    def _step(self) -> str:
        if self.steps.begun <= 0:
            return f"the set-up of group {self.name!r}"
        return f"{self.steps.operation} (step {self.steps.begun} of group {self.name!r})"

    def _check_meeting(self) -> None:
        self.journal.still_waiting(None)
        self._raise_if_hopeless()

    def _raise_if_hopeless(self) -> None:
        # Looks at losses first: the notices that explain them are sent, and so stored, before.
        gone = [rank for rank in range(self.size) if self.departure(rank)]
        self.raise_if_failed()
        # A rank that left in good order has handed over all it owed for the steps it finished.
        missed = [
            r
            for r in gone
            if r not in self.left or self.left[r].steps_done < max(0, self.steps.begun)
        ]
        if missed:
            raise self.loss(self._step(), missed)
        self.session.check()

    def _meet(self, key: str, value: bytes, on_notice: OnNotice | None = None) -> Met:
        meeting = Meet(key, self.members, value)
        answer = self.session.meet(meeting, self.timeout_s, self._check_meeting, on_notice)
        if isinstance(answer, Absent):
            absent = [self.members.index(party) for party in answer.parties]
            message = f"timed out after {self.timeout_s:g} s: {name_ranks(absent)} never came"
            raise WaitTimeoutError(f"{self._step()} {message}", absent)
        if missing := [r for r, member in enumerate(self.members) if member not in answer.parties]:
            self.session.forget(answer.serial)
            time.sleep(CHECK_INTERVAL_S)  # for the launcher's word on how they went
            raise self.error() or self.loss(self._step(), missing)
        return answer

    def _explain_timeout(self, peer: int) -> HixlError:
        """Ask every rank where it stands: the peer I wait for may only be waiting for another."""
        positions = self._positions = {self.rank: self._position()}
        self._tell_peers(Probe(self.id))
        deadline = time.monotonic() + _PROBE_TIMEOUT_S
        while len(positions) + len(self.left) < self.size and time.monotonic() < deadline:
            time.sleep(CHECK_INTERVAL_S / 10)
        if error := self.error():
            return error

        ranks = range(self.size)
        stands = {rank: self._standing(rank) for rank in ranks}
        late = [r for r, p in list(positions.items()) if p.steps_begun < self.steps.begun]
        silent = [rank for rank in ranks if rank not in positions and rank not in self.left]
        causes = []
        if late:
            causes.append(f"{name_ranks(late)} never entered it")
        if silent:
            causes.append(f"no answer from {name_ranks(silent)}")
        cause = "; ".join(causes) or f"nothing came from {self.describe(peer)}"
        lines = [f"{self._step()} timed out after {self.timeout_s:g} s: {cause}"]
        lines += [f"  {who}: {stand}" for stand, who in ranks_by_value(stands).items()]
        return WaitTimeoutError("\n".join(lines), sorted(late + silent) or [peer])

    def _standing(self, rank: int) -> str:
        if (position := self._positions.get(rank)) is None:
            return self.departure(rank) or "stopped, cut off, or holding the GIL"
        _, begun, done, operation = position
        return f"{'finished' if done == begun else 'in'} step {begun} ({operation})"

    def _position(self) -> Position:
        return Position(self.id, self.steps.begun, self.steps.done, self.steps.operation)

    def _tell_peers(self, notice: Any) -> None:
        self.session.tell((m for m in self.members if m != self.session.party), notice)

    def _on_notice(self, sender: int, notice: Any) -> None:
        rank = self.members.index(sender)
        match notice:
            case Failed() if self.failure is None:
                self._failed_by = rank
                self._set_failure(notice)
            case Left():
                self.left[rank] = notice
            case Probe(group):  # may come before this rank has learnt the id
                self.session.tell([sender], self._position()._replace(group=group))
            case Position():
                self._positions[rank] = notice
