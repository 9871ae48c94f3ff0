"""Four ranks publish a model in each of PyTorch's parallel layouts, and load it into each other."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from hixl.weights import Concat, Publisher, attach
from tests.support import caught

TOKENS = torch.arange(5)


class Model(nn.Module):
    """No length divides by 4, and two ranks have none of the 2 rows of `gain`."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
        self.gate, self.up, self.down = nn.Linear(6, 10), nn.Linear(6, 10), nn.Linear(10, 6)
        self.head.weight, self.gain = self.embed.weight, nn.Parameter(torch.rand(2, 6))
        self.register_buffer("steps", torch.tensor(seed))

    def forward(self, tokens):
        hidden = self.embed(tokens) * self.gain.sum(0)
        return self.head(self.down(self.gate(hidden) * self.up(hidden)))


def with_tp(model, mesh):
    styles = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(model, mesh, styles)


def is_shared(tensor):
    address = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).data_ptr()
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if "hixl-weights" in line]
    return any(int(start, 16) <= address < int(stop, 16) for start, stop in ranges)


def assert_equal(state, expected):
    assert state.keys() == expected.keys()
    for name, tensor in state.items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        assert torch.equal(whole, expected[name]), name


@torch.no_grad()
def run(name):
    dist.init_process_group("gloo")
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    layouts = {
        "fsdp2": lambda model: fully_shard(model, mesh=line),
        "hsdp": lambda model: fully_shard(model, mesh=grid),
        "tp": lambda model: with_tp(model, grid["tp"]),
        "fsdp2 over tp": lambda model: fully_shard(with_tp(model, grid["tp"]), mesh=grid["dp"]),
    }
    readers = {layout: shard(Model(0)) for layout, shard in layouts.items()}
    publisher = Publisher(name, group=dist.group.WORLD)

    def publish(model, **options):
        dist.barrier()  # all have attached the previous version
        publisher.publish(model, **options)
        return attach(name)

    for seed, shard in enumerate(layouts.values(), 1):
        whole = Model(seed)
        weights = publish(shard(copy.deepcopy(whole)))
        assert_equal(weights.tensors(), whole.state_dict())
        for reader in readers.values():
            assert_equal(weights.load_into(reader).state_dict(), whole.state_dict())
            torch.testing.assert_close(reader(TOKENS), whole(TOKENS))  # leaves FSDP2 gathered
    tp = readers["tp"]
    assert is_shared(tp.up.weight) and not is_shared(tp.down.weight)
    assert tp.head.weight is tp.embed.weight

    # Two pipeline stages with 2 tensor-parallel ranks each, to a fused bfloat16 engine.
    whole, stage = Model(9), [("gate", "embed"), ("up", "down")][grid.get_local_rank("dp")]
    state = with_tp(copy.deepcopy(whole), grid["tp"]).state_dict()
    weights = publish({key: x for key, x in state.items() if key.startswith(stage)})
    fused = distribute_tensor(torch.zeros(20, 6, dtype=torch.bfloat16), grid["tp"], [Shard(0)])
    rule = Concat("gate.{kind}", "up.{kind}", interleave=2)
    skipped = weights.load_matching({"gate_up.weight": fused}, mapping={"gate_up.{kind}": rule})
    halves = [x.weight.chunk(2)[grid.get_local_rank("tp")] for x in (whole.gate, whole.up)]
    assert torch.equal(fused.to_local(), torch.cat(halves).bfloat16())
    assert len(skipped.unexpected_keys) == 5

    # A shard that is several ranges of rows.
    rows = torch.arange(48.0).reshape(16, 3)
    strided = distribute_tensor(rows, line, [_StridedShard(0, split_factor=2)])
    weights = publish({"rows": strided}, dtype=torch.bfloat16)
    assert torch.equal(weights.tensors()["rows"], rows.bfloat16())
    strided.to_local().zero_()
    assert_equal(weights.load_into({"rows": strided}), {"rows": rows})

    partial = DTensor.from_local(rows, line, [Partial()])
    assert "redistribute" in str(caught(publisher.publish, {"rows": partial}))
    with Publisher(f"{name}/{dist.get_rank()}") as alone:
        assert "with the same `group`" in str(caught(alone.publish, {"rows": strided}))
    with Publisher(f"{name}/hixl", group=dist.new_group(backend="hixl")) as other_backend:
        return other_backend.publish({"rows": strided})
