"""The coordinator: a job's one service that runs its gathers and reports lost ranks."""

import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from collectives.bootstrap.messages import (
    Exited,
    FailureCauses,
    Forward,
    Forwarded,
    Gather,
    Gathered,
    GetTime,
    Join,
    Leave,
    Lost,
    Missing,
    Pause,
    Paused,
    Withdraw,
)
from hixl import rpc
from hixl.base.settings import Settings
from hixl.base.work import Promise
from hixl.errors import UsageError
from hixl.transport.addresses import Address

SERVICE = "coordinator"
LOST_WITH_LAUNCHER_STATUS = 1


@dataclass
class _PendingGather:
    members: tuple[int, ...]
    arrived: dict[int, tuple[bytes, Promise]] = field(default_factory=dict)  # value and reply
    withdrawn: set[int] = field(default_factory=set)


class Coordinator:
    """Listens at `address`; port 0 is any free port. Only the reactor changes its state."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self._connections: dict[int, rpc.Connection] = {}  # by party
        self._parties: dict[rpc.Connection, int] = {}
        self._local_ranks: dict[int, tuple[int, ...]] = {}  # by launcher
        self._serials = itertools.count(1)
        self._attempt = 0
        self._gathers: dict[str, _PendingGather] = {}
        self._lost: dict[int, Lost] = {}
        self._causes: dict[int, tuple[int, ...]] = {}  # by rank, the ranks whose failure it saw
        self._crashed: set[int] = set()  # ranks that left with an exception
        self._exited: set[int] = set()
        self._paused: set[int] = set()  # launchers

        for_parties: dict[type, Callable[[int, Any], object]] = {
            Gather: self._gather,
            Withdraw: self._withdraw,
            Forward: self._forward,
            FailureCauses: self._note_causes,
            Exited: self._note_exit,
            Leave: self._leave,
            Pause: self._pause,
            GetTime: lambda party, request: time.time_ns(),
        }
        handlers = {kind: partial(self._from_party, each) for kind, each in for_parties.items()}
        self._endpoint = rpc.Endpoint(
            SERVICE, {Join: self._join, **handlers}, self._on_disconnect, settings
        )
        try:
            self._endpoint.listen_tcp(address)
        except BaseException:
            self.close()
            raise
        self.address = self._endpoint.address

    def close(self) -> None:
        self._endpoint.close()

    @property
    def num_joined(self) -> int:
        return len(self._connections)

    def all_have_left(self) -> bool:
        """Return whether every party that has joined is gone."""
        return all(party in self._lost for party in list(self._connections))

    def _join(self, connection: rpc.Connection, join: Join) -> None:
        if join.party >= 0 and not self._is_current(join.attempt):
            raise UsageError("the job has been restarted since this rank started")
        if join.party in self._connections or join.party in self._lost:
            who = f"rank {join.party}" if join.party >= 0 else "that server's launcher"
            raise rpc.InUseError(f"{who} has already joined this job")
        self._connections[join.party], self._parties[connection] = connection, join.party
        self._local_ranks[join.party] = join.local_ranks
        for lost in self._lost.values():
            connection.notify(lost)

    def _from_party(
        self, handler: Callable[[int, Any], object], connection: rpc.Connection, message: object
    ) -> object:
        if connection in self._parties:
            return handler(self._parties[connection], message)
        connection.close()  # it has not joined, or it is a rank of an earlier attempt
        return Promise()

    def _is_current(self, attempt: int) -> bool:
        """The first message of a new attempt removes the ranks of the previous one."""
        if attempt > self._attempt:
            self._attempt = attempt
            for rank in [party for party in self._connections if party >= 0]:
                self._parties.pop(self._connections.pop(rank), None)
            for state in (self._gathers, self._causes, self._crashed, self._exited):
                state.clear()
            self._lost = {party: lost for party, lost in self._lost.items() if party < 0}
            for launcher in list(self._lost):
                self._report_ranks_of(launcher)
        return attempt == self._attempt

    # Gathers.

    def _gather(self, party: int, request: Gather) -> Promise:
        gather, reply = (
            self._gathers.setdefault(request.key, _PendingGather(request.members)),
            Promise(),
        )
        gather.arrived[party] = request.value, reply
        self._finish_if_complete(request.key)
        return reply

    def _withdraw(self, party: int, withdraw: Withdraw) -> None:
        gather = self._gathers.get(withdraw.key)
        if gather is None or party not in gather.arrived:
            return
        _, reply = gather.arrived.pop(party)
        gather.withdrawn.add(party)
        awaited = self._awaited(gather)
        never_joined = tuple(each for each in awaited if each not in gather.withdrawn)
        reply.succeed(Missing(never_joined or tuple(set(awaited) - {party})))
        if not gather.arrived:
            del self._gathers[withdraw.key]

    def _awaited(self, gather: _PendingGather) -> list[int]:
        return [p for p in gather.members if p not in gather.arrived and p not in self._lost]

    def _finish_if_complete(self, key: str) -> None:
        if not self._awaited(self._gathers[key]):
            arrived = self._gathers.pop(key).arrived
            present = tuple(sorted(arrived.keys() - self._lost.keys()))
            result = Gathered(
                next(self._serials), present, tuple(arrived[party][0] for party in present)
            )
            for party in present:
                arrived[party][1].succeed(result)

    def _forward(self, party: int, forward: Forward) -> None:
        self._notify(forward.parties, Forwarded(party, forward.notice))

    def _pause(self, launcher: int, pause: Pause) -> None:
        (self._paused.add if pause.is_paused else self._paused.discard)(launcher)
        for other in self._connections:
            if other < 0 and other != launcher:
                self._notify([other], Paused(bool(self._paused - {other})))

    # Lost parties.

    def _note_causes(self, party: int, causes: FailureCauses) -> None:
        self._causes[party] = causes.blamed
        for blamed in causes.blamed:  # if the ranks that it had blamed are alive, it had recovered
            if not self._lost.keys() & self._causes.get(blamed, ()):
                self._causes.pop(blamed, None)

    def _note_exit(self, launcher: int, exited: Exited) -> None:
        if exited.rank >= 0 and self._is_current(exited.attempt):
            self._report(exited)

    def _leave(self, party: int, leave: Leave) -> None:
        if leave.exception:
            self._crashed.add(party)
        self._lose(party, f"raised {leave.exception}" if leave.exception else "exited")

    def _on_disconnect(self, connection: rpc.Connection) -> None:
        if (party := self._parties.pop(connection, None)) is not None:
            if party not in self._lost:
                self._lose(party, "died or lost its connection")
            self._report_ranks_of(party)
            if party in self._paused:
                self._pause(party, Pause(False))

    def _report_ranks_of(self, launcher: int) -> None:
        for rank in self._local_ranks[launcher]:
            reason = "was lost with its server's launcher"
            self._report(Exited(self._attempt, rank, LOST_WITH_LAUNCHER_STATUS, reason, "", False))

    def _report(self, exited: Exited) -> None:
        if exited.rank in self._exited:
            return
        self._exited.add(exited.rank)
        if exited.is_secondary and exited.rank in self._crashed:
            reason = f"{self._lost[exited.rank].reason}, and then did not exit"
            exited = replace(exited, status=1, reason=reason, is_secondary=False)
        is_secondary = exited.is_secondary or exited.rank in self._causes
        launchers = [party for party in self._connections if party < 0]
        self._notify(launchers, replace(exited, is_secondary=is_secondary))
        if exited.rank not in self._crashed:
            self._lose(exited.rank, exited.reason)

    def _lose(self, party: int, reason: str) -> None:
        """A later call may improve `reason`: a launcher knows more than a disconnect shows."""
        self._lost[party] = Lost(party, reason, party in self._causes)
        self._notify(self._connections, self._lost[party])
        for key in list(self._gathers):
            self._finish_if_complete(key)

    def _notify(self, parties: Iterable[int], message: rpc.Message) -> None:
        for party in parties:
            if party in self._connections and party not in self._lost:
                self._connections[party].notify(message)
