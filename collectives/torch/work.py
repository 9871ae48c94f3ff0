"""Adapts hixl's `Work` and errors to what PyTorch expects."""

from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from collectives.runtime.handles import MessagesWork
from hixl._native import Core, call_in_order
from hixl.base.work import CallbackQueue, Work
from hixl.errors import HixlError, WaitTimeoutError

_TIMEOUT_HINT = "A longer timeout can be given to `init_process_group`, `new_group` or `wait`."


class PythonWork(dist.Work):
    """An operation of the Python group."""

    def __init__(self, core: Core, work: Work | None, tensors: list[Any]) -> None:
        """`work` is None for a call that has already succeeded. DDP needs a list as the result."""
        super().__init__()
        self._core, self._work, self._tensors = core, work, tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._work is not None:
            try:
                wait_for(self._work, timeout.total_seconds() if timeout else 0)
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
        if isinstance(self._work, MessagesWork):  # which must not hold back the collectives
            call_after_message(self._work, lambda: ended.set_result(None))
        else:
            call_in_order(self._core, self.is_completed(), lambda: ended.set_result(None))
        return future


def call_after_message(work: MessagesWork, callback: Callable[[], object]) -> None:
    """Call `callback` on a thread of its own, since it may wait for the future of another message.

    The timeout starts now, because a wait for the future does not reach hixl.
    """
    work.restart_timeout()
    CallbackQueue().add(0, work, callback)


def wait_for(work: Work, timeout_s: float) -> None:
    """With 0, the group's timeout applies. For a send or a receive, it starts now."""
    if isinstance(work, MessagesWork) and not timeout_s:
        work.restart_timeout()
    work.wait(timeout_s or None)


def for_torch(error: BaseException) -> BaseException:
    """Copy one of our errors into a class that is also the `RuntimeError` of Gloo programs."""
    if not isinstance(error, HixlError):
        return error
    kind: Any = type(error)
    arguments = [f"{error}\n{_TIMEOUT_HINT}"] if kind is WaitTimeoutError else error.args
    both = _with_torch_base(kind)(*arguments)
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
