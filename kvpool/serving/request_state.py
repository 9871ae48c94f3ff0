"""One request's way through the workers. The router holds its lock for every call."""

import itertools
import time
from collections.abc import Callable

from msgspec.structs import replace

from hixl import rpc
from hixl.errors import HixlError
from kvpool.serving.messages import Abort, Decode, Expect, Job, Prefill, Report, Yield
from kvpool.serving.placement import Member
from kvpool.serving.request import Request

_job_ids = itertools.count(1)


class RequestState:
    """Each start and each move is a new job, so whatever is said about an old one is ignored."""

    def __init__(self, request: Request, job: Job, keys: list[bytes]) -> None:
        self.request, self.keys = request, keys
        self.job_id = self.num_restarts = self.queued_blocks = 0
        self.decoder: Member | None = None  # none while it waits for a worker
        self.source: Member | None = None  # whose KV it is waiting for
        self.progressed_at = time.monotonic()
        self._template = job
        self._orders: list[tuple[Member, int]] = []  # that may still hold blocks
        self._on_offer: Callable[[bytes], None] | None = None

    def start(self, decoder: Member, prefiller: Member | None, pushes: bool) -> None:
        job = self._next_job()
        self._go_to(decoder, prefiller)
        if prefiller is None:
            self._order(decoder, Decode(job, b""))
        elif pushes:
            self._on_offer = lambda ticket: self._order(prefiller, Prefill(job, ticket))
            self._order(decoder, Expect(job))
        else:
            self._on_offer = lambda ticket: self._order(decoder, Decode(job, ticket))
            self._order(prefiller, Prefill(job, b""))

    @property
    def is_movable(self) -> bool:
        return self.decoder is not None and self.source is None

    def move(self, destination: Member) -> None:
        """The old worker's last tokens arrive before its offer, so the new job has them all."""
        assert self.decoder is not None

        def go_on(ticket: bytes) -> None:
            self.request.num_moves += 1
            self._order(destination, Decode(self._next_job(), ticket))

        self._on_offer = go_on
        self.decoder.connection.notify(Yield(self.job_id))
        self._go_to(destination, self.decoder)

    def hear_offer(self, ticket: bytes) -> None:
        on_offer, self._on_offer = self._on_offer, None
        if on_offer is not None:
            on_offer(ticket)

    def hear_report(self, report: Report) -> None:
        request = self.request
        if not request.tokens:
            request.cached_tokens = max(request.cached_tokens, report.cached_tokens)
        request.moved_bytes += report.moved_bytes
        request.num_recomputations += report.recomputations

    def hear_token(self, token: int) -> str | None:
        """Returns why the request has ended, if it has."""
        if self._on_offer is None:
            self.source, self.queued_blocks, self._orders = None, 0, self._orders[-2:]
        self.progressed_at = time.monotonic()
        self.request._add(token)
        if token in self._template.stop_tokens:
            return "stop"
        return "length" if len(self.request.tokens) == self._template.num_wanted else None

    def withdraw(self) -> None:
        """Have every worker drop what it has of this request."""
        for member, job_id in self._orders:
            member.connection.notify(Abort(job_id))
        self._orders, self._on_offer, self.job_id, self.queued_blocks = [], None, 0, 0
        self.decoder = self.source = None

    def end(self, reason: str, error: HixlError | None = None) -> None:
        self.withdraw()
        self.request._end(reason, error)

    def _next_job(self) -> Job:
        self.job_id, answer = next(_job_ids), self.request.tokens
        tokens = (*self.request.prompt, *answer)
        num_wanted = self._template.num_wanted - len(answer)
        return replace(self._template, id=self.job_id, tokens=tokens, num_wanted=num_wanted)

    def _go_to(self, decoder: Member, source: Member | None) -> None:
        self.decoder, self.source, self.request.worker = decoder, source, decoder.join.name

    def _order(self, member: Member, order: rpc.Message) -> None:
        self._orders.append((member, self.job_id))
        member.connection.notify(order)
