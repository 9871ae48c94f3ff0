"""The router, as programs see it. It checks their arguments, and `dispatcher.py` does the rest."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from hixl import rpc
from hixl._native import CHECK_INTERVAL_S
from hixl.base.closable import Closable
from hixl.base.locks import signal_safe
from hixl.base.settings import Settings, parse_seconds
from hixl.errors import AbortedError, PeerLostError, UsageError
from hixl.transport.addresses import listen_address
from kvpool.keys import prefix_keys
from kvpool.paged.spec import decode_spec
from kvpool.serving import arguments
from kvpool.serving.dispatcher import Dispatcher
from kvpool.serving.messages import Job, Join, Sampling
from kvpool.serving.placement import LEAVING, ROLES
from kvpool.serving.request import Request, wait_for_tail

DEFAULT_STEP_TIMEOUT_S = 60.0


class WorkerInfo(NamedTuple):
    """The state of one worker, from `Router.workers`.

    Attributes:
        name: The worker's name.
        role: "prefill", "decode" or "both", or "leaving" after `Router.dismiss`.
        pid: Its process id, on its own host.
        num_requests: How many requests it prefills or decodes, or is about to.
        used_blocks: How many blocks its jobs and leases hold. It reports this twice a second.
    """

    name: str
    role: str
    pid: int
    num_requests: int
    used_blocks: int


class Router(Closable):
    """Accepts requests, and assigns them to the workers that have joined it. Thread-safe.

    If a worker dies, answers no ping for `HIXL_HEARTBEAT_TIMEOUT`, or hangs in a step, other
    workers recompute and continue its requests.

    Args:
        hand_over: How KV gets from a prefill worker to a decode worker: "pull", or "push", which
            moves each layer while the next is computed.
        rebalance: Whether to move running requests so that all decode workers have equally many.
        max_requests: The most requests that may be running or waiting.
        listen: The `HOST:PORT` at which workers with the shared secret can join. By default it
            listens on a free port of loopback or the job's network.
        step_timeout_s: A worker whose step takes more seconds than this counts as lost.

    Attributes:
        rebalance: As above. It can be changed at any time.
        max_requests: As above. It can be changed at any time.
        address: The `HOST:PORT` at which it listens.
        descriptor: Bytes for `Worker.run`. With them, a worker on loopback needs no secret.

    Raises:
        UsageError: An argument is not valid, or the router cannot listen at `listen`.
    """

    def __init__(
        self,
        *,
        hand_over: str = "pull",
        rebalance: bool = False,
        max_requests: int = 1024,
        listen: str | None = None,
        step_timeout_s: float = DEFAULT_STEP_TIMEOUT_S,
    ) -> None:
        settings = Settings.from_environment()
        dispatcher = self._dispatcher = Dispatcher(settings, parse_seconds(step_timeout_s))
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
        top_k: int = 0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        keep_stale_kv: bool = False,
    ) -> Request:
        """Start generating an answer. Never blocks.

        Args:
            prompt: The prompt's token ids. There must be at least one.
            max_tokens: The most tokens to generate.
            temperature: The sampling temperature. With 0, the likeliest token is always chosen.
            top_p: Sample only from the likeliest tokens with this total probability, from 0 to 1.
            seed: The seed for sampling. By default a random one.
            stop_tokens: Up to 256 tokens that end the answer. By default the model's.
            salt: Up to 256 characters. Only requests with the same salt share cached prefixes.
            worker: The name of the worker that must decode it. By default the least busy one.
            top_k: Sample only from this many of the likeliest tokens, before `top_p`. 0 means all.
            frequency_penalty: Subtracted from a token's logit for each time that the answer has it.
            presence_penalty: Subtracted once if the answer has the token. Both are from -2 to 2.
            repetition_penalty: Divides the positive logits, and multiplies the negative ones, of
                the tokens in the prompt and the answer. From 0.01 to 100.
            logit_bias: For up to 1,024 tokens, a number from -100 to 100 to add to the logit.
            logprobs: Fill in `Request.logprobs`, with this many alternatives, from 0 to 20.
            prompt_logprobs: The same for `Request.prompt_logprobs`. No cached prefix is then used.
            keep_stale_kv: If the weights change during the answer, go on with the KV that the old
                weights computed. That saves computing it again, but the later tokens are then not
                those of either version alone. No other request ever gets such KV.

        Returns:
            The running request.

        Raises:
            UsageError: An argument is not valid, the prompt and answer exceed `Router.max_tokens`,
                no worker has ever joined, or the router is closed.
            QueueFullError: There are already `max_requests` requests.
        """
        model, salt = self._model(), str(salt)
        tokens = arguments.tokens_of("prompt", prompt, model.vocab_size)
        sampling = Sampling(
            arguments.number("temperature", temperature),
            arguments.number("top_p", top_p, 0, 1),
            min(arguments.integer("top_k", top_k), model.vocab_size),
            secrets.randbits(63) if seed is None else int(seed) % 2**63,
            arguments.number("frequency_penalty", frequency_penalty, -2, 2),
            arguments.number("presence_penalty", presence_penalty, -2, 2),
            arguments.number("repetition_penalty", repetition_penalty, 0.01, 100),
            arguments.biases(logit_bias, model.vocab_size),
        )
        job = Job(
            0,
            tokens,
            len(tokens),
            len(tokens) + arguments.integer("max_tokens", max_tokens, 1),
            arguments.stop_tokens(stop_tokens, model),
            sampling,
            ascii(salt),
            arguments.num_alternatives("logprobs", logprobs),
            arguments.num_alternatives("prompt_logprobs", prompt_logprobs),
            arguments.flag("keep_stale_kv", keep_stale_kv),
        )
        arguments.check_sizes(job, salt, model.max_tokens)
        keys = prefix_keys(tokens[:-1], decode_spec(model.spec), salt=job.salt)
        return self._dispatcher.submit(list(tokens), job, keys, worker, self.max_requests)

    def workers(self) -> list[WorkerInfo]:
        """List the workers.

        Returns:
            The state of each connected worker, in the order in which they joined.
        """
        return [
            WorkerInfo(each.join.name, each.role, each.join.pid, count, each.status.used_blocks)
            for each, count in self._dispatcher.workers()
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

    def consolidate(
        self, requests: Iterable[Request], *, tail: int | None = None, num_workers: int = 1
    ) -> list[str]:
        """Start moving the last running requests of a batch together, with their KV.

        Their workers are reserved until they have ended: new requests go to the other workers, if
        there are any, and `rebalance` leaves the reserved ones alone.

        Args:
            requests: Requests of this router. Those that have ended are ignored.
            tail: First wait until at most this many of them are running. By default, do not wait.
            num_workers: The most decode workers to move them to. More are used only if their KV
                would fill over half of those workers' caches.

        Returns:
            The names of the decode workers that are not reserved. They can start the next batch,
            get another role, or be dismissed.

        Raises:
            UsageError: An argument is not valid, or the router is closed.
        """
        batch = list(dict.fromkeys(requests)) if isinstance(requests, Iterable) else [None]
        if not all(isinstance(each, Request) for each in batch):
            raise UsageError(f"requests must be results of `submit`, not {requests!r:.100}")
        num_workers = arguments.integer("num_workers", num_workers, 1)
        if tail is not None:
            wait_for_tail(batch, arguments.integer("tail", tail))
        return self._dispatcher.consolidate(batch, num_workers)

    def pause(self) -> None:
        """Stop computing until `resume`, and wait until each worker has finished its step.

        The requests keep their KV and get no further token. New requests and moves wait. The
        workers still load new weights. A pause does not count against `HIXL_TIMEOUT`. Idempotent.

        Raises:
            WaitTimeoutError: A worker did not finish its step within `HIXL_TIMEOUT`.
            UsageError: The router is closed.
        """
        for reply in self._dispatcher.pause():
            with suppress(PeerLostError, AbortedError):  # a lost worker computes nothing either
                reply.wait()

    def resume(self) -> None:
        """End a pause. Never blocks. Idempotent."""
        self._dispatcher.resume()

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


def dispatcher_of(router: Router) -> Dispatcher:
    """Get the router's internal state."""
    return router._dispatcher  # noqa: SLF001
