"""Records a group's operations in the process's trace, and applies injected faults to them.

The methods take ranks of the group. The trace stores world ranks.
"""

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


class GroupTrace:
    def __init__(self, name: str, members: tuple[int, ...], rank: int) -> None:
        self.recorder, self.injector = current_recorder(), current_injector()
        self._members, self._rank = members, rank
        self._record = Group(name, members)
        self._index = self.recorder.add_group(self._record)
        self._local_ranks: Sequence[int] = ()
        self._delayed_peers: set[int] = set()  # whose latency this step has simulated already
        self._uncounted_bytes: Counter[int] = Counter()  # by peer
        self._set_up_entry = self.recorder.ring.entry(
            Kind.COLLECTIVE, self.recorder.name(SET_UP), self._index
        )
        self.steps = Steps(self._set_up_entry, members)
        self._set_up_entry.begin()

    def set_group_id(self, group_id: int) -> None:
        self._update(serial=group_id)

    def record_links(
        self, expected: Sequence[int], actual: Sequence[int], is_crowded: bool
    ) -> None:
        """Record the ranks that this rank should share memory with, and those that it does."""
        self._local_ranks, size = actual, len(self._members)
        path = "shm" if len(actual) == size else "zmq" if len(actual) == 1 else "shm+zmq"
        self.steps.entry.path = PATHS.index(path)
        expected, actual = self._world_ranks(expected), self._world_ranks(actual)
        self._update(neighbours=expected, sharers=actual, is_crowded=is_crowded)
        self._set_up_entry.end(Status.SUCCEEDED)

    def expert_rows(self, experts: tuple[int, ...]) -> Array:
        return self.recorder.expert_rows(self._index, experts)

    def begin_step(self, operation: str, is_background: bool) -> None:
        if self.injector is not None and operation != SET_UP:
            self.injector.before_operation()
        self.steps.begin(operation, self.recorder.name(operation), is_background)
        if self.injector is not None:
            self._delayed_peers.clear()
            self.steps.wait_times.take_counts()

    def still_waiting(self, peer: int | None) -> None:
        for entry in (self._set_up_entry, self.steps.entry):  # only one of the two is open
            entry.still_waiting(-1 if peer is None else self._members[peer])

    def describe_call(self, call: str) -> None:
        """Record this rank's arguments, after the ranks have found that their calls differ."""
        self.steps.entry.detail = self.recorder.name(call)

    def end_step_with(self, error: BaseException) -> None:
        self.steps.wait_times.flush()
        for entry in (self._set_up_entry, self.steps.entry):
            self.end(entry, error)

    def record_rejected_call(self, operation: str, error: BaseException) -> None:
        """Record a call that never became a step, because the group had already failed."""
        if isinstance(error, PeerLostError):
            self.end(self.recorder.begin(Kind.COLLECTIVE, operation), error)

    def message_entry(self, is_send: bool) -> Entry:
        """A template, which the core copies and fills in for each send or receive."""
        kind, name = (Kind.SEND, "send") if is_send else (Kind.RECV, "recv")
        return self.recorder.ring.entry(kind, self.recorder.name(name), self._index)

    def end(self, entry: Entry, error: BaseException | None) -> None:
        if error is not None:
            self.recorder.sample_now()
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

    def count_shared_bytes(self, nbytes_by_peer: Iterable[tuple[int, int]]) -> None:
        """For injected slow links, count bytes that MoE reads without going through the core."""
        for peer, nbytes in nbytes_by_peer if self.injector else ():
            if peer in self._local_ranks:
                self._uncounted_bytes[peer] += nbytes

    def take_link_delays(self) -> Iterator[tuple[int, float]]:
        """For each peer, how long a slow link would have delayed its data since the last call."""
        for peer, nbytes in enumerate(self.steps.wait_times.take_counts() if self.injector else ()):
            if nbytes >= 0 or peer in self._local_ranks:
                nbytes = max(0, nbytes) + self._uncounted_bytes.pop(peer, 0)
                if delay_s := self.delay_s(peer, nbytes, is_first=peer not in self._delayed_peers):
                    yield peer, delay_s
                self._delayed_peers.add(peer)

    def delay_s(self, peer: int, nbytes: int, is_first: bool) -> float:
        if self.injector is None:
            return 0
        sender, receiver = self._world_ranks([peer, self._rank])
        return self.injector.link_delay_s(sender, receiver, nbytes, is_first)

    def _update(self, **fields: Any) -> None:
        self._record = self._record._replace(**fields)
        self.recorder.revise_group(self._index, self._record)

    def _world_ranks(self, ranks: Iterable[int]) -> tuple[int, ...]:
        return tuple(self._members[rank] for rank in ranks)
