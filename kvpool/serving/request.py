"""A request, as its caller sees it."""

import time
from collections.abc import AsyncIterator, Callable, Iterator

from hixl.base.work import Promise
from hixl.errors import HixlError, copy_error


class Request:
    """Iterate over it, with `for` or `async for`, to get its tokens as they come."""

    def __init__(self, prompt: list[int], cancel: Callable[["Request"], None]):
        self.prompt = prompt
        self.tokens: list[int] = []  # of the answer, so far
        self.times_s: list[float] = []  # of each token, since the request was made
        self.finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
        self.worker: str | None = None  # that decodes it
        self.cached_tokens = self.moved_bytes = self.num_moves = self.num_recomputations = 0
        self._cancel, self._since = cancel, time.monotonic()
        self._error: HixlError | None = None
        self._changed = Promise()

    def __repr__(self) -> str:
        state = self.finish_reason or "running"
        return f"<kvpool.serving.Request: {len(self.tokens)} tokens, {state}>"

    def result(self) -> list[int]:
        """All of the answer. A token that stopped it is its last."""
        return list(self)

    def cancel(self) -> None:
        """Free its blocks, wherever they are. It ends with the tokens that it has."""
        self._cancel(self)

    def __iter__(self) -> Iterator[int]:
        count = 0
        while True:
            changed, is_over = self._changed, self.finish_reason is not None
            for token in self.tokens[count:]:
                count += 1
                yield token
            if is_over:
                return self._raise_if_failed()
            changed.wait()

    async def __aiter__(self) -> AsyncIterator[int]:
        count = 0
        while True:
            changed, is_over = self._changed, self.finish_reason is not None
            for token in self.tokens[count:]:
                count += 1
                yield token
            if is_over:
                self._raise_if_failed()
                return
            await changed

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise copy_error(self._error)

    def _add(self, token: int) -> None:
        self.times_s.append(time.monotonic() - self._since)
        self.tokens.append(token)
        self._announce()

    def _end(self, reason: str, error: HixlError | None = None) -> None:
        self._error, self.finish_reason = error, reason
        self._announce()

    def _announce(self) -> None:
        changed, self._changed = self._changed, Promise()
        changed.succeed(None)
