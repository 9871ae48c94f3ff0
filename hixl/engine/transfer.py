"""The handle of a transfer, whichever path it takes."""

import threading
import time
from collections.abc import Callable

from hixl.errors import AbortedError, HixlError
from hixl.work import Work


class Transfer(Work):
    """A transfer that completes whether or not it is waited on.

    After a failure, any of its target blocks may or may not have been written.
    """

    __slots__ = ()

    def cancel(self, timeout_s: float | None = None) -> bool:
        """Stop it, and say whether that cut it short. Once this returns, it writes no more.

        Bytes that are already on their way to a peer cannot be recalled, so this waits until the
        peer has had them. If it cannot be sure within `timeout_s`, it raises.
        """
        self._halt(timeout_s)
        self._join()
        return isinstance(self.error(), AbortedError)

    def _halt(self, timeout_s: float | None) -> None:
        pass


def cancelled() -> AbortedError:
    return AbortedError("the transfer was cancelled")


FINISHED = Transfer()
FINISHED._succeed(None)


class Chained(Transfer):
    """One transfer, and if that succeeds, another."""

    __slots__ = ("_first", "_lock", "_second", "_start_second")

    def __init__(self, first: Transfer, start_second: Callable[[], Transfer]) -> None:
        super().__init__()
        self._first, self._second = first, FINISHED
        self._start_second: Callable[[], Transfer] | None = start_second
        self._lock = threading.Lock()
        first._when_done(self._go_on)

    def _go_on(self) -> None:
        if error := self._first.error():
            return self._fail(error)
        try:
            with self._lock:
                if self._start_second is None:
                    raise cancelled()
                self._second = self._start_second()
        except HixlError as error:
            return self._fail(error.with_traceback(None))
        self._second._when_done(self._end)
        return None

    def _end(self) -> None:
        if error := self._second.error():
            self._fail(error)
        else:
            self._succeed(None)

    def _join(self, timeout_s: float | None = None) -> bool:
        since = time.monotonic()
        self._first._join(timeout_s)  # which may lend a hand
        return super()._join(None if timeout_s is None else timeout_s + since - time.monotonic())

    def _halt(self, timeout_s: float | None) -> None:
        with self._lock:
            self._start_second = None
        self._first._halt(timeout_s)
        self._second._halt(timeout_s)
