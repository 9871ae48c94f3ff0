"""An MoE layer as it is written for Ascend, in which rank 2 is slow.

hixl run --npu -n 4 --trace moe-trace examples/npu_moe.py
hixl diagnose moe-trace
"""

import os
import time

import torch
import torch.distributed as dist
import torch_npu

NUM_TOKENS, HIDDEN, TOP_K, EXPERTS_PER_RANK, SLOW_RANK = 16, 64, 2, 2, 2

torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
rank, size = dist.get_rank(), dist.get_world_size()
experts = {
    "group_ep": dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank),  # noqa: SLF001
    "ep_world_size": size,
    "ep_rank_id": rank,
    "moe_expert_num": size * EXPERTS_PER_RANK,
}

torch.manual_seed(0)  # every rank makes all weights, to check its results
router = torch.randn(HIDDEN, size * EXPERTS_PER_RANK).npu()
up = (torch.randn(size * EXPERTS_PER_RANK, HIDDEN, 2 * HIDDEN) / HIDDEN**0.5).half().npu()
own_up = up.split(EXPERTS_PER_RANK)[rank]


def moe(x, ids, weights):
    rows, _, assist, counts, ep_counts, *_ = torch_npu.npu_moe_distribute_dispatch_v2(
        x, ids, **experts
    )
    (rows,) = torch_npu.npu_grouped_matmul(
        [rows], [own_up], group_list=counts, group_list_type=1, group_type=0, split_item=2
    )
    if rank == SLOW_RANK:
        time.sleep(0.05)
    rows = torch_npu.npu_swiglu(rows)
    return torch_npu.npu_moe_distribute_combine_v2(rows, ids, assist, ep_counts, weights, **experts)


torch.manual_seed(1 + rank)
for _ in range(40):
    x = torch.randn(NUM_TOKENS, HIDDEN).half().npu()
    weights, ids = (x.float() @ router).softmax(-1).topk(TOP_K)
    output = moe(x, ids.int(), weights)

outputs = torch_npu.npu_swiglu(torch.einsum("th,tkho->tko", x.float(), up[ids].float()))
expected = (outputs * weights[..., None]).sum(1)
torch.testing.assert_close(output.float(), expected, atol=0.02, rtol=0.02)
print("the layer's output is that of all experts on one device")
dist.destroy_process_group()
