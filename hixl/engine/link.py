"""A connection to one peer's listener, and the exchanges that take turns on it.

An *exchange* is a series of requests that ends when all are answered. Only a bounded window of
requests is unanswered at once, so memory is bounded however large a transfer is. An exchange that
times out or is cancelled just stops sending, and its late answers are dropped: the link goes on.
"""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import zmq

from hixl.addresses import Address
from hixl.engine.loop import Loop
from hixl.engine.messages import MAX_FRAME_BYTES, MAX_UNANSWERED, PROTOCOL, Refused
from hixl.engine.transfer import Transfer, cancelled
from hixl.errors import (
    HixlError,
    PeerLostError,
    QueueFullError,
    StaleHandleError,
    UsageError,
    WaitTimeoutError,
    afresh,
)
from hixl.network import (
    FAILED_HANDSHAKE,
    NEVER_RECONNECT_MS,
    Network,
    next_event,
    receive_frames,
    send_frames,
)
from hixl.units import MiB
from hixl.wire import WireError
from hixl.work import Work

MAX_WAITING = 65_536  # exchanges
MAX_WAITING_BYTES = 64 * MiB  # of notifications
_WINDOW_BYTES = 4 * MiB
_REFUSALS = {error.__name__: error for error in (QueueFullError, StaleHandleError)}


class Request(NamedTuple):
    message: Any  # its serial is the link's to fill in
    answer_type: type
    nbytes: int = 0  # that it, or its answer, carries
    data: memoryview | None = None
    on_data: Callable[[memoryview], None] | None = None


class Exchange(Transfer):
    """Its result is the last answer, if `keeps_answer`. Only the loop's thread changes it."""

    def __init__(
        self,
        link: "Link",
        count: int,
        request: Callable[[int], Request],
        timeout_s: float,
        keeps_answer: bool,
    ) -> None:
        super().__init__()
        self._link, self._count, self._keeps_answer = link, count, keeps_answer
        self._request: Callable[[int], Request] | None = request
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
        self._num_sent = self._num_answered = self._num_writing = 0
        self._quiet = Work()  # it has ended, and none of its writes is under way

    def _halt(self, timeout_s: float | None) -> None:
        link = self._link
        with suppress(UsageError):  # closing the engine has ended it
            link.loop.call(lambda: link.end(self, cancelled()))
        timeout_s = self._timeout_s if timeout_s is None else timeout_s
        doubt = "some of the transfer's bytes may yet land"
        if not self._quiet._join(timeout_s):
            self.error()
            raise WaitTimeoutError(f"{link.peer} did not answer within {timeout_s:g} s; {doubt}")
        if self._num_writing and not link.peer_has_ended:
            raise PeerLostError(f"the link to {link.peer} is down; {doubt}")


