"""Lets the ranks of a sharded publisher take each step together.

The user's group is used once, to exchange addresses. After that the ranks talk to rank 0 directly.
So a dead rank is noticed and named whatever the backend is, and `publish` may run beside the
trainer's own collectives.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hixl import rpc
from hixl.base import codec
from hixl.base.clock import wait_in_steps
from hixl.base.phrases import name_difference, name_ranks
from hixl.base.settings import Settings
from hixl.base.work import Promise
from hixl.errors import (
    DeviceMemoryError,
    HixlError,
    MismatchError,
    PeerLostError,
    UsageError,
    WaitTimeoutError,
)
from hixl.transport.addresses import LOOPBACK, Address, listen_address
from hixl.weights import holders

_SERVICE = "weights-ranks"
_INFO_BYTES = 4096
_MARGIN_S = 2.0  # rank 0 times out first, because it knows which ranks are late


class _Failure(NamedTuple):
    kind: str
    text: str
    ranks: tuple[int, ...] = ()

    def as_error(self) -> HixlError:
        if with_ranks := {x.__name__: x for x in (PeerLostError, WaitTimeoutError)}.get(self.kind):
            return with_ranks(self.text, self.ranks)
        kinds = {kind.__name__: kind for kind in (DeviceMemoryError, MismatchError, UsageError)}
        return kinds.get(self.kind, HixlError)(self.text)


class _Outcome(NamedTuple):
    value: bytes = b""
    failure: _Failure | None = None


class _RankInfo(NamedTuple):
    name: str
    host: str
    descriptor: bytes = b""  # these three are rank 0's
    ip: str = ""  # empty without `listen`
    problem: str = ""


class Arrive(rpc.Request[_Outcome]):
    rank: int
    outcome: _Outcome


class Ranks:
    """The ranks of `group`, or this process alone if it is None.

    Attributes:
        hosts: The number of each rank's host. Rank 0's is 0.
        first_ip: The IP on which rank 0 listens for other hosts, or "".
    """

    def __init__(self, name: str, group: Any, listen: str | None) -> None:
        self.rank, self.hosts, self.first_ip = 0, [0], ""
        self._settings = Settings.from_environment()
        self._timeout_s = self._settings.timeout_s
        self._broken: _Failure | None = None  # after this, no step can succeed
        self._arrived: dict[int, tuple[_Outcome, Promise]] = {}
        self._rank_of: dict[rpc.Connection, int] = {}
        self._changed = threading.Condition()
        self._endpoint = rpc.Endpoint(_SERVICE, {Arrive: self._arrive}, self._on_disconnect)
        try:
            if group is not None:
                self._join(name, group, listen)
        except BaseException:
            self.close()
            raise

    def together(
        self,
        work: Callable[[], object],
        decide: Callable[[list[Any]], Sequence[Any]] = list,
        types: tuple[Any, Any] = (None, None),
    ) -> Any:
        """Run `work` on every rank, and then `decide` on rank 0. If either fails, all ranks raise.

        `decide` gets each rank's result, and returns each rank's reply. `types` are their types.
        """
        if len(self.hosts) == 1:
            return decide([work()])[0]
        if self._broken is not None:
            raise self._broken.as_error()
        try:
            own, error = _attempt(lambda: codec.encode(work()), self.rank)
            outcome = self._ask(own) if self.rank else self._answer(own, decide, types[0])
        except BaseException:  # such as Ctrl-C: the ranks are no longer at the same step
            self._broken = _Failure("HixlError", "an earlier call of publish was interrupted")
            self.close()
            raise
        if outcome.failure is not None:
            raise error or outcome.failure.as_error()
        return codec.decode(outcome.value, types[1])

    def close(self) -> None:
        self._endpoint.close()

    def _join(self, name: str, group: Any, listen: str | None) -> None:
        self.rank, all_gather = _as_group(group)
        own = _RankInfo(name, holders.host_id())
        if self.rank == 0:
            try:
                ip = "" if listen is None else listen_address(listen, self._settings).ip
                self._endpoint.listen_tcp(Address(ip or LOOPBACK, 0), needs_secret=False)
                own = own._replace(descriptor=self._endpoint.descriptor, ip=ip)
            except HixlError as error:
                own = own._replace(problem=str(error)[:500])
        encoded = codec.encode(own)
        padded = (len(encoded).to_bytes(2) + encoded).ljust(_INFO_BYTES)
        rows = all_gather(np.frombuffer(bytearray(padded), np.uint8))
        infos = [codec.decode(x[2 : 2 + int.from_bytes(x[:2])], _RankInfo) for x in rows]

        first, numbers = infos[0], dict[str, int]()
        self.hosts = [numbers.setdefault(info.host, len(numbers)) for info in infos]
        self.first_ip = first.ip
        if names := name_difference({rank: repr(info.name) for rank, info in enumerate(infos)}):
            raise MismatchError(f"the name of the weights is {names}")
        if first.problem:
            raise UsageError(f"rank 0: {first.problem}")
        if len(numbers) > 1 and not first.ip:
            raise UsageError(f"the ranks are on {len(numbers)} hosts, so rank 0 needs `listen`")
        if self.rank:
            self._first = self._endpoint.connect(first.descriptor, "rank 0 of the publisher")

    def _ask(self, own: _Outcome) -> _Outcome:
        try:
            return self._first.call(Arrive(self.rank, own), self._timeout_s + _MARGIN_S)
        except HixlError as error:
            kind = "WaitTimeoutError" if isinstance(error, WaitTimeoutError) else "PeerLostError"
            self._broken = _Failure(kind, str(error), (0,))
            self._first.close()
            return _Outcome(failure=self._broken)

    def _answer(self, own: _Outcome, decide: Callable[[list[Any]], Any], kind: Any) -> _Outcome:
        others = set(range(1, len(self.hosts)))

        def wait(seconds: float) -> object:
            return self._changed.wait_for(
                lambda: self._broken or len(self._arrived) == len(others), seconds
            )

        with self._changed:
            if not wait_in_steps(wait, self._timeout_s):
                late = tuple(sorted(others - set(self._arrived)))
                text = f"{name_ranks(late)} of the publisher did not arrive within"
                self._break(_Failure("WaitTimeoutError", f"{text} {self._timeout_s:g} s", late))
            if self._broken is not None:
                return _Outcome(failure=self._broken)
            arrived, self._arrived = self._arrived, {}
        outcomes = [own, *(arrived[rank][0] for rank in sorted(others))]
        replies: list[bytes] = []

        def run_decide() -> bytes:
            values = [codec.decode(outcome.value, kind) for outcome in outcomes]
            replies.extend(map(codec.encode, decide(values)))
            return b""

        failures = (outcome.failure for outcome in outcomes if outcome.failure)
        failure = next(failures, None) or _attempt(run_decide, None)[0].failure
        for rank, (_, promise) in arrived.items():
            promise.succeed(_Outcome(failure=failure) if failure else _Outcome(replies[rank]))
        return _Outcome(failure=failure) if failure else _Outcome(replies[0])

    def _arrive(self, connection: rpc.Connection, request: Arrive) -> Promise | _Outcome:
        with self._changed:
            if self._broken is not None:
                return _Outcome(failure=self._broken)
            self._rank_of[connection] = request.rank
            self._arrived[request.rank] = request.outcome, (promise := Promise())
            self._changed.notify()
        return promise

    def _on_disconnect(self, connection: rpc.Connection) -> None:
        with self._changed:
            if (rank := self._rank_of.pop(connection, None)) is not None:
                text = f"rank {rank} of the publisher has closed or died"
                self._break(_Failure("PeerLostError", text, (rank,)))

    def _break(self, failure: _Failure) -> None:
        self._broken = self._broken or failure
        while self._arrived:
            self._arrived.popitem()[1][1].succeed(_Outcome(failure=self._broken))
        self._changed.notify()


def _attempt(action: Callable[[], bytes], rank: int | None) -> tuple[_Outcome, Exception | None]:
    try:
        return _Outcome(action()), None
    except Exception as error:
        text = str(error) if rank is None else f"rank {rank}: {error}"
        return _Outcome(failure=_Failure(type(error).__name__, text)), error


def _as_group(group: Any) -> tuple[int, Callable[[Any], list[bytes]]]:
    """Return this process's rank, and a function that gathers an array of bytes from every rank."""
    torch = sys.modules.get("torch")  # if there is a process group, PyTorch is already imported
    if torch is not None and isinstance(group, torch.distributed.ProcessGroup):

        def all_gather(array: Any) -> list[bytes]:
            backends = torch.distributed.get_backend_config(group)  # such as "cpu:gloo,cuda:nccl"
            device = "cpu" if "cpu:" in backends else backends.partition(":")[0]
            own = torch.from_numpy(array).to(device)
            rows = [torch.empty_like(own) for _ in range(group.size())]
            torch.distributed.all_gather(rows, own, group=group)
            return [row.cpu().numpy().tobytes() for row in rows]

        return group.rank(), all_gather
    if not hasattr(group, "all_gather"):
        kind = type(group).__name__
        raise UsageError(f"group must be a process group or a communicator, not {kind}")
    return group.rank, lambda x: [row.tobytes() for row in group.all_gather(x).reshape(-1, x.size)]
