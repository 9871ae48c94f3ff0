"""Finds the process group that a fused operator names."""

from torch.distributed.distributed_c10d import _resolve_process_group

import collectives.torch  # it may be only partly loaded, if it is what imported PyTorch
from collectives.api.communicator import Communicator
from collectives.npu.torch_npu.operators.library import require


def communicator_named(name: str, size: int | None = None) -> Communicator:
    """`name` is the result of `get_hccl_comm_name`, and `size` what the program says it has."""
    try:
        group = _resolve_process_group(name)
    except RuntimeError:
        raise RuntimeError(f"no group is named {name!r}; use get_hccl_comm_name") from None
    comm = collectives.torch.communicator_of(group)
    require(size in (None, comm.size), f"group {name!r} has {comm.size} ranks, not {size}")
    return comm
