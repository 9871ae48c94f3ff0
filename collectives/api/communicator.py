"""`Communicator`: the operations of a group, and making, aborting and closing groups."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

from collectives.api.arguments import as_integer, as_rank
from collectives.api.on_stream import on_stream
from collectives.api.operations import Operations
from collectives.bootstrap.session import Session
from collectives.runtime.runtime import CLOSE_GRACE_S as CLOSE_GRACE_S
from collectives.runtime.runtime import Runtime, open_runtimes
from collectives.runtime.values import pack
from hixl._native import all_gather_values
from hixl.base.arrays import never_compiled
from hixl.base.phrases import name_ranks
from hixl.base.settings import Settings, parse_seconds
from hixl.base.work import Work
from hixl.errors import PeerLostError, UsageError
from hixl.streams.stream import Stream


class Communicator(Operations[Any]):
    """One rank's handle of a group of ranks. `collectives.init` returns the first one.

    It has the blocking form of every method of `Operations`. Any thread may call it. Collectives
    run one at a time, so a program with several threads must itself make sure that they call them
    in the same order on every rank. Leaving a `with` block closes the communicator. If an
    exception ends the block, pending operations fail at once.

    Attributes:
        nonblocking: The same operations, each of which returns a `Work` at once. Blocking and
            non-blocking collectives run in the order in which they were called.
    """

    def __init__(self, session: Session, settings: Settings, name: str, members: Sequence[int]):
        self._runtime = runtime = Runtime(session, settings, name, members)
        self._group, self._links = runtime.group, runtime.links
        rank, size, core = runtime.group.rank, runtime.group.size, runtime.core
        super().__init__(rank, size, core, None)
        start = never_compiled(runtime.supervisor.start)
        self.nonblocking: Operations[Work] = Operations(rank, size, core, start)

    def __repr__(self) -> str:
        return f"<collectives.Communicator {self._group.name!r}: rank {self.rank} of {self.size}>"

    def __deepcopy__(self, memo: object) -> Self:
        """Return this same object, so that the copies of a model share their communicator."""
        return self

    @property
    def world_ranks(self) -> tuple[int, ...]:
        """The rank in the job of each member, in the order of the group's ranks."""
        return self._group.members

    @property
    def timeout_s(self) -> float:
        """How many seconds an operation may make no progress before `WaitTimeoutError`.

        It can be set to any positive number at any time, and applies to this rank only.
        """
        return self._group.timeout_s

    @timeout_s.setter
    def timeout_s(self, seconds: float) -> None:
        self._group.timeout_s = parse_seconds(seconds)

    def path_to(self, peer: int) -> str:
        """Find out which transport connects this rank to a peer.

        Args:
            peer: A rank of this group.

        Returns:
            "shm" for shared memory, or "zmq" for the network.

        Raises:
            UsageError: `peer` is not a rank of this group.
        """
        peer = as_rank("peer", peer, self.size)
        return "shm" if self._links.topology.shares_memory(self.rank, peer) else "zmq"

    def on(self, stream: Stream) -> Operations[Work | None]:
        """Get the operations in a form that runs on a stream, in order with its other work.

        If the stream has failed and skips one of these operations, the communicator is aborted.

        Args:
            stream: The stream on which to enqueue the operations.

        Returns:
            The same operations. Each returns a `Work`, or None while the stream captures a graph.

        Raises:
            UsageError: `stream` is not a `hixl.Stream`.
        """
        if not isinstance(stream, Stream):
            raise UsageError(f"expected a hixl.Stream, not {type(stream).__name__}")
        return on_stream(self._runtime, stream)

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Divide the group into new groups. This is a collective, so every rank must call it.

        Args:
            color: Ranks that pass the same integer form one group. With None, this rank joins none.
            key: Orders the ranks in the new group. Ranks with equal keys keep their order.

        Returns:
            The communicator of this rank's new group, or None if `color` is None.

        Raises:
            UsageError: `color` or `key` is not an integer.
            PeerLostError: A rank has died or left.
            WaitTimeoutError: A rank did not make the call in time.
            AbortedError: The communicator has been aborted or closed.
        """
        color = None if color is None else as_integer("color", color)
        own, supervisor = pack([color, as_integer("key", key)]), self._runtime.supervisor
        gathered = supervisor.step(
            "split", all_gather_values, self._core, own, supervisor.run_in_step
        )
        if color is None:
            return None
        ordered = sorted((key, rank) for rank, (each, key) in enumerate(gathered) if each == color)
        return self._create(f"{self._group.name}/{color}", [rank for _, rank in ordered])

    def subgroup(self, ranks: Iterable[int]) -> "Communicator | None":
        """Make a new group of some ranks. Only those ranks need to call it.

        Args:
            ranks: Ranks of this group, in their new order. All callers must pass the same.

        Returns:
            The communicator of the new group, or None if this rank is not in `ranks`.

        Raises:
            UsageError: An entry of `ranks` is not a rank of this group, or appears twice.
            PeerLostError: One of `ranks` has died.
            WaitTimeoutError: One of `ranks` did not make the call in time.
        """
        chosen = [as_rank("a rank", rank, self.size) for rank in ranks]
        if len(set(chosen)) < len(chosen):
            raise UsageError(f"a rank appears twice in {chosen}")
        if self.rank not in chosen:
            return None
        return self._create(f"{self._group.name}/{name_ranks(chosen)}", chosen)

    def abort(self, reason: str = "no reason given") -> None:
        """Make all pending and later operations of this group raise `AbortedError`, on every rank.

        Any thread may call it, and it does not block. If the group has already failed, the first
        error stays. Other communicators are not affected.

        Args:
            reason: Appears in the error message on every rank.
        """
        self._group.abort(reason)

    def shrink(self) -> "Communicator":
        """Close this communicator, and make a new one of the ranks that are still alive.

        Every living rank must call it. Pending operations fail.

        Returns:
            The new communicator. The surviving ranks keep their order.

        Raises:
            WaitTimeoutError: A living rank did not make the call within `timeout_s`.
            PeerLostError: The connection to the job's coordinator was lost.
        """
        group, original_id = self._group, self._runtime.original_id
        lost = [rank for rank, member in enumerate(group.members) if member in group.session.lost]
        if lost:
            group.fail(group.peer_lost_error(f"group {group.name!r}", lost))
        self.abort("it is shrinking the group")
        self.close()
        while True:
            # If a second rank dies now, some survivors retry here, and others shrink the new
            # group. The key uses the original id, so that all of them still find each other.
            survivors = group.find_survivors(f"survivors of {original_id}")
            try:
                shrunk = self._create(group.name, survivors)
            except PeerLostError:
                group.session.check()
            else:
                runtime_of(shrunk).original_id = original_id
                return shrunk

    def close(self) -> None:
        """Wait up to 5 seconds for pending operations, fail the rest, and leave the group.

        Idempotent. Communicators that are still open are closed when the process exits.
        """
        self._runtime.close(CLOSE_GRACE_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self._runtime.close(CLOSE_GRACE_S if kind is None else 0)

    def _create(self, name: str, ranks: Sequence[int]) -> "Communicator":
        settings = replace(self._runtime.settings, timeout_s=self.timeout_s)
        members = [self.world_ranks[rank] for rank in ranks]
        return Communicator(self._group.session, settings, name, members)


def runtime_of(comm: Communicator) -> Runtime:
    """The internals of a communicator, for the library's own modules."""
    return comm._runtime  # noqa: SLF001


def close_communicators(session: Session, grace_s: float) -> bool:
    """Close all open communicators on `session`, newest first.

    Returns:
        Whether none is left open. A communicator stays open if this thread is inside a call on it,
        as in a signal handler.
    """
    for runtime in reversed(list(open_runtimes)):
        if runtime.group.session is session:
            runtime.close(grace_s)
    return all(runtime.group.session is not session for runtime in list(open_runtimes))
