"""The internal state of one communicator: its group, links, native core and supervisor.

`Communicator` is the public front of a `Runtime`. MoE, the PyTorch backend, streams and the tuner
use the `Runtime` itself, which they get from `collectives.api.communicator.runtime_of`.
"""

import os
import time
from collections.abc import Sequence

from collectives.bootstrap.session import Session
from collectives.runtime.group import Group
from collectives.runtime.links import Links
from collectives.runtime.supervisor import Supervisor
from collectives.runtime.tracing import SET_UP
from hixl._native import CHECK_INTERVAL_S, barrier
from hixl.base.clock import running_s
from hixl.base.fork import after_fork
from hixl.base.locks import new_lock, signal_safe
from hixl.base.settings import Settings
from hixl.errors import MismatchError
from hixl.transport.network import linger_s_for

CLOSE_GRACE_S = 5.0  # how long `close` waits for pending operations

open_runtimes: dict["Runtime", None] = {}  # oldest first


class Runtime:
    def __init__(self, session: Session, settings: Settings, name: str, members: Sequence[int]):
        """Form a group of `members` (world ranks) and connect them. All members must call this."""
        self.settings = settings
        self.group = group = Group(session, name, members, settings.join_timeout_s)
        self.supervisor = supervisor = Supervisor(group)
        try:
            self.links = Links(group, settings, supervisor)
        except BaseException as error:
            group.trace.end_step_with(error)
            if not isinstance(error, MismatchError):
                group.fail(error)
            session.unsubscribe(group.id)
            raise
        self.core = self.links.core
        self.original_id = group.id  # after `shrink`, the id of the group before it first shrank
        self._close_lock = new_lock()
        self._pid = os.getpid()
        open_runtimes[self] = None
        try:
            supervisor.open(self.core)
            supervisor.step(SET_UP, barrier, self.core, supervisor.run_in_step)  # tests the links
        except BaseException:
            self.close(CLOSE_GRACE_S)
            raise
        group.timeout_s = settings.timeout_s

    def is_open(self) -> bool:
        return self in open_runtimes

    def close(self, grace_s: float) -> None:
        """Wait up to `grace_s` for pending operations, fail the rest, and leave. Idempotent."""
        group = self.group
        if os.getpid() != self._pid:
            return
        group.trace.recorder.note_exception()
        if group.steps.is_mine() or self.core.holds_lock():  # called by a signal handler
            group.abort("it was closed in the middle of a call")  # it is closed fully at exit
        else:
            self._close(grace_s)

    @signal_safe
    def _close(self, grace_s: float) -> None:
        group = self.group
        with self._close_lock:
            if not self.is_open():
                return
            deadline = running_s() + grace_s
            while self._is_busy() and group.failure is None and running_s() < deadline:
                time.sleep(CHECK_INTERVAL_S / 10)
            group.fail_locally()
            self.supervisor.backlog.close()
            with group.steps:
                messages_sent = self._close_core()
            self.supervisor.close()
            self.core.stop_callbacks()
            group.leave(messages_sent)
            del open_runtimes[self]

    def _close_core(self) -> list[int]:
        """Queued data gets time to reach the peers, unless a collective has failed halfway."""
        group = self.group
        is_between_steps = group.steps.done == group.steps.begun
        linger_s = linger_s_for(group.timeout_s) if is_between_steps else CHECK_INTERVAL_S
        gone = [rank for rank in range(group.size) if group.exit_reason(rank)]
        return self.core.close(linger_s, gone)

    def _is_busy(self) -> bool:
        steps = self.group.steps
        has_open_handle = any(not work.done() for work in list(self.supervisor.collectives))
        return steps.backlogged or steps.holder != 0 or has_open_handle or self.core.is_busy()


@after_fork
def _reset_after_fork() -> None:
    """A forked child shares its parent's shared memory and sockets, and must touch neither."""
    for runtime in open_runtimes:
        runtime.group.fail_locally("belongs to the parent process")
        runtime.supervisor.reset_after_fork()
    open_runtimes.clear()
