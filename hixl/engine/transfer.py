"""The handle of a transfer, whichever path it takes."""

import os
import threading
import time
from collections.abc import Callable

from hixl.base.work import Promise, Work, join, when_done
from hixl.errors import AbortedError, HixlError, UsageError


class Transfer(Work):
    """A transfer that completes whether or not it is waited on.

    After a failure, any of its target blocks may or may not have been written.
    """

    __slots__ = ("_pid",)

    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()

    def cancel(self, timeout_s: float | None = None) -> bool:
        """Stop it, and say whether that cut it short. Once this returns, it writes no more.

        Bytes that are already on their way to a peer cannot be recalled, so this waits until the
        peer has had them. If it cannot be sure within `timeout_s`, it raises.
        """
        if not self._done:
            self._check_process()
        self._halt(timeout_s)
        self._join()
        return isinstance(self.error(), AbortedError)

    def _halt(self, timeout_s: float | None) -> None:
        pass

    def _join(self, timeout_s: float | None = None) -> bool:
        if not self._done:
            self._check_process()
            since = time.monotonic()
            self._help(timeout_s)
            super()._join(None if timeout_s is None else timeout_s + since - time.monotonic())
        return self._done

    def _help(self, timeout_s: float | None) -> None:
        """What a waiting thread can do to bring the end nearer."""

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError("this transfer is the parent process's")


def cancelled() -> AbortedError:
    return AbortedError("the transfer was cancelled")


class TransferPromise(Transfer, Promise):
    """A `Transfer` as the engine sees it."""

    __slots__ = ()


FINISHED = TransferPromise()
FINISHED.succeed(None)


class Chained(TransferPromise):
    """One transfer, and if that succeeds, another."""

    __slots__ = ("_first", "_lock", "_second", "_start_second")

    def __init__(self, first: Transfer, start_second: Callable[[], Transfer]) -> None:
        super().__init__()
        self._first = first
        self._second: Transfer | None = None
        self._start_second: Callable[[], Transfer] | None = start_second
        self._lock = threading.RLock()
        when_done(first, self._go_on)

    def _go_on(self) -> None:
        """Safe to repeat, since Ctrl-C may strike on the waiting thread that ended the first."""
        with self._lock:
            start, self._start_second = self._start_second, None
            try:
                if start and not self._first.error():
                    self._second = start()
            except HixlError as error:
                self.fail(error.with_traceback(None))
        if self._second is None:
            self.fail(self._first.error() or cancelled())
        else:
            when_done(self._second, self._end)

    def _end(self) -> None:
        assert self._second is not None
        self._complete(None, self._second.error())

    def _help(self, timeout_s: float | None) -> None:
        since = time.monotonic()
        if join(self._first, timeout_s):
            self._go_on()
        if self._second is not None:
            join(self._second, None if timeout_s is None else timeout_s + since - time.monotonic())

    def _halt(self, timeout_s: float | None) -> None:
        with self._lock:
            self._start_second = None
        self._first._halt(timeout_s)
        if self._second is not None:
            self._second._halt(timeout_s)
