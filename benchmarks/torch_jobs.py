"""Small PyTorch training jobs of five kinds. Each function returns the job's training step."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

WIDTH = 128
_NUM_MICROBATCHES = 4


def _blocks(count):
    return nn.Sequential(
        *(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
            for _ in range(count)
        )
    )


def _stepper(model, backward):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(batch):
        backward(batch)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _reconstruct(model):
    return _stepper(model, lambda batch: mse_loss(model(batch), batch).backward())


def ddp():
    return _reconstruct(DistributedDataParallel(_blocks(2), bucket_cap_mb=0.5))


def fsdp2():
    model, mesh = _blocks(2), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return _reconstruct(model)


def _pipeline(parts, make_schedule):
    rank, size = dist.get_rank(), dist.get_world_size()
    stages = [
        PipelineStage(part, rank + index * size, len(parts) * size, torch.device("cpu"))
        for index, part in enumerate(parts)
    ]
    schedule = make_schedule(stages)

    def backward(batch):
        schedule.step(*[batch] * (rank == 0), target=batch if rank == size - 1 else None)

    return _stepper(nn.ModuleList(parts), backward)


def one_f_one_b():
    return _pipeline([_blocks(2)], lambda x: Schedule1F1B(x[0], _NUM_MICROBATCHES, mse_loss))


def interleaved():
    parts = [_blocks(1), _blocks(1)]
    return _pipeline(parts, lambda x: ScheduleInterleaved1F1B(x, _NUM_MICROBATCHES, mse_loss))


class _Experts(nn.Module):
    """One expert on each rank. Tokens are routed at random, as by a router that is balanced."""

    def __init__(self):
        super().__init__()
        self.expert = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, batch):
        tokens, size, group = batch.flatten(0, 1), dist.get_world_size(), dist.group.WORLD
        experts, order = torch.randint(size, (len(tokens),)).sort()
        sent, received = experts.bincount(minlength=size), torch.empty(size, dtype=torch.int64)
        dist.all_to_all_single(received, sent)
        sent, received = sent.tolist(), received.tolist()
        rows = self.expert(all_to_all_single_autograd(tokens[order], received, sent, group))
        rows = all_to_all_single_autograd(rows, sent, received, group)
        return batch + rows[order.argsort()].view_as(batch)


def moe():
    return _reconstruct(nn.Sequential(DistributedDataParallel(_blocks(1)), _Experts(), _Experts()))


JOBS = {"DDP": ddp, "FSDP2": fsdp2, "1F1B": one_f_one_b, "interleaved": interleaved, "MoE": moe}
PIPELINES = ("1F1B", "interleaved")
