"""The inside of a router: its workers, its running requests, and which worker runs which.

It knows every request's tokens, so the requests of a lost worker can be recomputed on another.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Collection
from typing import Any

from hixl import rpc
from hixl.base.clock import running_s
from hixl.base.locks import new_lock, signal_safe
from hixl.base.settings import Settings
from hixl.base.work import Work, when_done
from hixl.errors import (
    AbortedError,
    HixlError,
    PeerLostError,
    QueueFullError,
    UsageError,
    WaitTimeoutError,
)
from kvpool.serving import messages, moves, placement
from kvpool.serving.answer import Answer
from kvpool.serving.messages import Job, Join
from kvpool.serving.placement import LEAVING, WorkerState
from kvpool.serving.request import Request
from kvpool.serving.request_state import RequestState
from kvpool.serving.statistics import Statistics

_MAX_LOSSES = 5  # if more workers in a row die with one request, that request may be the cause
_MAX_LOST = 1024

_HANDLERS: dict[type, Callable[[RequestState, Any], None]] = {
    messages.Leased: RequestState.on_leased,
    messages.Expecting: RequestState.on_expecting,
    messages.Report: RequestState.on_report,
    messages.PromptScores: RequestState.on_prompt_scores,
}

_log = logging.getLogger("hixl")


class Dispatcher:
    """Thread-safe. The handlers, `on_disconnect` and `check` run on the RPC reactor's thread."""

    def __init__(self, settings: Settings, step_timeout_s: float) -> None:
        self.hand_over = "pull"
        self.model: Join | None = None  # as the first worker described it
        self.statistics = Statistics()
        self._settings, self._step_timeout_s = settings, step_timeout_s
        self._lost: deque[tuple[str, str]] = deque(maxlen=_MAX_LOST)
        self._workers: dict[rpc.Connection, WorkerState] = {}
        self._requests: dict[Request, RequestState] = {}
        self._serves_published = False  # whether any worker has had published weights
        self._states = self._requests.values()
        self._lock, self._closed, self._is_paused = new_lock(), False, False
        self.handlers: rpc.Handlers = {
            Join: self._join,
            messages.Status: self._on_status,
            messages.Tokens: self._on_tokens,
            **dict.fromkeys([*_HANDLERS, messages.Failed], self._on_update),
        }

    def submit(
        self, prompt: list[int], job: Job, keys: list[bytes], worker: str | None, max_requests: int
    ) -> Request:
        with self._lock:
            self._check_open()
            if len(self._requests) >= max_requests:
                raise QueueFullError(f"{len(self._requests)} requests are already running")
            decoder = None if worker is None else self._find_worker(worker)
            answer = Answer(lambda: self._cancel(request))
            request: Request = Request(prompt, answer)
            state = RequestState(request, answer, job, keys, self.statistics)
            self._requests[request] = state
            self._start(state, decoder)
        return request

    def workers(self) -> list[tuple[WorkerState, int]]:
        """Return each worker, with the number of requests that it prefills or decodes."""
        with self._lock:
            loads = moves.loads(self._states) + Counter(state.source for state in self._states)
            return [(worker, loads[worker]) for worker in self._workers.values()]

    def count_requests(self) -> dict[str, int]:
        """Count the requests that wait for their first token, and the others."""
        with self._lock:
            num_decoding = sum(bool(request.tokens) for request in self._requests)
            return {"prefilling": len(self._requests) - num_decoding, "decoding": num_decoding}

    def take_lost_workers(self) -> list[tuple[str, str]]:
        """Return the name and role of each worker lost since the last call, unless dismissed."""
        return [self._lost.popleft() for _ in range(len(self._lost))]

    def set_role(self, worker: str, role: str) -> None:
        with self._lock:
            self._find_worker(worker).role = role

    def move(self, request: Request, worker: str) -> bool:
        with self._lock:
            state, destination = self._requests.get(request), self._find_worker(worker)
            if state is None or not state.is_movable or state.decoder is destination:
                return False
            state.move(destination)
            return True

    def consolidate(self, requests: Collection[Request], num_workers: int) -> list[str]:
        with self._lock:
            self._check_open()
            tail = [self._requests[each] for each in requests if each in self._requests]
            moves.choose_tail_workers(tail, self._states, decoders := self._decoders(), num_workers)
            moves.consolidate(self._states, decoders)
            return [worker.join.name for worker in moves.unreserved(self._states, decoders)]

    def pause(self) -> list[Work]:
        """Returns each worker's reply, which comes after its last tokens."""
        with self._lock:
            self._check_open()
            self._is_paused = True
            return [self._send_pause(connection) for connection in list(self._workers)]

    def resume(self) -> None:
        with self._lock:
            if self._is_paused:
                self._is_paused = False
                for state in self._states:
                    state.progressed_at = running_s()
                for connection in self._workers:
                    connection.notify(messages.Resume())

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for request in list(self._requests):
                self._end(request, "error", AbortedError("the router was closed"))
            while self._workers:
                self._workers.popitem()[0].notify(messages.Leave())

    def _find_worker(self, name: str) -> WorkerState:
        active = {each.join.name: each for each in self._workers.values() if each.role != LEAVING}
        if name not in active:
            raise UsageError(
                f"no worker has the name {name!r}; the workers are: {', '.join(active)}"
            )
        return active[name]

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("the router is closed")

    def _decoders(self) -> list[WorkerState]:
        return placement.decoders(self._workers.values())

    def _send_pause(self, connection: rpc.Connection) -> Work:
        reply = connection.request(messages.Pause(), self._settings.timeout_s)
        when_done(reply, reply.error)  # the loss of a worker is logged elsewhere
        return reply

    def _start(self, state: RequestState, decoder: WorkerState | None = None) -> None:
        if not (decoders := self._decoders()):
            return
        loads, queued = moves.loads(self._states), Counter[WorkerState | None]()
        for other in self._requests.values():
            queued[other.source or other.decoder] += other.queued_blocks
        decoder = decoder or min(
            moves.unreserved(self._states, decoders) or decoders,
            key=lambda each: (loads[each], each.num_missing(state.keys)),
        )
        prefillers = [
            each
            for each in self._workers.values()
            if each.role == "prefill" and each is not decoder
        ]
        prefiller = None
        if decoder.role == "decode" and len(state.request.prompt) > 1:
            prefiller = placement.choose_prefiller(prefillers, state.keys, queued)
        state.queued_blocks = 1 + (prefiller or decoder).num_missing(state.keys)
        (prefiller or decoder).record_keys(state.keys)
        state.start(decoder, prefiller, self.hand_over == "push")

    @signal_safe
    def _cancel(self, request: Request) -> None:
        self._end(request, "cancelled")

    def _end(self, request: Request, reason: str, error: HixlError | None = None) -> None:
        with self._lock:
            if state := self._requests.pop(request, None):
                state.end(reason, error)

    def _jobs(self) -> dict[int, RequestState]:
        return {state.job_id: state for state in self._requests.values()}

    def _on_tokens(self, connection: rpc.Connection, message: messages.Tokens) -> None:
        with self._lock:
            jobs, worker = self._jobs(), self._workers.get(connection)
            self._serves_published |= (version := message.published_version) is not None
            for job_id, token, score in zip(
                message.ids, message.tokens, message.scores, strict=True
            ):
                state = jobs.get(job_id)
                if state and worker and (reason := state.on_token(worker, token, score, version)):
                    self._end(state.request, reason)

    def _on_update(self, connection: rpc.Connection, message: Any) -> None:
        with self._lock:
            state, worker = self._jobs().get(message.id), self._workers.get(connection)
            if state and worker and isinstance(message, messages.Failed):
                cause = f"the model failed on worker {worker.join.name!r}: {message.reason}"
                self._end(state.request, "error", HixlError(cause))
            elif state and worker:
                _HANDLERS[type(message)](state, message)

    def _on_status(self, connection: rpc.Connection, status: messages.Status) -> None:
        if worker := self._workers.get(connection):
            worker.status = status
            self._serves_published |= status.published_version is not None
            if status.step_s > self._step_timeout_s:
                name, limit_s = worker.join.name, self._step_timeout_s
                _log.warning("hixl: worker %r has not finished a step for %g s", name, limit_s)
                connection.close()

    def _join(self, connection: rpc.Connection, join: Join) -> bool:
        with self._lock:
            try:
                if self._closed:
                    raise UsageError("it is closed")
                placement.check_can_join(join, self.model or join, self._workers.values())
            except UsageError as error:
                raise UsageError(f"the router refused this worker: {error}") from None
            if self._serves_published and join.published_version is None:
                return False
            self.model, self._serves_published = (
                self.model or join,
                join.published_version is not None,
            )
            self._workers[connection] = WorkerState(join, join.role, connection)
            if self._is_paused:
                self._send_pause(connection)
        connection.limit_silence(self._settings.heartbeat_timeout_s)
        return True

    def on_disconnect(self, connection: rpc.Connection) -> None:
        with self._lock:
            if worker := self._workers.pop(connection, None):
                self.statistics.lost_workers += 1
                if worker.role != LEAVING:
                    self._lost.append((worker.join.name, worker.role))
                self._restart_requests_of(worker)

    def check(self, rebalances: bool) -> None:
        """Start requests that lack a worker, time out stalled ones, and move running ones."""
        with self._lock:
            now, timeout_s, decoders = running_s(), self._settings.timeout_s, self._decoders()
            moves.consolidate(self._states, decoders)
            for connection, worker in list(self._workers.items()):
                if worker.role == LEAVING and moves.drain(worker, self._states, decoders):
                    del self._workers[connection]
                    connection.notify(messages.Leave())
            runs_suspect = any(state.is_suspect and state.decoder for state in self._states)
            for request, state in list(self._requests.items()):
                if now > state.progressed_at + timeout_s and not self._is_paused:
                    late = WaitTimeoutError(f"no token arrived for {timeout_s:g} s")
                    self._end(request, "error", late)
                elif state.decoder is None and state.is_suspect and runs_suspect:
                    state.progressed_at = now
                elif state.decoder is None:
                    self._start(state)
                    runs_suspect |= state.is_suspect and state.decoder is not None
            if rebalances:
                moves.rebalance(self._states, decoders)

    def _restart_requests_of(self, worker: WorkerState) -> None:
        effect = "go to the others" if self._workers else "wait for another"
        _log.warning("hixl: worker %r is lost; its requests %s", worker.join.name, effect)
        for request, state in list(self._requests.items()):
            if worker in (state.decoder, state.source):
                state.on_worker_lost()
                if state.num_losses > _MAX_LOSSES:
                    error = PeerLostError(f"{state.num_losses} workers died with this request")
                    self._end(request, "error", error)
