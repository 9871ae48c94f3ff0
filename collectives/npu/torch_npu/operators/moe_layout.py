"""How a call of torch_npu's MoE operators places the experts, and the checks of its tensors.

The first ranks may each hold one *shared* expert, which gets every token. The others divide the
*routed* experts evenly. *Special* experts (zero, copy and constant, in this order) have the ids
after the routed ones, and need no communication.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from collectives.npu.torch_npu.operators.library import require, require_dtype, require_shape
from hixl.base.arrays import Array

MAX_TOP_K = 16


@dataclass(frozen=True)
class Layout:
    """The arguments that dispatch and combine share, under torch_npu's names."""

    group_ep: str
    ep_world_size: int
    ep_rank_id: int
    moe_expert_num: int
    shared_expert_num: int
    shared_expert_rank_num: int
    global_bs: int
    zero_expert_num: int = 0
    copy_expert_num: int = 0
    const_expert_num: int = 0

    def __post_init__(self) -> None:
        shared_ranks, size = self.shared_expert_rank_num, self.ep_world_size
        require(0 <= shared_ranks < size, f"shared_expert_rank_num must be from 0 to {size - 1}")
        require(
            not shared_ranks or (self.num_shared > 0 and shared_ranks % self.num_shared == 0),
            f"{self.shared_expert_num} shared experts do not divide their {shared_ranks} ranks",
        )
        require(
            self.moe_expert_num > 0 and self.moe_expert_num % (size - shared_ranks) == 0,
            f"{size - shared_ranks} ranks do not divide {self.moe_expert_num} experts",
        )

    @property
    def num_shared(self) -> int:
        return self.shared_expert_num if self.shared_expert_rank_num else 0

    @property
    def first_copy_id(self) -> int:
        return self.moe_expert_num + self.zero_expert_num

    @property
    def first_const_id(self) -> int:
        return self.first_copy_id + self.copy_expert_num

    def experts_by_rank(self) -> list[range]:
        """Each rank's copy of a shared expert has an id of its own, after the routed ones."""
        routed, shared_ranks = self.moe_expert_num, self.shared_expert_rank_num
        each = routed // (self.ep_world_size - shared_ranks)
        shared = [range(routed + rank, routed + rank + 1) for rank in range(shared_ranks)]
        return shared + [range(first, first + each) for first in range(0, routed, each)]

    def local_experts(self) -> range:
        return self.experts_by_rank()[self.ep_rank_id]

    def capacity(self, num_tokens: int, top_k: int) -> int:
        """The most rows that this rank can receive."""
        most_tokens = self.global_bs // self.ep_world_size or num_tokens
        if self.ep_rank_id < self.shared_expert_rank_num:
            copies = self.shared_expert_rank_num // self.num_shared
            return most_tokens * -(-self.ep_world_size // copies)
        return most_tokens * self.ep_world_size * min(len(self.local_experts()), top_k)

    def check_tensors(self, rows: Tensor, expert_ids: Tensor, mask: Tensor | None) -> None:
        require(0 <= self.ep_rank_id < self.ep_world_size, "ep_rank_id is not a rank of the group")
        require(rows.dim() == expert_ids.dim() == 2, "the tokens and expert_ids must be matrices")
        require_dtype("the tensor of tokens", rows, torch.bfloat16, torch.float16)
        require_dtype("expert_ids", expert_ids, torch.int32)
        require(0 < expert_ids.size(1) <= MAX_TOP_K, f"top_k must be from 1 to {MAX_TOP_K}")
        if mask is not None:
            require_dtype("x_active_mask", mask, torch.bool)
            require_shape("x_active_mask", mask, (expert_ids.size(0),), tuple(expert_ids.shape))

    def slots(self, expert_ids: Array, mask: Array | None) -> Array:
        """Each token's experts as in `experts_by_rank`, the shared ones last. -1 is unused."""
        active = np.ones(expert_ids.shape, bool)
        if mask is not None:
            is_ordered = mask.ndim == 2 or not (mask[1:] > mask[:-1]).any()
            require(is_ordered, "in x_active_mask, every True must come before every False")
            active &= mask if mask.ndim == 2 else mask[:, None]
        end = self.first_const_id + self.const_expert_num
        used = expert_ids[active]
        if (outside := used[(used < 0) | (used >= end)]).size:
            raise RuntimeError(f"expert_ids has {outside[0]}, but the ids are 0 to {end - 1}")
        ordered = np.sort(np.where(active, expert_ids, -1))
        is_repeat = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
        if is_repeat.any():
            raise RuntimeError(
                f"expert_ids repeats an expert in row {np.argwhere(is_repeat)[0, 0]}"
            )

        routed = np.where(active & (expert_ids < self.moe_expert_num), expert_ids, -1)
        if not self.num_shared:
            return routed
        copies = self.shared_expert_rank_num // self.num_shared
        shared = (
            self.moe_expert_num + np.arange(self.num_shared) * copies + self.ep_rank_id % copies
        )
        return np.hstack([routed, np.where(active.any(1, keepdims=True), shared, -1)])
