"""`Link`, the socket of one outgoing connection, and the handles of the requests sent over it.

The native core sends the requests and receives the replies; see `native/engine/client.hpp`. This
module checks the deadlines and creates the errors.
"""

import os
from collections.abc import Callable
from typing import Any

from hixl import _native
from hixl._native import Blocks, Entry, ExchangeFailure, Gate, LinkState, ReplyCode, Window
from hixl.base.clock import running_s
from hixl.base.codec import DecodeError
from hixl.base.native_work import NativeWork, Registry
from hixl.engine.messages import CODEC, MAX_PAYLOAD_BYTES, Refused
from hixl.engine.transfer import Transfer, cancelled
from hixl.engine.windows import DEREGISTERED, LOCAL_CLOSED, REMOTE_CLOSED, wait_until
from hixl.errors import (
    HixlError,
    PeerLostError,
    QueueFullError,
    StaleHandleError,
    UsageError,
    WaitTimeoutError,
    copy_error,
)
from hixl.trace.records import Status
from hixl.transport.addresses import Address
from hixl.transport.network import Network

_REFUSALS = {error.__name__: error for error in (QueueFullError, StaleHandleError)}
_REASONS = {
    ReplyCode.READ_ONLY: "the region is read-only",
    ReplyCode.OUTSIDE: "a block lies outside the region",
    ReplyCode.SIZE_MISMATCH: "the blocks do not fit the message",
    ReplyCode.MALFORMED: "the request is malformed",
}


class Exchange(Transfer, NativeWork):
    """A read or a write over a socket. On success, the native core ends its trace `entry`."""

    def __init__(
        self, link: "Link", task: _native.Exchange, timeout_s: float, entry: Entry | None = None
    ) -> None:
        NativeWork.__init__(self, task, link.exchanges, None)
        self._pid, self._link, self._entry = os.getpid(), link, entry
        self._timeout_s, self._deadline = timeout_s, running_s() + timeout_s
        self._id = 0

    def wait(self, timeout_s: float | None = None) -> Any:
        if not self._done:
            self._check_process()
        return NativeWork.wait(self, timeout_s)

    def check(self) -> None:
        if (task := self._task) is None or self.done():
            return
        if task.has_ended():
            self._stop(self._link.explain(task))
        elif running_s() > self._deadline:
            late = f"{self._link.peer} did not reply within {self._timeout_s:g} s"
            self._stop(WaitTimeoutError(late))

    def _stop(self, why: HixlError) -> None:
        if (task := self._task) is not None:
            self._id, self._why_stopped = task.id, getattr(self, "_why_stopped", why)
            if task.cancel():
                if self._entry is not None:
                    self._entry.end(Status.after(self._why_stopped))
                self.fail(self._why_stopped)
            self.done()

    def _halt(self, timeout_s: float | None) -> None:
        link, task = self._link, self._task
        self._stop(link.explain(task) if task and task.has_ended() else cancelled())
        timeout_s = self._timeout_s if timeout_s is None else timeout_s
        doubt = "some of the transfer's bytes may still be written"
        if not wait_until(lambda: link.has_ended or not link.is_writing(self._id), timeout_s):
            self.error()
            raise WaitTimeoutError(f"{link.peer} did not reply within {timeout_s:g} s; {doubt}")
        if link.is_writing(self._id) and not link.peer_has_ended():
            raise PeerLostError(f"the connection to {link.peer} is down; {doubt}")


class ControlRequest(Exchange):
    """A control message. Its result is the decoded reply if `keeps_reply`, and otherwise None."""

    reply_type: type
    keeps_reply: bool

    def _complete(self, result: Any, error: BaseException | None) -> None:
        if error is None:
            try:
                result = self._link.decode_reply(result, self.reply_type)
            except HixlError as refusal:
                error = refusal.with_traceback(None)
        super()._complete(result if self.keeps_reply and error is None else None, error)


