"""The router's state for one request. The dispatcher holds its lock during every call."""

import itertools
from collections.abc import Callable

from msgspec.structs import replace

from hixl import rpc
from hixl.base.clock import running_s
from hixl.errors import HixlError
from kvpool.serving.answer import Answer
from kvpool.serving.messages import Abort, Decode, Expect, Job, Migrate, Prefill, Report
from kvpool.serving.placement import WorkerState
from kvpool.serving.request import Request

_job_ids = itertools.count(1)


class RequestState:
    """Each start and each move creates a new job id. Messages about an old job are ignored."""

    def __init__(self, request: Request, answer: Answer, job: Job, keys: list[bytes]) -> None:
        self.request, self._answer, self.keys = request, answer, keys
        self.job_id = self.num_restarts = self.queued_blocks = 0
        self.decoder: WorkerState | None = None  # None while it waits for a worker
        self.source: WorkerState | None = None  # the worker that must hand over the KV
        self.progressed_at = running_s()
        self._template = job
        self._sent_jobs: list[tuple[WorkerState, int]] = []  # those that may still hold blocks
        self._on_ticket: Callable[[bytes], None] | None = None

    def start(self, decoder: WorkerState, prefiller: WorkerState | None, pushes: bool) -> None:
        job = self._next_job()
        self._assign(decoder, prefiller)
        if prefiller is None:
            self._send(decoder, Decode(job, b""))
        elif pushes:
            self._on_ticket = lambda ticket: self._send(prefiller, Prefill(job, ticket))
            self._send(decoder, Expect(job))
        else:
            self._on_ticket = lambda ticket: self._send(decoder, Decode(job, ticket))
            self._send(prefiller, Prefill(job, b""))

    @property
    def is_movable(self) -> bool:
        return self.decoder is not None and self.source is None

    def move(self, destination: WorkerState) -> None:
        """The old worker's last tokens arrive before its ticket, so the new job has them all."""
        assert self.decoder is not None

        def resume(ticket: bytes) -> None:
            self.request.num_moves += 1
            self._send(destination, Decode(self._next_job(), ticket))

        self._on_ticket = resume
        self.decoder.connection.notify(Migrate(self.job_id))
        self._assign(destination, self.decoder)

    def on_leased(self, ticket: bytes) -> None:
        on_ticket, self._on_ticket = self._on_ticket, None
        if on_ticket is not None:
            on_ticket(ticket)

    def on_report(self, report: Report) -> None:
        request = self.request
        if not request.tokens:
            request.cached_tokens = max(request.cached_tokens, report.cached_tokens)
        request.moved_bytes += report.moved_bytes
        request.num_recomputations += report.recomputations

    def on_token(self, token: int) -> str | None:
        """Add a token. Returns the finish reason if it is the last, and otherwise None."""
        if self._on_ticket is None:
            self.source, self.queued_blocks, self._sent_jobs = None, 0, self._sent_jobs[-2:]
        self.progressed_at = running_s()
        self._answer.add(token)
        if token in self._template.stop_tokens:
            return "stop"
        return "length" if len(self.request.tokens) == self._template.num_wanted else None

    def abort_jobs(self) -> None:
        """Make every worker drop its jobs of this request."""
        for worker, job_id in self._sent_jobs:
            worker.connection.notify(Abort(job_id))
        self._sent_jobs, self._on_ticket, self.job_id, self.queued_blocks = [], None, 0, 0
        self.decoder = self.source = None

    def end(self, reason: str, error: HixlError | None = None) -> None:
        self.abort_jobs()
        self.request.finish_reason = reason
        self._answer.end(reason, error)

    def _next_job(self) -> Job:
        self.job_id, answer = next(_job_ids), self.request.tokens
        tokens = (*self.request.prompt, *answer)
        num_wanted = self._template.num_wanted - len(answer)
        return replace(self._template, id=self.job_id, tokens=tokens, num_wanted=num_wanted)

    def _assign(self, decoder: WorkerState, source: WorkerState | None) -> None:
        self.decoder, self.source, self.request.worker = decoder, source, decoder.join.name

    def _send(self, worker: WorkerState, message: rpc.Message) -> None:
        self._sent_jobs.append((worker, self.job_id))
        worker.connection.notify(message)
