"""The simulated NPU: training steps beside CPU tensors, and collectives beside device buffers."""

import copy

import launcher
from benchmarks.pytorch import time_in_turns
from benchmarks.tables import microseconds, table
from hixl.base.units import KiB, MiB, format_bytes

SIZES = (8, 64 * KiB, MiB, 16 * MiB)
_ENVIRONMENT = {"HIXL_NPU": "quiet", "OMP_NUM_THREADS": "1"}


def llama(width, depth, batch, length):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=depth,
        num_attention_heads=4,
        use_cache=False,
    )
    tokens = torch.randint(config.vocab_size, (batch, length))
    return LlamaForCausalLM(config), tokens, lambda model, x: model(x, labels=x).loss


def convolutional():
    import torch
    from torch import nn

    def block(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())

    model = nn.Sequential(block(3), block(32), nn.MaxPool2d(2), block(32), block(32))
    return model, torch.randn(16, 3, 32, 32), lambda model, x: model(x).square().mean()


MODELS = {
    "Llama, width 64, 2 layers, 32 tokens": lambda: llama(64, 2, 1, 32),
    "Llama, width 256, 4 layers, 512 tokens": lambda: llama(256, 4, 4, 128),
    "4 convolutions, 16 images of 32 x 32": convolutional,
}


def time_steps(model, batch, loss_of, repeats):
    import torch

    losses = {"cpu": [], "npu": []}

    def stepper(device):
        own, inputs = copy.deepcopy(model).to(device), batch.to(device)
        optimizer = torch.optim.AdamW(own.parameters(), 1e-4)

        def step():
            optimizer.zero_grad()
            (loss := loss_of(own, inputs)).backward()
            optimizer.step()
            losses[device].append(loss.item())

        return step

    seconds = time_in_turns({device: stepper(device) for device in losses}, repeats)
    torch.testing.assert_close(losses["npu"][:10], losses["cpu"][:10], rtol=1e-4, atol=0)
    return seconds


def training(repeats):
    import torch
    import torch.distributed as dist

    torch.manual_seed(0)
    dist.init_process_group("hixl")  # for `time_in_turns`
    return {name: time_steps(*build(), repeats) for name, build in MODELS.items()}


def time_all_reduces(nbytes, hccl, repeats):
    import torch
    import torch.distributed as dist

    import hixl
    from collectives.torch import communicator_of

    buffer = hixl.current_device().zeros(nbytes // 4)
    on_cpu, on_npu = torch.from_dlpack(buffer), torch.zeros(nbytes // 4, device="npu")
    comm = communicator_of()
    calls = {
        "npu": lambda: dist.all_reduce(on_npu, group=hccl),
        "buffer through torch": lambda: dist.all_reduce(on_cpu),
        "buffer": lambda: comm.all_reduce(buffer),
    }
    seconds = time_in_turns(calls, repeats)
    for call, tensor in zip(calls.values(), (on_npu, on_cpu, on_cpu), strict=True):
        tensor.fill_(comm.rank + 1)
        call()
        if not (tensor == comm.size * (comm.size + 1) // 2).all():
            raise SystemExit("a sum is wrong")
    return seconds


def all_reduces(repeats):
    import torch.distributed as dist

    dist.init_process_group("hixl")
    hccl = dist.new_group(backend="hccl")
    return {nbytes: time_all_reduces(nbytes, hccl, repeats) for nbytes in SIZES}


def measure(repeats):
    return [
        launcher.spawn(function, nprocs, args=[repeats], env=_ENVIRONMENT)[0]
        for function, nprocs in ((training, 1), (all_reduces, 2))
    ]


def report(steps, collectives, targets):
    def step_row(name, seconds):
        ratio = targets.under(f"NPU / CPU: {name}", seconds["npu"] / seconds["cpu"], 1.15)
        return [name, *(f"{seconds[device] * 1e3:.1f} ms" for device in ("npu", "cpu")), ratio]

    def collective_row(nbytes, seconds):
        size, ratio = format_bytes(nbytes), seconds["npu"] / seconds["buffer through torch"]
        times = (f"{microseconds(each * 1e6)} us" for each in seconds.values())
        return [size, *times, targets.under(f"NPU / buffer: all_reduce, {size}", ratio, 1.1)]

    step_heading = ["A training step", "NPU tensors", "CPU tensors", "NPU / CPU"]
    ways = ["NPU tensor", "Device buffer", "Device buffer, without PyTorch", "NPU / buffer"]
    return (
        table(step_heading, [step_row(*each) for each in steps.items()]),
        table(["all_reduce, 2 ranks", *ways], [collective_row(*x) for x in collectives.items()]),
    )
