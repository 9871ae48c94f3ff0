"""The fused optimizers, as PyTorch's own. On a card they only save kernel launches."""

from typing import Any

import torch

from collectives.npu.coverage import missing_names

__getattr__ = missing_names("torch_npu.optim")


class _Fused:
    param_groups: list[dict[str, Any]]

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        parameters = [each for group in self.param_groups for each in group["params"]]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


class NpuFusedSGD(_Fused, torch.optim.SGD):
    pass


class NpuFusedAdam(_Fused, torch.optim.Adam):
    pass


class NpuFusedAdamW(_Fused, torch.optim.AdamW):
    pass
