"""Adapts hixl's `Work` and errors to what PyTorch expects."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from collectives.runtime.handles import MessagesWork
from hixl.base.work import Work, when_done
from hixl.errors import HixlError

# A future's callback may wait for later collectives and their futures. So the callbacks run on
# several threads, none of which runs collectives.
_callbacks = ThreadPoolExecutor(8, "hixl-torch-futures")


class TorchWork(dist.Work):
    def __init__(self, work: Work | None, tensors: list[Any]) -> None:
        """`work` is None for a call that has already succeeded. DDP needs a list as the result."""
        super().__init__()
        self._work, self._tensors = work, tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        if isinstance(self._work, MessagesWork) and not timeout:  # a timeout replaces the group's
            self._work.restart_timeout()
        if self._work is not None:
            try:
                self._work.wait(timeout.total_seconds() if timeout else None)
            except HixlError as error:
                raise for_torch(error) from None
        return True

    def is_completed(self) -> bool:
        return self._work is None or self._work.done()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> BaseException | None:
        return None if self._work is None else self._work.error()

    def result(self) -> list[Any]:
        return self._tensors

    def synchronize(self) -> None:
        self.wait()

    def _source_rank(self) -> Any:
        return self._work and self._work.wait()

    source_rank = _source_rank

    def get_future(self) -> Any:
        """Errors come from a `then` callback, because DDP crashes after `set_exception`."""
        ended = torch.futures.Future()
        future = ended.then(lambda _: self.wait() and self._tensors)
        once = [ended.set_result]  # `end` may be called twice, and a pop is atomic

        def end() -> None:
            try:
                set_result = once.pop()
            except IndexError:
                return
            try:
                _callbacks.submit(set_result, None)
            except RuntimeError:  # the interpreter is shutting down
                set_result(None)

        if self._work is None or self._work.done():
            ended.set_result(None)
        else:
            when_done(self._work, end, counts_as_wait=True)
        return future


def for_torch(error: HixlError) -> BaseException:
    """Copy an error into a class that is also the `RuntimeError` that Gloo programs catch."""
    kind: Any = type(error)
    both = _with_torch_base(kind)(*error.args)
    both.__dict__.update(error.__dict__)
    return both


@cache
def _with_torch_base(kind: type[HixlError]) -> type[BaseException]:
    if issubclass(kind, RuntimeError):
        return kind

    def reduce_to_base(self: BaseException) -> Any:
        return kind, self.args, self.__dict__

    members = {"__module__": kind.__module__, "__reduce__": reduce_to_base}
    return type(kind.__name__, (kind, dist.DistBackendError), members)
