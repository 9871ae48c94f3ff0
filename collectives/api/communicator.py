"""The communicator: a group's operations, their order, and the group's life."""

import os
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

from collectives.api.arguments import as_integer, as_rank
from collectives.api.on_stream import on_stream
from collectives.api.operations import Operations
from collectives.bootstrap.messages import Absent, Meet
from collectives.bootstrap.session import Session
from collectives.runtime.group import Group
from collectives.runtime.journal import SET_UP
from collectives.runtime.links import Links
from collectives.runtime.supervisor import Supervisor
from collectives.runtime.values import pack
from hixl._native import CHECK_INTERVAL_S, all_gather_values
from hixl.base.arrays import never_compiled
from hixl.base.fork import after_fork
from hixl.base.phrases import name_ranks
from hixl.base.settings import Settings, parse_seconds
from hixl.base.work import Work
from hixl.errors import AbortedError, MismatchError, PeerLostError, UsageError, WaitTimeoutError
from hixl.streams.stream import Stream
from hixl.transport.network import linger_s_for

CLOSE_GRACE_S = 5.0

unclosed: dict["Communicator", None] = {}  # oldest first


class Communicator(Operations[Any]):
    """One rank's end of a group; get the first from `init`.

    Any thread may call it. Collectives run one at a time, so with several threads it is the
    program that must give them the same order on every rank.
    """

    def __init__(self, session: Session, settings: Settings, name: str, members: Sequence[int]):
        self._settings = settings
        self._group = group = Group(session, name, members, settings.join_timeout_s)
        self._supervisor = supervisor = Supervisor(group)
        try:
            self._links = Links(group, settings, supervisor)
        except BaseException as error:
            group.journal.end_step_with(error)
            if not isinstance(error, MismatchError):
                group.fail(error)
            session.forget(group.id)
            raise
        self._lineage = group.id  # of the group that this one was shrunk from, if it was
        place = group.rank, group.size, self._links.core
        super().__init__(*place, None)
        self.nonblocking: Operations[Work] = Operations(*place, never_compiled(supervisor.start))
        self._in_step: Operations[Any] = Operations(*place, supervisor.run_in_step)
        self._closing = threading.Lock()
        self._pid = os.getpid()
        unclosed[self] = None
        try:
            supervisor.open()
            supervisor.step(SET_UP, self._in_step.barrier)  # proves the links
        except BaseException:
            self.close()
            raise
        group.timeout_s = settings.timeout_s

    def __repr__(self) -> str:
        return f"<collectives.Communicator {self._group.name!r}: rank {self.rank} of {self.size}>"

    def __deepcopy__(self, memo: object) -> Self:
        """A rank has one end of a group, so the copies of a model share it."""
        return self

    @property
    def world_ranks(self) -> tuple[int, ...]:
        """Each member's rank in the job."""
        return self._group.members

    @property
    def timeout_s(self) -> float:
        """How long a wait may go without progress."""
        return self._group.timeout_s

    @timeout_s.setter
    def timeout_s(self, seconds: float) -> None:
        self._group.timeout_s = parse_seconds(seconds)

    def path_to(self, peer: int) -> str:
        """The link to a peer: "shm" or "zmq"."""
        peer = as_rank("peer", peer, self.size)
        return "shm" if self._links.topology.shares_memory(self.rank, peer) else "zmq"

    def on(self, stream: Stream) -> Operations[Work | None]:
        """The same operations, enqueued on `stream`. Each gives a handle, unless it is captured."""
        if not isinstance(stream, Stream):
            raise UsageError(f"expected a hixl.Stream, not {type(stream).__name__}")
        return on_stream(self, stream)

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Group the ranks by `color`, in order of `key`, then rank. All call it; None opts out."""
        color = None if color is None else as_integer("color", color)
        choice = pack([color, as_integer("key", key)])
        choices = self._supervisor.step(
            "split", all_gather_values, self._core, choice, self._supervisor.run_in_step
        )
        if color is None:
            return None
        ranked = sorted((key, rank) for rank, (its, key) in enumerate(choices) if its == color)
        return self._derive(f"{self._group.name}/{color}", [rank for _, rank in ranked])

    def subgroup(self, ranks: Iterable[int]) -> "Communicator | None":
        """A group of `ranks`, in that order. Only they need call it; any other gets None."""
        chosen = [as_rank("a rank", rank, self.size) for rank in ranks]
        if len(set(chosen)) < len(chosen):
            raise UsageError(f"a rank appears twice in {chosen}")
        if self.rank not in chosen:
            return None
        return self._derive(f"{self._group.name}/{name_ranks(chosen)}", chosen)

    def abort(self, reason: str = "no reason given") -> None:
        """Fail all pending and later operations of this group, on every rank."""
        message = f"rank {self.rank} aborted group {self._group.name!r}: {reason}"
        self._group.fail(AbortedError(message, [self.rank]))

    def shrink(self) -> "Communicator":
        """Close this communicator and form one of the ranks still alive, all of which call it."""
        group, session = self._group, self._group.session
        lost = [rank for rank, member in enumerate(group.members) if member in session.lost]
        if lost:
            group.fail(group.loss(f"group {group.name!r}", lost))
        self.abort("it is shrinking the group")
        self.close()
        # By lineage, so that those who see a second death sooner and later still meet.
        meeting = Meet(f"survivors of {self._lineage}", group.members, b"")
        while True:
            answer = session.meet(meeting, self.timeout_s)
            if isinstance(answer, Absent):
                absent = [group.members.index(party) for party in answer.parties]
                message = f"timed out after {self.timeout_s:g} s: {name_ranks(absent)} never came"
                raise WaitTimeoutError(f"shrinking group {group.name!r} {message}", absent)
            try:
                shrunk = self._derive(group.name, sorted(map(group.members.index, answer.parties)))
            except PeerLostError:
                session.check()
            else:
                shrunk._lineage = self._lineage
                return shrunk

    def close(self) -> None:
        """Give pending operations 5 s, fail what is left, and leave. Twice is harmless."""
        self._close(CLOSE_GRACE_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self._close(CLOSE_GRACE_S if kind is None else 0)

    def _close(self, grace_s: float) -> None:
        if os.getpid() != self._pid:
            return
        if self._group.steps.is_mine() or self._core.is_inside():  # a signal handler
            self.abort("it was closed in the middle of a call")  # the rest is done at exit
            return
        with self._closing:
            if self not in unclosed:
                return
            deadline = time.monotonic() + grace_s
            while self._is_busy() and self._group.failure is None and time.monotonic() < deadline:
                time.sleep(CHECK_INTERVAL_S / 10)
            self._group.seal()
            self._supervisor.backlog.close()
            with self._group.steps:
                messages_sent = self._close_core()
            self._supervisor.close()
            self._group.leave(messages_sent)
            del unclosed[self]

    def _close_core(self) -> list[int]:
        """What was sent gets time to leave, unless a collective has failed halfway."""
        group = self._group
        is_in_step = group.steps.done == group.steps.begun
        gone = [rank for rank in range(self.size) if group.departure(rank)]
        return self._core.close(
            linger_s_for(group.timeout_s) if is_in_step else CHECK_INTERVAL_S, gone
        )

    def _is_busy(self) -> bool:
        steps, supervisor = self._group.steps, self._supervisor
        is_unreviewed = any(not work.done() for work in list(supervisor.collectives))
        return steps.backlogged or steps.holder != 0 or is_unreviewed or self._core.is_busy()

    def _derive(self, name: str, ranks: Sequence[int]) -> "Communicator":
        settings = replace(self._settings, timeout_s=self.timeout_s)
        return Communicator(
            self._group.session, settings, name, [self.world_ranks[r] for r in ranks]
        )


def close_communicators(session: Session, grace_s: float) -> bool:
    """Close all open communicators on `session`, newest first. Returns whether none is left open.

    One stays open if this thread is in the middle of a call on it, as in a signal handler.
    """
    for communicator in reversed(list(unclosed)):
        if communicator._group.session is session:
            communicator._close(grace_s)
    return all(each._group.session is not session for each in list(unclosed))


@after_fork
def _reset_after_fork() -> None:
    """A forked child shares its parent's slots and sockets, and must touch neither."""
    for communicator in unclosed:
        communicator._group.seal("belongs to the parent process")
        communicator._supervisor.disown()
    unclosed.clear()
