"""A worker: one process with a model and a cache, which does what its router says."""

import logging
import os
import queue
import socket
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

from hixl import rpc
from hixl.base.units import MiB
from hixl.errors import HixlError, PeerLostError, UsageError
from kvpool.handover.claim import Claim
from kvpool.handover.courier import Courier
from kvpool.paged.cache import PagedCache
from kvpool.pool.client import connect
from kvpool.serving import messages
from kvpool.serving.messages import Abort, Decode, Expect, Leave, Prefill, Yield
from kvpool.serving.model import Model
from kvpool.serving.prefixes import Prefixes
from kvpool.serving.scheduler import Scheduler, Task

DEFAULT_CACHE_BYTES = 256 * MiB
_STATUS_PERIOD_S = 0.5
_IDLE_S = 0.1
_JOIN_TIMEOUT_S = 10.0
_POOL_TIMEOUT_S = 5.0

_log = logging.getLogger("hixl")


class Worker:
    """`role` is "prefill", "decode" or "both". With `pool`, an address, it reuses prefixes.

    `listen` is the HOST at which other hosts can reach it.
    """

    def __init__(
        self,
        model: Model,
        role: str = "both",
        *,
        name: str | None = None,
        pool: str | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        listen: str | None = None,
        lease_s: float = 10.0,
    ) -> None:
        if cache_bytes < model.spec.block_bytes:
            block = f"one block of this model, {model.spec.block_bytes} bytes"
            raise UsageError(f"a worker's cache of {cache_bytes} bytes is smaller than {block}")
        self.name = name or f"{socket.gethostname()}/{os.getpid()}"
        self._model, self._role, self._pool = model, role, pool
        self._cache = PagedCache(model.spec, cache_bytes // model.spec.block_bytes)
        self._listen, self._lease_s = listen and f"{listen}:0", lease_s
        self._orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._claims: WeakValueDictionary[int, Claim] = WeakValueDictionary()  # by job

    def run(self, router: bytes | str) -> None:
        """Work for the router with that `descriptor` or `address`, until it says to leave.

        Raises `PeerLostError` if the router dies.
        """
        with ExitStack() as stack:
            pool = self._pool and stack.enter_context(
                connect(self._pool, timeout_s=_POOL_TIMEOUT_S)
            )
            self._prefixes = Prefixes(self._cache, pool or None, self._model.weight_version)
            self._courier = stack.enter_context(
                Courier(self._cache, lease_s=self._lease_s, listen=self._listen)
            )
            handlers: rpc.Handlers = {
                **dict.fromkeys((Prefill, Decode, Expect), self._on_job),
                **dict.fromkeys((Yield, Leave), lambda _, order: self._orders.put(order)),
                Abort: self._on_abort,
            }
            endpoint = stack.enter_context(rpc.Endpoint("router", handlers))
            self._router = endpoint.connect(router, "the router")
            self._join()
            endpoint.every(_STATUS_PERIOD_S, self._send_status)
            scheduler = Scheduler(
                self._model,
                self._courier,
                self._prefixes,
                self._router.notify,
                lambda: self._orders.put(None),
            )
            self._serve(scheduler)

    def _join(self) -> None:
        model, cache = self._model, self._cache
        room = cache.num_blocks * cache.spec.block_size
        join = messages.Join(
            self.name,
            self._role,
            os.getpid(),
            cache.spec._encode(),
            str(model.weight_version),
            int(model.vocab_size),
            min(int(model.max_tokens), room, messages.MAX_TOKENS),
            tuple(map(int, model.stop_tokens)),
        )
        self._router.call(join, _JOIN_TIMEOUT_S)

    def _serve(self, scheduler: Scheduler) -> None:
        is_leaving = is_busy = False
        while not (is_leaving and scheduler.is_empty):
            for order in self._take_orders(0 if is_busy else _IDLE_S):
                match order:
                    case Task():
                        scheduler.add(order)
                    case Abort(job_id):
                        scheduler.abort(job_id)
                    case Yield(job_id):
                        scheduler.give_away(job_id)
                    case Leave():
                        is_leaving = True
            if (failure := self._router.failure) and self._orders.empty():
                if isinstance(failure, rpc.SilenceError):  # its requests have gone to other workers
                    _log.warning("hixl: %s", failure)
                elif not is_leaving:
                    raise PeerLostError("the router has closed or died")
                return
            is_busy = scheduler.advance()

    def _take_orders(self, timeout_s: float) -> list[Any]:
        try:
            first = self._orders.get(timeout=timeout_s)
        except queue.Empty:
            return []
        return [first, *(self._orders.get() for _ in range(self._orders.qsize()))]

    def _on_job(self, router: rpc.Connection, order: Prefill | Decode | Expect) -> None:
        """The ticket is claimed at once, so that its lease lasts however busy the model is."""
        task = Task(order.job, type(order))
        try:
            if not isinstance(order, Expect) and order.ticket:
                task.claim = self._claims[order.job.id] = self._courier.claim(order.ticket)
        except HixlError as error:
            _log.warning("hixl: a hand-over was refused, so the KV will be recomputed: %s", error)
            if task.kind is Prefill:
                return
        self._orders.put(task)

    def _on_abort(self, router: rpc.Connection, order: Abort) -> rpc.Blocking | None:
        self._orders.put(order)
        if claim := self._claims.get(order.id):  # the scheduler may be waiting for it
            return rpc.Blocking(lambda: claim.abort("its job was withdrawn"))
        return None

    def _send_status(self) -> None:
        self._router.notify(messages.Status(self._prefixes.num_used))
