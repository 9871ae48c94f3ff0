"""A rank's or a launcher's connection to the job's coordinator."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from collectives.bootstrap.clock import follow_clock
from collectives.bootstrap.coordinator import SERVICE
from collectives.bootstrap.messages import (
    NOTICES,
    Exited,
    Forward,
    Forwarded,
    Gather,
    Gathered,
    Join,
    Leave,
    Lost,
    Missing,
    Pause,
    Paused,
    Withdraw,
)
from hixl import rpc
from hixl._native import CHECK_INTERVAL_S
from hixl.base.clock import running_s
from hixl.base.work import join
from hixl.errors import HixlError, PeerLostError, UsageError, WaitTimeoutError
from hixl.trace.recorder import current_recorder
from hixl.transport.network import Network, linger_s_for

_WITHDRAW_TIMEOUT_S = 2.0
_PAUSE_TIMEOUT_S = 1.0
_RETRY_S = 0.1

OnNotice = Callable[[int, Any], None]  # gets the sender and the notice


class Session:
    """Joins the job, and waits up to `timeout_s` for its coordinator to start.

    Callbacks run on the RPC reactor's thread, and must not block.
    """

    def __init__(
        self,
        network: Network,
        party: int,
        timeout_s: float,
        attempt: int = 0,
        local_ranks: Iterable[int] = (),
        on_event: Callable[[Exited | Paused], None] = lambda _: None,
    ) -> None:
        self.network, self.party = network, party
        self.lost: dict[int, Lost] = {}
        self.ranks_in_trace: dict[int, int] = {}  # by party, where the two numbers differ
        self._listeners: dict[int, OnNotice] = {}  # by group
        self._gathers: dict[str, Gather] = {}  # that threads of this process are waiting in
        handlers: rpc.Handlers = {
            Forwarded: self._on_forwarded,
            Lost: self._on_lost,
            Exited: lambda _, exited: on_event(exited),
            Paused: lambda _, paused: on_event(paused),
        }
        self._endpoint = rpc.Endpoint(SERVICE, handlers, settings=network.settings)
        try:
            self._coordinator = self._join(Join(party, attempt, tuple(local_ranks)), timeout_s)
            # A rank's trace uses the coordinator's clock, which on loopback is its own.
            if party >= 0 and not network.rendezvous.is_loopback:
                follow_clock(self._coordinator)
        except BaseException:
            self._endpoint.close()
            raise

    @property
    def is_disconnected(self) -> bool:
        return self._coordinator.failure is not None

    def send(self, message: rpc.Message) -> None:
        self._coordinator.notify(message)

    def notify(self, parties: Iterable[int], notice: Any) -> None:
        self.send(Forward(tuple(parties), NOTICES.encode(notice)))

    def gather(
        self,
        gather: Gather,
        timeout_s: float,
        check: Callable[[], None] = lambda: None,
        on_notice: OnNotice | None = None,
    ) -> Gathered | Missing:
        """Wait for the gather to end. After `timeout_s`, return the members that are absent.

        `check` is called at every check interval, and raises to stop the wait. `on_notice` gets all
        later notices for the group whose id is this gather's serial, until `unsubscribe`.
        """
        if self._gathers.setdefault(gather.key, gather) is not gather:
            raise UsageError("another thread of this rank is already forming that group")
        try:
            deadline = running_s() + timeout_s
            reply = self._coordinator.request(gather, None, partial(self._listen, on_notice))
            try:
                while not join(reply, CHECK_INTERVAL_S) and running_s() < deadline:
                    check()
            finally:
                if not reply.done():
                    self.send(Withdraw(gather.key))
                    join(reply, _WITHDRAW_TIMEOUT_S)
        finally:
            del self._gathers[gather.key]
        if reply.cancel():
            raise WaitTimeoutError(f"{self._coordinator.name} does not reply")
        if reply.error():
            self.check()
        answer: Gathered | Missing = reply.wait()
        return answer

    def report_pause(self, is_paused: bool) -> None:
        """Tell the other launchers. It waits, since this process may stop as soon as it returns."""
        with suppress(HixlError):
            self._coordinator.call(Pause(is_paused), _PAUSE_TIMEOUT_S)

    def unsubscribe(self, group_id: int) -> None:
        self._listeners.pop(group_id, None)

    def check(self) -> None:
        if self.is_disconnected:
            raise PeerLostError(f"lost the job's coordinator at {self.network.rendezvous}")

    def close(self, exception: str = "") -> None:
        """Wait until the coordinator has handled all that was sent, or for a few seconds."""
        with suppress(HixlError):
            self._coordinator.call(Leave(exception), linger_s_for(self.network.settings.timeout_s))
        self._endpoint.close()

    def _join(self, request: Join, timeout_s: float) -> rpc.Connection:
        address, deadline = self.network.rendezvous, running_s() + timeout_s
        name = "the coordinator"
        while (left_s := deadline - running_s()) > 0:
            coordinator = self._endpoint.connect(str(address), name)
            try:
                coordinator.call(request, left_s)
                return coordinator
            except PeerLostError:  # it has not started yet
                time.sleep(_RETRY_S)
            except WaitTimeoutError:
                break
            except UsageError as error:
                if coordinator.failure is not None:
                    raise
                raise type(error)(f"{coordinator.name} refused this process: {error}") from None
        raise WaitTimeoutError(f"{name} at {address} did not reply within {timeout_s:g} s")

    def _listen(self, on_notice: OnNotice | None, answer: Gathered | Missing) -> None:
        if isinstance(answer, Gathered) and on_notice is not None:
            self._listeners[answer.serial] = on_notice

    def _on_forwarded(self, coordinator: rpc.Connection, forwarded: Forwarded) -> None:
        notice = NOTICES.decode(forwarded.notice)
        if listener := self._listeners.get(notice.group):
            listener(forwarded.sender, notice)

    def _on_lost(self, coordinator: rpc.Connection, lost: Lost) -> None:
        self.lost[lost.party] = lost
        if len(self.lost) == 1 and self.party >= 0:
            current_recorder().ask_for_dump()  # if this rank hangs, torchrun will soon kill it
