"""The router: it knows every request's tokens, so the loss of a worker costs only time."""

import logging
import math
import secrets
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hixl import rpc
from hixl._native import CHECK_INTERVAL_S
from hixl.base.closable import Closable
from hixl.base.settings import Settings
from hixl.errors import (
    AbortedError,
    HixlError,
    PeerLostError,
    QueueFullError,
    UsageError,
    WaitTimeoutError,
)
from hixl.transport.addresses import listen_address
from kvpool.keys import as_tokens, prefix_keys
from kvpool.paged.spec import CacheSpec, check_compatible
from kvpool.serving import messages, placement
from kvpool.serving.messages import Job, Join
from kvpool.serving.placement import LEAVING, ROLES, Member
from kvpool.serving.request import Request
from kvpool.serving.request_state import RequestState

_MAX_RESTARTS = 5  # a request that outlives so many workers may be what kills them

_log = logging.getLogger("hixl")


class WorkerInfo(NamedTuple):
    name: str
    role: str
    pid: int
    num_requests: int  # that it decodes, or is about to
    used_blocks: int  # as of its last report


class Router(Closable):
    """Takes requests, and has the workers that join it answer them. Safe from any thread.

    `hand_over` is "pull", or "push", which moves each layer while the next is computed. With
    `rebalance`, running requests move to keep the decoders even. `listen` is a `HOST:PORT`.
    """

    def __init__(
        self,
        *,
        hand_over: str = "pull",
        rebalance: bool = False,
        max_requests: int = 1024,
        listen: str | None = None,
    ) -> None:
        self.hand_over, self.rebalance, self.max_requests = hand_over, rebalance, max_requests
        self._settings = Settings.from_environment()
        self._members: dict[rpc.Connection, Member] = {}
        self._journeys: dict[Request, RequestState] = {}
        self._model: Join | None = None  # as the first worker described it
        self._lock, self._closed = threading.RLock(), False
        updates = messages.Tokens, messages.Offered, messages.Report, messages.Failed
        handlers: rpc.Handlers = {
            Join: self._join,
            messages.Status: self._on_status,
            **dict.fromkeys(updates, self._on_update),
        }
        address = listen_address(listen, self._settings)
        self._endpoint = rpc.Endpoint("router", handlers, self._on_disconnect)
        try:
            self._endpoint.listen_tcp(address, needs_secret=listen is not None)
        except BaseException:
            self._endpoint.close()
            raise
        self.descriptor, self.address = self._endpoint.descriptor, str(self._endpoint.address)
        self._endpoint.every(CHECK_INTERVAL_S, self._check)

    @property
    def hand_over(self) -> str:
        return self._hand_over

    @hand_over.setter
    def hand_over(self, way: str) -> None:
        if way not in ("pull", "push"):
            raise UsageError(f"hand_over is {way!r}, but must be 'pull' or 'push'")
        self._hand_over = way

    @property
    def max_tokens(self) -> int:
        """Of a prompt and its answer together: what the model and the workers' caches allow."""
        return self._described().max_tokens

    def submit(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: Sequence[int] | None = None,
        salt: str = "",
        worker: str | None = None,
    ) -> Request:
        """Generate up to `max_tokens`, by default greedily and until the model's own stop token.

        Only requests with the same `salt` share prefixes. `worker` names the one to decode it.
        """
        model, tokens = self._described(), as_tokens(prompt).tolist()
        if not tokens:
            raise UsageError("the prompt is empty: it needs at least one token")
        if max(tokens) >= model.vocab_size:
            raise UsageError(
                f"the prompt has token {max(tokens)}; all are below {model.vocab_size}"
            )
        if not isinstance(max_tokens, int) or max_tokens < 1:
            raise UsageError(f"max_tokens must be at least 1, not {max_tokens!r}")
        if len(tokens) + max_tokens > self.max_tokens:
            asked = f"{len(tokens)} tokens of prompt and {max_tokens} of answer"
            raise UsageError(f"{asked} exceed the maximum context length of {self.max_tokens}")
        if not (0 <= temperature < math.inf and 0 < top_p <= 1):
            raise UsageError("temperature must not be negative, and top_p must lie in (0, 1]")
        stops = model.stop_tokens if stop_tokens is None else tuple(as_tokens(stop_tokens).tolist())
        if len(stops) > 256 or len(salt := str(salt)) > 256:
            raise UsageError("there may be 256 stop tokens, and 256 characters of salt")
        seed = secrets.randbits(63) if seed is None else int(seed) % 2**63
        job = Job(0, (), max_tokens, stops, float(temperature), float(top_p), seed, ascii(salt))
        keys = prefix_keys(tokens[:-1], CacheSpec._decode(model.spec), salt=job.salt)

        with self._lock:
            if self._closed:
                raise UsageError("the router is closed")
            if len(self._journeys) >= self.max_requests:
                raise QueueFullError(f"{len(self._journeys)} requests are already under way")
            decoder = None if worker is None else self._member(worker)
            request = Request(tokens, lambda it: self._end(it, "cancelled"))
            self._journeys[request] = journey = RequestState(request, job, keys)
            self._start(journey, decoder)
        return request

    def workers(self) -> list[WorkerInfo]:
        with self._lock:
            loads = self._loads()
            return [
                WorkerInfo(m.join.name, m.role, m.join.pid, loads[m], m.used_blocks)
                for m in self._members.values()
            ]

    def set_role(self, worker: str, role: str) -> None:
        """It finishes what it has, and gets new work by its new role."""
        if role not in ROLES:
            raise UsageError(f"role is {role!r}, but must be one of {', '.join(ROLES)}")
        with self._lock:
            self._member(worker).role = role

    def dismiss(self, worker: str) -> None:
        """Its running requests move to the others, and then it exits."""
        with self._lock:
            self._member(worker).role = LEAVING

    def move(self, request: Request, worker: str) -> bool:
        """Start moving a request and its KV. False if it has ended, or is between workers."""
        with self._lock:
            journey, destination = self._journeys.get(request), self._member(worker)
            if journey is None or not journey.is_movable or journey.decoder is destination:
                return False
            journey.move(destination)
            return True

    def close(self) -> None:
        """Fail the requests that are under way, and send the workers home. Twice is harmless."""
        if self._endpoint.is_closed:  # as it is in a forked child
            return
        with self._lock:
            self._closed = True
            for request in list(self._journeys):
                self._end(request, "error", AbortedError("the router was closed"))
            while self._members:
                self._members.popitem()[0].notify(messages.Leave())
        self._endpoint.close()

    def _described(self) -> Join:
        if self._model is None:
            raise UsageError("no worker has joined this router yet")
        return self._model

    def _member(self, name: str) -> Member:
        staying = {m.join.name: m for m in self._members.values() if m.role != LEAVING}
        if name not in staying:
            raise UsageError(f"no worker has the name {name!r}; these do: {', '.join(staying)}")
        return staying[name]

    def _loads(self) -> Counter[Member | None]:
        return Counter(journey.decoder for journey in self._journeys.values())

    def _start(self, journey: RequestState, decoder: Member | None = None) -> None:
        if not (decoders := placement.decoders(self._members.values())):
            return
        loads, queued = self._loads(), Counter[Member | None]()
        for other in self._journeys.values():
            queued[other.source or other.decoder] += other.queued_blocks
        decoder = decoder or min(decoders, key=lambda m: (loads[m], m.num_lacking(journey.keys)))
        prefillers = [m for m in self._members.values() if m.role == "prefill" and m is not decoder]
        prefiller = None
        if decoder.role == "decode" and len(journey.request.prompt) > 1:
            prefiller = placement.choose_prefiller(prefillers, journey.keys, queued)
        journey.queued_blocks = 1 + (prefiller or decoder).num_lacking(journey.keys)
        (prefiller or decoder).remember(journey.keys)
        journey.start(decoder, prefiller, self.hand_over == "push")

    def _end(self, request: Request, reason: str, error: HixlError | None = None) -> None:
        with self._lock:
            if journey := self._journeys.pop(request, None):
                journey.end(reason, error)

    def _on_update(self, connection: rpc.Connection, message: rpc.Message) -> None:
        with self._lock:
            if (member := self._members.get(connection)) is None:  # it has been dismissed
                return
            jobs = {journey.job_id: journey for journey in self._journeys.values()}
            match message:
                case messages.Tokens(ids, tokens):
                    for job_id, token in zip(ids, tokens, strict=True):
                        if (journey := jobs.get(job_id)) and (reason := journey.hear_token(token)):
                            self._end(journey.request, reason)
                case messages.Offered(job_id, ticket) if job_id in jobs:
                    jobs[job_id].hear_offer(ticket)
                case messages.Report(job_id) if job_id in jobs:
                    jobs[job_id].hear_report(message)
                case messages.Failed(job_id, cause) if job_id in jobs:
                    error = HixlError(f"the model failed on worker {member.join.name!r}: {cause}")
                    self._end(jobs[job_id].request, "error", error)

    def _on_status(self, connection: rpc.Connection, status: messages.Status) -> None:
        if member := self._members.get(connection):
            member.used_blocks = status.used_blocks

    def _join(self, connection: rpc.Connection, join: Join) -> None:
        with self._lock:
            try:
                self._check_can_join(join)
            except UsageError as error:
                raise UsageError(f"the router refused this worker: {error}") from None
            self._model = self._model or join
            self._members[connection] = Member(join, join.role, connection)
        connection.limit_silence(self._settings.heartbeat_timeout_s)

    def _check_can_join(self, join: Join) -> None:
        first = self._model or join
        if self._closed:
            raise UsageError("it is closed")
        if join.role not in ROLES:
            raise UsageError(f"a role is one of {', '.join(ROLES)}")
        if any(member.join.name == join.name for member in self._members.values()):
            raise UsageError(f"it has a worker named {join.name!r}")
        check_compatible(CacheSpec._decode(join.spec), CacheSpec._decode(first.spec))
        if join.weight_version != first.weight_version:
            raise UsageError(
                f"it serves weights {first.weight_version!r}, not {join.weight_version!r}"
            )
        if join.max_tokens < first.max_tokens:
            raise UsageError(f"its cache must hold {first.max_tokens} tokens, as the others' do")

    def _on_disconnect(self, connection: rpc.Connection) -> None:
        with self._lock:
            if member := self._members.pop(connection, None):
                self._lose(member)

    def _check(self) -> None:
        """Start requests that lack a worker, time out stalled ones, and move running ones."""
        with self._lock:
            now, timeout_s = time.monotonic(), self._settings.timeout_s
            for connection, member in list(self._members.items()):
                if member.role == LEAVING and self._drain(member):
                    del self._members[connection]
                    connection.notify(messages.Leave())
            for request, journey in list(self._journeys.items()):
                if now > journey.progressed_at + timeout_s:
                    late = WaitTimeoutError(f"no token came for {timeout_s:g} s")
                    self._end(request, "error", late)
                elif journey.decoder is None:
                    self._start(journey)
            while self.rebalance and self._even_out():
                pass

    def _lose(self, member: Member) -> None:
        fate = "go to the others" if self._members else "time out unless another is started"
        _log.warning("hixl: worker %r is lost; its requests %s", member.join.name, fate)
        for request, journey in list(self._journeys.items()):
            if member in (journey.decoder, journey.source):
                journey.withdraw()
                journey.num_restarts += 1
                request.num_recomputations += 1
                if journey.num_restarts > _MAX_RESTARTS:
                    error = PeerLostError(f"{journey.num_restarts} workers died with this request")
                    self._end(request, "error", error)

    def _drain(self, member: Member) -> bool:
        """Returns whether nothing is left on it."""
        others = placement.decoders(self._members.values())
        involved = [j for j in self._journeys.values() if member in (j.decoder, j.source)]
        for journey in involved:
            if journey.is_movable and others:
                journey.move(min(others, key=self._loads().__getitem__))
        return not involved

    def _even_out(self) -> bool:
        """Moves the request with the least KV. Returns whether there was one to move."""
        loads = self._loads()
        decoders = placement.decoders(self._members.values())
        if (move := placement.choose_move({m: loads[m] for m in decoders})) is None:
            return False
        fullest, emptiest = move
        movable = [j for j in self._journeys.values() if j.decoder is fullest and j.is_movable]
        if movable:
            min(movable, key=lambda j: len(j.request.prompt) + len(j.request.tokens)).move(emptiest)
        return bool(movable)
