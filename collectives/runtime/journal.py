"""A group's part of the process's trace, and of any injector. Peers are numbered within the group."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hixl._native import Entry, Steps
from hixl.base.arrays import Array
from hixl.errors import MismatchError, PeerLostError
from hixl.trace.injector import current_injector
from hixl.trace.recorder import current_recorder
from hixl.trace.records import PATHS, Group, Kind, Status

SET_UP = "set-up"


class Journal:
    def __init__(self, name: str, members: tuple[int, ...], rank: int) -> None:
        self.recorder, self.injector = current_recorder(), current_injector()
        self._members, self._rank = members, rank
        self._about = Group(name, members)
        self._index = self.recorder.add_group(self._about)
        self._sharers: Sequence[int] = ()
        self._heard_from: set[int] = set()  # in this step
        self._expected: Counter[int] = Counter()  # bytes, by peer
        self._forming = self.recorder.ring.entry(
            Kind.COLLECTIVE, self.recorder.name(SET_UP), self._index
        )
        self.steps = Steps(self._forming, members)
        self._forming.begin()

    def meet(self, serial: int) -> None:
        self._revise(serial=serial)

    def link(self, neighbours: Sequence[int], sharers: Sequence[int], is_crowded: bool) -> None:
        """The group has formed. This rank shares memory with some, and ought to with others."""
        self._sharers, size = sharers, len(self._members)
        path = "shm" if len(sharers) == size else "zmq" if len(sharers) == 1 else "shm+zmq"
        self.steps.entry.path = PATHS.index(path)
        neighbours, sharers = self._in_job(neighbours), self._in_job(sharers)
        self._revise(neighbours=neighbours, sharers=sharers, is_crowded=is_crowded)
        self._forming.end(Status.SUCCEEDED)

    def expert_rows(self, experts: tuple[int, ...]) -> Array:
        return self.recorder.expert_rows(self._index, experts)

    def begin_step(self, operation: str, is_background: bool) -> None:
        if self.injector is not None and operation != SET_UP:
            self.injector.before_operation()
        self.steps.begin(operation, self.recorder.name(operation), is_background)
        if self.injector is not None:
            self._heard_from.clear()
            self.steps.wait_times.take_counts()

    def still_waiting(self, peer: int | None) -> None:
        for entry in (self._forming, self.steps.entry):  # of which one is open
            entry.still_waiting(-1 if peer is None else self._members[peer])

    def describe_call(self, call: str) -> None:
        """What this rank asked for, when the ranks have found that they disagree."""
        self.steps.entry.detail = self.recorder.name(call)

    def end_step_with(self, error: BaseException) -> None:
        self.steps.wait_times.flush()
        for entry in (self._forming, self.steps.entry):
            self.end(entry, error)

    def refuse(self, operation: str, error: BaseException) -> None:
        """The group had failed before this call, which so never became a step."""
        if isinstance(error, PeerLostError):
            self.end(self.recorder.begin(Kind.COLLECTIVE, operation), error)

    def message_entry(self, is_send: bool) -> Entry:
        """The core copies it for each send or receive, and fills in the rest."""
        kind, name = (Kind.SEND, "send") if is_send else (Kind.RECV, "recv")
        return self.recorder.ring.entry(kind, self.recorder.name(name), self._index)

    def end(self, entry: Entry, error: BaseException | None) -> None:
        if isinstance(error, PeerLostError) and error.ranks:
            entry.still_waiting(self._members[error.ranks[0]])
        if error is not None and not (isinstance(error, MismatchError) and entry.detail):
            entry.detail = self.recorder.name(str(error) or type(error).__name__)
        entry.end(Status.after(error))
        if error is not None:
            self.recorder.ask_for_dump()

    def inspect(self, values: Array, operation: str | None = None) -> Array:
        """See `FaultInjector.inspect`. By default, the operation is the running step."""
        if self.injector is None:
            return values
        sequence = self.steps.begun if operation is None else -1
        return self.injector.inspect(
            values, operation or self.steps.operation, self._index, sequence
        )

    def expect(self, nbytes_by_peer: Iterable[tuple[int, int]]) -> None:
        """This much is about to be read through shared memory, where the core does not count it."""
        for peer, nbytes in nbytes_by_peer if self.injector else ():
            if peer in self._sharers:
                self._expected[peer] += nbytes

    def take_link_delays(self) -> Iterator[tuple[int, float]]:
        """How long slow links would have delayed what has come from each peer since last asked."""
        for peer, nbytes in enumerate(self.steps.wait_times.take_counts() if self.injector else ()):
            if nbytes >= 0 or peer in self._sharers:
                nbytes = max(0, nbytes) + self._expected.pop(peer, 0)
                if delay_s := self.delay_s(peer, nbytes, is_first=peer not in self._heard_from):
                    yield peer, delay_s
                self._heard_from.add(peer)

    def delay_s(self, peer: int, nbytes: int, is_first: bool) -> float:
        if self.injector is None:
            return 0
        sender, receiver = self._in_job([peer, self._rank])
        return self.injector.link_delay_s(sender, receiver, nbytes, is_first)

    def _revise(self, **facts: Any) -> None:
        self._about = self._about._replace(**facts)
        self.recorder.revise_group(self._index, self._about)

    def _in_job(self, ranks: Iterable[int]) -> tuple[int, ...]:
        return tuple(self._members[rank] for rank in ranks)
