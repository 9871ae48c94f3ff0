"""The stand-in for `torchair.scope`: puts parts of a model on other streams of its graph."""

import torch
from torch import Tensor

from collectives.npu.coverage import missing_names
from collectives.npu.graphs.scopes import STREAM_LABEL

__getattr__ = missing_names("torchair.scope")


class _Scope:
    def __init__(self, attributes: dict[str, object]) -> None:
        self._keys, self._values = list(attributes), [str(each) for each in attributes.values()]

    def __enter__(self) -> None:
        torch.ops.air.scope_enter(self._keys, self._values)

    def __exit__(self, *_: object) -> None:
        torch.ops.air.scope_exit()


def npu_stream_switch(stream_tag: str, stream_priority: int = 0) -> _Scope:
    """A context whose operators run on the stream with that tag."""
    return _Scope({STREAM_LABEL: stream_tag, "_user_stream_priority": stream_priority})


def npu_wait_tensor(self: Tensor, dependency: Tensor) -> Tensor:
    """Return `self`. The current stream continues only when `dependency` has been computed."""
    torch.ops.air.wait([dependency])
    return self


def limit_core_num(op_aicore_num: int, op_vectorcore_num: int) -> _Scope:
    """A context that only tunes a card."""
    return _Scope({"_op_aicore_num": op_aicore_num, "_op_vectorcore_num": op_vectorcore_num})


def super_kernel(scope: str, options: str = "") -> _Scope:
    """A context that only tunes a card."""
    return _Scope({"_super_kernel_scope": scope, "_super_kernel_options": options})
