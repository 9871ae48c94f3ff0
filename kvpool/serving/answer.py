"""The router's side of a request's tokens: it adds them, and wakes the readers."""

import time
from collections.abc import Callable

from hixl.base.work import Promise
from hixl.errors import AbortedError, HixlError
from kvpool.serving.logprobs import Logprobs


class Answer(Promise):
    """The tokens of one request. As a `Work`, it ends with the request.

    Attributes:
        changed: Completes, and is replaced, at each new token and at the end.
        failure: What iterating over the request raises. A cancellation is not a failure.
    """

    def __init__(self, cancel_request: Callable[[], object]) -> None:
        super().__init__()
        self.tokens: list[int] = []
        self.times_s: list[float] = []
        self.logprobs: list[Logprobs] = []
        self.weight_versions: list[int | None] = []
        self.failure: HixlError | None = None
        self.changed = Promise()
        self._cancel_request: Callable[[], object] | None = cancel_request
        self._started_at = time.monotonic()

    def add(self, token: int, logprobs: Logprobs | None, weight_version: int | None) -> None:
        self.weight_versions.append(weight_version)
        if logprobs is not None:
            self.logprobs.append(logprobs)
        self.times_s.append(time.monotonic() - self._started_at)
        self.tokens.append(token)
        self._wake_readers()

    def end(self, reason: str, failure: HixlError | None) -> None:
        self.failure = failure
        if reason == "cancelled":
            self.fail(AbortedError("the request was cancelled"))
        elif failure is not None:
            self.fail(failure)
        else:
            self.succeed(list(self.tokens))
        self._cancel_request = None  # it refers to the request, which refers to this
        self._wake_readers()

    def cancel(self) -> bool:
        if self._done:
            return False
        if cancel_request := self._cancel_request:
            cancel_request()
        return self.error() is not None and self.failure is None

    def __del__(self) -> None:
        """Logs no failure, since the request raises it too."""

    def _wake_readers(self) -> None:
        changed, self.changed = self.changed, Promise()
        changed.succeed(None)
