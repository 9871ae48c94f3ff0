"""The stand-in for `torch_npu`. Importing it adds the device `npu` to PyTorch."""

import torch as torch  # first, because `import torch` may import this package

from collectives.npu.coverage import missing_names
from collectives.npu.torch_npu import _C as _C
from collectives.npu.torch_npu import npu as npu
from collectives.npu.torch_npu import optim as optim
from collectives.npu.torch_npu.npu.switches import npu_format_cast as npu_format_cast
from collectives.npu.torch_npu.operators import (
    npu_all_gather_base_mm,
    npu_fusion_attention,
    npu_grouped_matmul,
    npu_mm_all_reduce_base,
    npu_mm_reduce_scatter_base,
    npu_moe_distribute_combine,
    npu_moe_distribute_combine_v2,
    npu_moe_distribute_dispatch,
    npu_moe_distribute_dispatch_v2,
    npu_rms_norm,
    npu_rotary_mul,
    npu_swiglu,
)
from collectives.npu.torch_npu.registration import register_device

__version__ = torch.__version__.partition("+")[0]  # torch_npu's versions follow PyTorch's
__getattr__ = missing_names("torch_npu")

register_device()
