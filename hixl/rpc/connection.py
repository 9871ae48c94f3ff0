"""A connection to one peer: requests and their replies in both directions, and the liveness rule.

A peer is lost when its connection ends. That happens when either side closes it, when the peer's
process exits, when the network between two hosts is cut, or when the peer does not reply to pings
for longer than `limit_silence` allows.
"""

import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import msgspec

from hixl.base import codec
from hixl.base.codec import DecodeError
from hixl.base.work import Promise, Work, join, when_done
from hixl.errors import (
    AbortedError,
    HixlError,
    PeerLostError,
    UsageError,
    WaitTimeoutError,
    copy_error,
)
from hixl.rpc import messages
from hixl.rpc.messages import Frame, Message, Reply, Request
from hixl.rpc.reactor import Reactor, Timer

MAX_QUEUED_MESSAGES = 4096  # of one peer, behind a blocking handler
_PINGS_PER_LIMIT = 4

_log = logging.getLogger("hixl")

Handler = Callable[["Connection", Any], Any]
Handlers = Mapping[type, Handler]


class SilenceError(PeerLostError):
    """A peer's process still exists, but it has not answered for too long."""


class Blocking(NamedTuple):
    """A handler returns this to have `action` run on a thread. Its result is the reply.

    Later messages from the same connection wait until it returns. Other connections do not.
    """

    action: Callable[[], Any]


class Socket(Protocol):
    """Carries the frames of one connection, in order. It calls `receive` and `end` on that."""

    max_frame_bytes: int

    def send(self, frame: bytes, fds: Sequence[int]) -> None:
        """For any thread; it never blocks. It closes `fds`, and drops frames for a lost peer."""

    def close(self, reason: HixlError) -> None:
        """For the reactor's thread."""


def send_frame(socket: Socket, kind: str, serial: int = 0, body: object = None) -> None:
    fds = messages.fds_of(body)
    try:
        frame = codec.encode((kind, serial, body))
        if len(frame) > socket.max_frame_bytes:
            size = f"{len(frame)} bytes, but the limit is {socket.max_frame_bytes}"
            raise UsageError(f"the {kind} message has {size}")
    except BaseException:
        messages.close_all(fds)
        raise
    socket.send(frame, fds)


class _Received(NamedTuple):
    kind: str
    serial: int
    body: msgspec.Raw
    fds: Sequence[int]


