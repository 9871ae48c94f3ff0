"""A worker's hand-overs of KV to and from other workers. No call waits for a transfer."""

import logging
import queue
from collections.abc import Callable
from functools import partial

from hixl import rpc
from hixl.base.work import Promise, Work, when_done
from hixl.errors import HixlError
from kvpool.handover.claim import Claim
from kvpool.handover.courier import Courier
from kvpool.handover.lease import Lease
from kvpool.serving.background import Background
from kvpool.serving.messages import Expecting, Leased
from kvpool.serving.task import Task

_log = logging.getLogger("hixl")


class _Push:
    """Pushes each layer of a prompt's KV as soon as it is written and the ticket has arrived."""

    def __init__(self) -> None:
        self.claim = Promise()  # its result is the claim, or None if nothing is to be pushed
        self.layers: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # None ends the push
        self.work: Work | None = None

    def run(self, blocks: list[int], num_layers: int) -> None:
        """If it fails, the decode worker's lease fails too, and that worker computes the KV."""
        if (claim := self.claim.wait()) is not None:
            missing = set(range(num_layers))
            with claim:
                while missing and (layer := self.layers.get()) is not None:
                    claim.push(blocks, [layer])
                    missing.discard(layer)

    def abort(self) -> None:
        self.claim.succeed(None)
        if (claim := self.claim.wait()) is not None:
            claim.abort("its job has ended")
        self.layers.put(None)


class HandOvers:
    """`claim`, `prepare_push` and `on_ticket` run on the reactor's thread."""

    def __init__(
        self, courier: Courier, background: Background, notify: Callable[[rpc.Message], object]
    ) -> None:
        self._courier, self._background, self._notify = courier, background, notify
        self._leases: dict[int, Lease] = {}  # by job
        self._pushes: dict[int, _Push] = {}

    @property
    def is_idle(self) -> bool:
        return not self._leases and self._background.is_idle

    def claim(self, ticket: bytes) -> Claim | None:
        """Call this at once, so that the lease cannot expire while the model is busy."""
        try:
            return self._courier.claim(ticket) if ticket else None
        except HixlError as error:
            _log.warning("hixl: a hand-over was refused, so the KV will be recomputed: %s", error)
            return None

    # The side that has the KV.

    def prepare_push(self, job_id: int) -> None:
        self._pushes[job_id] = _Push()

    def on_ticket(self, job_id: int, ticket: bytes) -> None:
        """A claim that no push takes is dropped, which ends the other side's lease."""
        claim = self.claim(ticket)
        if push := self._pushes.get(job_id):
            push.claim.succeed(claim)

    def has_ticket(self, job_id: int) -> bool:
        return (push := self._pushes.get(job_id)) is not None and push.claim.done()

    def on_layer(self, task: Task, layer: int) -> None:
        """Note that a layer has the KV of all the task's tokens."""
        job_id = task.job.id
        if push := self._pushes.get(job_id):
            push.layers.put(layer)
            if push.work is None:
                run = partial(push.run, list(task.blocks), self._courier.cache.spec.num_layers)
                push.work = self._background.run(run, task.blocks)
                when_done(push.work, lambda: self._pushes.pop(job_id, None))

    def offer(self, task: Task) -> None:
        """Let another worker continue the task, with its KV if that is complete."""
        job_id = task.job.id
        if not task.is_decoding:
            self.abort(task)
            self._notify(Leased(job_id))
        elif task.pushes:
            self._notify(Leased(job_id, b"", task.kv_version))
        else:
            lease = self._start_lease(job_id, self._courier.lend, task.blocks, task.num_computed)
            self._notify(Leased(job_id, lease.ticket, task.kv_version) if lease else Leased(job_id))

    # The side that needs it.

    def receive(self, task: Task) -> Work:
        """Start getting the KV of all tokens but the answer's latest into the task's blocks."""
        claim, blocks = task.claim, list(task.blocks)
        if claim is None:
            lease = self._start_lease(task.job.id, self._courier.expect, blocks, task.num_pushed)
            self._notify(Expecting(task.job.id, lease.ticket if lease else b""))
            if lease is None:
                (failed := Promise()).fail(HixlError("the hand-over could not start"))
                return failed
            return lease

        def pull() -> None:
            with claim:
                claim.pull(blocks)

        return self._background.run(pull, blocks)

    # Either side.

    def abort(self, task: Task) -> None:
        """End the task's hand-over, so that the other worker releases its blocks."""
        if task.claim is not None:
            self._background.run(partial(task.claim.abort, "its job has ended"))
        if task.num_pushed and not task.blocks:
            self._notify(Expecting(task.job.id, b""))
        task.claim, task.num_pushed = None, 0
        self.abort_job(task.job.id)

    def abort_job(self, job_id: int) -> None:
        """End the lease or the push of a job, which may outlast its task."""
        if lease := self._leases.pop(job_id, None):
            lease.abort()
        if push := self._pushes.pop(job_id, None):
            self._background.run(push.abort)

    def close(self) -> None:
        for push in list(self._pushes.values()):
            push.abort()

    def _start_lease(
        self, job_id: int, start: Callable[[list[int], int], Lease], blocks: list[int], length: int
    ) -> Lease | None:
        """Returns None if it fails, as for lack of file descriptors."""
        try:
            lease = start(blocks, length)
        except (HixlError, OSError) as error:
            _log.warning("hixl: a hand-over cannot start, so the KV will be recomputed: %s", error)
            return None

        def forget() -> None:
            self._leases.pop(job_id, None)
            self._background.wake()

        self._leases[job_id] = lease
        when_done(lease, forget)
        return lease
