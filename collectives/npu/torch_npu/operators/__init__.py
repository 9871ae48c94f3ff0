"""torch_npu's fused operators. Each is also in `torch.ops.npu`."""

from collectives.npu.torch_npu.operators.attention import npu_fusion_attention
from collectives.npu.torch_npu.operators.elementwise import npu_rms_norm, npu_rotary_mul, npu_swiglu
from collectives.npu.torch_npu.operators.grouped_matmul import npu_grouped_matmul
from collectives.npu.torch_npu.operators.moe import (
    npu_moe_distribute_combine,
    npu_moe_distribute_combine_v2,
    npu_moe_distribute_dispatch,
    npu_moe_distribute_dispatch_v2,
)
from collectives.npu.torch_npu.operators.parallel_matmul import (
    npu_all_gather_base_mm,
    npu_mm_all_reduce_base,
    npu_mm_reduce_scatter_base,
)