class Link:
    """Thread-safe. Once `failure` is set, the link stays failed."""

    def __init__(
        self,
        client: _native.EngineClient,
        signal: _native.Signal,
        network: Network,
        address: Address,
        on_failed: Callable[[], None],
    ) -> None:
        self.peer = f"the engine at {address}"
        self.failure: HixlError | None = None
        self.exchanges: Registry = {}
        self._signal, self._address, self._on_failed = signal, address, on_failed
        self._was_closed_by_peer = False
        try:
            transport = network.transport(MAX_PAYLOAD_BYTES, detects_cuts=True)
            self._native = client.connect(transport, *address)
        except OSError as error:
            raise HixlError(f"cannot connect to {self.peer}: {error.strerror}") from None
        self.is_writing = self._native.is_writing

    @property
    def has_ended(self) -> bool:
        return self._native.state is not LinkState.OPEN

    @property
    def was_refused(self) -> bool:
        return self._native.state is LinkState.REFUSED

    def peer_has_ended(self) -> bool:
        """Whether the peer is surely gone. On another host, it could just be unreachable."""
        self._detect_end()
        return self._was_closed_by_peer and self._address.is_loopback

    def transfer(
        self,
        writes: bool,
        blocks: Blocks,
        local: Window,
        remote: tuple[Gate, int],
        entry: Entry,
        timeout_s: float,
    ) -> Exchange:
        """`remote` is this process's gate for the region, and the region's token."""
        task = self._native.transfer(writes, blocks, local, *remote, entry)
        return self._start(Exchange(self, task, timeout_s, entry), task)

    def request(
        self, message: Any, reply_type: type, timeout_s: float, keeps_reply: bool = True
    ) -> Exchange:
        task = self._native.control(CODEC.encode(message))
        request = ControlRequest(self, task, timeout_s)
        request.reply_type, request.keeps_reply = reply_type, keeps_reply
        return self._start(request, task)

    def decode_reply(self, data: bytes, expected: type) -> Any:
        try:
            reply = CODEC.decode(data)
            if type(reply) not in (Refused, expected):
                raise DecodeError("its reply has the wrong type")
        except DecodeError as error:
            self._set_failure(PeerLostError(f"{self.peer} violates the protocol: {error}"))
            raise self.error() from None
        if isinstance(reply, Refused):
            raise _REFUSALS.get(reply.error, UsageError)(f"{self.peer} refused: {reply.reason}")
        return reply

    def error(self) -> HixlError:
        assert self.failure is not None
        return copy_error(self.failure)

    def explain(self, task: _native.Exchange) -> HixlError:
        """Create the error of a task that has failed."""
        match task.failure:
            case ExchangeFailure.REFUSED if task.code is ReplyCode.STALE:
                return StaleHandleError(f"{self.peer} refused: {DEREGISTERED}")
            case ExchangeFailure.REFUSED:
                return UsageError(f"{self.peer} refused: {_REASONS[task.code]}")
            case ExchangeFailure.LOCAL_CLOSED if self.failure is None:
                return UsageError(LOCAL_CLOSED)
            case ExchangeFailure.REMOTE_CLOSED if self.failure is None:
                return UsageError(REMOTE_CLOSED)
            case ExchangeFailure.CANCELLED:
                return cancelled()
        self._detect_end()
        return self.error()

    def fail(self, failure: HixlError) -> None:
        """Close the link and fail its pending requests. Only the first failure counts."""
        self._set_failure(failure)
        self.check()

    def check(self) -> None:
        self._detect_end()
        for exchange in list(self.exchanges):
            exchange.check()

    def _detect_end(self) -> None:
        if self.failure is None and self.has_ended:
            is_broken = self._native.state is LinkState.BROKEN
            how = "violates the protocol" if is_broken else "has closed, died or become unreachable"
            self._was_closed_by_peer = self.failure is None and not is_broken
            self._set_failure(PeerLostError(f"{self.peer} {how}"))

    def _set_failure(self, failure: HixlError) -> None:
        """Idempotent, because Ctrl-C may interrupt it."""
        self.failure = self.failure or failure
        self._native.close()
        self._on_failed()

    def _start(self, exchange: Exchange, task: _native.Exchange) -> Exchange:
        if self.failure is not None:
            raise self.error()
        if not task.start(exchange, self.exchanges, self._signal):
            count = self._native.num_waiting()
            raise QueueFullError(f"{count} operations are already waiting for {self.peer}")
        if self.failure is not None:  # the watchdog may have ended meanwhile
            exchange.check()
        return exchange
