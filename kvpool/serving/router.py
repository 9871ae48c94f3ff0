"""The router, as programs see it. It checks their arguments, and `dispatcher.py` does the rest."""

import math
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from hixl import rpc
from hixl._native import CHECK_INTERVAL_S
from hixl.base.closable import Closable
from hixl.base.locks import signal_safe
from hixl.base.settings import Settings
from hixl.errors import UsageError
from hixl.transport.addresses import listen_address
from kvpool.keys import as_tokens, prefix_keys
from kvpool.paged.spec import decode_spec
from kvpool.serving.dispatcher import Dispatcher
from kvpool.serving.messages import Job, Join
from kvpool.serving.placement import LEAVING, ROLES
from kvpool.serving.request import Request


class WorkerInfo(NamedTuple):
    """The state of one worker, from `Router.workers`.

    Attributes:
        name: The worker's name.
        role: "prefill", "decode" or "both", or "leaving" after `Router.dismiss`.
        pid: Its process id, on its own host.
        num_requests: How many requests it decodes, or is about to decode.
        used_blocks: How many blocks its jobs and leases hold. It reports this twice a second.
    """

    name: str
    role: str
    pid: int
    num_requests: int
    used_blocks: int


class Router(Closable):
    """Accepts requests, and assigns them to the workers that have joined it. Thread-safe.

    If a worker dies, or answers no ping for `HIXL_HEARTBEAT_TIMEOUT`, other workers recompute and
    continue its requests.

    Args:
        hand_over: How KV gets from a prefill worker to a decode worker: "pull", or "push", which
            moves each layer while the next is computed.
        rebalance: Whether to move running requests so that all decode workers have equally many.
        max_requests: The most requests that may be running or waiting.
        listen: The `HOST:PORT` at which workers with the shared secret can join. By default it
            listens on a free port of loopback or the job's network.

    Attributes:
        rebalance: As above. It can be changed at any time.
        max_requests: As above. It can be changed at any time.
        address: The `HOST:PORT` at which it listens.
        descriptor: Bytes for `Worker.run`. With them, a worker on loopback needs no secret.

    Raises:
        UsageError: `hand_over` is not valid, or the router cannot listen at `listen`.
    """

    def __init__(
        self,
        *,
        hand_over: str = "pull",
        rebalance: bool = False,
        max_requests: int = 1024,
        listen: str | None = None,
    ) -> None:
        settings = Settings.from_environment()
        dispatcher = self._dispatcher = Dispatcher(settings)
        self.hand_over, self.rebalance, self.max_requests = hand_over, rebalance, max_requests
        address = listen_address(listen, settings)
        self._endpoint = rpc.Endpoint("router", dispatcher.handlers, dispatcher.on_disconnect)
        try:
            self._endpoint.listen_tcp(address, needs_secret=listen is not None)
        except BaseException:
            self._endpoint.close()
            raise
        self.descriptor, self.address = self._endpoint.descriptor, str(self._endpoint.address)
        self._endpoint.every(CHECK_INTERVAL_S, self._check)

    @property
    def hand_over(self) -> str:
        """How KV is handed over: "pull" or "push". A change applies to later prefills."""
        return self._dispatcher.hand_over

    @hand_over.setter
    def hand_over(self, mode: str) -> None:
        if mode not in ("pull", "push"):
            raise UsageError(f"hand_over is {mode!r}, but must be 'pull' or 'push'")
        self._dispatcher.hand_over = mode

    @property
    def max_tokens(self) -> int:
        """The maximum length of a prompt and its answer, by the model and the workers' caches.

        It raises `UsageError` until a worker has joined.
        """
        return self._model().max_tokens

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
        """Start generating an answer. Never blocks.

        Args:
            prompt: The prompt's token ids. There must be at least one.
            max_tokens: The most tokens to generate. The decode worker reserves blocks for all.
            temperature: The sampling temperature. With 0, the likeliest token is always chosen.
            top_p: Sample only from the likeliest tokens with this total probability, in (0, 1].
            seed: The seed for sampling. By default a random one.
            stop_tokens: Up to 256 tokens that end the answer. By default the model's.
            salt: Up to 256 characters. Only requests with the same salt share cached prefixes.
            worker: The name of the worker that must decode it. By default the least busy one.

        Returns:
            The running request.

        Raises:
            UsageError: An argument is not valid, the prompt and answer exceed `Router.max_tokens`,
                no worker has ever joined, or the router is closed.
            QueueFullError: There are already `max_requests` requests.
        """
        model, tokens = self._model(), as_tokens(prompt).tolist()
        if not tokens:
            raise UsageError("the prompt is empty: it needs at least one token")
        if max(tokens) >= model.vocab_size:
            raise UsageError(
                f"the prompt has token {max(tokens)}, but tokens must be below {model.vocab_size}"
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
            raise UsageError("there may be at most 256 stop tokens, and 256 characters of salt")
        seed = secrets.randbits(63) if seed is None else int(seed) % 2**63
        job = Job(0, (), max_tokens, stops, float(temperature), float(top_p), seed, ascii(salt))
        keys = prefix_keys(tokens[:-1], decode_spec(model.spec), salt=job.salt)
        return self._dispatcher.submit(tokens, job, keys, worker, self.max_requests)

    def workers(self) -> list[WorkerInfo]:
        """List the workers.

        Returns:
            The state of each connected worker, in the order in which they joined.
        """
        return [
            WorkerInfo(each.join.name, each.role, each.join.pid, num_requests, each.used_blocks)
            for each, num_requests in self._dispatcher.workers()
        ]

    def set_role(self, worker: str, role: str) -> None:
        """Change which new jobs a worker gets. It finishes the jobs that it has.

        Args:
            worker: The worker's name.
            role: "prefill", "decode" or "both".

        Raises:
            UsageError: The role is not valid, or there is no such worker.
        """
        if role not in ROLES:
            raise UsageError(f"role is {role!r}, but must be one of {', '.join(ROLES)}")
        self._dispatcher.set_role(worker, role)

    def dismiss(self, worker: str) -> None:
        """Move a worker's requests to other workers, and then make it exit. Never blocks.

        Args:
            worker: The worker's name.

        Raises:
            UsageError: There is no such worker.
        """
        self._dispatcher.set_role(worker, LEAVING)

    def move(self, request: Request, worker: str) -> bool:
        """Start moving a running request, with its KV, to another worker.

        Args:
            request: A request of this router.
            worker: The name of the worker that will decode it.

        Returns:
            False if the request has ended, is on that worker, or is waiting for a worker or a
            hand-over. Otherwise True.

        Raises:
            UsageError: There is no such worker.
        """
        return self._dispatcher.move(request, worker)

    @signal_safe
    def close(self) -> None:
        """Fail all running requests with `AbortedError`, and stop the workers. Idempotent."""
        if not self._endpoint.is_closed:  # in a forked child, it counts as closed
            self._dispatcher.close()
            self._endpoint.close()

    def _model(self) -> Join:
        if self._dispatcher.model is None:
            raise UsageError("no worker has joined this router yet")
        return self._dispatcher.model

    def _check(self) -> None:
        self._dispatcher.check(self.rebalance)