class Link:
    """`start` and `ask` are for any thread; the rest is for the loop's."""

    def __init__(
        self, loop: Loop, network: Network, address: Address, on_failed: Callable[[], None]
    ) -> None:
        self.loop, self._on_failed = loop, on_failed
        self.peer = f"the engine at {address}"
        self.failure: HixlError | None = None
        self.peer_has_ended = False  # as opposed to being cut off, or being left by us
        self.found_nobody = False
        self._network, self._address = network, address
        self._serial = self._window_bytes = 0
        self._unanswered: deque[tuple[int, Exchange, Request]] = deque()
        self._short: OrderedDict[Exchange, None] = OrderedDict()  # which pass the long ones
        self._long: OrderedDict[Exchange, None] = OrderedDict()
        self._waiting: dict[Exchange, int] = {}  # all that have not ended, and the bytes they hold
        self._waiting_bytes = 0
        self._lock = threading.Lock()  # of those two
        self._socket: Any = None
        loop.call(self._dial)

    def start(self, count: int, request: Callable[[int], Request], timeout_s: float) -> Exchange:
        return self._submit(Exchange(self, count, request, timeout_s, False), 0)

    def ask(self, request: Request, timeout_s: float, keeps_answer: bool = True) -> Exchange:
        exchange = Exchange(self, 1, lambda _: request, timeout_s, keeps_answer)
        return self._submit(exchange, request.nbytes)

    def error(self) -> HixlError:
        assert self.failure is not None
        return afresh(self.failure)

    def end(self, exchange: Exchange, error: HixlError | None, answer: Any = None) -> None:
        with self._lock:
            self._waiting_bytes -= self._waiting.pop(exchange, 0)
        exchange._request = None
        self._queue_of(exchange).pop(exchange, None)
        if error is None:
            exchange._succeed(answer if exchange._keeps_answer else None)
        else:
            exchange._fail(error)
        if not exchange._num_writing or self.failure is not None:
            exchange._quiet._succeed(None)

    def fail(self, failure: HixlError) -> None:
        if self.failure is not None:
            return
        self.failure = failure
        self.loop.tickers.discard(self._tick)
        if self._socket is not None:
            self.loop.unwatch(self._socket)
            self.loop.unwatch(self._hang_ups)
            self._socket.disable_monitor()
            self._hang_ups.close(linger=0)
            self._socket.close()
        self._on_failed()
        with self._lock:
            pending = [*self._waiting, *(exchange for _, exchange, _ in self._unanswered)]
        self._unanswered.clear()
        for exchange in pending:
            self.end(exchange, self.error())

    def _submit(self, exchange: Exchange, nbytes: int) -> Exchange:
        with self._lock:
            if self.failure is not None:
                raise self.error()
            if (
                len(self._waiting) >= MAX_WAITING
                or self._waiting_bytes + nbytes > MAX_WAITING_BYTES
            ):
                count = len(self._waiting)
                raise QueueFullError(f"{count} operations are already waiting for {self.peer}")
            self._waiting[exchange] = nbytes
            self._waiting_bytes += nbytes
        self.loop.call(partial(self._enqueue, exchange))
        return exchange

    def _dial(self) -> None:
        network = self._network
        options = {"sndhwm": 0, "reconnect_ivl": NEVER_RECONNECT_MS, **network.heartbeats()}
        try:
            socket = network.socket(zmq.DEALER, MAX_FRAME_BYTES, **options)
            events = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED | FAILED_HANDSHAKE
            self._hang_ups = socket.get_monitor_socket(events)
            self._socket = socket
            network.dial(socket, self._address)
        except zmq.ZMQError as error:
            return self.fail(HixlError(f"cannot dial {self.peer}: {error}"))
        self.loop.watch(socket, self._receive)
        return self.loop.watch(self._hang_ups, self._hear_hang_up)

    def _enqueue(self, exchange: Exchange) -> None:
        if not exchange.done():
            self._queue_of(exchange)[exchange] = None
            self.loop.tickers.add(self._tick)
            self._send_more()

    def _queue_of(self, exchange: Exchange) -> OrderedDict[Exchange, None]:
        return self._short if exchange._count == 1 else self._long

    def _send_more(self) -> None:
        while (queue := self._short or self._long) and self._has_room():
            exchange = next(iter(queue))
            if exchange._request is None or exchange._num_sent == exchange._count:
                del queue[exchange]
                continue
            try:
                request = exchange._request(exchange._num_sent)
            except HixlError as error:
                self.end(exchange, error.with_traceback(None))
            else:
                self._send(exchange, request)

    def _has_room(self) -> bool:
        return len(self._unanswered) < MAX_UNANSWERED and self._window_bytes < _WINDOW_BYTES

    def _send(self, exchange: Exchange, request: Request) -> None:
        self._serial += 1
        self._window_bytes += request.nbytes
        self._unanswered.append((self._serial, exchange, request))
        exchange._num_sent += 1
        header = PROTOCOL.encode(request.message._replace(serial=self._serial))
        data = () if request.data is None else (request.data,)
        exchange._num_writing += len(data)
        try:
            send_frames(self._socket, header, *data)
        except zmq.Again:
            self.fail(PeerLostError(f"{self.peer} hung up"))

    def _receive(self) -> None:
        header, *frames = receive_frames(self._socket)
        try:
            answer = PROTOCOL.decode(header)
            serial, exchange, request = self._unanswered[0]
            if type(answer) not in (Refused, request.answer_type) or answer.serial != serial:
                raise WireError("its answer is out of turn")
            self._unanswered.popleft()
            self._take(exchange, request, answer, frames)
        except (WireError, IndexError, ValueError) as error:
            return self.fail(PeerLostError(f"{self.peer} does not keep to the protocol: {error}"))
        return self._send_more()

    def _take(self, exchange: Exchange, request: Request, answer: Any, frames: list[Any]) -> None:
        self._window_bytes -= request.nbytes
        exchange._num_answered += 1
        exchange._num_writing -= request.data is not None
        if exchange.done():
            return self.end(exchange, None)  # changes nothing but its quiet
        if isinstance(answer, Refused):
            kind = _REFUSALS.get(answer.error, UsageError)
            return self.end(exchange, kind(f"{self.peer} refused: {answer.reason}"))
        try:
            if request.on_data is not None:
                request.on_data(frames[0])
        except HixlError as error:
            return self.end(exchange, error.with_traceback(None))
        if exchange._num_answered == exchange._count:
            self.end(exchange, None, answer)
        return None

    def _hear_hang_up(self) -> None:
        event, _ = next_event(self._hang_ups)
        self.found_nobody = event == zmq.EVENT_CONNECT_RETRIED
        while self.failure is None and self._socket.poll(0):
            self._receive()
        # Off loopback, it may only be stalled or cut off.
        self.peer_has_ended = self._address.is_loopback
        self.fail(PeerLostError(f"{self.peer} has closed, died or been cut off"))

    def _tick(self) -> None:
        now = time.monotonic()
        with self._lock:
            late = [exchange for exchange in self._waiting if now > exchange._deadline]
        for exchange in late:
            message = f"{self.peer} did not answer within {exchange._timeout_s:g} s"
            self.end(exchange, WaitTimeoutError(message))
        if not self._waiting:
            self.loop.tickers.discard(self._tick)
