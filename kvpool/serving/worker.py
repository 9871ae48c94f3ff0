"""A worker: one process with a model and a KV cache, which runs the jobs of a router."""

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
from kvpool.paged.spec import encode_spec
from kvpool.pool.client import connect
from kvpool.serving import messages
from kvpool.serving.messages import Abort, Decode, Expect, Leave, Migrate, Prefill
from kvpool.serving.model import Model
from kvpool.serving.prefixes import PrefixCache
from kvpool.serving.scheduler import Scheduler, Task

DEFAULT_CACHE_BYTES = 256 * MiB
_STATUS_PERIOD_S = 0.5
_IDLE_S = 0.1
_JOIN_TIMEOUT_S = 10.0
_POOL_TIMEOUT_S = 5.0

_log = logging.getLogger("hixl")


class Worker:
    """Runs a model for a `Router`. Create it in a process of its own, and call `run`.

    Args:
        model: The model, such as one from `load_model`.
        role: "prefill", "decode" or "both".
        name: A name that no other worker of the router has. By default `HOSTNAME/PID`.
        pool: The address of a pool on this host. Without one, no prefix is reused.
        cache_bytes: The size of its KV cache.
        listen: The `HOST` at which workers on other hosts can reach it. It uses free ports.
        lease_s: As for `Courier`: how many seconds a hand-over waits for a silent peer.

    Attributes:
        name: The worker's name.

    Raises:
        UsageError: `cache_bytes` is less than one block.
        DeviceMemoryError: The device has too little free memory for the cache.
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
        # The router's messages in order, and at last its connection, when that has ended.
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._claims: WeakValueDictionary[int, Claim] = WeakValueDictionary()  # by job

    def run(self, router: bytes | str) -> None:
        """Join a router and run its jobs, until it closes or dismisses this worker.

        Args:
            router: The router's `descriptor`, or its `address`, which needs the shared secret.

        Raises:
            UsageError: The router refused this worker's name, role, model, weights or cache size.
            PeerLostError: The router has died, or no pool is running at `pool`.
            WaitTimeoutError: The router did not reply to the request to join within 10 seconds.
        """
        with ExitStack() as stack:
            pool = self._pool and stack.enter_context(
                connect(self._pool, timeout_s=_POOL_TIMEOUT_S)
            )
            self._prefixes = PrefixCache(self._cache, pool or None, self._model.weight_version)
            self._courier = stack.enter_context(
                Courier(self._cache, lease_s=self._lease_s, listen=self._listen)
            )
            handlers: rpc.Handlers = {
                **dict.fromkeys((Prefill, Decode, Expect), self._on_job),
                **dict.fromkeys((Migrate, Leave), lambda _, message: self._inbox.put(message)),
                Abort: self._on_abort,
            }
            endpoint = stack.enter_context(rpc.Endpoint("router", handlers, self._inbox.put))
            self._router = endpoint.connect(router, "the router")
            self._join()
            endpoint.every(_STATUS_PERIOD_S, self._send_status)
            scheduler = Scheduler(
                self._model,
                self._courier,
                self._prefixes,
                self._router.notify,
                lambda: self._inbox.put(None),
            )
            self._serve(scheduler)

    def _join(self) -> None:
        model, cache = self._model, self._cache
        capacity = cache.num_blocks * cache.spec.block_size
        join = messages.Join(
            self.name,
            self._role,
            os.getpid(),
            encode_spec(cache.spec),
            str(model.weight_version),
            int(model.vocab_size),
            min(int(model.max_tokens), capacity, messages.MAX_TOKENS),
            tuple(map(int, model.stop_tokens)),
        )
        self._router.call(join, _JOIN_TIMEOUT_S)

    def _serve(self, scheduler: Scheduler) -> None:
        is_leaving = is_busy = False
        while not (is_leaving and scheduler.is_empty):
            for message in self._take_messages(0 if is_busy else _IDLE_S):
                match message:
                    case Task():
                        scheduler.add(message)
                    case Abort(job_id):
                        scheduler.abort(job_id)
                    case Migrate(job_id):
                        scheduler.migrate(job_id)
                    case Leave():
                        is_leaving = True
                    case rpc.Connection(failure=rpc.SilenceError() as silence):
                        # The router has given this worker's requests to others.
                        _log.warning("hixl: %s", silence)
                        return
                    case rpc.Connection() if is_leaving:
                        return
                    case rpc.Connection():
                        raise PeerLostError("the router has closed or died")
            is_busy = scheduler.advance()

    def _take_messages(self, timeout_s: float) -> list[Any]:
        try:
            first = self._inbox.get(timeout=timeout_s)
        except queue.Empty:
            return []
        return [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]

    def _on_job(self, router: rpc.Connection, message: Prefill | Decode | Expect) -> None:
        """Claim the ticket at once, so that its lease cannot expire while the model is busy."""
        task = Task(message.job, type(message))
        try:
            if not isinstance(message, Expect) and message.ticket:
                task.claim = self._claims[message.job.id] = self._courier.claim(message.ticket)
        except HixlError as error:
            _log.warning("hixl: a hand-over was refused, so the KV will be recomputed: %s", error)
            if task.kind is Prefill:
                return
        self._inbox.put(task)

    def _on_abort(self, router: rpc.Connection, message: Abort) -> rpc.Blocking | None:
        self._inbox.put(message)
        if claim := self._claims.get(message.id):  # the scheduler may be waiting for it
            return rpc.Blocking(lambda: claim.abort("the router aborted its job"))
        return None

    def _send_status(self) -> None:
        self._router.notify(messages.Status(self._prefixes.num_used))
