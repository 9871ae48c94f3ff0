"""The one name of torch_npu's compiled module that programs use."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from collectives.npu.coverage import missing_names

__getattr__ = missing_names("torch_npu._C")


@dataclass
class _Options:
    """The tuning switches of one process group, such as its buffer's size. They have no effect."""

    is_high_priority_stream: bool = False
    hccl_config: dict[str, Any] = field(default_factory=dict)


_distributed_c10d = SimpleNamespace(ProcessGroupHCCL=SimpleNamespace(Options=_Options))
