"""A worker's jobs: admitting them, getting their KV, and decoding them in one batch.

Jobs are admitted in order, and only when there are blocks for their maximum length. So a running
job never waits for memory.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from hixl.base.clock import running_s
from hixl.base.work import when_done
from hixl.errors import HixlError
from kvpool.handover.claim import Claim
from kvpool.handover.courier import Courier
from kvpool.handover.lease import Lease
from kvpool.keys import prefix_keys
from kvpool.serving.messages import Decode, Expect, Failed, Job, Leased, Prefill, Report, Tokens
from kvpool.serving.model import Model, Step, for_length
from kvpool.serving.prefixes import PrefixCache
from kvpool.serving.sampling import choose

# Two full workers can each hold a lease that the other has no blocks to serve. After this long
# without progress, a worker aborts the claims of its waiting jobs.
_DEADLOCK_S = 5.0


@dataclass(eq=False)
class Task:
    job: Job
    kind: type  # of the router's message: Prefill, Decode or Expect
    claim: Claim | None = None
    tokens: list[int] = field(init=False)
    blocks: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tokens = list(self.job.tokens)

    @property
    def num_known(self) -> int:
        """The number of tokens whose KV is needed before the next decode step."""
        return len(self.tokens) - 1

    def rest(self) -> Job:
        """Return the job that continues after the tokens so far."""
        num_wanted = len(self.job.tokens) + self.job.num_wanted - len(self.tokens)
        return replace(self.job, tokens=tuple(self.tokens), num_wanted=num_wanted)


class Scheduler:
    """Not thread-safe. `notify` sends to the router. `wake` makes the worker call `advance`."""

    def __init__(
        self,
        model: Model,
        courier: Courier,
        prefixes: PrefixCache,
        notify: Callable[[Any], object],
        wake: Callable[[], object],
    ) -> None:
        self._model, self._courier, self._cache = model, courier, courier.cache
        self._prefixes, self._notify, self._wake = prefixes, notify, wake
        self._tasks: dict[int, Task] = {}
        self._waiting: deque[Task] = deque()
        self._expecting: dict[Task, Lease] = {}
        self._running: list[Task] = []
        self._leases: dict[int, Lease] = {}
        self._worked_at = running_s()

    @property
    def is_empty(self) -> bool:
        return not self._tasks and not self._leases

    def add(self, task: Task) -> None:
        self._tasks[task.job.id] = task
        self._waiting.append(task)

    def abort(self, job_id: int) -> None:
        if lease := self._leases.pop(job_id, None):
            lease.abort()
        if task := self._tasks.get(job_id):
            self._drop(task)

    def migrate(self, job_id: int) -> None:
        if task := self._tasks.get(job_id):
            if task in self._running:
                self._send_ticket(task, self._courier.lend(task.blocks, task.num_known))
            else:
                self._notify(Leased(job_id, b""))
            self._drop(task)

    def advance(self) -> bool:
        """Do some work, if there is any. Returns whether there was."""
        self._leases = {number: lease for number, lease in self._leases.items() if not lease.done()}
        arrived = [task for task, lease in self._expecting.items() if lease.done()]
        for task in arrived:
            self._fail_tasks_on_error([task], self._finish_push, task)
        admitted = bool(self._waiting) and self._fail_tasks_on_error(
            [self._waiting[0]], self._admit
        )
        has_worked = bool(arrived or admitted or self._running)
        batches: dict[int, list[Task]] = {}
        for task in self._running:
            batches.setdefault(id(self._model_for(task)), []).append(task)
        for batch in batches.values():
            self._fail_tasks_on_error(batch, self._decode, batch)

        if has_worked or not self._waiting:
            self._worked_at = running_s()
        elif running_s() > self._worked_at + _DEADLOCK_S:
            for task in [each for each in self._waiting if each.claim is not None]:
                (self._drop if task.kind is Prefill else self._recompute)(task)
        return has_worked

    def _fail_tasks_on_error(
        self, tasks: list[Task], action: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Call `action`. If it raises, fail only these tasks, so that the worker keeps running."""
        try:
            return action(*arguments)
        except Exception as error:
            for task in tasks:
                self._notify(Failed(task.job.id, f"{type(error).__name__}: {error}"[:9999]))
                self._drop(task)
            return True

    def _admit(self) -> bool:
        task = self._waiting[0]
        num_tokens = task.num_known + (0 if task.kind is Prefill else task.job.num_wanted)
        computes = task.kind is Prefill or (task.kind is not Expect and task.claim is None)
        keys = self._keys(task) if computes else []
        if not (found := self._prefixes.allocate(self._cache.spec.blocks_for(num_tokens), keys)):
            return False
        self._waiting.popleft()
        task.blocks, num_found = found
        if task.kind is Expect:
            lease = self._expecting[task] = self._courier.expect(task.blocks, task.num_known)
            self._send_ticket(task, lease)
        elif not computes:
            self._pull(task)
        elif task.kind is Prefill:
            self._prefill(task, keys, num_found)
        else:
            self._compute(task, num_found, lambda _: None)
            self._prefixes.store(keys, task.blocks)
            self._running.append(task)
        return True

    def _model_for(self, task: Task) -> Model:
        return for_length(self._model, len(task.tokens))

    def _keys(self, task: Task) -> list[bytes]:
        version = self._model_for(task).weight_version
        return prefix_keys(
            task.tokens[:-1], self._cache.spec, weight_version=version, salt=task.job.salt
        )

    def _compute(self, task: Task, num_found: int, on_layer: Callable[[int], None]) -> None:
        start = num_found * self._cache.spec.block_size
        self._notify(Report(task.job.id, start, 0, 0))
        if start < task.num_known:
            step = Step(task.tokens[start:-1], start, task.blocks)
            self._model_for(task).forward(self._cache, [step], on_layer)
        else:
            for layer in range(self._cache.spec.num_layers):
                on_layer(layer)

    def _prefill(self, task: Task, keys: list[bytes], num_found: int) -> None:
        """If a push fails, the decode worker's lease fails too, and that worker recomputes."""
        claim = task.claim

        def push(layer: int) -> None:
            if claim is not None:
                with suppress(HixlError):
                    claim.push(task.blocks, [layer])

        self._compute(task, num_found, push)
        if claim is None:
            self._send_ticket(task, self._courier.lend(task.blocks, task.num_known))
        else:
            with suppress(HixlError):
                claim.finish()
        self._prefixes.store(keys, task.blocks)
        self._drop(task)

    def _pull(self, task: Task) -> None:
        assert task.claim is not None
        try:
            with task.claim as claim:
                claim.pull(task.blocks)
        except HixlError:
            return self._recompute(task)
        return self._start_decoding(task)

    def _finish_push(self, task: Task) -> None:
        (self._recompute if self._expecting.pop(task).error() else self._start_decoding)(task)

    def _start_decoding(self, task: Task) -> None:
        spec = self._cache.spec
        self._notify(
            Report(task.job.id, 0, task.num_known * spec.block_bytes // spec.block_size, 0)
        )
        self._running.append(task)

    def _recompute(self, task: Task) -> None:
        """Queue the job again with new blocks, because a stalled writer may still use the old."""
        self._notify(Report(task.job.id, 0, 0, 1))
        self._drop(task)
        self._tasks[task.job.id] = retry = Task(task.rest(), Decode)
        self._waiting.appendleft(retry)

    def _decode(self, batch: list[Task]) -> None:
        model = self._model_for(batch[0])
        steps = [Step(task.tokens[-1:], task.num_known, task.blocks) for task in batch]
        logits = model.forward(self._cache, steps, lambda _: None)
        chosen = [
            choose(row, task.job, len(task.tokens)) for task, row in zip(batch, logits, strict=True)
        ]
        self._notify(Tokens(tuple(task.job.id for task in batch), tuple(chosen)))
        for task, token in zip(batch, chosen, strict=True):
            task.tokens.append(token)
            job = task.job
            if token in job.stop_tokens or len(task.tokens) == len(job.tokens) + job.num_wanted:
                self._drop(task)
            elif self._model_for(task) is not model:  # at this length, all its KV is different
                self._recompute(task)

    def _send_ticket(self, task: Task, lease: Lease) -> None:
        self._leases[task.job.id] = lease
        when_done(lease, self._wake)
        self._notify(Leased(task.job.id, lease.ticket))

    def _drop(self, task: Task) -> None:
        if self._tasks.pop(task.job.id, None) is None:
            return
        if task.claim is not None:
            task.claim.abort("its job has ended")
        if lease := self._expecting.pop(task, None):
            lease.abort()
        for queue in (self._waiting, self._running):
            if task in queue:
                queue.remove(task)
        self._cache.release(task.blocks)
