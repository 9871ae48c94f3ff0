"""The kinds of `Work` that stand for one call of the native core."""

import math
from typing import Any

from hixl._native import CHECK_INTERVAL_S
from hixl.base.clock import running_s
from hixl.base.native_work import NativeWork
from hixl.base.work import Promise, Work
from hixl.errors import AbortedError


class CallWork(NativeWork):
    """The handle of a non-blocking call. These are the members that the watchdog reads."""

    is_cancelled = False
    timeout_start = 0.0  # by `running_s`; idle time before it does not count for the timeout

    def done(self) -> bool:
        # While another thread completes the handle, `_task` is None before `_done` is set. Wait for
        # that thread, or a later collective could appear to end first.
        return super().done() or (
            self._task is None and super(NativeWork, self)._join(CHECK_INTERVAL_S)
        )

    def pending_call(self) -> Any:
        """The native call, or None once the handle is complete."""
        return None if self.done() else self._task


class MessagesWork(CallWork):
    """The handle of a non-blocking send, receive or batch."""

    def cancel(self) -> bool:
        self.is_cancelled = True
        return super().cancel()  # wakes the watchdog, which cancels the call

    def suspend_timeout(self) -> None:
        self.timeout_start = math.inf

    def restart_timeout(self) -> None:
        self.timeout_start = running_s()


class StreamMessagesWork(Promise):
    """The handle of a send, receive or batch on a stream, whose thread runs it as a blocking call.

    `start` and `cancel` each set their own flag before they read the other's. So a call that
    `cancel` has found unstarted never runs.
    """

    is_cancelled = _has_started = False

    def start(self) -> bool:
        """Called on the stream's thread. Returns False if the call must not run."""
        self._has_started = True
        if is_cancelled := self.is_cancelled:
            self._fail_unstarted()
        return not is_cancelled

    def cancel(self) -> bool:
        if self._done:
            return False
        self.is_cancelled = True
        if not self._has_started:
            self._fail_unstarted()
        self._join()  # a running call sees the flag within one check interval
        return isinstance(self.error(), AbortedError)

    def outcome_for_stream(self) -> Work | None:
        """The stream fails if the returned `Work` has failed. A cancellation must not do that."""
        return None if self.is_cancelled and isinstance(self._error, AbortedError) else self

    def _fail_unstarted(self) -> None:
        self.fail(AbortedError("the send or receive was cancelled before its stream reached it"))
