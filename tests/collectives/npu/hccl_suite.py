"""Checks of the backend `hccl`, in strict mode. Every rank runs them."""

import copy
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

from collectives.torch import communicator_of
from tests.collectives.checklist import Checklist

CHECKS = Checklist()


def run():
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    return CHECKS.run()


@CHECKS.add
def every_operation_takes_npu_tensors(comm):
    rank, size = comm.rank, comm.size
    ranks = torch.arange(size, device="npu")
    assert dist.get_backend() == "hccl" and communicator_of().size == size

    dist.all_reduce(total := ranks + rank)
    assert_close(total, size * ranks + ranks.sum())
    dist.all_gather_into_tensor(gathered := torch.empty_like(ranks), ranks[rank : rank + 1])
    dist.all_gather(pieces := list(torch.empty_like(ranks).chunk(size)), ranks[rank : rank + 1])
    dist.broadcast(sent := ranks * rank, 1)
    assert_close([gathered, torch.cat(pieces), sent], [ranks] * 3)
    dist.reduce_scatter_tensor(part := ranks.new_empty(1), ranks)
    dist.all_to_all_single(swapped := torch.empty_like(ranks), ranks)
    assert (part.item(), swapped.tolist()) == (size * rank, [rank] * size)

    send = dist.P2POp(dist.isend, ranks + rank, (rank + 1) % size)
    receive = dist.P2POp(dist.irecv, received := torch.empty_like(ranks), (rank - 1) % size)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    assert_close(received, ranks + (rank - 1) % size)
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    assert objects == [{"rank": each} for each in range(size)]
    dist.barrier()
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1))


@CHECKS.add
def synchronize_waits_for_non_blocking_calls(comm):
    def synchronize_in_a_callback(future):
        torch.npu.synchronize()
        return future.value()[0].item()

    time.sleep(0.1 * (comm.rank == 1))
    dist.all_reduce(x := torch.ones(1, device="npu"), async_op=True)
    torch.npu.synchronize()
    assert x.item() == comm.size
    future = dist.all_reduce(x, async_op=True).get_future()
    assert future.then(synchronize_in_a_callback).wait() == comm.size**2

    time.sleep(0.1 * (comm.rank == 1))
    work = dist.irecv(x, 1) if comm.rank == 0 else dist.isend(torch.zeros_like(x), 0)
    torch.npu.synchronize()
    assert work.is_completed() and (comm.rank == 1 or x.item() == 0)


@CHECKS.add
def strict_mode_refuses_what_hccl_refuses(comm):
    def ones(dtype):
        return torch.ones(2, 2, dtype=dtype, device="npu")

    refused = {
        "Unsupported data type torch.float64": (ones(torch.float64), ReduceOp.SUM),
        "Cannot use ReduceOp.BAND": (ones(torch.int32), ReduceOp.BAND),
        "PRODUCT with torch.bfloat16": (ones(torch.bfloat16), ReduceOp.PRODUCT),
        "must be contiguous": (ones(torch.float32).T, ReduceOp.SUM),
    }
    for message, arguments in refused.items():
        with pytest.raises(RuntimeError, match=f"HCCL allreduce: .*{message}"):
            dist.all_reduce(*arguments)
    with pytest.raises(RuntimeError, match=r"Unsupported data type torch\.float8_e4m3fn"):
        dist.broadcast(ones(torch.float8_e4m3fn), 0)

    dist.broadcast(ones(torch.float64), 0)
    dist.all_reduce(flags := ones(torch.uint8))
    dist.all_reduce(mean := ones(torch.float16) * 2 * comm.rank, ReduceOp.AVG)
    assert (flags[0, 0], mean[0, 0]) == (comm.size, comm.size - 1)
    dist.all_reduce(torch.ones(1, dtype=torch.float64), group=dist.new_group(backend="hixl"))


def assert_trains_as_one_cpu_does(comm, parallelize):
    def train(model, batch):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return model(batches[0].to(batch.device)).detach().cpu()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 5))
    batches = torch.randn(comm.size, 4, 8)
    actual = train(parallelize(copy.deepcopy(model).npu()), batches[comm.rank].npu())
    assert_close(actual, train(model, batches), atol=1e-4, rtol=1e-4)


@CHECKS.add
def ddp_trains(comm):
    def wrap(model):
        devices = [torch.npu.current_device()]
        return nn.parallel.DistributedDataParallel(model, devices, find_unused_parameters=True)

    assert_trains_as_one_cpu_does(comm, wrap)


@CHECKS.add
def fsdp2_trains_on_a_mesh(comm):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("npu", (comm.size // 2, 2), mesh_dim_names=("replicate", "shard"))

    def shard(model):
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    assert_trains_as_one_cpu_does(comm, shard)


@CHECKS.add
def a_group_takes_torch_npus_options_and_has_a_name(comm):
    import torch_npu

    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 200}
    group = dist.new_group(pg_options=options)
    name = group._get_backend(torch.device("npu")).get_hccl_comm_name(comm.rank)
    assert name == group.group_name
    dist.destroy_process_group(group)
    torch.npu.synchronize()