class Connection:
    """Get one from `Endpoint.connect`, or as a handler's first argument. Thread-safe.

    Attributes:
        name: The peer, as error messages call it.
        pid: The peer's process id on a Unix socket, otherwise 0.
        failure: Why the connection has ended, or None while it is open. Messages that arrived
            before the end may still be queued; `on_disconnect` is called after those.
    """

    def __init__(
        self,
        reactor: Reactor,
        socket: Socket,
        name: str,
        pid: int,
        handlers: Mapping[str, tuple[type, Handler]],
        on_end: Callable[["Connection"], None],
    ) -> None:
        self.name, self.pid = name, pid
        self.failure: HixlError | None = None
        self._reactor, self._socket = reactor, socket
        self._handlers, self._on_end = handlers, on_end
        self._serials = itertools.count(1)
        self._sent: dict[int, _SentRequest] = {}  # that have no reply yet

        # Only the reactor's thread uses these.
        self._queue: deque[_Received] = deque()
        self._deferred: dict[int, Work] = {}  # handlers' results that are not ready yet
        self._blocked_by: Work | None = None  # the thread of a `Blocking` handler
        self._silence_limit_s = math.inf
        self._num_unanswered_pings = 0
        self._ping_timer: Timer | None = None

    def notify(self, message: Message) -> None:
        """Send a message that has no reply. Never blocks. If the peer is lost, it is dropped."""
        send_frame(self._socket, type(message).__name__, 0, message)

    def request(
        self,
        request: Request[Any],
        timeout_s: float | None,
        on_reply: Callable[[Any], object] | None = None,
    ) -> Work:
        """Send a request, and return the `Work` of its reply. Never blocks.

        `timeout_s` includes all time spent in queues, here and at the peer. After a timeout or a
        `cancel`, the peer drops the request unless it has begun to handle it. `on_reply` gets the
        reply on the reactor's thread, before the peer's next message is handled.
        """
        serial = next(self._serials)
        sent = self._sent[serial] = _SentRequest(request, partial(self._abandon, serial), on_reply)
        try:
            send_frame(self._socket, type(request).__name__, serial, request)
        except BaseException:
            self._sent.pop(serial, None)
            raise
        if not self._reactor.is_running:
            sent.fail(UsageError("this connection is the parent process's, or Python is exiting"))
        elif self.failure is not None:
            self._fail_requests(self.failure)
        elif timeout_s is not None:
            expire = partial(self._abandon, serial, timeout_error(self.name, timeout_s))
            when_done(sent, self._reactor.call_later(timeout_s, expire).cancel)
        return sent

    def call(self, request: Request[Reply], timeout_s: float) -> Reply:
        """Like `request`, but wait for the reply and return it, or raise the handler's error."""
        if self._reactor.is_current_thread():
            raise HixlError("a handler cannot wait for a reply; it must return rpc.Blocking")
        sent = self.request(request, None)
        try:
            if not join(sent, timeout_s):
                raise timeout_error(self.name, timeout_s)
            reply: Reply = sent.wait()
            return reply
        finally:
            sent.cancel()

    def limit_silence(self, seconds: float) -> None:
        """Ping the peer, and end the connection if it sends nothing for `seconds`.

        Without this, a stopped process (SIGSTOP, a debugger) stays connected for any time. If it
        is called several times, the shortest limit counts.
        """
        if seconds < self._silence_limit_s:
            self._reactor.call_soon(partial(self._set_silence_limit, seconds))

    def close(self) -> None:
        """End the connection soon, and fail its pending requests. Never blocks. Idempotent."""
        closed = AbortedError(f"the connection to {self.name} has been closed")
        self._reactor.call_soon(partial(self.end, closed))

    # The socket and the endpoint call these on the reactor's thread.

    @property
    def is_queue_full(self) -> bool:
        return len(self._queue) >= MAX_QUEUED_MESSAGES

    def receive(self, data: codec.Bytes, fds: Sequence[int] = ()) -> None:
        self._num_unanswered_pings = 0
        try:
            kind, serial, body = codec.decode(data, Frame)
            if kind in self._handlers and not self._blocked_by:
                self._handle(kind, serial, body, fds)
            else:
                self._receive_other(_Received(kind, serial, body, fds))
        except DecodeError as error:
            messages.close_all(fds)
            self.end(PeerLostError(f"{self.name} does not follow the protocol: {error}"))

    def end(self, reason: HixlError) -> None:
        if self.failure is not None:
            return
        self.failure = reason
        self._socket.close(reason)
        if self._ping_timer is not None:
            self._ping_timer.cancel()
        self._fail_requests(reason)
        for serial in list(self._deferred):
            self._cancel(serial)
        if not self._blocked_by:
            self._on_end(self)

    def _receive_other(self, frame: _Received) -> None:
        match frame.kind:
            case messages.REPLY if sent := self._sent.pop(frame.serial, None):
                sent.run(partial(sent.read_reply, frame.body, frame.fds))
                return
            case messages.ERROR:
                error = messages.decode_error(frame.body)
                if sent := self._sent.pop(frame.serial, None):
                    sent.fail(error)
            case messages.CANCEL:
                self._cancel(frame.serial)
            case messages.PING:
                send_frame(self._socket, messages.PONG)
            case messages.CLOSE:
                error = messages.decode_error(frame.body)
                self.end(type(error)(f"{self.name} {error}"))
            case messages.REPLY | messages.PONG:
                pass
            case _ if frame.kind not in self._handlers:
                unknown = UsageError(f"the request type {frame.kind!r:.60} has no handler")
                self._reply(frame.serial, None, unknown)
            case _ if not self.is_queue_full:
                self._queue.append(frame)
                return
            case _:
                self.end(PeerLostError(f"{self.name} has sent too many messages at once"))
        messages.close_all(frame.fds)

    def _handle(self, kind: str, serial: int, body: msgspec.Raw, fds: Sequence[int]) -> None:
        message_type, handler = self._handlers[kind]
        try:
            result = handler(self, messages.decode_body(body, message_type, fds))
        except BaseException as error:
            return self._reply(serial, None, error)
        if type(result) is Blocking:
            thread = self._blocked_by = Promise().run_in_thread(result.action, "hixl-handler")
            resume = partial(self._resume, serial, thread)
            return when_done(thread, partial(self._reactor.call_soon, resume))
        if isinstance(result, Work):
            self._deferred[serial] = result
            return when_done(result, partial(self._finish_deferred, serial))
        return self._reply(serial, result, None)

    def _resume(self, serial: int, thread: Work) -> None:
        if self._blocked_by is thread:  # `when_done` may call twice
            self._blocked_by = None
            self._reply_with(serial, thread)
            while self._queue and not self._blocked_by:
                self._handle(*self._queue.popleft())
            if self.failure is not None and not self._blocked_by:
                self._on_end(self)

    def _finish_deferred(self, serial: int) -> None:
        if work := self._deferred.pop(serial, None):
            self._reply_with(serial, work)

    def _reply_with(self, serial: int, ended: Work) -> None:
        error = ended.error()
        self._reply(serial, None if error else ended.wait(), error)

    def _reply(self, serial: int, result: object, error: BaseException | None) -> None:
        if error is None and serial:
            try:
                return send_frame(self._socket, messages.REPLY, serial, result)
            except Exception as unsendable:
                error = unsendable
        if error is not None and serial:
            send_frame(self._socket, messages.ERROR, serial, messages.encode_error(error))
        if error is not None and not isinstance(error, HixlError | OSError | MemoryError):
            _log.error("hixl: a message from %s could not be handled", self.name, exc_info=error)
        elif error is not None and not serial:
            _log.warning("hixl: a message from %s was refused: %s", self.name, error)
        return None

    def _cancel(self, serial: int) -> None:
        """The peer has given up a request of its own."""
        if work := self._deferred.pop(serial, None):
            work.cancel()
        for queued in [each for each in self._queue if serial and each.serial == serial]:
            self._queue.remove(queued)
            messages.close_all(queued.fds)

    def _abandon(self, serial: int, reason: HixlError) -> None:
        """Give up a request of this side."""
        if sent := self._sent.pop(serial, None):
            send_frame(self._socket, messages.CANCEL, serial)
            sent.fail(reason)

    def _fail_requests(self, reason: HixlError) -> None:
        for serial in list(self._sent):
            if sent := self._sent.pop(serial, None):
                sent.fail(copy_error(reason))

    def _set_silence_limit(self, seconds: float) -> None:
        if seconds < self._silence_limit_s:
            self._silence_limit_s, self._num_unanswered_pings = seconds, 0
            self._ping()

    def _ping(self) -> None:
        """Counts pings, not seconds, so that a pause of this process is not blamed on the peer."""
        limit_s = self._silence_limit_s
        if self._ping_timer is not None:
            self._ping_timer.cancel()
        if self._num_unanswered_pings >= _PINGS_PER_LIMIT:
            self.end(SilenceError(f"{self.name} has been silent for {limit_s:g} s"))
        elif self.failure is None:
            self._num_unanswered_pings += 1
            send_frame(self._socket, messages.PING)
            self._ping_timer = self._reactor.call_later(limit_s / _PINGS_PER_LIMIT, self._ping)


def timeout_error(peer: str, timeout_s: float) -> WaitTimeoutError:
    return WaitTimeoutError(f"{peer} did not reply within {timeout_s:g} s")


class _SentRequest(Promise):
    def __init__(
        self,
        request: Request[Any],
        abandon: Callable[[HixlError], None],
        on_reply: Callable[[Any], object] | None,
    ) -> None:
        super().__init__()
        self._reply_type = messages.reply_type(type(request))
        self._abandon, self._on_reply = abandon, on_reply

    def read_reply(self, body: msgspec.Raw, fds: Sequence[int]) -> Any:
        reply = messages.decode_body(body, self._reply_type, fds)
        if self._on_reply is not None:
            self._on_reply(reply)
        return reply

    def cancel(self) -> bool:
        if self._done:
            return False
        cancelled = AbortedError("the request was cancelled")
        self._abandon(cancelled)
        return self.error() is cancelled

    def __del__(self) -> None:
        """A lost peer is reported through `on_disconnect`, so an unread failure is not logged."""
