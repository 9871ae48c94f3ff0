"""The legacy constructors, such as `torch.npu.FloatTensor([1, 2])`."""

from typing import Any

import torch


class _TensorType(type):
    on_cpu: Any

    def __call__(cls, *arguments: Any, device: Any = "npu") -> torch.Tensor:
        return cls.on_cpu(*arguments).npu(device)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.type() == cls.__name__


def _tensor_type(name: str) -> _TensorType:
    """`Tensor.type` goes by the class's name."""
    return _TensorType(f"torch.npu.{name}", (), {"on_cpu": getattr(torch, name)})


BoolTensor = _tensor_type("BoolTensor")
ByteTensor = _tensor_type("ByteTensor")
CharTensor = _tensor_type("CharTensor")
ShortTensor = _tensor_type("ShortTensor")
IntTensor = _tensor_type("IntTensor")
LongTensor = _tensor_type("LongTensor")
HalfTensor = _tensor_type("HalfTensor")
BFloat16Tensor = _tensor_type("BFloat16Tensor")
FloatTensor = _tensor_type("FloatTensor")
DoubleTensor = _tensor_type("DoubleTensor")
