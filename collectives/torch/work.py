"""Our handles and errors, as PyTorch expects them."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from collectives.runtime.supervisor import Messages
from hixl.base.work import Work, when_done
from hixl.errors import HixlError

# A future's callbacks may wait for further collectives, so they cannot run on the thread that runs
# those.
_callbacks = ThreadPoolExecutor(8, "hixl-torch-futures")


class TorchWork(dist.Work):
    def __init__(self, work: Work | None, tensors: list[Any]) -> None:
        """With no `work`, it has succeeded. DDP crashes unless the result is a list of tensors."""
        super().__init__()
        self._work, self._tensors = work, tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        if isinstance(self._work, Messages) and not timeout:  # which takes the group's place
            self._work.restart_deadline()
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
        """DDP crashes on a future that `set_exception` has failed, but not on a failed callback."""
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
            except RuntimeError:  # the interpreter is ending
                set_result(None)

        if self._work is None or self._work.done():
            ended.set_result(None)
        else:
            when_done(self._work, end, counts_as_wait=True)
        return future


def for_torch(error: HixlError) -> BaseException:
    """Still ours, but also the `RuntimeError` that programs written for Gloo catch."""
    kind: Any = type(error)
    both = _with_torch_base(kind)(*error.args)
    both.__dict__.update(error.__dict__)
    return both


@cache
def _with_torch_base(kind: type[HixlError]) -> type[BaseException]:
    if issubclass(kind, RuntimeError):
        return kind

    def plainly(self: BaseException) -> Any:
        return kind, self.args, self.__dict__

    members = {"__module__": kind.__module__, "__reduce__": plainly}
    return type(kind.__name__, (kind, dist.DistBackendError), members)
