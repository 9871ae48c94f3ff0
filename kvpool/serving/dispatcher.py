"""The inside of a router: its workers, its running requests, and which worker runs which.

It knows every request's tokens, so the requests of a lost worker can be recomputed on another.
"""

import logging
from collections import Counter

from hixl import rpc
from hixl.base.clock import running_s
from hixl.base.locks import new_lock, signal_safe
from hixl.base.settings import Settings
from hixl.errors import (
    AbortedError,
    HixlError,
    PeerLostError,
    QueueFullError,
    UsageError,
    WaitTimeoutError,
)
from kvpool.paged.spec import check_compatible, decode_spec
from kvpool.serving import messages, placement
from kvpool.serving.answer import Answer
from kvpool.serving.messages import Job, Join
from kvpool.serving.placement import LEAVING, ROLES, WorkerState
from kvpool.serving.request import Request
from kvpool.serving.request_state import RequestState

_MAX_RESTARTS = 5  # if more workers die with one request, that request may be the cause

_log = logging.getLogger("hixl")


class Dispatcher:
    """Thread-safe. The handlers, `on_disconnect` and `check` run on the RPC reactor's thread."""

    def __init__(self, settings: Settings) -> None:
        self.hand_over = "pull"
        self.model: Join | None = None  # as the first worker described it
        self._settings = settings
        self._workers: dict[rpc.Connection, WorkerState] = {}
        self._requests: dict[Request, RequestState] = {}
        self._lock, self._closed = new_lock(), False
        updates = messages.Tokens, messages.Leased, messages.Report, messages.Failed
        self.handlers: rpc.Handlers = {
            Join: self._join,
            messages.Status: self._on_status,
            **dict.fromkeys(updates, self._on_update),
        }

    def submit(
        self, prompt: list[int], job: Job, keys: list[bytes], worker: str | None, max_requests: int
    ) -> Request:
        with self._lock:
            if self._closed:
                raise UsageError("the router is closed")
            if len(self._requests) >= max_requests:
                raise QueueFullError(f"{len(self._requests)} requests are already running")
            decoder = None if worker is None else self._find_worker(worker)
            answer = Answer(lambda: self._cancel(request))
            request: Request = Request(prompt, answer)
            self._requests[request] = state = RequestState(request, answer, job, keys)
            self._start(state, decoder)
        return request

    def workers(self) -> list[tuple[WorkerState, int]]:
        """Return each worker, with the number of requests that it decodes."""
        with self._lock:
            loads = self._loads()
            return [(worker, loads[worker]) for worker in self._workers.values()]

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

    def _loads(self) -> Counter[WorkerState | None]:
        return Counter(state.decoder for state in self._requests.values())

    def _start(self, state: RequestState, decoder: WorkerState | None = None) -> None:
        if not (decoders := placement.decoders(self._workers.values())):
            return
        loads, queued = self._loads(), Counter[WorkerState | None]()
        for other in self._requests.values():
            queued[other.source or other.decoder] += other.queued_blocks
        decoder = decoder or min(
            decoders, key=lambda each: (loads[each], each.num_missing(state.keys))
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

    def _on_update(self, connection: rpc.Connection, message: rpc.Message) -> None:
        with self._lock:
            if (worker := self._workers.get(connection)) is None:  # it has been dismissed
                return
            jobs = {state.job_id: state for state in self._requests.values()}
            match message:
                case messages.Tokens(ids, tokens):
                    for job_id, token in zip(ids, tokens, strict=True):
                        if (state := jobs.get(job_id)) and (reason := state.on_token(token)):
                            self._end(state.request, reason)
                case messages.Leased(job_id, ticket) if job_id in jobs:
                    jobs[job_id].on_leased(ticket)
                case messages.Report(job_id) if job_id in jobs:
                    jobs[job_id].on_report(message)
                case messages.Failed(job_id, cause) if job_id in jobs:
                    error = HixlError(f"the model failed on worker {worker.join.name!r}: {cause}")
                    self._end(jobs[job_id].request, "error", error)

    def _on_status(self, connection: rpc.Connection, status: messages.Status) -> None:
        if worker := self._workers.get(connection):
            worker.used_blocks = status.used_blocks

    def _join(self, connection: rpc.Connection, join: Join) -> None:
        with self._lock:
            try:
                self._check_can_join(join)
            except UsageError as error:
                raise UsageError(f"the router refused this worker: {error}") from None
            self.model = self.model or join
            self._workers[connection] = WorkerState(join, join.role, connection)
        connection.limit_silence(self._settings.heartbeat_timeout_s)

    def _check_can_join(self, join: Join) -> None:
        first = self.model or join
        if self._closed:
            raise UsageError("it is closed")
        if join.role not in ROLES:
            raise UsageError(f"the role must be one of {', '.join(ROLES)}")
        if any(worker.join.name == join.name for worker in self._workers.values()):
            raise UsageError(f"it already has a worker named {join.name!r}")
        check_compatible(decode_spec(join.spec), decode_spec(first.spec))
        if join.weight_version != first.weight_version:
            raise UsageError(
                f"it serves weights {first.weight_version!r}, not {join.weight_version!r}"
            )
        if join.max_tokens < first.max_tokens:
            raise UsageError(f"its cache must hold {first.max_tokens} tokens, as the others' do")

    def on_disconnect(self, connection: rpc.Connection) -> None:
        with self._lock:
            if worker := self._workers.pop(connection, None):
                self._restart_requests_of(worker)

    def check(self, rebalances: bool) -> None:
        """Start requests that lack a worker, time out stalled ones, and move running ones."""
        with self._lock:
            now, timeout_s = running_s(), self._settings.timeout_s
            for connection, worker in list(self._workers.items()):
                if worker.role == LEAVING and self._drain(worker):
                    del self._workers[connection]
                    connection.notify(messages.Leave())
            for request, state in list(self._requests.items()):
                if now > state.progressed_at + timeout_s:
                    late = WaitTimeoutError(f"no token arrived for {timeout_s:g} s")
                    self._end(request, "error", late)
                elif state.decoder is None:
                    self._start(state)
            while rebalances and self._rebalance_one():
                pass

    def _restart_requests_of(self, worker: WorkerState) -> None:
        effect = "go to the others" if self._workers else "time out unless another is started"
        _log.warning("hixl: worker %r is lost; its requests %s", worker.join.name, effect)
        for request, state in list(self._requests.items()):
            if worker in (state.decoder, state.source):
                state.abort_jobs()
                state.num_restarts += 1
                request.num_recomputations += 1
                if state.num_restarts > _MAX_RESTARTS:
                    error = PeerLostError(f"{state.num_restarts} workers died with this request")
                    self._end(request, "error", error)

    def _drain(self, worker: WorkerState) -> bool:
        """Start moving requests off a dismissed worker. Returns whether it has none left."""
        others = placement.decoders(self._workers.values())
        involved = [it for it in self._requests.values() if worker in (it.decoder, it.source)]
        for state in involved:
            if state.is_movable and others:
                state.move(min(others, key=self._loads().__getitem__))
        return not involved

    def _rebalance_one(self) -> bool:
        """Move the shortest request off the busiest decoder. Returns whether one was moved."""
        loads = self._loads()
        decoders = placement.decoders(self._workers.values())
        if (move := placement.choose_move({each: loads[each] for each in decoders})) is None:
            return False
        busiest, idlest = move
        movable = [it for it in self._requests.values() if it.decoder is busiest and it.is_movable]
        if movable:
            shortest = min(movable, key=lambda it: len(it.request.prompt) + len(it.request.tokens))
            shortest.move(idlest)
        return bool(movable)
