"""A worker: one process with a model and a KV cache, which runs the jobs of a router."""

import logging
import os
import socket
from contextlib import ExitStack, closing

from hixl import rpc
from hixl.base.units import MiB
from hixl.errors import PeerLostError, UsageError
from kvpool.handover.courier import Courier
from kvpool.paged.cache import PagedCache
from kvpool.paged.spec import encode_spec
from kvpool.pool.client import connect
from kvpool.serving import messages
from kvpool.serving.model import Model
from kvpool.serving.steps import StepLoop
from kvpool.serving.updates import WeightUpdates

DEFAULT_CACHE_BYTES = 256 * MiB
DEFAULT_CHUNK_TOKENS = 256
_STATUS_PERIOD_S = 0.5
_JOIN_TIMEOUT_S = _WEIGHTS_TIMEOUT_S = 10.0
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
        chunk_tokens: The most prompt tokens that one step computes. A smaller number shortens the
            pauses of running answers, and a larger one computes prompts more efficiently.
        weights: The name of a `hixl.weights.Publisher` on this host. The worker loads each of its
            versions between two steps, and acknowledges it under its own `name`. It then computes
            the KV of its running requests again, except of those with `keep_stale_kv`.

    Attributes:
        name: The worker's name.

    Raises:
        UsageError: `cache_bytes` is less than one block, or `chunk_tokens` is below 1.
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
        chunk_tokens: int = DEFAULT_CHUNK_TOKENS,
        weights: str | None = None,
    ) -> None:
        if cache_bytes < model.spec.block_bytes:
            block = f"one block of this model, {model.spec.block_bytes} bytes"
            raise UsageError(f"a worker's cache of {cache_bytes} bytes is smaller than {block}")
        if not isinstance(chunk_tokens, int) or chunk_tokens < 1:
            raise UsageError(f"chunk_tokens must be at least 1, not {chunk_tokens!r}")
        self.name = name or f"{socket.gethostname()}/{os.getpid()}"
        self._model, self._role, self._pool = model, role, pool
        self._cache = PagedCache(model.spec, cache_bytes // model.spec.block_bytes)
        self._listen, self._lease_s = listen and f"{listen}:0", lease_s
        self._chunk_tokens, self._weights = chunk_tokens, weights

    def run(self, router: bytes | str) -> None:
        """Join a router and run its jobs, until it closes or dismisses this worker.

        Args:
            router: The router's `descriptor`, or its `address`, which needs the shared secret.

        Raises:
            UsageError: The router refused this worker's name, role, model, weights or cache size,
                or the published weights that the router serves are missing or do not fit.
            PeerLostError: The router has died, or no pool is running at `pool`.
            WaitTimeoutError: The router did not reply to the request to join within 10 seconds.
        """
        with ExitStack() as stack:
            updates = self._follow_publisher(stack)
            loop = self._create_loop(stack, updates)
            self._is_leaving = self._is_disconnected = False
            handlers = {**loop.handlers, messages.Leave: lambda *_: loop.call_soon(self._leave)}
            endpoint = stack.enter_context(
                rpc.Endpoint("router", handlers, lambda _: loop.call_soon(self._on_disconnect))
            )
            self._router = endpoint.connect(router, "the router")
            while not self._join(updates):
                if updates is None or not updates.load_first(_WEIGHTS_TIMEOUT_S):
                    missing = f"this host has no version of {self._weights!r}"
                    raise UsageError(f"the router serves published weights, but {missing}")
            endpoint.every(_STATUS_PERIOD_S, lambda: self._notify(loop.status()))
            while not (self._is_disconnected or (self._is_leaving and loop.is_idle)):
                loop.advance()

    def _follow_publisher(self, stack: ExitStack) -> WeightUpdates | None:
        if self._weights is None:
            return None
        updates = stack.enter_context(closing(WeightUpdates(self._model, self._weights, self.name)))
        updates.load_first(0)
        return updates

    def _create_loop(self, stack: ExitStack, updates: WeightUpdates | None) -> StepLoop:
        pool = None
        if self._pool:
            pool = stack.enter_context(connect(self._pool, timeout_s=_POOL_TIMEOUT_S))
        courier = Courier(self._cache, lease_s=self._lease_s, listen=self._listen)
        stack.enter_context(courier)
        loop = StepLoop(self._model, courier, pool, updates, self._notify, self._chunk_tokens)
        return stack.enter_context(closing(loop))

    def _join(self, updates: WeightUpdates | None) -> bool:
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
            cache.num_blocks,
            updates is not None,
            updates.version if updates else None,
        )
        return self._router.call(join, _JOIN_TIMEOUT_S)

    def _notify(self, message: rpc.Message) -> None:
        self._router.notify(message)

    def _leave(self) -> None:
        self._is_leaving = True

    def _on_disconnect(self) -> None:
        self._is_disconnected = True
        if isinstance(silence := self._router.failure, rpc.SilenceError):
            _log.warning("hixl: %s", silence)  # the router has given its requests to others
        elif not self._is_leaving:
            raise PeerLostError("the router has closed or died")
