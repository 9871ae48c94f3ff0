"""A request, as its caller sees it."""

import queue
from collections.abc import AsyncIterator, Collection, Generator, Iterator
from functools import partial
from typing import Any

from hixl.base.work import Work, when_done
from hixl.errors import copy_error
from kvpool.serving.answer import Answer
from kvpool.serving.logprobs import Logprobs


class Request:
    """A prompt whose answer is being generated. `Router.submit` creates it. Thread-safe.

    Iterate over it, with `for` or `async for`, to get the tokens as they arrive. The iteration
    raises the same errors as `result`. `await request` is the same as `await request.completion()`.

    Attributes:
        prompt: The prompt's tokens.
        tokens: The answer's tokens so far.
        times_s: For each of those, the seconds from the submission to its arrival.
        logprobs: With `logprobs`, a `Logprobs` for each of those. Otherwise it is empty.
        weight_versions: For each of those, the published version of the weights that chose it, or
            None for the model's own weights.
        prompt_logprobs: With `prompt_logprobs`, one for each of the prompt's tokens but the first.
            It is complete when the answer's first token arrives.
        finish_reason: None while it runs, and then "stop", "length", "cancelled" or "error".
        worker: The name of the worker that decodes it, or None before one is chosen.
        cached_tokens: How many of the prompt's tokens had their KV in a prefix cache or the pool.
        moved_bytes: How many bytes of its KV were handed over between workers.
        num_moves: How often it was moved to another decode worker.
        num_recomputations: How often its KV was computed again, because it was lost, preempted or
            no longer valid.
    """

    def __init__(self, prompt: list[int], answer: Answer) -> None:
        self._answer = answer
        self.prompt, self.tokens, self.times_s = prompt, answer.tokens, answer.times_s
        self.logprobs, self.weight_versions = answer.logprobs, answer.weight_versions
        self.prompt_logprobs: list[Logprobs] = []
        self.finish_reason: str | None = None
        self.worker: str | None = None
        self.cached_tokens = self.moved_bytes = self.num_moves = self.num_recomputations = 0

    def __repr__(self) -> str:
        state = self.finish_reason or "running"
        return f"<kvpool.serving.Request: {len(self.tokens)} tokens, {state}>"

    def result(self) -> list[int]:
        """Block until the request has ended.

        Returns:
            The answer's tokens, including a final stop token. After `cancel`, the tokens so far.

        Raises:
            WaitTimeoutError: No token arrived for `HIXL_TIMEOUT`.
            PeerLostError: Six workers in a row were lost while they ran this request.
            AbortedError: The router was closed.
            HixlError: The model raised an error.
        """
        return list(self)

    def completion(self) -> Work:
        """Get a handle to poll the request, wait with a timeout, or add a callback.

        Returns:
            A `Work` that ends as `result` would, except that it fails with `AbortedError` if the
            request is cancelled. Cancelling the `Work` cancels the request.
        """
        return self._answer

    def cancel(self) -> None:
        """Stop generating, and free the request's blocks on all workers. Idempotent."""
        self._answer.cancel()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._answer.__await__()

    def __iter__(self) -> Iterator[int]:
        count = 0
        while True:
            changed, is_over = self._answer.changed, self._answer.done()
            for token in self.tokens[count:]:
                count += 1
                yield token
            if is_over:
                return self._raise_if_failed()
            changed.wait()

    async def __aiter__(self) -> AsyncIterator[int]:
        count = 0
        while True:
            changed, is_over = self._answer.changed, self._answer.done()
            for token in self.tokens[count:]:
                count += 1
                yield token
            if is_over:
                self._raise_if_failed()
                return
            await changed

    def _raise_if_failed(self) -> None:
        if self._answer.failure is not None:
            raise copy_error(self._answer.failure)


def wait_for_tail(requests: Collection[Request], count: int) -> None:
    """Block until at most `count` of the requests are running."""
    running, ended = set(requests), queue.SimpleQueue[Request]()
    for request in running:
        when_done(request.completion(), partial(ended.put, request))
    while len(running) > count:
        running.discard(ended.get())
