"""`torch_npu.distributed`: the backend `hccl`."""

from typing import Any

import torch.distributed as dist

from collectives.npu.coverage import missing_names

__getattr__ = missing_names("torch_npu.distributed")


def is_hccl_available() -> bool:
    return True


def register_hccl() -> None:
    dist.Backend.register_backend("hccl", _create_backend, extended_api=True, devices=["npu"])
    dist.is_hccl_available = is_hccl_available


def _create_backend(options: Any, _tuning: object) -> Any:
    # Not at the top: this module may be loading because those two have imported PyTorch.
    from collectives.npu.torch_npu.distributed.hccl import HcclControl
    from collectives.torch.backend import create_backend

    return create_backend(options, HcclControl)
