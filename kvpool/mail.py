"""Typed messages and questions between processes, as an engine's notifications.

Each begins with 8 bytes: 0 for a message, a serial for a question, and its negative for the answer.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hixl import Engine, Notification, Peer
from hixl.base.codec import Codec, DecodeError
from hixl.base.work import Promise, Work, join, when_done
from hixl.errors import AbortedError, HixlError, PeerLostError, UsageError, WaitTimeoutError

TICK_S = 0.05
_MAX_CATCH_UP = 1000

_log = logging.getLogger("hixl")


class Mailroom:
    """Takes over an engine's inbox. On one thread, it calls `handle` and now and then `tick`.

    `handle(message, sender_descriptor)` returns the answer, if the message is a question.
    """

    def __init__(
        self,
        engine: Engine,
        protocol: Codec,
        handle: Callable[[Any, bytes], Any],
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self.engine, self._protocol, self._handle, self._tick = engine, protocol, handle, tick
        self._serials = itertools.count(1)
        self._asked: dict[int, Promise] = {}
        self._thread = threading.Thread(target=self._serve, name="hixl-mail", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def line(self, where: bytes | str) -> Peer:
        """A link, at once. Messages on it keep their order; if one is lost, so is the link."""
        return self.engine._dial(where)

    def send(self, line: Peer, message: Any, serial: int = 0) -> Work:
        """Never blocks or raises on the peer's account: see `is_lost`."""
        data = serial.to_bytes(8, "little", signed=True) + self._protocol.encode(message)
        try:
            sent: Work = line.notify(data)
        except HixlError as error:
            if isinstance(error, UsageError) and not is_lost(line):
                raise
            sent = Promise()
            sent.fail(error.with_traceback(None))

        def hang_up_if_failed() -> None:
            if sent.error():
                line.close()

        when_done(sent, hang_up_if_failed)
        return sent

    def ask(self, line: Peer, question: Any, timeout_s: float) -> Any:
        serial, deadline = next(self._serials), time.monotonic() + timeout_s
        answer = self._asked[serial] = Promise()
        try:
            sent = self.send(line, question, serial)
            while not join(answer, TICK_S / 5):
                if is_lost(line):
                    raise PeerLostError(str(sent.error() or line._link.failure))
                if time.monotonic() > deadline:
                    raise WaitTimeoutError(f"{line.address} did not answer within {timeout_s:g} s")
            return answer.wait()
        finally:
            del self._asked[serial]

    def close(self) -> None:
        self.engine.close()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        next_tick = 0.0
        while True:
            try:
                with suppress(WaitTimeoutError):
                    self._open(self.engine.receive(TICK_S))
                if time.monotonic() > next_tick:
                    next_tick = time.monotonic() + TICK_S
                    self._catch_up()  # a peer's last words come before the news of its end
                    self._tick()
            except AbortedError:
                return
            except DecodeError:
                pass  # a stranger's words, and no reason to stop
            except Exception:
                if self.engine._is_closed():
                    return
                _log.exception("hixl: a message could not be handled")

    def _catch_up(self) -> None:
        for _ in range(_MAX_CATCH_UP):
            try:
                self._open(self.engine.receive(0))
            except WaitTimeoutError:
                return

    def _open(self, notification: Notification) -> None:
        _, data, sender = notification
        serial = int.from_bytes(data[:8], "little", signed=True)
        message = self._protocol.decode(data[8:])
        if serial < 0:
            if asked := self._asked.get(-serial):
                asked.succeed(message)
        elif (answer := self._handle(message, sender)) is not None and serial:
            self.send(self.line(sender), answer, -serial)


def is_lost(line: Peer) -> bool:
    return line._link.failure is not None
