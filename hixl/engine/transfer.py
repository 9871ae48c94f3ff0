"""`Transfer`, the handle of a read, a write or a notification on any path."""

import os
from collections.abc import Callable

from hixl.base.clock import running_s
from hixl.base.locks import new_lock
from hixl.base.work import Promise, Work, join, when_done
from hixl.errors import AbortedError, HixlError, UsageError


class Transfer(Work):
    """A read, a write or a notification. It completes whether or not the program waits for it.

    `wait` returns None. It raises `StaleHandleError` if the peer has deregistered the region,
    `PeerLostError` if the peer is gone, `WaitTimeoutError` if the transfer has timed out,
    `UsageError` if this process has closed one of the regions, and `AbortedError` after `cancel`
    or after this process has closed the connection. After a failure, each target block may or may
    not have been written.
    """

    __slots__ = ("_pid",)

    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()

    def cancel(self, timeout_s: float | None = None) -> bool:
        """Stop the transfer. After this returns, the transfer writes no more bytes.

        Bytes that have been sent over a socket cannot be recalled, so this waits until the peer
        has acknowledged them. It does so for a write that has timed out, too.

        Args:
            timeout_s: How long to wait for that acknowledgement, in seconds. The default is the
                transfer's own timeout.

        Returns:
            True if the transfer has ended with `AbortedError`, through this call or earlier.
            False if it has succeeded or failed in another way.

        Raises:
            WaitTimeoutError: The peer did not reply, so bytes may still arrive. Call again.
            PeerLostError: The connection is down, but the peer may be alive and get more bytes.
        """
        if not self._done:
            self._check_process()
        self._halt(timeout_s)
        self._join()
        return isinstance(self.error(), AbortedError)

    def _halt(self, timeout_s: float | None) -> None:
        """Make the transfer end, and wait until it writes no more."""

    def _join(self, timeout_s: float | None = None) -> bool:
        if not self._done:
            self._check_process()
            since = running_s()
            self._help(timeout_s)
            super()._join(None if timeout_s is None else timeout_s + since - running_s())
        return self._done

    def _help(self, timeout_s: float | None) -> None:
        """Do some of the transfer's work on the waiting thread."""

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError("this transfer belongs to the parent process")


def cancelled() -> AbortedError:
    """Create the error of a cancelled transfer."""
    return AbortedError("the transfer was cancelled")


class TransferPromise(Transfer, Promise):
    """A `Transfer` that the engine can complete."""

    __slots__ = ()


FINISHED = TransferPromise()
FINISHED.succeed(None)


class Chained(TransferPromise):
    """Two transfers, of which the second starts only when the first has succeeded."""

    __slots__ = ("_first", "_lock", "_second", "_start_second")

    def __init__(self, first: Transfer, start_second: Callable[[], Transfer]) -> None:
        super().__init__()
        self._first = first
        self._second: Transfer | None = None
        self._start_second: Callable[[], Transfer] | None = start_second
        self._lock = new_lock()
        when_done(first, self._after_first)

    def _after_first(self) -> None:
        """Idempotent, because Ctrl-C may interrupt the thread that completed the first transfer."""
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
            when_done(self._second, self._after_second)

    def _after_second(self) -> None:
        assert self._second is not None
        self._complete(None, self._second.error())

    def _help(self, timeout_s: float | None) -> None:
        since = running_s()
        if join(self._first, timeout_s):
            self._after_first()
        if self._second is not None:
            join(self._second, None if timeout_s is None else timeout_s + since - running_s())

    def _halt(self, timeout_s: float | None) -> None:
        with self._lock:
            self._start_second = None
        self._first.cancel(timeout_s)
        if self._second is not None:
            self._second.cancel(timeout_s)
