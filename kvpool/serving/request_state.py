"""The router's state for one request. The dispatcher holds its lock during every call."""

import itertools

from msgspec.structs import replace

from hixl import rpc
from hixl.base.clock import running_s
from hixl.errors import HixlError
from kvpool.serving import messages
from kvpool.serving.answer import Answer
from kvpool.serving.logprobs import Logprobs
from kvpool.serving.messages import Job, Score
from kvpool.serving.placement import WorkerState
from kvpool.serving.request import Request
from kvpool.serving.statistics import Statistics

_RECOVERED_TOKENS = (
    4  # after this many further tokens, a request did not cause the loss of a worker
)

_job_ids = itertools.count(1)


class RequestState:
    """Each start and each move creates a new job id. Messages about an old job are ignored."""

    def __init__(
        self, request: Request, answer: Answer, job: Job, keys: list[bytes], totals: Statistics
    ) -> None:
        self.request, self._answer, self.keys, self._totals = request, answer, keys, totals
        self.job_id = self.queued_blocks = self._length_at_loss = 0
        self.num_losses = 0  # of its workers, since it last recovered
        self.decoder: WorkerState | None = None  # None while it waits for a worker
        self.source: WorkerState | None = None  # the worker that must hand over the KV
        self.tail_worker: WorkerState | None = None  # reserved for it, until it ends
        self.progressed_at = running_s()
        self._template, self._is_moving = job, False
        self._sent_jobs: set[tuple[WorkerState, int]] = set()  # those that may still hold blocks

    def start(self, decoder: WorkerState, prefiller: WorkerState | None, pushes: bool) -> None:
        self.job_id, self._is_moving = next(_job_ids), False
        self._assign(decoder, prefiller)
        job = self._job()
        if prefiller is None:
            self._send(decoder, messages.Decode(job))
            return
        pushes &= len(job.tokens) + 1 < job.max_length
        self._send(prefiller, messages.Prefill(job, pushes))
        if pushes:
            self._send(decoder, messages.Expect(job))

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.request.tokens)

    @property
    def is_suspect(self) -> bool:
        """Whether it may be what ends its workers. Only one such request runs at a time."""
        return self.num_losses >= 2

    @property
    def is_movable(self) -> bool:
        return self.decoder is not None and self.source is None

    def move(self, destination: WorkerState) -> None:
        assert self.decoder is not None
        self._is_moving = True
        if destination is not self.tail_worker:
            self.tail_worker = None
        self.decoder.connection.notify(messages.Migrate(self.job_id))
        self._assign(destination, self.decoder)

    def on_leased(self, leased: messages.Leased) -> None:
        """The source's last tokens have arrived before this, so the job has them all."""
        assert self.decoder is not None
        if self._is_moving:
            self.job_id, self._is_moving = next(_job_ids), False
            self.request.num_moves += 1
        self._send(self.decoder, messages.Decode(self._job(), leased.ticket, leased.kv_version))

    def on_expecting(self, expecting: messages.Expecting) -> None:
        if self.source is not None:
            self._send(self.source, messages.Push(self.job_id, expecting.ticket))

    def on_report(self, report: messages.Report) -> None:
        request, totals = self.request, self._totals
        if not request.tokens and not request.num_recomputations:
            request.cached_tokens = max(request.cached_tokens, report.cached_tokens)
        request.moved_bytes += report.moved_bytes
        request.num_recomputations += report.recomputations
        totals.moved_bytes += report.moved_bytes
        totals.recomputations += report.recomputations
        totals.preemptions += report.preemptions

    def on_prompt_scores(self, message: messages.PromptScores) -> None:
        """After a recomputation, they start again from the beginning."""
        self.request.prompt_logprobs[message.start - 1 :] = map(_logprobs, message.scores)

    def on_token(
        self, worker: WorkerState, token: int, score: Score | None, version: int | None
    ) -> str | None:
        """Add a token. Returns the finish reason if it is the last, and otherwise None."""
        if worker is self.decoder and self.source is not None:
            self.source = None
            self._abort_jobs(self._sent_jobs - {(worker, self.job_id)})
        self.progressed_at, self.queued_blocks = running_s(), 0
        self._answer.add(token, None if score is None else _logprobs(score), version)
        self._count_token()
        if self.length >= self._length_at_loss + _RECOVERED_TOKENS:
            self.num_losses = 0
        if token in self._template.stop_tokens:
            return "stop"
        return "length" if self.length == self._template.max_length else None

    def on_worker_lost(self) -> None:
        self.on_report(messages.Report(self.job_id, recomputations=1))
        self.num_losses, self._length_at_loss = self.num_losses + 1, self.length
        self._stop()

    def end(self, reason: str, error: HixlError | None = None) -> None:
        self._stop()
        self.request.finish_reason = reason
        self._totals.finished[reason] += 1
        self._answer.end(reason, error)

    def _stop(self) -> None:
        self._abort_jobs(set(self._sent_jobs))
        self.job_id = self.queued_blocks = 0
        self.decoder = self.source = None

    def _abort_jobs(self, jobs: set[tuple[WorkerState, int]]) -> None:
        for worker, job_id in jobs:
            worker.connection.notify(messages.Abort(job_id))
        self._sent_jobs -= jobs

    def _count_token(self) -> None:
        totals, times_s = self._totals, self.request.times_s
        totals.generated_tokens += 1
        if len(times_s) > 1:
            totals.inter_token.add(times_s[-1] - times_s[-2])
        else:
            totals.first_token.add(times_s[0])
            totals.prompt_tokens += len(self.request.prompt)
            totals.cached_tokens += self.request.cached_tokens

    def _job(self) -> Job:
        tokens = (*self.request.prompt, *self.request.tokens)
        return replace(self._template, id=self.job_id, tokens=tokens)

    def _assign(self, decoder: WorkerState, source: WorkerState | None) -> None:
        self.decoder, self.source, self.request.worker = decoder, source, decoder.join.name

    def _send(self, worker: WorkerState, message: rpc.Message) -> None:
        self._sent_jobs.add((worker, self.job_id))
        worker.connection.notify(message)


def _logprobs(score: Score) -> Logprobs:
    return Logprobs(score.logprob, dict(score.top))
