"""A party's line to the coordinator. A thread keeps it, so news arrives while the party works."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import zmq

from collectives.bootstrap.clock import ClockWatch
from collectives.bootstrap.messages import (
    CONTROL,
    MAX_MESSAGE_BYTES,
    NOTICES,
    Absent,
    Bye,
    Clock,
    Exited,
    Hello,
    InUseError,
    Lost,
    Meet,
    Met,
    Refused,
    Tell,
    Told,
    Welcome,
    Withdraw,
)
from hixl._native import CHECK_INTERVAL_S
from hixl.base.codec import DecodeError
from hixl.errors import HixlError, PeerLostError, UsageError, WaitTimeoutError
from hixl.trace.recorder import current_recorder
from hixl.transport.network import FAILED_HANDSHAKE, Network, linger_s_for, next_event

_COURTESY_S = 2.0  # how long an answer from a live coordinator can take

OnNotice = Callable[[int, Any], None]


class _Waiter(NamedTuple):
    answers: queue.SimpleQueue[Met | Absent]
    on_notice: OnNotice | None


class Session:
    """Callbacks run on the session's thread, and must not block."""

    def __init__(
        self,
        network: Network,
        party: int,
        timeout_s: float,
        attempt: int = 0,
        hosted: Iterable[int] = (),
        on_exited: Callable[[Exited], None] = lambda _: None,
    ) -> None:
        """Join the job, waiting up to `timeout_s` for its coordinator to appear."""
        self.network, self.party = network, party
        self.lost: dict[int, Lost] = {}
        self.is_disconnected = False  # from the coordinator
        self._on_exited = on_exited
        self._listeners: dict[int, OnNotice] = {}
        self._waiters: dict[str, _Waiter] = {}
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._closing = False
        # A rank times its links by the coordinator's clock. On loopback, that is its own.
        self._clock = ClockWatch() if party >= 0 and not network.rendezvous.is_loopback else None

        self._socket = network.socket(
            zmq.DEALER, MAX_MESSAGE_BYTES, sndhwm=0, rcvhwm=0, **network.heartbeats()
        )
        self._hang_ups = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | FAILED_HANDSHAKE)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._hang_ups, zmq.POLLIN)
        try:
            self._join(Hello(network.token("control"), party, attempt, tuple(hosted)), timeout_s)
        except BaseException:
            self._close_sockets()
            raise
        self._wake = open(os.eventfd(0), "r+b", buffering=0)  # noqa: SIM115
        self._thread = threading.Thread(target=self._serve, name="hixl-control", daemon=True)
        self._thread.start()

    def send(self, message: Any) -> None:
        self._outbox.put(CONTROL.encode(message))
        self._nudge()

    def tell(self, parties: Iterable[int], notice: Any) -> None:
        self.send(Tell(tuple(parties), NOTICES.encode(notice)))

    def meet(
        self,
        meeting: Meet,
        timeout_s: float,
        check: Callable[[], None] = lambda: None,
        on_notice: OnNotice | None = None,
    ) -> Met | Absent:
        """Wait for the meeting's end, or for `timeout_s` and the names of those who are absent.

        `check` is called now and then, and raises to give up. `on_notice` gets every later
        notice for the group whose id is this meeting's serial, until `forget`.
        """
        waiter = _Waiter(queue.SimpleQueue(), on_notice)
        if self._waiters.setdefault(meeting.key, waiter) is not waiter:
            raise UsageError("another thread of this rank is already forming that group")
        self.send(meeting)
        deadline, answer = time.monotonic() + timeout_s, None
        try:
            while (
                answer := _get(waiter.answers, CHECK_INTERVAL_S)
            ) is None and time.monotonic() < deadline:
                self.check()
                check()
        finally:
            if answer is None:
                self.send(Withdraw(meeting.key))
                answer = None if self.is_disconnected else _get(waiter.answers, _COURTESY_S)
            del self._waiters[meeting.key]
        if answer is None:
            raise WaitTimeoutError(f"the coordinator at {self.network.rendezvous} does not answer")
        return answer

    def forget(self, group_id: int) -> None:
        self._listeners.pop(group_id, None)

    def check(self) -> None:
        if self.is_disconnected:
            raise PeerLostError(f"lost the job's coordinator at {self.network.rendezvous}")

    def close(self, exception: str = "") -> None:
        """Returns once the coordinator has handled all that was sent, or has had its time."""
        self.send(Bye(exception))
        self._thread.join(linger_s_for(self.network.settings.timeout_s))
        self._closing = True
        self._nudge()
        self._thread.join()
        self._wake.close()

    def disown(self) -> None:
        """In a forked child: let go of the connection, but keep its descriptor's number taken."""
        if not self.is_disconnected:
            os.dup2(self._wake.fileno(), self._descriptor, inheritable=False)

    def _join(self, hello: Hello, timeout_s: float) -> None:
        where = f"the coordinator at {self.network.rendezvous}"
        self.network.dial(self._socket, self.network.rendezvous)
        self._socket.send(CONTROL.encode(hello))
        ready = dict(self._poller.poll(int(min(timeout_s, 1e6) * 1000)))
        if not ready:
            raise WaitTimeoutError(f"{where} did not answer within {timeout_s:g} s")
        with suppress(DecodeError):
            frame = self._socket.recv(copy=False) if self._socket in ready else None
            match None if frame is None else CONTROL.decode(frame.buffer):
                case Welcome() if frame is not None:
                    self._descriptor = int(frame.get(zmq.SRCFD))
                    return
                case Refused(reason, is_taken):
                    kind = InUseError if is_taken else UsageError
                    raise kind(f"{where} refused this process: {reason}")
        raise UsageError(
            f"{where} hung up: it has ended or is not hixl's, or its secret or encryption differs"
        )

    def _nudge(self) -> None:
        with suppress(ValueError):  # closed
            self._wake.write((1).to_bytes(8, "little"))

    def _serve(self) -> None:
        wake = self._wake.fileno()
        self._poller.register(wake, zmq.POLLIN)
        try:
            while not self._closing:
                ready = dict(self._poller.poll(self._watch_clock()))
                if wake in ready:
                    self._wake.read(8)
                    while not self._outbox.empty():
                        self._socket.send(self._outbox.get())
                while self._socket.poll(0):
                    if isinstance(message := CONTROL.decode(self._socket.recv()), Bye):
                        return
                    self._handle(message)
                if self._hang_ups in ready:
                    next_event(self._hang_ups)
                    return
        except HixlError:
            pass  # a coordinator that talks nonsense is as good as none
        finally:
            self.is_disconnected = True
            self._close_sockets()  # or ZeroMQ would dial whoever has the port next

    def _watch_clock(self) -> int | None:
        """Returns the milliseconds until it is next due."""
        if self._clock is None:
            return None
        if time.monotonic() >= self._clock.due:
            self._socket.send(CONTROL.encode(self._clock.ask()))
        return max(1, int(1000 * (self._clock.due - time.monotonic())))

    def _handle(self, message: Any) -> None:
        match message:
            case Met() | Absent() if waiter := self._waiters.get(message.key):
                if isinstance(message, Met) and waiter.on_notice:
                    self._listeners[message.serial] = waiter.on_notice
                waiter.answers.put(message)
            case Told(sender, data):
                notice = NOTICES.decode(data)
                if listener := self._listeners.get(notice.group):
                    listener(sender, notice)
            case Lost():
                self.lost[message.party] = message
            case Exited():
                self._on_exited(message)
            case Clock() if self._clock is not None:
                current_recorder().set_clock_offset(self._clock.hear(message))

    def _close_sockets(self) -> None:
        self._socket.disable_monitor()
        self._hang_ups.close(linger=0)
        self._socket.close()


def _get(answers: queue.SimpleQueue[Met | Absent], timeout_s: float) -> Met | Absent | None:
    try:
        return answers.get(timeout=timeout_s)
    except queue.Empty:
        return None
