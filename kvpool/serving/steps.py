"""The inside of a worker: it takes the router's messages, and runs one step after another."""

import queue
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from hixl import rpc
from hixl.base.clock import running_s
from hixl.base.work import Promise, Work
from kvpool.handover.courier import Courier
from kvpool.pool.client import Client
from kvpool.serving.background import Background
from kvpool.serving.hand_overs import HandOvers
from kvpool.serving.messages import (
    Abort,
    Decode,
    Expect,
    Failed,
    Migrate,
    Pause,
    Prefill,
    Push,
    Resume,
    Status,
)
from kvpool.serving.model import Model
from kvpool.serving.prefixes import PrefixCache
from kvpool.serving.runner import Chunks, Runner
from kvpool.serving.scheduler import Scheduler
from kvpool.serving.task import Task
from kvpool.serving.updates import WeightUpdates

_IDLE_S = 0.1
# Two full workers can each hold blocks for a hand-over that the other has no blocks for. After this
# long without a step, a full worker gives up the hand-overs of its waiting tasks.
_DEADLOCK_S = 5.0


class StepLoop:
    """The `handlers`, `call_soon` and `status` are for the reactor's thread.

    A handler does at once only what cannot wait for the end of a step, and queues the rest.
    """

    def __init__(
        self,
        model: Model,
        courier: Courier,
        pool: Client | None,
        updates: WeightUpdates | None,
        notify: Callable[[rpc.Message], object],
        chunk_tokens: int,
    ) -> None:
        self._updates, self._notify, cache = updates, notify, courier.cache
        self._actions: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._arrivals: queue.SimpleQueue[Task] = queue.SimpleQueue()
        background = Background(cache, lambda: self.call_soon(lambda: None))
        if updates is not None:
            updates.wake = background.wake
        self._prefixes = PrefixCache(cache, pool, background)
        hand_overs = self._hand_overs = HandOvers(courier, background, notify)
        runner = self._runner = Runner(model, cache, notify, self._on_layer)
        self._scheduler = Scheduler(cache, self._prefixes, hand_overs, runner, notify, chunk_tokens)
        self._tasks = self._scheduler.tasks
        self._has_stepped, self._began_at = False, running_s()
        self._unblocked_at, self._is_paused = running_s(), False
        self._may_interrupt = bool(getattr(model, "is_reentrant", False))
        self.handlers: rpc.Handlers = {
            Prefill: self._on_prefill,
            Push: lambda _, push: hand_overs.on_ticket(push.id, push.ticket),
            Expect: self._on_expect,
            Decode: self._on_decode,
            Migrate: lambda _, message: self.call_soon(partial(self._migrate, message.id)),
            Abort: lambda _, message: self.call_soon(partial(self._abort, message.id)),
            Pause: self._on_pause,
            Resume: lambda *_: self.call_soon(partial(self._set_paused, False)),
        }

    @property
    def is_idle(self) -> bool:
        return not self._tasks and self._hand_overs.is_idle

    def call_soon(self, action: Callable[[], object]) -> None:
        """Call `action` before the next step."""
        self._actions.put(action)

    def status(self) -> Status:
        return Status(
            self._prefixes.num_used,
            sum(not task.blocks for task in list(self._tasks.values())),
            running_s() - self._began_at,
            self._updates.version if self._updates else None,
        )

    def advance(self) -> None:
        """Handle the queued messages, and run a step. If there was none to run, wait briefly."""
        self._began_at = running_s()
        if not self._has_stepped:
            with suppress(queue.Empty):
                self._actions.get(timeout=_IDLE_S)()
        for _ in range(self._actions.qsize()):
            self._actions.get()()
        if self._updates is not None:
            self._runner.weights_digest = self._updates.apply()
            self._runner.published_version = self._updates.version
        chunks = {} if self._is_paused else self._scheduler.plan()
        self._run_all(chunks)
        self._has_stepped = bool(chunks)
        if chunks or self._is_paused or not self._scheduler.is_full:
            self._unblocked_at = running_s()
        elif running_s() > self._unblocked_at + _DEADLOCK_S:
            self._break_deadlock()

    def close(self) -> None:
        self._hand_overs.close()

    def _on_prefill(self, _: rpc.Connection, message: Prefill) -> None:
        task = Task(message.job, is_prefill=True, pushes=message.pushes)
        if message.pushes:
            self._hand_overs.prepare_push(message.job.id)
        self._scheduler.prepare(task)
        self._queue(task)

    def _on_expect(self, _: rpc.Connection, message: Expect) -> None:
        task = Task(message.job, num_pushed=len(message.job.tokens), awaits_decode=True)
        self._queue(task)

    def _on_decode(self, _: rpc.Connection, message: Decode) -> None:
        task = Task(message.job, claim=self._hand_overs.claim(message.ticket))
        task.kv_version = message.kv_version
        is_pushed = message.kv_version is not None and not message.ticket
        if task.claim is None and not is_pushed:
            self._scheduler.prepare(task)
        self._queue(task)

    def _on_pause(self, *_: object) -> Work:
        reply = Promise()
        self.call_soon(partial(reply.run, partial(self._set_paused, True)))
        return reply

    def _set_paused(self, is_paused: bool) -> None:
        self._is_paused = is_paused

    def _queue(self, task: Task) -> None:
        self._arrivals.put(task)
        self.call_soon(self._add_arrivals)

    def _add_arrivals(self) -> None:
        for _ in range(self._arrivals.qsize()):
            task = self._arrivals.get()
            known = self._tasks.setdefault(task.job.id, task)
            if known is not task:  # it is from `Expect`
                known.tokens, known.awaits_decode = task.tokens, False
                known.kv_version = task.kv_version if known.blocks or known.num_pushed else None

    def _on_layer(self, prefills: list[Task], layer: int) -> None:
        """Start new hand-overs, which then usually end before the next step, and short prompts."""
        for task in prefills:
            self._hand_overs.on_layer(task, layer)
        if not self._arrivals.empty():
            self._add_arrivals()
            self._scheduler.admit_in_order()
        if self._may_interrupt and (chunks := self._scheduler.plan_interruption()):
            self._may_interrupt = False
            self._run_all(chunks)
            self._may_interrupt = True

    def _migrate(self, job_id: int) -> None:
        if task := self._tasks.get(job_id):
            self._hand_overs.offer(task)
            self._scheduler.remove(task)

    def _abort(self, job_id: int) -> None:
        if task := self._tasks.get(job_id):
            self._hand_overs.abort(task)
            self._scheduler.remove(task)
        else:
            self._hand_overs.abort_job(job_id)

    def _run_all(self, chunks: Chunks) -> None:
        for batch in self._runner.batches(chunks):
            self._run(batch)

    def _run(self, batch: Chunks) -> None:
        """If the model raises, only the tasks for which it also raises alone fail."""
        prompts = [task for task in batch if task.keys]
        try:
            completed = self._runner.run(batch)
        except Exception as error:
            for task, count in batch.items():
                if len(batch) > 1:
                    self._run({task: count})
                else:
                    self._notify(Failed(task.job.id, f"{type(error).__name__}: {error}"[:9999]))
                    self._abort(task.job.id)
            return
        for task in prompts:
            self._scheduler.keep_prefix(task)
        for task in completed:
            keys, task.keys = task.keys, []
            if task.is_prefill and not task.is_finished:
                self._hand_overs.offer(task)
            number = self._runner.published_version  # by which a publisher removes old KV
            self._prefixes.store(
                keys, task.blocks, str(task.kv_version if number is None else number)
            )
            if task.is_finished:
                self._abort(task.job.id)
            elif task.is_prefill:
                self._scheduler.remove(task)

    def _break_deadlock(self) -> None:
        """Release what other workers hold for the tasks that wait here."""
        for task in self._tasks.values():
            if not task.blocks and task.is_handed_over and not task.awaits_decode:
                self._scheduler.restart(task)
            elif not task.blocks and self._hand_overs.has_ticket(task.job.id):
                self._hand_overs.abort(task)
