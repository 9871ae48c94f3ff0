"""The Python half of a communicator's native core. It orders steps and checks slow calls.

The core uses the methods and attributes of `Supervisor` by name (`native/collectives/call.cpp`).
A call that succeeds quickly, on an otherwise idle communicator, calls none of them.

The supervisor must not keep a strong reference to the core. The core refers to the supervisor, and
the garbage collector cannot see that reference.
"""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from collectives.runtime import call_checks
from collectives.runtime.backlog import CANCELLED, Backlog
from collectives.runtime.group import Group
from collectives.runtime.handles import CallWork, MessagesWork, StreamMessagesWork
from collectives.runtime.signatures import element_type
from collectives.runtime.values import unpack
from hixl._native import CHECK_INTERVAL_S, Call, CollectiveCall, Core, MessagesCall
from hixl.base.arrays import never_compiled
from hixl.base.clock import running_s
from hixl.base.native_work import Registry, Watchdog
from hixl.base.work import CallbackQueue, Work, WorkContext, join
from hixl.errors import HixlError, UsageError
from hixl.trace.records import Kind

_CALLBACK_ASLEEP_S = 2.0  # a callback that sleeps for longer may be waiting for a later one

_log = logging.getLogger("hixl")


class Supervisor:
    element_type, unpack = staticmethod(element_type), staticmethod(unpack)

    def __init__(self, group: Group) -> None:
        self._group, self._trace, self._steps = group, group.trace, group.steps
        self._watchdog = Watchdog("hixl-watchdog", self._check_all)
        self.signal = self._watchdog.signal
        # The handles of the non-blocking calls that the core has started, oldest first.
        self.collectives: Registry = {}
        self.messages: Registry = {}
        self._stream_messages: dict[int, StreamMessagesWork] = {}  # running now, by thread id

        # All handles share one callback queue. They differ in what `cancel` does.
        callbacks, trace_wait = CallbackQueue(), group.trace.recorder.trace_wait
        self._context = WorkContext(callbacks, trace_wait, partial(group.abort, CANCELLED))
        self._messages_context = WorkContext(callbacks, trace_wait, self.signal.raise_)
        self.stream_messages_context = WorkContext(callbacks)
        self.backlog = Backlog(group, self.collectives, self._context)

        self.has_injector = group.trace.injector is not None
        self.lost, self.left = group.session.lost, group.left
        self.message_entry = group.trace.message_entry
        self.name_in_trace = group.trace.recorder.name
        self.wait_entry = group.trace.recorder.ring.entry(Kind.WAIT, self.name_in_trace("wait"))
        self.end_step_with = group.end_step_with

    def open(self, core: Core) -> None:
        self._core: Core = weakref.proxy(core)
        self._watchdog.start()

    def close(self) -> None:
        """Fail the handles of the calls that closing the core has cancelled."""
        self._watchdog.close()

    def reset_after_fork(self) -> None:
        """The child has none of the parent's threads, so no call is in progress there."""
        self._steps.holder = self._steps.callback_thread = 0
        self._steps.backlogged = False
        self.collectives.clear()
        self._context.callbacks.reset()
        self.backlog = Backlog(self._group, self.collectives, self._context)

    def handle_of(self, call: Call, is_external: bool) -> CallWork:
        """The timeout of a message from the C interface starts only when it is waited for."""
        if type(call) is not MessagesCall:
            return CallWork(call, self.collectives, self._context)
        work = MessagesWork(call, self.messages, self._messages_context)
        if is_external:
            work.suspend_timeout()
        return work

    def start(self, call: Call, is_external: bool = False) -> Work:
        """Start a non-blocking call in the core if possible. Otherwise queue it in the backlog."""
        work = self.handle_of(call, is_external)
        if not call.start(work):
            return self.backlog.add(call.run)
        if type(call) is CollectiveCall:
            self._steps.count_queued()
        if self._watchdog.is_closing:  # its last check may have run before this call started
            self._check_all()
        return work

    def run_on_stream(self, work: StreamMessagesWork, action: Callable[[], Any]) -> Work | None:
        """Run a blocking send or receive on a stream's thread, so that `work` can cancel it."""
        if work.start():
            self._stream_messages[thread_id := threading.get_ident()] = work
            work.run(action)
            del self._stream_messages[thread_id]
        return work.outcome_for_stream()

    @never_compiled
    def step(self, operation: str, action: Callable[..., Any], *arguments: Any) -> Any:
        """Run `action` as the group's next step. Collectives inside it must use `run_in_step`."""
        group, steps = self._group, self._steps
        if steps.is_mine():
            raise UsageError(f"a signal handler called {operation} during {steps.operation}")
        group.abort_if_out_of_order()
        if is_in_line := not steps.is_in_callback():  # a callback has its place already
            self._wait_for_backlog_and_callbacks()
        else:
            self._wait_for_other_thread()
        with steps:
            if is_in_line:
                self._wait_for_earlier_collectives()
            if group.failure is not None and (failure := group.error()):
                self._trace.record_rejected_call(operation, failure)
                raise failure
            self._trace.begin_step(operation, self.backlog.is_its_thread())
            try:
                result = action(*arguments)
            except BaseException as error:
                group.end_step_with(error)
                raise
            steps.succeed()
            return result

    def wait_for_collectives(self) -> None:
        """Wait for all that were called so far, and for callbacks. In a callback, do nothing."""
        if not self._steps.is_in_callback():
            self._wait_for_backlog_and_callbacks()
            self._wait_for_earlier_collectives()

    def run_step(self, call: CollectiveCall) -> Any:
        return self.step(call.name, self.run_in_step, call)

    def run_in_step(self, call: CollectiveCall) -> Any:
        if not self.has_injector:
            return call.run_in_step()
        if call.source is not None:
            call.source = self._trace.inspect(call.source)
        result = call.run_in_step()
        self.simulate_slow_links()
        return result

    def simulate_slow_links(self) -> None:
        """Sleep for as long as injected slow links would have delayed this step's incoming data."""
        for peer, delay_s in self._trace.take_link_delays():
            self._group.simulate_wait(peer, delay_s)
            self._steps.wait_times.add(peer, delay_s, delay_s, 0)

    @never_compiled
    def check_messages(self, call: MessagesCall) -> None:
        """Runs before a send or receive if the group failed, a rank left or faults are injected."""
        group, trace = self._group, self._trace
        group.raise_if_failed()
        transfers = [call.describe(index) for index in range(len(call))]
        if trace.injector is not None:
            trace.injector.before_operation(may_be_late=any(is_send for is_send, _, _ in transfers))
        for index, (is_send, peer, _) in enumerate(transfers):
            if is_send and group.exit_reason(peer):
                error = group.peer_lost_error(call_checks.describe(call, index), [peer])
                call.entry(index).begin()
                trace.end(call.entry(index), error)
                raise error
            if trace.injector is not None and is_send:
                call.replace_array(index, trace.inspect(call.array(index), "send"))
            elif trace.injector is not None and peer >= 0:
                call.delay(index, trace.delay_s(peer, call.array(index).nbytes, is_first=True))

    @never_compiled
    def wait_for_slow_call(self, call: Call) -> None:
        """Take over a blocking call that has failed, or has run for one check interval."""
        try:
            work = self._stream_messages.get(threading.get_ident())
            while True:
                self._check(call, is_cancelled=work is not None and work.is_cancelled)
                if call.has_succeeded():
                    return
                call.wait(CHECK_INTERVAL_S, False)
        except BaseException as error:
            if isinstance(call, MessagesCall) and not isinstance(error, HixlError):
                self._group.fail(error)  # as when Ctrl-C interrupts a collective
                call.cancel()
                for index in range(len(call)):
                    self._trace.end(call.entry(index), error)
            raise

    def _wait_for_backlog_and_callbacks(self) -> None:
        if self._steps.backlogged:
            self.backlog.drain()
        while self._core.has_callbacks() and not self._core.wait_for_callbacks():
            pass  # each of them ends, or is skipped

    def _wait_for_other_thread(self) -> None:
        """Runs in a callback. A blocking call that does not return soon is waiting behind it."""
        until = running_s() + _CALLBACK_ASLEEP_S
        while self._steps.holder and self._group.failure is None:
            time.sleep(0.0002)
            if running_s() > until:
                self._group.abort(
                    "a future's callback called a collective while another thread was in one, "
                    "so the two have no order"
                )

    def _wait_for_earlier_collectives(self) -> None:
        self._core.adopt_calls()
        for work in list(self.collectives):
            if not work.done():
                if self._watchdog.is_its_thread():
                    raise UsageError("a callback made a blocking call while others were pending")
                join(work)

    def _check(self, call: Call, timeout_start: float = 0.0, *, is_cancelled: bool) -> None:
        if isinstance(call, MessagesCall):
            call_checks.check_messages(self._group, call, timeout_start, is_cancelled)
        else:
            assert isinstance(call, CollectiveCall)
            call_checks.check_collective(self._group, call)

    def _check_all(self) -> bool:
        """Check every non-blocking call. Returns whether any is still pending."""
        self._core.adopt_calls()
        if self._core.callback_asleep_s() > _CALLBACK_ASLEEP_S:
            _log.warning(
                "hixl: a future's callback has been blocked for %g s, so later collectives of "
                "group %r no longer wait for it",
                *(_CALLBACK_ASLEEP_S, self._group.name),
            )
            self._core.skip_callback()
        is_earlier_pending = False
        for work in list(self.collectives):
            # Handles must complete in call order, so a queued call waits for the earlier ones.
            if (call := work.pending_call()) is not None and (
                call.has_begun or not is_earlier_pending
            ):
                self._check_work(work, call)
                is_earlier_pending = not work.done()
        for work in list(self.messages):
            if (call := work.pending_call()) is not None:
                self._check_work(work, call)
        return bool(self.collectives or self.messages) or self._core.has_callbacks()

    def _check_work(self, work: CallWork, call: Call) -> None:
        try:
            self._check(call, work.timeout_start, is_cancelled=work.is_cancelled)
        except BaseException as error:
            call.cancel()
            has_begun = isinstance(call, CollectiveCall) and call.has_begun
            if has_begun:
                self._group.end_step_with(error)
            elif isinstance(call, CollectiveCall):
                self._trace.record_rejected_call(call.name, error)
            work.fail(error)
            if has_begun:
                call.core.resume()  # last, so that no later collective ends before this one
