"""What a communicator's native core leaves to Python: the order of steps, and calls that go wrong.

The core calls the methods here by name (`native/collectives/call.cpp`). A call that goes well, on a
communicator where nothing else is going on, needs none of them.
"""

import math
import time
from collections.abc import Callable
from typing import Any

from collectives.runtime.backlog import Backlog
from collectives.runtime.call_checks import describe, review_collective, review_messages
from collectives.runtime.group import Group
from collectives.runtime.signatures import element_type
from collectives.runtime.values import unpack
from hixl._native import CHECK_INTERVAL_S, Call, CollectiveCall, MessagesCall
from hixl.base.arrays import never_compiled
from hixl.base.native_work import NativeWork, Registry, Watchdog
from hixl.base.work import CallbackQueue, Promise, Work, WorkContext, join
from hixl.errors import HixlError, UsageError


class Messages(NativeWork):
    """The handle of sends and receives. Each fails when it has made no progress for too long."""

    _not_before = 0.0

    def hold_deadline(self) -> None:
        self._not_before = math.inf

    def restart_deadline(self) -> None:
        self._not_before = time.monotonic()


class Supervisor:
    element_type, unpack = staticmethod(element_type), staticmethod(unpack)

    def __init__(self, group: Group) -> None:
        self._group, self._journal, self._steps = group, group.journal, group.steps
        self._context = WorkContext(CallbackQueue(), group.journal.recorder.trace_wait)
        self._watchdog = Watchdog("hixl-watchdog", self._review_all)
        self.backlog = Backlog(group.journal, self._context)
        self.collectives: Registry = {}
        self.messages: Registry = {}
        self.signal, self.has_injector = self._watchdog.signal, group.journal.injector is not None
        self.lost, self.left = group.session.lost, group.left
        self.message_entry = group.journal.message_entry
        self.name_in_trace = group.journal.recorder.name
        self.end_step_with = group.end_step_with

    def open(self) -> None:
        self._watchdog.start()

    def close(self) -> None:
        """Once the core has been closed, this fails the handles of what that has cancelled."""
        self._watchdog.close()

    def disown(self) -> None:
        """In a forked child, where none of the parent's threads is in a call."""
        self._steps.holder, self._steps.backlogged = 0, False
        self.backlog = Backlog(self._journal, self._context)
        self.collectives.clear()

    def start(self, call: Call) -> Work:
        """Start it now if it can be, and otherwise in its turn."""
        if type(call) is MessagesCall:
            work: Work = Messages(call, self.messages, self._context)
        else:
            work = NativeWork(call, self.collectives, self._context)
        if not call.start(work):
            return self.backlog.add(call.run)
        if self._watchdog.is_closing:  # its last review may have come too early
            self._review_all()
        return work

    @never_compiled
    def step(self, operation: str, action: Callable[..., Any], *arguments: Any) -> Any:
        """Make `action` the group's next step. Its collectives must use `run_in_step`."""
        group, steps = self._group, self._steps
        if steps.is_mine():
            raise UsageError(f"a signal handler called {operation} during {steps.operation}")
        if steps.backlogged:
            self.backlog.drain()
        with steps:
            self._finish_earlier_collectives()
            if group.failure is not None and (failure := group.error()):
                self._journal.refuse(operation, failure)
                raise failure
            self._journal.begin_step(operation, self.backlog.is_its_thread())
            try:
                result = action(*arguments)
            except BaseException as error:
                group.end_step_with(error)
                raise
            steps.succeed()
            return result

    def run_step(self, call: CollectiveCall) -> Any:
        return self.step(call.name, self.run_in_step, call)

    def run_in_step(self, call: CollectiveCall) -> Any:
        if not self.has_injector:
            return call.run_in_step()
        if call.source is not None:
            call.source = self._journal.inspect(call.source)
        result = call.run_in_step()
        self.act_out_slow_links()
        return result

    def act_out_slow_links(self) -> None:
        """Wait for as long as injected faults would have delayed what has come in this step."""
        for peer, delay_s in self._journal.take_link_delays():
            self._group.pause(peer, delay_s)
            self._steps.wait_times.add(peer, delay_s, delay_s, 0)

    @never_compiled
    def check_messages(self, call: MessagesCall) -> None:
        """Before sends and receives, when a rank has gone or faults are injected."""
        group, journal = self._group, self._journal
        group.raise_if_failed()
        transfers = [call.describe(index) for index in range(len(call))]
        if journal.injector is not None:
            journal.injector.before_operation(
                may_be_late=any(is_send for is_send, _, _ in transfers)
            )
        for index, (is_send, peer, _) in enumerate(transfers):
            if is_send and group.departure(peer):
                call.entry(index).begin()
                journal.end(call.entry(index), error := group.loss(describe(call, index), [peer]))
                raise error
            if journal.injector is not None and is_send:
                call.replace_array(index, journal.inspect(call.array(index), "send"))
            elif journal.injector is not None and peer >= 0:
                call.delay(index, journal.delay_s(peer, call.array(index).nbytes, is_first=True))

    @never_compiled
    def wait_for_slow_call(self, call: Call) -> None:
        """A blocking call that has taken a nap already, or has failed."""
        try:
            while True:
                self._review(call)
                if call.has_succeeded():
                    return
                call.wait(CHECK_INTERVAL_S, False)
        except BaseException as error:
            if isinstance(call, MessagesCall) and not isinstance(error, HixlError):
                self._group.fail(error)  # as when Ctrl-C takes a rank out of a collective
                call.cancel()
                for index in range(len(call)):
                    self._journal.end(call.entry(index), error)
            raise

    def _finish_earlier_collectives(self) -> None:
        for work in list(self.collectives):
            if not work.done():
                if self._watchdog.is_its_thread():
                    raise UsageError("a callback made a blocking call while others were pending")
                join(work)

    def _review(self, call: Call, not_before: float = 0.0) -> None:
        if isinstance(call, MessagesCall):
            review_messages(self._group, call, not_before)
        else:
            assert isinstance(call, CollectiveCall)
            review_collective(self._group, call)

    def _review_all(self) -> bool:
        for work in [*self.collectives, *self.messages]:
            if not work.done() and (call := work._task) is not None:
                try:
                    self._review(call, getattr(work, "_not_before", 0.0))
                except BaseException as error:
                    self._fail(work, call, error)
        return bool(self.collectives or self.messages)

    def _fail(self, work: Promise, call: Call, error: BaseException) -> None:
        call.cancel()
        if isinstance(call, CollectiveCall) and call.has_begun:
            self._group.end_step_with(error)
            call.core.resume()
        elif isinstance(call, CollectiveCall):
            self._journal.refuse(call.name, error)
        work.fail(error.with_traceback(None) if isinstance(error, HixlError) else error)
